"""Whatever is hooked, patched, replaced or frozen after `fuse` takes effect, also under gradient checkpointing."""

import contextlib
import copy
import functools

import pytest
import torch
from transformers.models.llama import modeling_llama

from fastfeed import fuse, unfuse
from tests.support import toys
from tests.support.layer_steps import pair, step, toy
from tests.support.oracles import error, gap, swapped_layers_on_the_cpu, tiny_gpt2, tiny_llama

pytestmark = pytest.mark.model


@pytest.fixture
def references():
    with swapped_layers_on_the_cpu():
        yield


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


@pytest.mark.parametrize("make", [tiny_gpt2, tiny_llama])
def test_a_hook_on_any_module_sees_what_it_would_have_and_takes_effect(references, make):
    model, original = pair(make(**{"n_layer" if make is tiny_gpt2 else "num_hidden_layers": 1}))
    names = [name for name, _ in original.named_modules() if ".0" in name]
    for name in names:
        seen = [], []

        def hook(record, _, args, kwargs, output):
            first = output[0] if isinstance(output, tuple) else output
            record += [*args[:1], kwargs.get("hidden_states", first), first]
            return (2 * first, *output[1:]) if isinstance(output, tuple) else 2 * first

        with contextlib.ExitStack() as hooks:
            for each, record in zip((model, original), seen, strict=True):
                listener = lambda *given, record=record: hook(record, *given)  # noqa: E731
                hooks.enter_context(each.get_submodule(name).register_forward_hook(listener, with_kwargs=True))
            assert gap(step(model), step(original)) < 1e-5, name
            assert not seen[1] or gap(*seen) < 1e-5, name
            if make is tiny_llama:  # a CPU's autocast leaves LayerNorm in 16 bits, and a GPU's does not
                step(model, torch.bfloat16), step(original, torch.bfloat16)
                assert "o_proj" in name or [x.dtype for x in seen[0]] == [x.dtype for x in seen[1]], name


def test_a_hook_that_another_hook_adds_within_the_layer_takes_effect_at_once(references):
    models = pair(tiny_llama())
    step(models[0])
    for model in models:
        block = model.model.layers[0]

        def hook_the_next_norm(*_, norm=block.post_attention_layernorm):
            norm.register_forward_hook(lambda *call: call[-1] * 2)

        block.self_attn.register_forward_hook(hook_the_next_norm)
    assert gap(*map(step, models)) < 1e-5


def test_weights_that_are_replaced_or_frozen_after_a_step_are_the_ones_used(references):
    models = pair(tiny_gpt2())
    step(models[0])
    for model in models:
        block = model.transformer.h[0]
        block.ln_2.weight = torch.nn.Parameter(torch.linspace(0, 2, 16))
        block.mlp.c_proj.bias = torch.nn.Parameter(torch.linspace(-1, 1, 16))
        block.ln_1.requires_grad_(False)
        block.mlp.c_fc.bias.requires_grad_(False)
    assert gap(*map(step, models)) < 1e-5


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
    "a wrapped norm": lambda model, patch: setattr(
        block := model.model.layers[0], "input_layernorm", torch.nn.Sequential(block.input_layernorm, torch.nn.Tanh())
    ),
    "an MLP": lambda model, patch: setattr(model.model.layers[0], "mlp", torch.nn.Tanh()),
}


@pytest.mark.parametrize("change", CHANGES)
def test_what_is_changed_after_fuse_takes_effect(references, monkeypatch, change):
    model, original = pair(tiny_llama())
    before = step(model)
    results = []
    for each in (model, original):
        with monkeypatch.context() as patch:
            CHANGES[change](each, patch)
            results.append(step(each))
    assert gap(*results) < 1e-5 and error(results[0][0], before[0]) > 1e-4


def test_a_norms_own_helper_is_followed_when_it_is_patched(references):
    model, original = pair(toy("Gemma2ForCausalLM"))
    step(model)
    for each in (model, original):
        each.model.layers[0].input_layernorm._norm = torch.tanh
    assert gap(step(model), step(original)) < 1e-5


def test_a_rotation_that_use_kernels_has_replaced_takes_effect(references):
    model, original = pair(tiny_llama())
    if not hasattr(model.model.layers[0].self_attn, "_kernel_funcs"):
        pytest.skip("this transformers keeps no function for each layer")
    before = step(model)
    for each in (model, original):
        (function,) = each.model.layers[0].self_attn._kernel_funcs.values()
        function.forward = (lambda self, q, k, cos, sin: (9 * q, -9 * k)).__get__(function)
    after = step(model)
    assert gap(after, step(original)) < 1e-5 and gap(after, before) > 1e-3
    assert "1 rotary embeddings" in repr(model)


def test_gelu_new_keeps_its_hooks_and_follows_a_patch(monkeypatch):
    original = tiny_gpt2()
    original.transformer.h[0].mlp.act.register_forward_hook(lambda _, __, output: output * 0)
    model = fuse(copy.deepcopy(original))
    assert gap(step(model), step(original)) < 1e-5
    monkeypatch.setattr(type(original.transformer.h[1].mlp.act), "forward", lambda self, x: x.sin())
    assert gap(step(model), step(original)) < 1e-5 and gap(step(unfuse(model)), step(original)) == 0
