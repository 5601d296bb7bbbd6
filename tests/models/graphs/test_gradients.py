"""A replay's gradients are not copied, and yet behave as an eager step's."""

import gc

import pytest
import torch

from fastfeed import fuse
from tests.support.graph_runs import held, llama, replays, rows, same_as_eager
from tests.support.oracles import gradients

pytestmark = [pytest.mark.model, pytest.mark.slow_when_simulated]


def backward(model, seed):
    model(**rows(model.device, seed=seed)).loss.backward()


def test_each_step_has_its_gradients_in_the_same_memory_and_a_kept_one_moves_away(gpu):
    model, addresses = fuse(llama().to(gpu)), []
    weight = model.model.norm.weight
    for seed in range(4):
        model.zero_grad()
        backward(model, seed)
        addresses.append(weight.grad.data_ptr())
    kept, view = weight.grad, weight.grad[2:]
    expected = kept.clone()
    loss = model(**rows(gpu)).loss
    assert addresses[2] == addresses[3] != kept.data_ptr() and torch.equal(kept, expected)
    loss.backward()
    assert weight.grad is kept and torch.equal(view, kept[2:]) and not torch.equal(kept, expected)
    assert replays(model) == 3


def test_gradients_that_a_loop_keeps_are_each_steps_own_and_cost_no_new_capture(gpu):
    def loop(model):
        kept = []
        for seed in range(5):
            backward(model, seed)
            kept += [model.model.norm.weight.grad, model.model.embed_tokens.weight.grad.detach().flatten()[1:]]
            model.zero_grad()
        return kept

    run = same_as_eager(llama(), gpu, loop)
    assert run.replays == 3 and run.model.model._fusion.graphs.tally.sizes == 0


def test_a_gradient_that_only_autograd_holds_is_never_overwritten(gpu, monkeypatch):
    monkeypatch.setattr(gc, "get_objects", list)  # as for a tensor that Python has no object for

    def loop(model):
        scale, products = torch.ones(16, device=gpu, requires_grad=True), []
        for seed in range(5):
            backward(model, seed)
            products.append((model.model.norm.weight.grad.detach() * scale).sum())
            model.zero_grad()
        return torch.autograd.grad(sum(products), scale)

    run = same_as_eager(llama(), gpu, loop)
    assert (run.replays, held(run.model), run.said) == (3, 1, [])


@pytest.mark.parametrize("way", ["plain", "hook", "node's pre-hook", "grad", "inputs"])
def test_accumulation_gives_each_hook_and_caller_the_steps_own_gradient(gpu, way):
    def loop(model):
        weight, seen = model.model.norm.weight, []
        node = torch.autograd.graph.get_gradient_edge(weight).node
        node.register_hook(lambda *_: seen.append(weight.grad.clone()))  # as DDP does
        if way == "hook":
            weight.register_hook(lambda gradient: seen.append(gradient) or 2 * gradient)
        if way == "node's pre-hook":
            node.register_prehook(lambda given: (2 * given[0],))
        for seed in range(5):
            loss = model(**rows(gpu, seed=seed)).loss
            if way == "grad" and seed > 2:
                seen += torch.autograd.grad(loss, weight)
            else:
                loss.backward(inputs=[weight] if way == "inputs" and seed > 2 else None)
            if seed == 3:
                model.model.embed_tokens.weight.grad = None
        return [*seen, *(each.grad for each in model.parameters() if each.grad is not None)]

    assert same_as_eager(llama(), gpu, loop).replays == 3


def test_gradients_outlast_their_graphs(gpu):
    def loop(model):
        for seed in range(3):
            model.zero_grad()
            backward(model, seed)
        fuse(model, graphs=False)
        torch.full((1 << 16,), torch.nan, device=gpu)
        return [gradients(model)]

    same_as_eager(llama(), gpu, loop)
