"""Merged matmuls and gradients that are added inside them, against the unmodified model."""

import copy
import functools
import gc
import weakref

import peft
import pytest
import torch
from accelerate.utils import clean_state_dict_for_safetensors
from safetensors.torch import load_file, save_model
from torch.utils.checkpoint import CheckpointPolicy, create_selective_checkpoint_contexts
from transformers import AutoModelForCausalLM

from fastfeed import fuse, unfuse
from fastfeed.models.layers import linear, recognition
from fastfeed.models.linear import merged
from fastfeed.models.ops import norm
from tests.support import toys
from tests.support.layer_steps import pair, step, toy
from tests.support.oracles import error, gap, gradients, swapped_layers_on_the_cpu, tiny_gpt2, tiny_llama

pytestmark = pytest.mark.model


@pytest.fixture
def references():
    with swapped_layers_on_the_cpu():
        yield


class Ops(torch.utils._python_dispatch.TorchDispatchMode):
    """Lists the ops that write a tensor of at least two dimensions."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if not func.is_view and getattr(result, "ndim", 0) > 1:
            self.names.append(func.overloadpacket.__name__.rstrip("_"))
        return result


def attention(model):
    return model.model.layers[0].self_attn


def qkv(model):
    return [getattr(attention(model), f"{name}_proj").weight for name in "qkv"]


def loss_of(model):
    return model(**toys.inputs(model, device=model.device)).loss


def ops_of_a_layer(model, device):
    """In forward and backward of the first layer, after one such step that left its gradients."""
    x = torch.randn(2, 5, model.config.hidden_size).to(device).requires_grad_()
    angles = model.model.rotary_emb(x, torch.arange(5, device=device)[None])
    found = []
    for _ in range(2):
        x.grad = None
        with Ops() as ops:
            model.model.layers[0](x, position_embeddings=angles).backward(x.detach())
        found.append(ops.names)
    return found


@pytest.mark.parametrize("name", ["LlamaForCausalLM", "Qwen3ForCausalLM"])
def test_a_layer_takes_four_matmuls_forward_and_eight_back_and_accumulates_inside_them(gpu, name):
    model = fuse(toy(name, depth=1)).to(gpu)
    step(model)
    model.zero_grad()
    first, second = ops_of_a_layer(model, gpu)
    assert (first.count("mm"), first.count("addmm"), first.count("cat")) == (12, 0, 0)
    assert (second.count("mm"), second.count("addmm"), second.count("add")) == (8, 4, first.count("add"))


def test_the_weights_stay_the_same_parameters_and_every_way_to_save_them_keeps_all(gpu, tmp_path):
    original = tiny_llama()
    model = copy.deepcopy(original).to(gpu)
    before = list(model.parameters())
    fuse(model)
    assert merged.buffer_of(qkv(model)) is not None
    assert all(a is b and a.is_contiguous() for a, b in zip(model.parameters(), before, strict=True))
    assert clean_state_dict_for_safetensors(model.state_dict()).keys() == original.state_dict().keys()
    model.save_pretrained(tmp_path)
    save_model(model, tmp_path / "direct")
    torch.save(qkv(model)[1], tmp_path / "one")
    for saved in (AutoModelForCausalLM.from_pretrained(tmp_path).state_dict(), load_file(tmp_path / "direct")):
        assert all(torch.equal(saved[name], weight) for name, weight in original.state_dict().items())
    assert torch.load(tmp_path / "one").untyped_storage().nbytes() == qkv(model)[1].nbytes


def test_the_buffer_is_freed_when_the_model_moves_and_is_made_again_when_it_returns(gpu):
    model = fuse(tiny_llama()).to(gpu)
    buffer = weakref.ref(merged.buffer_of(qkv(model)))
    model.cpu()
    gc.collect()
    assert buffer() is None and merged.buffer_of(qkv(model)) is None
    assert merged.buffer_of(qkv(model.to(gpu))) is not None
    assert merged.buffer_of(qkv(copy.deepcopy(model))) is not None
    assert all(weight.untyped_storage().resizable() for weight in qkv(unfuse(model)))


def test_a_weight_that_another_tensor_shares_is_not_moved_away_from_it(references):
    model = tiny_llama()
    kept = model.state_dict()["model.layers.0.self_attn.k_proj.weight"]
    fuse(model)
    kept.zero_()
    assert not qkv(model)[1].any() and merged.buffer_of(qkv(model)) is None


class Own(torch.nn.Parameter):
    """Such as a quantized or sharded tensor, which only its own ops can read."""


def replace(layer):
    layer.weight = torch.nn.Parameter(2 * layer.weight.detach())


def swap_data(first, second):
    first.data, second.data = second.data, first.data


EDITS = {
    "replace": lambda model: replace(attention(model).k_proj),
    "replace the first": lambda model: replace(attention(model).q_proj),
    "new data": lambda model: setattr(qkv(model)[2], "data", qkv(model)[2].data + 1),
    "edit in place": lambda model: qkv(model)[1].data.mul_(2),
    "swap two": lambda model: swap_data(*qkv(model)[1:]),
    "tie two": lambda model: setattr(attention(model).v_proj, "weight", qkv(model)[1]),
    "load": lambda model: model.load_state_dict({name: 2 * each for name, each in model.state_dict().items()}),
    "freeze one": lambda model: qkv(model)[1].requires_grad_(False),
    "freeze all three": lambda model: [each.requires_grad_(False) for each in qkv(model)],
    "drop a bias": lambda model: setattr(attention(model).k_proj, "bias", None),
    "a bias of another class": lambda model: setattr(
        attention(model).k_proj, "bias", Own(torch.ones(len(qkv(model)[1])))
    ),
    "hook a layer": lambda model: attention(model).v_proj.register_forward_hook(lambda *call: call[-1] * 2),
    "hook a weight": lambda model: qkv(model)[1].register_hook(lambda gradient: gradient * 2),
    "parametrize": lambda model: torch.nn.utils.parametrizations.weight_norm(attention(model).q_proj),
}


@pytest.mark.parametrize("edit", EDITS)
def test_a_change_of_one_weight_takes_effect_with_accumulation(references, edit):
    models = pair(tiny_llama(attention_bias=True, num_hidden_layers=1))
    for model in models:
        EDITS[edit](model)
        for _ in range(2):
            loss_of(model).backward()
    assert error(*map(gradients, models)) < 1e-5
    assert len({tuple(weight.grad is None for weight in model.parameters()) for model in models}) == 1


def with_torchs_grad(model):
    return torch.autograd.grad(loss_of(model), qkv(model))


def for_some_inputs(model):
    loss_of(model).backward(inputs=[qkv(model)[1]])
    return []


def with_a_hook_after_accumulation(model):
    seen = []
    qkv(model)[0].register_post_accumulate_grad_hook(lambda weight: seen.append(weight.grad.clone()))
    loss_of(model).backward()
    return seen


def with_a_hook_on_the_node(model):
    """As DDP has."""
    seen, weight = [], qkv(model)[0]
    node = torch.autograd.graph.get_gradient_edge(weight).node
    node.register_hook(lambda *_: seen.append(weight.grad.clone()))
    loss_of(model).backward()
    return seen


def with_a_hook_before_the_node(model):
    node = torch.autograd.graph.get_gradient_edge(qkv(model)[0]).node
    node.register_prehook(lambda given: (2 * given[0],))
    loss_of(model).backward()
    return []


def into_gradients_that_lie_apart(model):
    for weight in model.parameters():
        weight.grad = weight.grad.clone()
    qkv(model)[2].grad = None
    loss_of(model).backward()
    return []


@pytest.mark.parametrize(
    "again",
    [
        with_torchs_grad,
        for_some_inputs,
        with_a_hook_after_accumulation,
        with_a_hook_on_the_node,
        with_a_hook_before_the_node,
        into_gradients_that_lie_apart,
    ],
)
def test_a_second_backward_changes_only_the_gradients_that_autograd_would(references, again):
    results = []
    for model in pair(tiny_llama(num_hidden_layers=1)):
        loss_of(model).backward()
        results.append([*again(model), gradients(model)])
    assert gap(*results) < 1e-5


@pytest.mark.parametrize("build", [tiny_llama, tiny_gpt2])
@pytest.mark.slow_when_simulated
def test_bf16_weights_accumulate_in_fp32_if_their_gradients_are_kept_so(gpu, build):
    model = fuse(build(num_hidden_layers=1).bfloat16(), graphs=False).to(gpu)
    weights = [weight for name, weight in model.named_parameters() if weight.ndim == 2 and ".0." in name]
    for weight in weights:
        weight.grad_dtype = torch.float32
    loss_of(model).backward()
    once = [weight.grad.clone() for weight in weights]
    (loss_of(model) / 1024).backward()  # which bf16 would round away
    assert gap([1024 * (weight.grad - first) for weight, first in zip(weights, once, strict=True)], once) < 1e-3
    assert all(not torch.equal(first, first.bfloat16().float()) for first in once)


def test_a_weight_that_is_stepped_before_backward_is_refused_as_by_torch(references):
    model = fuse(tiny_llama())
    loss = loss_of(model)
    with torch.no_grad():
        qkv(model)[1].add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_an_output_that_is_not_used_leaves_its_weight_without_a_gradient(references):
    layer = attention(fuse(tiny_llama()))
    x = torch.randn(2, 3, 16, requires_grad=True)
    linear.project_together(x, layer.q_proj, layer.k_proj, layer.v_proj)[1].sum().backward()
    assert layer.q_proj.weight.grad is None and error(x.grad[0, 0], layer.k_proj.weight.sum(0)) < 1e-6


@pytest.mark.parametrize("name", ["GPT2LMHeadModel", "Qwen3ForCausalLM"])
def test_a_second_derivative_is_the_unmodified_models(references, name):
    def penalty(model, **more):
        weights = list(model.parameters())
        logits = model(toys.inputs(model)["input_ids"], **more).logits
        first = torch.autograd.grad(logits.sin().sum(), weights, create_graph=True)
        return torch.autograd.grad(sum(each.square().sum() for each in first), weights)

    original = toy(name, depth=1)
    original.set_attn_implementation("eager")
    assert gap(penalty(fuse(copy.deepcopy(original)), skip_logits=False), penalty(original)) < 1e-3


@pytest.mark.parametrize("hooked", ["q_norm", "k_proj"])
@pytest.mark.parametrize("name", ["Qwen3ForCausalLM", "Gemma3ForCausalLM"])
def test_a_hook_on_a_heads_norm_sees_what_it_would_in_the_unmodified_model(references, name, hooked):
    def note(_, inputs, output):
        seen.append(inputs[0])
        return output.flip(-1)

    seen, models = [], pair(toy(name, depth=1))
    for model in models:
        getattr(attention(model), hooked).register_forward_hook(note)
    assert gap(*map(step, models)) < 1e-5 and error(*seen) < 1e-5 and seen[0].shape == seen[1].shape


def test_offloaded_activations_give_the_same_gradients(references):
    model, original = pair(toy("Qwen3ForCausalLM", depth=1))
    with torch.autograd.graph.saved_tensors_hooks(
        lambda x: x.clone(memory_format=torch.contiguous_format), lambda x: x
    ):
        actual = step(model)
    assert gap(actual, step(original)) < 1e-5


def matmuls_of_a_step(model):
    with Ops() as ops:
        result = step(model)
    return result, ops.names.count("mm") + ops.names.count("addmm")


def test_a_checkpoint_does_not_repeat_a_blocks_last_matmul(references):
    model, original = pair(tiny_llama(num_hidden_layers=1))
    _, once = matmuls_of_a_step(model)
    model.gradient_checkpointing_enable()
    result, with_repeats = matmuls_of_a_step(model)
    assert with_repeats - once == 3 and gap(result, step(original)) < 1e-5


def checkpoint_selectively(model, policy):
    contexts = functools.partial(create_selective_checkpoint_contexts, policy)
    model.gradient_checkpointing_enable({"use_reentrant": False, "context_fn": contexts})


def test_a_selective_checkpoint_keeps_the_matmuls_that_it_asks_for(references):
    def policy(_, op, *args, **kwargs):
        return (
            CheckpointPolicy.MUST_SAVE if op.overloadpacket is torch.ops.aten.mm else CheckpointPolicy.PREFER_RECOMPUTE
        )

    model, original = pair(tiny_llama(num_hidden_layers=1))
    for each in (model, original):
        checkpoint_selectively(each, policy)
    (result, ours), (expected, theirs) = map(matmuls_of_a_step, (model, original))
    assert ours <= theirs and gap(result, expected) < 1e-5


def test_a_checkpoint_that_keeps_every_op_takes_adapters_and_the_first_use_of_a_kernel(gpu, monkeypatch):
    adapters = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    model, original = pair(peft.get_peft_model(tiny_llama(num_hidden_layers=1), adapters).train(), gpu)
    checkpoint_selectively(model, lambda *_, **__: CheckpointPolicy.MUST_SAVE)
    monkeypatch.setattr(norm.FORWARD, "verdicts", {})
    model.get_base_model().model.layers[0].input_layernorm.setting = object()  # so that it is probed again
    recognition._probe_rotation.cache_clear()
    assert gap(step(model), step(original)) < 1e-5
