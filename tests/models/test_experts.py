"""A mixture's experts run as grouped matmuls around our kernels, and give the unmodified model's result."""

import copy
import functools
import re

import pytest
import torch
import torch.nn.functional as F
from transformers.integrations import moe

from fastfeed import fuse
from fastfeed.backends.operands import Activation
from fastfeed.models import layers
from fastfeed.models.ops import experts
from tests.support import census, layer_checks, toys
from tests.support.graph_runs import padded, same_as_eager, train
from tests.support.oracles import error, gap, no_waits

pytestmark = [pytest.mark.model, pytest.mark.filterwarnings("ignore::FutureWarning")]

IN_BF16 = 2e-2


@pytest.fixture
def hopper(gpu):
    if torch.cuda.get_device_capability(gpu)[0] not in experts.GENERATIONS:
        pytest.skip("needs sm_90")
    return gpu


def mixture(name="Qwen3Moe", **settings):
    """Each token takes every expert, so that no rounding changes a choice."""
    settings = {"depth": 1, "num_experts_per_tok": 4, "router_aux_loss_coef": 1.0, "use_cache": False} | settings
    return toys.toy(f"{name}ForCausalLM", **settings).train()


def grouped_layers(model):
    return sum(map(int, re.findall(r"latest training call, .*?(\d+) layers of experts", repr(model))))


def routed(count, width, inner):
    """The choices, and then the tokens, weights and matrices. Experts 0, 3 and 6 get no token, and 7 is elsewhere."""
    chosen = torch.tensor([1, 2, 4, 5, 7])[torch.rand(count, 5).argsort(1)[:, :3]]
    matrices = torch.randn(7, 2 * inner, width) / width**0.5, torch.randn(7, width, inner)
    return chosen, [each.bfloat16() for each in (torch.randn(count, width), torch.rand(count, 3), *matrices)]


def one_by_one(chosen, x, weights, gate_up, down):
    gates, ups = torch.einsum("td,eid->tei", x, gate_up).chunk(2, -1)
    shares = (F.one_hot(chosen, 8)[..., :7] * weights[..., None]).sum(1)
    return [torch.einsum("te,tei,edi->td", shares, F.silu(gates) * ups, down)]


@pytest.mark.parametrize(
    ("shape", "dtype", "twice"),
    [((13, 40, 24), torch.bfloat16, False), ((1, 16, 8), torch.float32, False), ((9, 40, 24), torch.bfloat16, True)],
)
def test_the_op_has_the_values_and_gradients_of_each_expert_by_itself(device, shape, dtype, twice):
    chosen, inputs = routed(*shape)
    on_device = chosen.to(device)
    given = [each.to(device, dtype) for each in inputs]
    actual = layer_checks.results(
        lambda x, *rest: [experts.experts(Activation.SILU, x, on_device, *rest)], given, twice
    )
    expected = layer_checks.results(functools.partial(one_by_one, chosen), [each.double() for each in inputs], twice)
    assert gap(actual, expected) < IN_BF16 and {each.dtype for each in actual} == {dtype}
    assert not any(gradient[[0, 3, 6]].any() for gradient in actual[-2:])


@pytest.mark.gpu
def test_wide_rows_are_right_and_come_out_the_same_each_time():
    chosen, inputs = routed(2000, 2064, 776)

    def ours(x, *rest):
        return [experts.experts(Activation.SILU, x, chosen.cuda(), *rest)]

    first, second = (layer_checks.results(ours, [each.cuda() for each in inputs]) for _ in range(2))
    expected = layer_checks.results(
        functools.partial(one_by_one, chosen.cuda()), [each.cuda().float() for each in inputs]
    )
    assert gap(first, expected) < IN_BF16 and all(map(torch.equal, first, second))


@pytest.mark.parametrize(
    ("name", "dtype", "checkpoints"),
    [
        ("Qwen3Moe", torch.float32, False),
        pytest.param("Mixtral", torch.bfloat16, True, marks=pytest.mark.slow_when_simulated),
        pytest.param("Qwen2Moe", torch.bfloat16, False, marks=pytest.mark.slow_when_simulated),
    ],
)
def test_a_mixture_has_the_unmodified_gradients_with_no_sync(hopper, name, dtype, checkpoints):
    stock = mixture(name).to(dtype).float()
    model, batch = fuse(copy.deepcopy(stock).to(hopper, dtype), graphs=False), padded(2, 8, "right", hopper)
    if checkpoints:
        model.gradient_checkpointing_enable()
    with no_waits():
        with torch.autocast("cuda", torch.bfloat16, enabled=dtype == torch.float32):
            loss = model(**batch).loss
        loss.backward()
    expected = stock(**padded(2, 8, "right")).loss
    expected.backward()
    assert error(loss, expected) < IN_BF16 and grouped_layers(model) == 1
    assert gap(*([weight.grad for weight in each.parameters()] for each in (model, stock))) < 3 * IN_BF16
    assert model.config._experts_implementation == stock.config._experts_implementation


def with_lora(model):
    peft = pytest.importorskip("peft")
    stacks = ["experts.gate_up_proj", "experts.down_proj"]
    adapters = peft.LoraConfig(r=2, target_modules=["q_proj"], target_parameters=stacks, init_lora_weights=False)
    return peft.get_peft_model(model, adapters)


@pytest.mark.slow_when_simulated
@pytest.mark.filterwarnings("ignore:.*Unsupported layer type")
def test_adapters_on_the_experts_get_their_gradients(hopper):
    stock = with_lora(mixture().bfloat16())
    model = fuse(copy.deepcopy(stock).to(hopper), graphs=False)
    actual = census.step(model, padded(2, 8, "right", hopper))
    assert gap(actual, census.step(stock.float(), padded(2, 8, "right"))) < 3 * IN_BF16
    assert grouped_layers(model) == 1


@pytest.mark.slow_when_simulated
@pytest.mark.filterwarnings("ignore:.*Unsupported layer type")
@pytest.mark.parametrize("has_adapters", [False, True])
def test_grouped_experts_are_replayed_with_their_routers_loss(hopper, has_adapters):
    start = with_lora(mixture().bfloat16()) if has_adapters else mixture(num_experts_per_tok=2)
    batches = [padded(*shape, "right", hopper) for shape in [(3, 12)] * 4 + [(3, 11), (2, 12)]]
    run = same_as_eager(start, hopper, lambda model: train(model, batches, torch.bfloat16), IN_BF16)
    assert run.said == [] and run.replays == 3 and grouped_layers(run.model) == 1


def doubling(*arguments, **named):
    return 2 * moe.grouped_mm_experts_forward(*arguments, **named)


def doubled(_, __, output):
    return 2 * output


CHANGES = {
    "nothing": lambda layer, patch: None,
    "another gate": lambda layer, patch: setattr(layer, "_apply_gate", lambda rows: rows[:, ::2] * rows[:, 1::2]),
    "another activation": lambda layer, patch: setattr(layer, "act_fn", torch.nn.ReLU()),
    "a hook on the activation": lambda layer, patch: layer.act_fn.register_forward_hook(doubled),
    "a hook": lambda layer, patch: layer.register_forward_hook(doubled),
    "transposed weights": lambda layer, patch: (
        setattr(layer, "is_transposed", True),
        *(setattr(weight, "data", weight.data.mT.contiguous()) for weight in layer.parameters()),
    ),
    "biases": lambda layer, patch: vars(layer).update(
        has_bias=True, gate_up_proj_bias=layer.gate_up_proj.data[..., 0], down_proj_bias=layer.down_proj.data[..., 0]
    ),
    "fp32": lambda layer, patch: layer.float(),
    "the user's choice": lambda layer, patch: setattr(layer.config, "_experts_implementation", "batched_mm"),
    "the user's function": lambda layer, patch: patch.setitem(
        moe.ExpertsInterface._global_mapping, layer.config._experts_implementation, doubling
    ),
    "an older GPU": lambda layer, patch: patch.setattr(experts, "GENERATIONS", ()),
}


@pytest.mark.parametrize("change", CHANGES)
def test_experts_that_are_not_recognised_run_transformers_own_code(hopper, monkeypatch, change):
    stock = mixture().model.layers[0].mlp.experts.to(hopper, torch.bfloat16)
    layer = copy.deepcopy(stock)
    layers.swap(layer)
    chosen = torch.rand(6, 4).argsort(1)[:, :2].to(hopper)
    x, weights = (each.to(hopper, torch.bfloat16) for each in (torch.randn(6, 32), torch.rand(6, 2)))
    for each in (stock, layer):
        CHANGES[change](each, monkeypatch)
    actual, expected = (each(x, top_k_index=chosen, top_k_weights=weights) for each in (layer, stock))
    assert error(actual, expected) < IN_BF16 and torch.equal(actual, expected) == (change != "nothing")
