"""A mixture of experts is replayed with its router's loss."""

import copy

import pytest
import torch
from transformers.modeling_outputs import MoeModelOutputWithPast

from fastfeed import FastFeed, fuse
from fastfeed.models.graphs import obstacles, program
from tests.support import toys
from tests.support.graph_runs import padded, replays, same_as_eager, train
from tests.support.oracles import gap

pytestmark = [pytest.mark.model, pytest.mark.filterwarnings("ignore::FutureWarning")]


def mixture(depth=1):
    """In fp32, only `batched_mm` does not synchronize."""
    settings = {"router_aux_loss_coef": 1.0, "experts_implementation": "batched_mm", "use_cache": False}
    return toys.toy("Qwen3MoeForCausalLM", depth=depth, **settings).train()


@pytest.mark.parametrize("is_masked", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_neither_padding_nor_filler_reaches_the_routers_loss(gpu, is_masked):
    batches = [padded(*shape, "right") for shape in [(3, 12)] * 4 + [(3, 11), (2, 12)]]
    given = [{k: v.to(gpu) for k, v in each.items() if is_masked or k != "attention_mask"} for each in batches]
    model = fuse(mixture().to(gpu), graphs=True)
    assert gap(train(model, given), train(mixture(), batches)) < 1e-4
    assert replays(model) == 3 and "graphs: 1 held" in repr(model)


@pytest.mark.slow_when_simulated
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpointed_mixture_is_replayed_on_packed_rows(gpu, reentrant):
    start = mixture(depth=2)
    start.gradient_checkpointing_enable({"use_reentrant": reentrant})
    documents = [list(range(3 + at, 9 + at + at % 3)) for at in range(24)]
    batches = list(FastFeed(documents, 2, seq_len=16, pack=True, device=gpu))[:5]
    assert same_as_eager(start, gpu, lambda model: train(model, batches)).replays == 3


@pytest.mark.slow_when_simulated
def test_either_loss_alone_gives_the_unmodified_models_gradients(gpu):
    def gradients(model, part):
        output = model(**padded(2, 8, "right", model.device), output_router_logits=True)
        logits = output.router_logits[0]
        (output.aux_loss if part == "router" else output.logits.square().mean()).backward()
        found = {name: weight.grad.clone() for name, weight in model.named_parameters() if weight.grad is not None}
        model.zero_grad()
        return found | {"logits": logits}

    stock = mixture()
    model = fuse(copy.deepcopy(stock).to(gpu), graphs=True)
    model.register_forward_pre_hook(lambda _, args, kwargs: (args, kwargs | {"skip_logits": False}), with_kwargs=True)
    for part in ["router"] * 4 + ["tokens"]:
        actual, expected = gradients(model, part), gradients(stock, part)
        assert actual.keys() == expected.keys() and gap(actual.values(), expected.values()) < 1e-4
    assert replays(model) == 2


@pytest.mark.slow_when_simulated
@pytest.mark.parametrize("way", ["hook", "retain_grad", "grad"])
def test_router_logits_get_the_gradient_of_the_later_layers_too(gpu, way):
    def loop(model):
        seen = []
        for shape in [(3, 12)] * 3 + [(3, 11), (2, 12)]:
            model.zero_grad()
            output = model(**padded(*shape, "right", gpu))
            first, second = output.router_logits
            if way == "hook":
                first.register_hook(seen.append)
                second.register_hook(lambda gradient: 3 * gradient)
            if way == "retain_grad":
                first.retain_grad()
            if way == "grad":
                seen += torch.autograd.grad(output.loss, [first, second], retain_graph=True)
            output.loss.backward()
            seen += [first.grad] if way == "retain_grad" else []
            seen.append(torch.cat([each.grad.flatten() for each in model.parameters() if each.grad is not None]))
        return seen

    run = same_as_eager(mixture(depth=2), gpu, loop, 1e-3)
    assert run.replays == 1 and "the gradient of the router logits" in run.said[0]


@pytest.mark.parametrize("logits", [torch.ones(6, 4), (torch.ones(3, 2, 4),), ((torch.ones(6, 4),),), (None,)])
def test_logits_that_are_not_a_row_for_each_token_are_not_replayed(logits):
    with pytest.raises(obstacles.NotReplayable, match="returns more than"):
        program.results_of(MoeModelOutputWithPast(last_hidden_state=torch.ones(2, 3, 8), router_logits=logits))
