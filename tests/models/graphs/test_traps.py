"""Each known way for a graph to go wrong, planted. The first replay's check finds it, or else these tests do."""

import contextlib
import functools

import pytest
import torch
import torch.nn.functional as F

from fastfeed.backends.devices import is_capturing
from fastfeed.models.graphs import cache, capture, check, pool, snapshot
from fastfeed.models.graphs.gradients import Loan
from tests.support.graph_runs import DROPOUT, gpt2, held, llama, packed, rows, same_as_eager, train
from tests.support.oracles import gradients

pytestmark = [pytest.mark.model, pytest.mark.slow_when_simulated]


@pytest.fixture
def simulated():
    """Only in simulation, since the planted faults would spoil a real GPU for the tests that follow."""
    from tests.gpusim.cuda import Card

    with Card():
        yield torch.device("cuda", 1)


def in_captures(monkeypatch, action):
    """The embedding's result goes through `action`, in a capture only."""
    embed = F.embedding

    def planted(*args, **options):
        return action(embed(*args, **options)) if is_capturing(args[0].device) else embed(*args, **options)

    monkeypatch.setattr(F, "embedding", planted)


def out_of_memory(x):
    raise torch.OutOfMemoryError("CUDA out of memory")


def syncs_in_backward(x):
    x.register_hook(lambda gradient: gradient * gradient.sum().item())
    return x


def wrong_in_backward(x):
    x.register_hook(lambda gradient: gradient * 1.1)
    return x


def accumulating(model):
    losses = []
    for seed in range(4):
        losses.append(model(**rows(model.device, seed=seed)).loss)
        losses[-1].backward()
    return [*losses, gradients(model)]


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (lambda x: x * x.sum().item(), "capture failed"),
        (syncs_in_backward, "capture failed"),
        (out_of_memory, "out of memory"),
        (lambda x: x * 1.1, "other results"),
        (lambda x: x + torch.nan, "other results"),
        (lambda x: x.detach().requires_grad_(), "other results"),
        (wrong_in_backward, "other results"),
    ],
    ids=["sync", "sync in backward", "memory", "wrong", "NaN", "lost gradient", "wrong in backward"],
)
def test_a_failed_capture_or_check_leaves_gradients_and_random_state_intact(gpu, monkeypatch, fault, cause):
    in_captures(monkeypatch, fault)
    stream = torch.cuda.current_stream(gpu)
    run = same_as_eager(gpt2(**DROPOUT), gpu, accumulating)
    assert (run.replays, held(run.model), len(run.said)) == (0, 0, 1) and cause in run.said[0]
    assert torch.cuda.current_stream(gpu) == stream
    torch.cuda.empty_cache()


@pytest.mark.kernels
@pytest.mark.parametrize(("cure", "error"), [("_leave_capture_mode", "Offset"), ("abandon_capture", "underway")])
def test_a_failed_capture_needs_both_of_its_cures(simulated, monkeypatch, cure, error):
    in_captures(monkeypatch, lambda x: x * x.sum().item())
    monkeypatch.setattr(capture, cure, lambda *_: None)
    with pytest.raises(RuntimeError, match=error):
        same_as_eager(gpt2(**DROPOUT), simulated, accumulating)


def checkpointed(model):
    model.gradient_checkpointing_enable({"use_reentrant": False})
    return accumulating(model)


def real_weights(operands):
    return list(operands)


@pytest.mark.kernels
@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    ("owner", "name", "planted", "cause"),
    [
        (capture, "leaves", real_weights, "legacy stream"),
        (capture, "drawing_from", lambda *_: contextlib.nullcontext(), "other results"),
        (torch, "rand", lambda *args, **options: torch.zeros(*args, **options), "other results"),
    ],
    ids=["the real weights' nodes", "other masks in a checkpoint's backward", "a backward that draws nothing"],
)
def test_the_check_finds(simulated, monkeypatch, owner, name, planted, cause):
    monkeypatch.setattr(owner, name, planted)
    run = same_as_eager(gpt2(**DROPOUT), simulated, checkpointed)
    assert run.replays == 0 and cause in run.said[0]


def two_forwards(model):
    for seed in range(3):
        (model(**rows(model.device, seed=seed)).loss + model(**rows(model.device, seed=seed + 5)).loss).backward()
    return [gradients(model)]


def replaced_weight(model):
    old = model.model.norm.weight.data  # or the simulator would stop at the use of freed memory

    def replace(step):
        if step == 3:
            model.model.norm.weight.data = old * 2

    return train(model, packed(model.device), before=replace)


def always_replaying(ctx, *upstream):
    of_inputs = ctx.graph.backward(upstream, ctx.random_state)
    return None, None, *of_inputs, *map(torch.clone, ctx.graph.loan.tensors)


def twice_backward(model):
    for seed in range(3):
        loss = model.model(rows(model.device, seed=seed)["input_ids"], use_cache=False)[0].sin().sum()
        loss.backward(retain_graph=True)
        loss.backward()
    return [gradients(model.model)]


@pytest.mark.kernels
@pytest.mark.filterwarnings("ignore:fastfeed's fused loss")
@pytest.mark.parametrize(
    ("owner", "name", "planted", "loop"),
    [
        (Loan, "take_back", lambda loan: True, accumulating),
        (pool.Pool, "is_busy", False, two_forwards),
        (snapshot.Snapshot, "matches", lambda *_: True, replaced_weight),
        (capture.Replay, "backward", staticmethod(always_replaying), twice_backward),
    ],
    ids=["gradients in the graph's memory", "a second forward", "replaced weights", "a second backward"],
)
def test_without_its_guard_a_run_goes_wrong(simulated, monkeypatch, owner, name, planted, loop):
    def zeroing_once(model):
        for seed in range(2 if loop is accumulating else 0):
            model(**rows(simulated, seed=seed)).loss.backward()
        model.zero_grad()
        return loop(model)

    assert same_as_eager(llama(), simulated, zeroing_once).replays
    monkeypatch.setattr(owner, name, planted)
    monkeypatch.setattr(capture.Graph, "has_weights_in_place", lambda graph: True)
    with pytest.raises(AssertionError):
        same_as_eager(llama(), simulated, zeroing_once)


@pytest.mark.kernels
def test_too_low_a_bound_on_the_documents_would_show(simulated, monkeypatch):
    from fastfeed import FastFeed

    def loop(model):
        batches = FastFeed([[1 + at] * 128 for at in range(12)], 1, seq_len=384, pack=True, device=simulated)
        return train(model, batches, torch.bfloat16)

    monkeypatch.setattr(cache, "_room_for", lambda batch, size: batch.documents(size.rows) - 1)
    with pytest.raises(AssertionError):
        same_as_eager(llama(hidden_size=32), simulated, loop, 1e-2)


def test_weights_are_cast_in_each_replay_under_one_autocast(gpu):
    """Autocast keeps a cast until its outermost block ends. A graph must not take that one."""

    def loop(model):
        with torch.autocast("cuda", torch.bfloat16):
            results = []
            for batch in packed(gpu):
                results += train(model, [batch], torch.bfloat16)
                torch.clear_autocast_cache()
            return results

    assert same_as_eager(llama(), gpu, loop, 2e-2).replays == 3


def test_agreement_allows_for_rounding_overflow_and_a_gradient_that_is_all_noise():
    agree = functools.partial(check.agree, tolerance=1e-2)
    large, noise, overflow = torch.ones(100), torch.full((4,), 1e-5), torch.tensor([1, torch.inf, torch.nan])
    assert agree([large * 1.001, -noise, overflow, None], [large, noise, overflow, None]) and agree([], [])
    assert not any(agree([each], [large]) for each in (large * 1.1, large * torch.nan, None))
    assert not agree([large, large * 0], [large, large * 0.01]) and not agree([overflow.flip(0)], [overflow])


def test_one_wrong_gradient_among_many_of_its_shape_is_found():
    right = [*torch.ones(9, 4), torch.ones(()), torch.ones(0)]
    assert check.agree(right, right, 0)
    assert not any(check.agree([*right[:at], right[at] * 1.02, *right[at + 1 :]], right, 1e-2) for at in range(10))
