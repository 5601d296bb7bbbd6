"""A fused model's layers on a card, against the stock model on the same card."""

import contextlib
import copy
import functools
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
from tests.support.oracles import error, gap, no_waits, swapped_layers_on_the_cpu, tiny_gpt2, tiny_llama

pytestmark = pytest.mark.model

OPS = {"norm": norm.FORWARD, "gate": gate.FORWARD, "rotary": rotary.ROTARY}
# The calls of each op in two layers' forward. Between them, these have every kind of swap.
FAMILIES = {
    "GPT2LMHeadModel": {"norm": 6, "gate": 2},
    "LlamaForCausalLM": {"norm": 5, "gate": 2, "rotary": 2},
    "Qwen3ForCausalLM": {"norm": 9, "gate": 2, "rotary": 2},
    "Gemma2ForCausalLM": {"norm": 9, "gate": 2, "rotary": 2},
    "Phi3ForCausalLM": {"norm": 5, "gate": 2, "rotary": 2},
    "CohereForCausalLM": {"norm": 3, "gate": 2},  # its rotation pairs neighbours
}
CASES = [name if at < 2 else pytest.param(name, marks=pytest.mark.slow) for at, name in enumerate(FAMILIES)]


def toy(name, **options):
    """No norm's weight is 1 or 0, so that a lost one shows."""
    model = toys.toy(name, pad_token_id=None, **options)
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter.detach().add_(0.2 * torch.randn_like(parameter))
    return model


def pair(model, device="cpu"):
    return fuse(copy.deepcopy(model)).to(device), model.to(device)


def step(model, dtype=None, **more):
    with torch.autocast(model.device.type, dtype or torch.bfloat16, enabled=bool(dtype)):
        torch.manual_seed(0)
        loss = model(**toys.inputs(model, device=model.device), **more).loss
    model.zero_grad()
    loss.backward()
    return loss, torch.cat([each.grad.flatten() for each in model.parameters() if each.grad is not None])


@pytest.fixture
def calls(monkeypatch):
    """Of each op's forward, by name."""
    counts = {}

    def counting(name, run):
        def counted(*arguments):
            if arguments[-1] is not True:  # the rotation's gradient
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
def test_a_family_matches_stock_in_fp32_with_its_kernels_and_no_wait(gpu, name, calls):
    model, stock = pair(toy(name), gpu)
    assert gap(step(model), step(stock)) < 1e-5 and calls == FAMILIES[name]
    inputs = toys.inputs(model, device=gpu)
    with no_waits():
        model(**inputs).loss.backward()


@pytest.mark.parametrize("weights", [torch.float32, pytest.param(torch.bfloat16, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", CASES[:4])
@pytest.mark.slow
def test_in_16_bits_it_is_as_near_the_exact_gradient_as_stock(gpu, name, weights, calls):
    model, stock = pair(toy(name).to(weights), gpu)
    exact = step(toy(name).to(weights).double())
    dtype = torch.bfloat16 if weights == torch.float32 else None
    assert gap(step(model, dtype), exact) < 1.25 * gap(step(stock, dtype), exact) < 0.05 and calls == FAMILIES[name]


@pytest.mark.slow
@pytest.mark.parametrize("name", list(FAMILIES)[:4])
def test_a_hundred_steps_on_real_text_follow_the_stock_loss_curve(gpu, name, calls):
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
    fused, stock = curves
    assert stock[-10:].mean() < 0.7 * stock[0] and (fused - stock).abs().max() < 1e-3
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


def hooks_come_and_go(model):
    """The first loss has no hook, the second has one that is gone by backward, and then transformers adds its own."""
    inputs = toys.inputs(model)
    torch.manual_seed(0)
    loss = model(**inputs).loss
    with model.transformer.h[0].mlp.register_forward_hook(lambda *_: None):
        loss = loss + model(**inputs).loss
    with torch.no_grad():
        model(**inputs, output_hidden_states=True)
    loss.backward()
    return torch.cat([each.grad.flatten() for each in model.parameters()])


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_repeats_each_forward_as_it_was_whatever_hooks_came_since(references, reentrant):
    model, plain = (fuse(copy.deepcopy(each)) for each in [tiny_gpt2(resid_pdrop=0.3)] * 2)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert error(hooks_come_and_go(model), hooks_come_and_go(plain)) < 1e-6


def test_with_offloaded_checkpoints_that_is_an_error_only_if_hooks_changed(references):
    model = fuse(tiny_gpt2(resid_pdrop=0.3))
    plain = step(model)
    model.gradient_checkpointing_enable({"use_reentrant": True})
    kept = []  # so that no copy takes an earlier input's address
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x) or x.clone(), lambda x: x):
        assert gap(step(model), plain) < 1e-6
        with pytest.raises(RuntimeError, match="add the hooks before both"):
            hooks_come_and_go(model)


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


@pytest.mark.parametrize("make", [tiny_gpt2, tiny_llama])
def test_a_hook_on_any_module_sees_what_it_would_have_and_takes_effect(references, make):
    model, stock = pair(make(**{"n_layer" if make is tiny_gpt2 else "num_hidden_layers": 1}))
    names = [name for name, _ in stock.named_modules() if ".0" in name]
    for name in names:
        seen = [], []

        def hook(record, _, args, kwargs, output):
            first = output[0] if isinstance(output, tuple) else output
            record += [*args[:1], kwargs.get("hidden_states", first), first]
            return (2 * first, *output[1:]) if isinstance(output, tuple) else 2 * first

        with contextlib.ExitStack() as hooks:
            for each, record in zip((model, stock), seen, strict=True):
                listener = lambda *given, record=record: hook(record, *given)  # noqa: E731
                hooks.enter_context(each.get_submodule(name).register_forward_hook(listener, with_kwargs=True))
            assert gap(step(model), step(stock)) < 1e-5, name
            assert not seen[1] or gap(*seen) < 1e-5, name
            if make is tiny_llama:  # a CPU's autocast leaves LayerNorm in 16 bits, and a card's does not
                step(model, torch.bfloat16), step(stock, torch.bfloat16)
                assert "o_proj" in name or [x.dtype for x in seen[0]] == [x.dtype for x in seen[1]], name


def test_hidden_states_and_cross_attention_are_the_stock_ones(references):
    model, stock = pair(tiny_gpt2(add_cross_attention=True))
    more = {"encoder_hidden_states": torch.randn(2, 5, 16)}
    assert gap(step(model, **more), step(stock, **more)) < 1e-5
    states = [each(**toys.inputs(stock), output_hidden_states=True).hidden_states for each in (model, stock)]
    assert gap(*states) < 1e-5


def clipped(self, x):
    return self.weight * x.clamp(-1, 1)


def doubled(kind, patch):
    before = kind.forward
    patch.setattr(kind, "forward", functools.wraps(before)(lambda self, x: before(self, x) * 2))


CHANGES = {
    "a norm's class": lambda model, patch: patch.setattr(modeling_llama.LlamaRMSNorm, "forward", clipped),
    "a norm": lambda model, patch: setattr(
        norm := model.model.layers[0].input_layernorm, "forward", clipped.__get__(norm)
    ),
    "its eps": lambda model, patch: setattr(model.model.layers[0].input_layernorm, "variance_epsilon", 1.0),
    "the rotation": lambda model, patch: patch.setattr(modeling_llama, "apply_rotary_pos_emb", lambda q, k, *_: (q, k)),
    "its helper": lambda model, patch: patch.setattr(modeling_llama, "rotate_half", lambda x: x.flip(-1)),
    "a norm's class as it is now": lambda model, patch: doubled(type(model.model.layers[0].input_layernorm), patch),
    "an activation": lambda model, patch: setattr(model.model.layers[0].mlp, "act_fn", torch.nn.GELU()),
    "an MLP's class": lambda model, patch: patch.setattr(modeling_llama.LlamaMLP, "forward", lambda self, x: x.sin()),
    "an MLP": lambda model, patch: setattr(model.model.layers[0], "mlp", torch.nn.Tanh()),
}


@pytest.mark.parametrize("change", CHANGES)
def test_what_is_changed_after_fuse_takes_effect(references, monkeypatch, change):
    model, stock = pair(tiny_llama())
    before = step(model)
    results = []
    for each in (model, stock):
        with monkeypatch.context() as patch:
            CHANGES[change](each, patch)
            results.append(step(each))
    assert gap(*results) < 1e-5 and error(results[0][0], before[0]) > 1e-4


def test_a_norms_own_helper_is_followed_when_it_is_patched(references):
    model, stock = pair(toy("Gemma2ForCausalLM"))
    step(model)
    for each in (model, stock):
        each.model.layers[0].input_layernorm._norm = torch.tanh
    assert gap(step(model), step(stock)) < 1e-5


def test_a_rotation_that_use_kernels_has_replaced_takes_effect(references):
    model, stock = pair(tiny_llama())
    if not hasattr(model.model.layers[0].self_attn, "_kernel_funcs"):
        pytest.skip("this transformers keeps no function for each layer")
    before = step(model)
    for each in (model, stock):
        (function,) = each.model.layers[0].self_attn._kernel_funcs.values()
        function.forward = (lambda self, q, k, cos, sin: (9 * q, -9 * k)).__get__(function)
    after = step(model)
    assert gap(after, step(stock)) < 1e-5 and gap(after, before) > 1e-3
    assert "1 rotary embeddings" in repr(model)


def test_a_first_call_under_inference_mode_costs_no_kernel_later(references):
    model, _ = pair(tiny_llama(hidden_size=40, head_dim=10, hidden_act="gelu_pytorch_tanh", rms_norm_eps=3e-6))
    recognition._rotates.cache_clear()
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


def test_gelu_new_keeps_its_hooks_and_follows_a_patch(monkeypatch):
    stock = tiny_gpt2()
    stock.transformer.h[0].mlp.act.register_forward_hook(lambda _, __, output: output * 0)
    model = fuse(copy.deepcopy(stock))
    assert gap(step(model), step(stock)) < 1e-5
    monkeypatch.setattr(type(stock.transformer.h[1].mlp.act), "forward", lambda self, x: x.sin())
    assert gap(step(model), step(stock)) < 1e-5 and gap(step(unfuse(model)), step(stock)) == 0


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
    assert {"silu", "swish", "gelu_new", "gelu_pytorch_tanh"} <= known
    assert not known & {"gelu", "gelu_10", "quick_gelu", "relu", "mish"}
    assert [recognition.norm_kind(kind(8)).offset for kind in (modeling_llama.LlamaRMSNorm, GemmaRMSNorm)] == [0, 1]
    assert not any(map(recognition.norm_kind, (OlmoLayerNorm(8), torch.nn.GroupNorm(2, 8), torch.nn.PReLU(8))))


@pytest.mark.parametrize("make", [tiny_gpt2, tiny_llama])
def test_a_swap_is_on_this_model_alone_survives_a_pickle_and_is_undone(references, make, calls):
    model, stock = pair(make())
    expected = step(stock)
    assert not calls and list(model.state_dict()) == list(stock.state_dict())
    assert gap(step(pickle.loads(pickle.dumps(model))), expected) < 1e-5 and calls
    signatures = [[inspect.signature(each.forward) for each in one.modules()][1:] for one in (model, stock)]
    assert make is tiny_gpt2 or signatures[0] == signatures[1]
    assert list(map(type, unfuse(model).modules())) == list(map(type, stock.modules()))


def test_validation_and_the_switch_leave_the_layers_stock(gpu, calls, monkeypatch):
    model = fuse(tiny_llama()).to(gpu)
    with torch.no_grad():
        model.eval()(**toys.inputs(model, device=gpu))
    monkeypatch.setenv("FASTFEED_BACKEND", "torch")
    step(model.train())
    assert not calls


@pytest.mark.slow
@pytest.mark.parametrize("make", [tiny_gpt2, tiny_llama])
def test_a_compiler_gets_the_stock_layers_in_one_graph(references, make, calls):
    model, stock = pair(make())
    inputs = toys.inputs(stock)
    actual = census.step(torch.compile(model, fullgraph=True, backend="aot_eager"), inputs)
    assert gap(actual, census.step(stock, inputs)) < 1e-5 and not calls


@pytest.mark.slow
@pytest.mark.parametrize("first", ["fuse", "peft"])
def test_lora_on_every_projection_matches_stock(references, first, calls):
    from peft import LoraConfig, get_peft_model

    def adapted(model):
        torch.manual_seed(1)
        return get_peft_model(model, LoraConfig(target_modules="all-linear", init_lora_weights=False))

    stock = tiny_llama()
    model = adapted(fuse(copy.deepcopy(stock))) if first == "fuse" else fuse(adapted(copy.deepcopy(stock)))
    assert gap(step(model), step(adapted(stock))) < 1e-5 and calls == FAMILIES["LlamaForCausalLM"]


def test_a_loss_that_liger_bound_to_the_model_is_set_aside_until_unfuse():
    scope = {"__name__": "liger_kernel.transformers.model.llama"}
    exec("def lce_forward(self, **_): return 'theirs'", scope)
    model, stock = tiny_llama(), tiny_llama()
    stock.load_state_dict(model.state_dict())
    model.forward = scope["lce_forward"].__get__(model)
    with pytest.warns(UserWarning, match="takes the place of Liger's"):
        fuse(model)
    assert gap(step(model), step(stock)) < 1e-5 and unfuse(model)() == "theirs"


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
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


def test_a_step_that_dynamo_traces_by_itself_calls_the_stock_layer(references, calls, monkeypatch):
    """As after a graph break inside a layer."""
    layer, x = toy("LlamaForCausalLM").model.norm, torch.randn(2, 3, 1)
    x = x * torch.randn_like(layer.weight)
    steps.enter(layer, x)
    assert calls == {"norm": 1}
    monkeypatch.setattr(torch.compiler, "is_dynamo_compiling", lambda: True)
    assert torch.equal(steps.enter(layer, x)[1], layer(x)) and calls == {"norm": 1}
