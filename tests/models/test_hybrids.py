"""Hybrids on packed rows, against the unmodified model on each document alone."""

import copy
import sys
import types

import pytest
import torch
import torch.nn.functional as F
from transformers.models.bamba import modeling_bamba
from transformers.models.qwen3_5 import modeling_qwen3_5

from fastfeed import fuse
from fastfeed.models.layers import recurrent
from fastfeed.models.ops import convolution
from tests.support import census, graph_runs, toys
from tests.support.layer_checks import check
from tests.support.layer_steps import pair, step, toy
from tests.support.oracles import error, gap, no_waits, swapped_layers_on_the_cpu

pytestmark = pytest.mark.model

QUICK = ["Qwen3_5", "Lfm2", "Bamba"]
OTHERS = ["Qwen3Next", "Qwen3_5Moe", "OlmoHybrid", "KimiLinear", "Lfm2Moe", "FalconH1", "GraniteMoeHybrid", "NemotronH"]
OTHERS += ["Jamba", "Lfm3"]
# Some are shorter than a convolution, and some lie across two chunks.
DOCUMENTS = [[3 + (7 * length + 11 * at) % 90 for at in range(length)] for length in (50, 2, 31, 3, 9, 60, 1, 2, 20)]


def hybrid(name="Qwen3_5", **options):
    """Its decays are slow, so that a state would last from one document into the next."""
    model = toy(f"{name}ForCausalLM", **options)
    model.config.output_router_logits = False  # a router's loss is one of the whole batch
    for part, parameter in model.named_parameters():
        if part.endswith("A_log"):
            parameter.detach().uniform_(-4, 0)
    return model


def gradients(model, loss):
    model.zero_grad()
    loss.backward()
    weights = [each for each in model.parameters() if each.requires_grad]
    return [loss, *(torch.zeros_like(each) if each.grad is None else each.grad for each in weights)]


def together(model, **more):
    return gradients(model, model(**census.packed(model.device, DOCUMENTS, 96), **more).loss)


def alone(model):
    return gradients(model, census.one_by_one(model, DOCUMENTS))


@pytest.mark.parametrize("name", [*QUICK, *(pytest.param(name, marks=pytest.mark.slow) for name in OTHERS)])
def test_each_document_gets_its_own_loss_and_gradients(name):
    model, original = pair(hybrid(name))
    assert gap(together(model), alone(original)) < 1e-4


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("width", "taps", "has_silu"), [(304, 4, True), (21, 3, False)])
@pytest.mark.slow_when_simulated
def test_the_convolution_is_torchs_on_each_document(device, dtype, width, taps, has_silu):
    lengths = [5, 1, 2, 3, 11]
    places = torch.cat([torch.arange(length, dtype=torch.int32) for length in lengths]).view(2, 11).to(device)

    def exact(documents, x, weight, bias=None):
        parts = [F.pad(part.T, (taps - 1, 0)) for part in x[..., :width].flatten(0, 1).split(documents)]
        out = torch.cat([F.conv1d(part, weight[:, None], bias, groups=width).T for part in parts]).view(2, 11, -1)
        return [F.silu(out) if has_silu else out]

    def ours(places, x, weight, bias=None):
        return [convolution.convolve(x[..., :width], weight, bias, places, has_silu)]

    x, weight, bias = (torch.randn(shape).to(dtype) for shape in ((2, 11, 2 * width), (width, taps), width))
    check(lambda *given: ours(places, *given), lambda *given: exact(lengths, *given), [x, weight, bias], device, dtype)
    frozen = weight.to(device), weight.double()
    check(lambda x: ours(None, x, frozen[0]), lambda x: exact(11, x, frozen[1]), [x], device, dtype)


@pytest.mark.slow_when_simulated
@pytest.mark.parametrize("name", QUICK)
def test_on_a_gpu_it_takes_the_kernels_with_no_sync_packed_or_not(gpu, name):
    original = hybrid(name)
    model = fuse(copy.deepcopy(original)).to(gpu)
    assert gap(together(model), alone(original)) < 1e-3 and "1 short convolutions" in repr(model)
    assert gap(step(model), step(original)) < 1e-4 and "1 short convolutions" in repr(model)
    batch = census.packed(gpu, DOCUMENTS, 96)
    with no_waits():
        model(**batch).loss.backward()


@pytest.mark.slow
def test_one_graph_replays_batches_with_other_documents(gpu):
    batches = graph_runs.packed(gpu, 6)
    assert graph_runs.same_as_eager(hybrid(), gpu, lambda model: graph_runs.train(model, batches)).replays == 4


@pytest.mark.slow
def test_adapters_on_a_recurrent_layer_are_fused_and_keep_documents_apart():
    from peft import LoraConfig, get_peft_model

    model, original = pair(get_peft_model(hybrid(), LoraConfig(target_modules="all-linear", init_lora_weights=False)))
    with swapped_layers_on_the_cpu():
        assert gap(together(model), alone(original)) < 1e-4 and "15 LoRA layers" in repr(model)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoints_second_forward_gets_the_documents_of_its_own_batch(reentrant):
    model, original = pair(hybrid())
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    loss = model(**census.packed("cpu", DOCUMENTS, 96)).loss
    model(**census.packed("cpu", DOCUMENTS[::-2], 96))
    assert gap(gradients(model, loss), alone(original)) < 1e-4


@pytest.mark.parametrize("name", [*QUICK, "Jamba"])
def test_a_cache_or_padding_changes_nothing(name):
    model, original = pair(hybrid(name).eval())
    documents = [[5, 9], [7]]
    rows = {"input_ids": torch.tensor([[5, 9, 7]]), "position_ids": torch.tensor([[0, 1, 0]])}
    expected = torch.cat([original(torch.tensor([each])).logits for each in documents], 1)
    assert error(model(**rows, use_cache=True).logits, expected) < 1e-5
    padded = {name: F.pad(value, (2, 0)) for name, value in rows.items()}
    logits = model(**padded, attention_mask=torch.tensor([[0, 0, 1, 1, 1]])).logits
    assert error(logits[:, 2:], expected) < 1e-5


@pytest.mark.parametrize("name", ["Qwen3_5", "Bamba"])
def test_a_collators_own_boundaries_need_no_other_package(name):
    model, original = pair(hybrid(name))
    lengths = torch.tensor([len(each) for each in DOCUMENTS])
    ids = torch.tensor([[token for each in DOCUMENTS for token in each]])
    positions = torch.cat([torch.arange(length) for length in lengths])[None]
    own = {"cu_seq_lens_q": F.pad(lengths.cumsum(0), (1, 0)).int(), "seq_idx": (positions == 0).cumsum(1).int() - 1}
    loss = model(ids, position_ids=positions, labels=ids.masked_fill(positions == 0, -100), use_cache=False, **own).loss
    assert gap(gradients(model, loss), alone(original)) < 1e-4


@pytest.mark.slow
def test_a_deep_model_in_16_bits_is_not_refused_for_its_rounding():
    model, original = pair(hybrid(depth=12, layer_types=toys.MIXED["layer_types"] * 6, hidden_size=128).bfloat16())
    assert error(model(**census.packed("cpu", DOCUMENTS, 96)).loss, census.one_by_one(original, DOCUMENTS)) < 5e-3


@pytest.mark.slow
def test_a_selective_scan_in_16_bits_is_as_close_to_fp32_as_the_unmodified_one():
    model, original = pair(hybrid("Jamba"))
    exact = alone(original)
    exact, ours, theirs = (
        torch.cat([each.float().flatten() for each in run[1:]])
        for run in (exact, together(model.bfloat16()), alone(copy.deepcopy(original).bfloat16()))
    )
    assert error(ours, exact) < 1.5 * error(theirs, exact)


@pytest.mark.gpu
def test_flash_linear_attentions_own_kernels_keep_documents_apart():
    pytest.importorskip("fla")
    model, original = pair(hybrid(linear_key_head_dim=64, linear_value_head_dim=64).bfloat16(), "cuda")
    actual, expected = (torch.cat([each.flatten() for each in run]) for run in (together(model), alone(original)))
    assert error(actual[1:], expected[1:]) < 0.05 and error(actual[:1], expected[:1]) < 5e-3


@pytest.mark.parametrize("fault", ["the state is kept", "the convolution is not reset"])
def test_the_probe_is_still_the_judge(monkeypatch, fault):
    if fault == "the state is kept":
        monkeypatch.setattr(recurrent, "FORGET", 0.0)
    else:
        monkeypatch.setitem(recurrent.OURS, "causal_conv1d_fn", lambda _, theirs, *args, **more: theirs(*args, **more))
    with pytest.raises(ValueError, match=r"lets packed documents see each other.*pack=False"):
        together(fuse(hybrid()))


@pytest.mark.parametrize("patched", ["the layer", "its class", "a helper"])
def test_a_patch_that_comes_after_the_probe_is_refused_too(monkeypatch, patched):
    model = fuse(hybrid())
    together(model)
    kind, layer = modeling_qwen3_5.Qwen3_5GatedDeltaNet, model.model.layers[0].linear_attn
    place = {"the layer": (layer, "forward"), "its class": (kind, "forward")}.get(patched)
    place = place or (modeling_qwen3_5, "causal_conv1d_forward")
    if (before := kind.forward.__get__(layer) if patched == "the layer" else getattr(*place, None)) is None:
        pytest.skip("this transformers has no such helper")
    monkeypatch.setattr(*place, lambda *args, **kwargs: before(*args, **kwargs))
    with pytest.raises(ValueError, match=r"recurrent layer that is patched.*pack=False"):
        together(model)


def test_flash_linear_attention_gets_whole_rows_and_decays_that_reset_it(monkeypatch):
    """The stand-in has the package's interface, and steps through the tokens one by one."""
    shapes = []

    def chunk_gated_delta_rule(q, k, v, g, beta, initial_state=None, cu_seqlens=None, **_):
        assert initial_state is None and cu_seqlens is None and (g <= 0).all()
        shapes.append(q.shape[:2])
        q, k = F.normalize(q, dim=-1) / q.shape[-1] ** 0.5, F.normalize(k, dim=-1)
        state, outputs = 0 * k[:, 0, :, :, None] * v[:, 0, :, None], []
        for at in range(q.shape[1]):
            state = state * g[:, at, :, None, None].exp()
            change = beta[:, at, :, None] * (v[:, at] - (k[:, at, :, :, None] * state).sum(2))
            state = state + k[:, at, :, :, None] * change[:, :, None]
            outputs.append((q[:, at, :, :, None] * state).sum(2))
        return torch.stack(outputs, 1), state

    model, original = pair(hybrid())
    monkeypatch.setattr(modeling_qwen3_5, "torch_chunk_gated_delta_rule", chunk_gated_delta_rule)
    assert gap(together(model), alone(original)) < 1e-4 and (2, 96) in shapes


@pytest.mark.slow_when_simulated
def test_mamba_ssm_gets_each_tokens_document(gpu, monkeypatch):
    scan = modeling_bamba.mamba2_chunk_scan

    def mamba_chunk_scan_combined(x, dt, A, B, C, seq_idx=None, **options):
        if seq_idx is None:
            return scan(x, dt, A, B, C, **options)
        assert seq_idx.dtype == torch.int32 and seq_idx.shape == x.shape[:2]
        rows = []
        for row, numbers in enumerate(seq_idx.cpu()):
            lengths = numbers.unique_consecutive(return_counts=True)[1].tolist()
            parts = zip(*(each[row, None].split(lengths, 1) for each in (x, dt, B, C)), strict=True)
            rows.append(torch.cat([scan(*part[:2], A, *part[2:], **options) for part in parts], 1))
        return torch.cat(rows)

    original = hybrid("Bamba")
    model, expected = fuse(copy.deepcopy(original)).to(gpu), alone(original)
    monkeypatch.setitem(sys.modules, "mamba_ssm", types.ModuleType("mamba_ssm"))
    monkeypatch.setattr(modeling_bamba, "mamba2_chunk_scan", mamba_chunk_scan_combined)
    assert gap(together(model), expected) < 1e-3


@pytest.mark.slow
@pytest.mark.parametrize("part", ["the model", "each layer"])
def test_a_compiled_hybrid_keeps_its_documents_apart(part):
    model, original = pair(hybrid())
    for each in [model] if part == "the model" else model.model.layers:
        each.compile(backend="eager")
    assert gap(together(model), alone(original)) < 1e-4
