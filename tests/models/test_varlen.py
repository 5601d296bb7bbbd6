"""Variable-length attention for packed rows."""

import contextlib
import copy

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from fastfeed import FastFeed, fuse
from fastfeed.backends import fast_paths
from fastfeed.models.attention import varlen
from tests.support import census, toys
from tests.support.oracles import error, no_waits, no_warnings, tiny_llama

pytestmark = [pytest.mark.model, pytest.mark.filterwarnings("ignore::FutureWarning")]

DOCUMENTS = [[3 + (n + k * k) % 90 for k in range(length)] for n, length in enumerate([150, 1, 90, 140, 200, 30])]
LONG = {"max_position_embeddings": 384, "n_positions": 384, "sliding_window": 20, "output_router_logits": False}


@contextlib.contextmanager
def counting(monkeypatch):
    calls, attend = [], varlen.attend

    def counted(*args):
        calls.extend([] if fast_paths.is_checking() else [args])
        return attend(*args)

    with monkeypatch.context() as patch:
        patch.setattr(varlen, "attend", counted)
        yield calls


def toy(name, **overrides):
    return toys.toy(name, "sdpa", **LONG | overrides)


def half_step(model, batch, dtype=torch.float16):
    with torch.autocast("cuda", dtype):
        return census.step(model, batch)


def assert_close(actual, stock):
    expected = census.step(stock, census.packed("cpu", DOCUMENTS, 384))
    assert error(expected[0], census.one_by_one(stock, DOCUMENTS)) < 1e-5
    assert error(actual[0], expected[0]) < 1e-3 and error(actual[1], expected[1]) < 1e-2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "checkpointing"),
    [
        ("GPT2LMHeadModel", True),
        ("LlamaForCausalLM", False),
        ("MistralForCausalLM", False),
        ("Gemma3ForCausalLM", True),
    ],
)
def test_long_rows_take_it_with_no_sync_and_match_the_documents(gpu, name, checkpointing, monkeypatch):
    stock = toy(name, num_key_value_heads=1)
    model, batch = fuse(copy.deepcopy(stock)).to(gpu), census.packed(gpu, DOCUMENTS, 384)
    if checkpointing:
        model.gradient_checkpointing_enable()
    with counting(monkeypatch) as calls, no_waits():
        actual = half_step(model, batch)
    assert len(calls) == 2 + 2 * checkpointing and "variable-length" in repr(model)
    assert {key.shape[1] for _, key, *_ in calls} == {stock.config.n_head if "GPT2" in name else 1}
    assert_close(actual, stock)


@pytest.mark.slow
def test_layers_with_windows_take_it_beside_heads_too_wide_for_it_and_are_replayed(gpu, monkeypatch):
    """The later layers share the keys of the first two, and a model around the backbone would make its masks."""
    text = {"num_kv_shared_layers": 2, "global_head_dim": 264, "max_position_embeddings": 384, "sliding_window": 20}
    text |= {"num_attention_heads": 1, "num_key_value_heads": 1}
    stock = toys.toy("Gemma4ForConditionalGeneration", "sdpa", depth=4, text_config=text)
    for layer in stock.get_decoder().layers:
        layer.self_attn.q_norm.weight.detach().mul_(0.1)  # its scores are not scaled, and fp16 would round them
    model, batch = fuse(copy.deepcopy(stock), graphs=True).to(gpu), census.packed(gpu, DOCUMENTS, 384)
    with counting(monkeypatch) as calls, no_waits():
        eager = half_step(model, batch)
    assert [window for *_, window in calls] == [20, 20]
    assert_close(eager, stock)
    with no_warnings():
        *_, replayed = (half_step(model, batch) for _ in range(2))
    assert_close(replayed, stock)
    assert "1 of 3 training steps replayed" in repr(model)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Gemma4ForCausalLM", "Gemma4ForConditionalGeneration"])
def test_a_model_that_cuts_or_makes_its_backbones_masks_is_exact_compiled_or_not(name):
    shared = {"num_kv_shared_layers": 2}
    stock = toys.toy(name, depth=4, **{"text_config": shared} if "Conditional" in name else shared)
    model, batch = fuse(copy.deepcopy(stock)), census.packed()
    for each in (model, torch.compile(model, fullgraph=True, backend="eager")):
        assert error(each(**batch).loss, census.one_by_one(stock)) < 1e-5
    rows = {"input_ids": batch["input_ids"], "position_ids": batch["position_ids"], "use_cache": False}
    assert error(*(each(**rows, logits_to_keep=3).logits for each in (model, stock))) < 1e-5


@pytest.mark.kernels
@pytest.mark.parametrize(
    "obstacle", ["fp32", "an old GPU", "no hint", "an odd head", "short documents", "another use", "the switch"]
)
@pytest.mark.slow
def test_anything_else_gets_the_mask(obstacle, monkeypatch):
    from tests.gpusim.cuda import Card

    def another_use(module, args, kwargs):
        mask = kwargs["attention_mask"]
        return args, kwargs | {"attention_mask": None if mask is None else mask[..., : mask.shape[-1]]}

    stock = toy("LlamaForCausalLM", head_dim=12 if "odd" in obstacle else 16)
    if obstacle == "another use":
        stock.model.layers[1].self_attn.register_forward_pre_hook(another_use, with_kwargs=True)
    monkeypatch.setenv("FASTFEED_BACKEND", "torch" if obstacle == "the switch" else "auto")
    with Card((7, 5) if obstacle == "an old GPU" else (9, 0)), counting(monkeypatch) as calls:
        batch = census.packed("cuda:1", [[3, 4]] * 300 if obstacle == "short documents" else DOCUMENTS, 384)
        if obstacle == "no hint":
            batch["position_ids"] = batch["position_ids"].clone()
        model = fuse(copy.deepcopy(stock)).to("cuda:1")
        with no_waits():
            actual = census.step(model, batch) if obstacle == "fp32" else half_step(model, batch)
        assert not calls
        assert error(actual[0], stock(**{k: v.cpu() if k != "use_cache" else v for k, v in batch.items()}).loss) < 1e-3


@pytest.mark.kernels
@pytest.mark.parametrize("fault", ["raises", "ignores the window", "forgets its dropout"])
@pytest.mark.slow
def test_a_faulty_op_gives_way_to_the_mask_with_one_warning(fault, monkeypatch):
    from tests.gpusim import flash
    from tests.gpusim.cuda import Card

    run = flash.run

    def faulty(card, func, args, kwargs):
        if fault == "raises":
            raise RuntimeError("USE_FLASH_ATTENTION was not enabled for build.")
        if fault == "ignores the window":
            return run(card, func, args, kwargs | {"window_size_left": -1})
        return run(card, func, args if func is flash.OPS[0] else (*args[:12], torch.ones(2).long(), *args[13:]), kwargs)

    monkeypatch.setattr(flash, "run", faulty)
    monkeypatch.setattr(varlen.VARLEN, "verdicts", {})
    monkeypatch.setattr(fast_paths, "_told", set())
    stock = toy("MistralForCausalLM")
    with Card(), pytest.warns(UserWarning, match="variable-length attention.*plain torch takes over") as caught:
        model = fuse(copy.deepcopy(stock)).to("cuda:1")
        for _ in range(2):
            actual = half_step(model, census.packed("cuda:1", DOCUMENTS, 384))
        assert_close(actual, stock)
    assert sum("variable-length" in str(warning.message) for warning in caught) == 1


@pytest.mark.kernels
def test_a_captured_graph_gets_bounds_that_fit_any_batch():
    from tests.gpusim.cuda import Card

    with Card() as card:
        positions = census.packed("cuda:1", DOCUMENTS, 384)["position_ids"]
        card.capturing = True
        with no_waits():
            offsets, longest = varlen.layout_of(positions).trimmed()
        assert (len(offsets), longest) == (positions.numel() + 1, 384)


@pytest.fixture
def flash_on_the_cpu(monkeypatch):
    """The simulator cannot run a compiled graph. So the two CUDA ops get CPU kernels, and the CPU passes for a GPU."""
    from tests.gpusim import flash

    monkeypatch.setattr(varlen, "suits", lambda device: True)
    monkeypatch.setattr(varlen.VARLEN, "suits", varlen.suits)
    monkeypatch.setattr(varlen.VARLEN, "verdicts", {})
    with flash.on_the_cpu():
        yield


@pytest.mark.slow
def test_it_compiles_whole_and_once_whatever_the_documents(flash_on_the_cpu):
    torch.compiler.reset()
    stock, counter = toy("GPT2LMHeadModel", depth=1), CompileCounterWithBackend("inductor")
    compiled = torch.compile(fuse(copy.deepcopy(stock)), fullgraph=True, backend=counter)
    documents = [list(range(3, 3 + 40 + n * 37 % 60)) * (1 + n % 3) for n in range(16)]
    counts = set()
    for batch in FastFeed(documents, 2, seq_len=384, pack=True, drop_last=True, device="cpu"):
        with torch.autocast("cpu", torch.float16):
            actual = census.step(compiled, batch)
        assert max(error(*pair) for pair in zip(actual, census.step(stock, batch), strict=True)) < 1e-2
        counts.add(int((batch["position_ids"] == 0).sum()))
    assert counter.frame_count == 1 and len(counts) > 1 and "varlen_attention" in counter.graphs[0].code


@pytest.mark.kernels
@pytest.mark.parametrize(("capability", "widest"), [((8, 0), 256), ((8, 6), 192), ((9, 0), 256)])
def test_only_gpus_with_the_shared_memory_take_heads_wider_than_192(capability, widest):
    from tests.gpusim.cuda import Card

    with Card(capability):
        layout = varlen.layout_of(torch.arange(4, device="cuda")[None])
        heads = {width: torch.empty(1, 2, 4, width, device="cuda").bfloat16() for width in (192, 256, 264)}
        assert max(width for width, x in heads.items() if varlen.takes(x, x, x, layout)) == widest


@pytest.mark.slow_when_simulated
@pytest.mark.parametrize("is_packed", [False, True])
def test_a_torch_without_flash_attention_gets_no_grouped_keys_and_no_warning(gpu, monkeypatch, is_packed):
    """As on Windows, where grouped keys would send an older sdpa to the kernel that stores every score."""
    grouped, sdpa = [], torch.nn.functional.scaled_dot_product_attention

    def noting(query, key, *given, **options):
        grouped.append(query.shape[1] != key.shape[1])
        return sdpa(query, key, *given, **options)

    model = fuse(tiny_llama(hidden_size=32, num_attention_heads=4, num_key_value_heads=2, max_position_embeddings=384))
    batch = next(iter(FastFeed(DOCUMENTS, 2, seq_len=384, pack=is_packed, device=gpu)))
    with monkeypatch.context() as patch, counting(patch) as calls, no_warnings():
        patch.setattr(torch.backends.cuda, "is_flash_attention_available", lambda: False)
        patch.setattr("fastfeed.models.attention.function.EFFICIENT_KERNEL_TAKES_GROUPS", False)
        patch.setattr(torch.nn.functional, "scaled_dot_product_attention", noting)
        model.to(gpu, torch.bfloat16)(**batch)
    assert grouped[-2:] == [False, False] and not calls


def test_a_compiler_is_told_that_each_gradient_is_dense_and_like_its_operand():
    """A compiled step skips this function whenever the compiler's cache has it already."""
    operands = torch.empty(9, 8, 16, dtype=torch.bfloat16, device="meta").split([4, 2, 2], 1)
    gradients = torch.ops.fastfeed.varlen_attention_backward(operands[0], [*operands, *operands], 0.0, None, None)
    expected = [((9, heads, 16), torch.bfloat16, True) for heads in (4, 2, 2)]
    assert [(each.shape, each.dtype, each.is_contiguous()) for each in gradients] == expected
