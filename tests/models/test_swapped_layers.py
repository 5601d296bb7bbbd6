"""A fused model's layers on a GPU, against the unmodified model on the same GPU."""

import copy
import inspect
import pickle
from pydoc_data.topics import topics

import pytest
import torch
from transformers.models.llama import modeling_llama

from fastfeed import FastFeed, fuse, unfuse
from fastfeed.models.layers import recognition, steps
from fastfeed.models.ops import gate, norm, rotary
from tests.support import census, toys
from tests.support.graph_runs import replays
from tests.support.layer_steps import pair, step, toy
from tests.support.oracles import error, gap, no_waits, swapped_layers_on_the_cpu, tiny_gpt2, tiny_llama

pytestmark = pytest.mark.model

OPS = {"norm": norm.FORWARD, "gate": gate.FORWARD, "rotary": rotary.FORWARD}
# The calls of each op in two layers' forward. Between them, these have every kind of swap.
FAMILIES = {
    "GPT2LMHeadModel": {"norm": 6, "gate": 2},
    "LlamaForCausalLM": {"norm": 5, "gate": 2, "rotary": 2},
    "Qwen3ForCausalLM": {"norm": 5, "gate": 2, "rotary": 2},
    "Gemma2ForCausalLM": {"norm": 9, "gate": 2, "rotary": 2},
    "Phi3ForCausalLM": {"norm": 5, "gate": 2, "rotary": 2},
    "CohereForCausalLM": {"norm": 3, "gate": 2},  # its rotation pairs neighbours
    "Gemma3ForCausalLM": {"norm": 9, "gate": 2, "rotary": 2},  # its heads are normed after their transpose
    "BertForMaskedLM": {"norm": 4, "gate": 3},
    "Gemma4ForCausalLM": {"norm": 14, "gate": 2, "rotary": 4},  # it rotates one tensor at a time
}
GEMMA4_WITH_EXPERTS = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 16}
GEMMA4_WITH_EXPERTS |= {"attention_k_eq_v": True, "experts_implementation": "eager"}
CASES = [name if at < 2 else pytest.param(name, marks=pytest.mark.slow) for at, name in enumerate(FAMILIES)]


@pytest.fixture
def calls(monkeypatch):
    """Of each op's forward, by name."""
    counts = {}

    def counting(name, run):
        def counted(*arguments):
            counts[name] = counts.get(name, 0) + 1
            return run(*arguments)

        return counted

    for name, op in OPS.items():
        monkeypatch.setattr(op, "run", counting(name, op.run))
    return counts


@pytest.fixture
def references():
    with swapped_layers_on_the_cpu():
        yield


@pytest.mark.parametrize("name", CASES)
def test_a_family_matches_the_unmodified_model_in_fp32_with_its_kernels_and_no_sync(gpu, name, calls):
    model, original = pair(toy(name), gpu)
    assert gap(step(model), step(original)) < 1e-5 and calls == FAMILIES[name]
    inputs = toys.inputs(model, device=gpu)
    with no_waits():
        model(**inputs).loss.backward()


@pytest.mark.parametrize("weights", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", CASES[:4])
@pytest.mark.slow
def test_in_16_bits_it_is_as_near_the_exact_gradient_as_the_unmodified_model(gpu, name, weights, calls):
    model, original = pair(toy(name).to(weights), gpu)
    exact = step(toy(name).to(weights).double())
    dtype = torch.bfloat16 if weights == torch.float32 else None
    assert gap(step(model, dtype), exact) < 1.25 * gap(step(original, dtype), exact) < 0.05 and calls == FAMILIES[name]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["GPT2LMHeadModel", "Qwen3ForCausalLM"])  # between them, every kernel and norm site
def test_a_hundred_steps_on_real_text_follow_the_unmodified_loss_curve(gpu, name, calls):
    text = torch.tensor(list(topics["specialnames"].encode("ascii", "ignore")))
    curves = []
    for model in (models := pair(toy(name, depth=1), gpu)):
        optimizer = torch.optim.AdamW(model.parameters(), 3e-3, eps=1e-5)
        losses = []
        for _, batch in zip(range(100), FastFeed(text, 2, seq_len=16, device=gpu), strict=False):
            losses.append(model(input_ids=batch["input_ids"], labels=batch["labels"]).loss)
            losses[-1].backward()
            optimizer.step()
            optimizer.zero_grad()
        curves.append(torch.stack(losses).detach().cpu())
    fused, original = curves
    assert original[-10:].mean() < 0.7 * original[0] and (fused - original).abs().max() < 1e-3
    assert calls.keys() == FAMILIES[name].keys() and replays(models[0]) == 98


@pytest.mark.parametrize("reentrant", [False, True])
def test_dropout_replays_under_gradient_checkpointing(gpu, reentrant):
    model = fuse(tiny_gpt2(resid_pdrop=0.3)).to(gpu)
    plain = step(model)
    assert gap(step(model.eval()), plain) > 0.1
    model.train().gradient_checkpointing_enable({"use_reentrant": reentrant})
    runs = []
    model.transformer.h[0].attn.c_attn.register_forward_hook(lambda *_: runs.append(1))
    assert gap(step(model), plain) < 1e-6 and len(runs) == 2


def test_dropout_keeps_each_modules_own_rate(references):
    model = fuse(tiny_gpt2(resid_pdrop=0.5, n_layer=1, n_embd=64))
    block = model.transformer.h[0]
    block.attn.resid_dropout.p = 1.0
    block.mlp.dropout.p = 0.25
    x = torch.randn(8, 32, 64)
    added = block(x) - x
    expected = block.mlp.c_proj(block.mlp.act(block.mlp.c_fc(block.ln_2(x)))) / 0.75
    assert (added == 0).float().mean() == pytest.approx(0.25, abs=0.02)
    assert error(added[added != 0], expected[added != 0]) < 1e-5


def test_hidden_states_and_cross_attention_are_the_unmodified_ones(references):
    model, original = pair(tiny_gpt2(add_cross_attention=True))
    more = {"encoder_hidden_states": torch.randn(2, 5, 16)}
    assert gap(step(model, **more), step(original, **more)) < 1e-5
    states = [each(**toys.inputs(original), output_hidden_states=True).hidden_states for each in (model, original)]
    assert gap(*states) < 1e-5


def test_a_first_call_under_inference_mode_costs_no_kernel_later(references):
    model, _ = pair(tiny_llama(hidden_size=40, head_dim=10, hidden_act="gelu_pytorch_tanh", rms_norm_eps=3e-6))
    recognition._probe_rotation.cache_clear()
    with torch.inference_mode():
        model(**toys.inputs(model))
    step(model)
    assert "2 rotary embeddings, 2 activations, 5 RMS norms" in repr(model)


def test_printing_a_model_lists_only_the_kernels_that_ran(references):
    model, _ = pair(tiny_llama())
    step(model)
    assert "kernels for 2 residual adds, 2 rotary embeddings, 2 activations, 5 RMS norms" in repr(model)
    model.model.layers[0].mlp.act_fn.register_forward_hook(lambda *_: None)
    model.model.layers[1].post_attention_layernorm.register_forward_hook(lambda *_: None)
    step(model)
    assert "kernels for 1 residual adds, 2 rotary embeddings, 1 activations, 5 RMS norms" in repr(model)
    step(model.double())
    assert "layers: left alone, since no kernel ran" in repr(model)


def test_a_layer_that_was_parametrized_since_is_unfused_too(references, calls):
    model = fuse(tiny_llama())
    model.model.layers[0].mlp.register_buffer("extra", torch.ones(1))
    torch.nn.utils.parametrize.register_parametrization(model.model.layers[0].mlp, "extra", torch.nn.Tanh())
    step(unfuse(model))
    assert not calls


def test_only_a_layer_that_computes_our_function_is_recognised():
    from transformers.activations import ACT2FN
    from transformers.models.gemma.modeling_gemma import GemmaRMSNorm
    from transformers.models.olmo.modeling_olmo import OlmoLayerNorm

    known = {name for name in ACT2FN if name != "xielu" and recognition.activation_kind(ACT2FN[name])}
    assert {"silu", "swish", "gelu_new", "gelu_pytorch_tanh", "gelu"} <= known
    assert recognition.activation_kind(ACT2FN["gelu"]) is not recognition.activation_kind(ACT2FN["gelu_new"])
    assert not known & {"gelu_10", "quick_gelu", "relu", "mish"}
    assert [recognition.norm_kind(kind(8)).offset for kind in (modeling_llama.LlamaRMSNorm, GemmaRMSNorm)] == [0, 1]
    assert not any(map(recognition.norm_kind, (OlmoLayerNorm(8), torch.nn.GroupNorm(2, 8), torch.nn.PReLU(8))))


@pytest.mark.parametrize(
    ("name", "options", "kernels"),
    [
        ("Gemma4ForCausalLM", {"depth": 4, "num_kv_shared_layers": 2}, "4 residual adds, 6 rotary embeddings"),
        ("Gemma4ForCausalLM", GEMMA4_WITH_EXPERTS, "2 residual adds, 4 rotary embeddings"),
        ("Qwen3_5ForCausalLM", {}, "2 residual adds, 3 activations, 1 short convolutions, 8 RMS norms"),
    ],
)
def test_shared_keys_weightless_norms_and_gated_norms_match_the_unmodified_model(references, name, options, kernels):
    model, original = pair(toy(name, **options))
    assert gap(step(model), step(original)) < 1e-5 and kernels in repr(model)
    for each in (model, original):  # a hook, and dtypes that the kernels do not take
        each.model.layers[1].self_attn.q_norm.register_forward_hook(lambda module, args, output: 2 * output)
    assert gap(step(model), step(original)) < 1e-5
    assert gap(step(model.double()), step(original.double())) < 1e-5


def test_a_gated_norm_leaves_a_gate_of_another_shape_to_its_own_code(references, calls):
    model, original = pair(toy("Qwen3_5ForCausalLM"))
    x, opening = torch.randn(3, 16), torch.randn(1, 16)
    assert torch.equal(*(each.model.layers[0].linear_attn.norm(x, opening) for each in (model, original))) and not calls


@pytest.mark.parametrize("make", [tiny_gpt2, tiny_llama])
def test_a_swap_is_on_this_model_alone_survives_a_pickle_and_is_undone(references, make, calls):
    model, original = pair(make())
    expected = step(original)
    assert not calls and list(model.state_dict()) == list(original.state_dict())
    assert gap(step(pickle.loads(pickle.dumps(model))), expected) < 1e-5 and calls
    signatures = [[inspect.signature(each.forward) for each in one.modules()][1:] for one in (model, original)]
    assert make is tiny_gpt2 or signatures[0] == signatures[1]
    assert list(map(type, unfuse(model).modules())) == list(map(type, original.modules()))


def test_validation_and_the_switch_leave_the_layers_unmodified(gpu, calls, monkeypatch):
    model = fuse(tiny_llama()).to(gpu)
    with torch.no_grad():
        model.eval()(**toys.inputs(model, device=gpu))
    monkeypatch.setenv("FASTFEED_BACKEND", "torch")
    step(model.train())
    assert not calls


@pytest.mark.slow
@pytest.mark.parametrize("make", [tiny_gpt2, tiny_llama])
def test_a_compiler_gets_the_unmodified_layers_in_one_graph(references, make, calls):
    model, original = pair(make(num_hidden_layers=1))
    inputs = toys.inputs(original)
    actual = census.step(torch.compile(model, fullgraph=True, backend="aot_eager"), inputs)
    assert gap(actual, census.step(original, inputs)) < 1e-5 and not calls


@pytest.mark.slow
@pytest.mark.parametrize("first", ["fuse", "peft"])
def test_lora_on_every_projection_matches_the_unmodified_model(references, first, calls):
    from peft import LoraConfig, get_peft_model

    def adapted(model):
        torch.manual_seed(1)
        return get_peft_model(model, LoraConfig(target_modules="all-linear", init_lora_weights=False))

    original = tiny_llama()
    model = adapted(fuse(copy.deepcopy(original))) if first == "fuse" else fuse(adapted(copy.deepcopy(original)))
    assert gap(step(model), step(adapted(original))) < 1e-5 and calls == FAMILIES["LlamaForCausalLM"]


def test_a_loss_that_liger_bound_to_the_model_is_set_aside_until_unfuse():
    scope = {"__name__": "liger_kernel.transformers.model.llama"}
    exec("def lce_forward(self, **_): return 'theirs'", scope)
    model, original = tiny_llama(), tiny_llama()
    original.load_state_dict(model.state_dict())
    model.forward = scope["lce_forward"].__get__(model)
    with pytest.warns(UserWarning, match="takes the place of Liger's"):
        fuse(model)
    assert gap(step(model), step(original)) < 1e-5 and unfuse(model)() == "theirs"


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:fastfeed's fused loss takes the place of Liger's")
@pytest.mark.parametrize("first", ["Liger", "fuse"])
def test_layers_that_liger_has_patched_keep_its_kernels_and_work(gpu, first, calls):
    pytest.importorskip("liger_kernel")
    from bench.peers import ligers_patches

    model = tiny_llama(hidden_size=32).to(gpu)
    expected = step(model)
    with torch.cuda.device(gpu), ligers_patches(fuse(model) if first == "fuse" else model):
        vars(model).pop("forward") if first == "fuse" else fuse(model)
        assert gap(step(model), expected) < 1e-5 and not calls


class Marked(torch.Tensor):
    """Such as a DTensor, whose own ops a kernel would pass by."""


@pytest.mark.parametrize("source", ["model.embed_tokens", "model.layers.0.mlp.gate_proj"])
def test_a_subclass_of_tensor_never_reaches_a_kernel(references, calls, source):
    models = pair(toy("LlamaForCausalLM"))
    for model in models:
        model.get_submodule(source).register_forward_hook(lambda module, args, output: output.as_subclass(Marked))
    assert gap(*map(step, models)) < 1e-5 and "gate" not in calls


def test_a_sum_that_one_optional_branch_has_settled_is_left_alone_by_the_next():
    stream, output = torch.randn(2, 3, 8)
    added = steps.apply_pending_residual(steps.PendingResidual(stream, output))
    assert torch.equal(steps.apply_pending_residual(added), stream + output)


def test_a_step_that_dynamo_traces_by_itself_calls_the_unmodified_layer(references, calls, monkeypatch):
    """As after a graph break inside a layer."""
    layer, x = toy("LlamaForCausalLM").model.norm, torch.randn(2, 3, 1)
    x = x * torch.randn_like(layer.weight)
    steps.enter(layer, x)
    assert calls == {"norm": 1}
    monkeypatch.setattr(torch.compiler, "is_dynamo_compiling", lambda: True)
    assert torch.equal(steps.enter(layer, x)[1], layer(x)) and calls == {"norm": 1}
