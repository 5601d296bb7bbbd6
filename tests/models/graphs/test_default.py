"""`fuse(model)` replays unasked, and costs nothing where that cannot help."""

import copy
import gc
import pickle
import random
import threading
import time
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from fastfeed import FastFeed, fuse
from fastfeed.models.graphs import cache, check, pool
from tests.support.graph_runs import held, llama, packed, replays, rows, same_as_eager, train
from tests.support.oracles import no_warnings

pytestmark = [pytest.mark.model, pytest.mark.slow_when_simulated]


def captures(model):
    """Returns how many were tried, for a model that needed one snapshot."""
    tally = model.model._fusion.graphs.tally
    return tally.attempts - 1 + tally.sizes


def test_it_replays_on_a_gpu_and_is_silent_on_a_cpu(device):
    with no_warnings():
        run = same_as_eager(llama(), device, lambda model: train(model, packed(device)), graphs=None)
    assert (run.replays, run.said) == (3 if device.type == "cuda" else 0, [])


def test_the_cause_of_eager_steps_is_printed_and_not_warned_of(gpu):
    def loop(model):
        model.model.norm.register_forward_hook(lambda *call: call[-1] * 2)
        return train(model, packed(gpu))

    run = same_as_eager(llama(), gpu, loop, graphs=None)
    assert (run.replays, run.said) == (0, []) and "`norm` has a hook" in repr(run.model)


@pytest.mark.parametrize("graphs", [None, True, False])
def test_copies_and_pickles_keep_the_choice(graphs):
    model = fuse(llama(), graphs=graphs)
    for each in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        found = each.model._fusion.graphs
        assert (found and found.is_asked_for) == {None: False, True: True, False: None}[graphs]
    with pytest.raises(TypeError, match="True, False or None"):
        fuse(model, graphs="auto")


@pytest.mark.parametrize("forgets_no_grad", [False, True])
def test_a_short_last_batch_a_validation_and_a_save_force_no_new_capture(gpu, tmp_path, forgets_no_grad):
    def loop(model):
        results, feed = [], FastFeed(torch.arange(9 * 8).view(9, 8) % 100, 2, device=gpu)
        for _ in range(2):
            results += train(model, feed)
            with torch.set_grad_enabled(forgets_no_grad):
                results += [model.eval()(**rows(gpu, 16), skip_logits=False).logits.detach() for _ in range(3)]
            model.save_pretrained(tmp_path, state_dict={})
            model.train()
        return results

    run = same_as_eager(llama(), gpu, loop, graphs=None)
    assert (run.replays, captures(run.model)) == (8, 1)


@pytest.mark.parametrize(("graphs", "fits_the_check"), [(None, False), (None, True), (True, False)])
def test_with_no_room_for_an_eager_step_beside_them_only_asking_captures(gpu, monkeypatch, graphs, fits_the_check):
    monkeypatch.setattr(pool, "free_bytes", lambda device: 1 << 40 if fits_the_check else 1000)
    monkeypatch.setattr(cache, "POOL_GROWTH", 1 << 40)
    run = same_as_eager(llama(), gpu, lambda model: train(model, packed(gpu)), graphs=graphs)
    assert (run.replays, run.said) == (3 if graphs else 0, [])
    assert ("would no longer fit" in repr(run.model)) == (not graphs)


@pytest.mark.parametrize("call", ["training", "validation"])
def test_a_call_that_would_not_fit_beside_them_releases_them(gpu, monkeypatch, call):
    model = fuse(llama().to(gpu))
    train(model, [rows(gpu)] * 3)
    assert held(model) == 1
    monkeypatch.setattr(pool, "free_bytes", lambda device: 1000)
    with torch.set_grad_enabled(call == "training"):
        model(**rows(gpu, 16))
    assert held(model) == 0


def test_ever_larger_shapes_get_only_so_many_captures(gpu, monkeypatch):
    monkeypatch.setattr(cache, "FREE_SIZES", 1)
    widths = [5, 5, 5, 8, 6, 9, 10]
    run = same_as_eager(llama(), gpu, lambda model: train(model, [rows(gpu, each) for each in widths]), 1e-3, None)
    assert (captures(run.model), run.replays) == (2, 3) and "keep changing" in repr(run.model)


@pytest.mark.parametrize("graphs", [None, True])
def test_a_gpu_that_is_busy_without_them_gets_them_only_by_asking(gpu, monkeypatch, graphs):
    synchronize = torch.cuda.synchronize
    monkeypatch.setattr(torch.cuda, "synchronize", lambda device=None: synchronize(device) or time.sleep(0.05))
    monkeypatch.setattr(check, "BUSY_SHARE", 0)
    run = same_as_eager(llama(), gpu, lambda model: train(model, packed(gpu)), graphs=graphs)
    assert (run.replays, "the GPU is busy" in repr(run.model)) == ((3, False) if graphs else (0, True))


def test_a_feeds_stream_is_never_the_captures(gpu):
    """torch hands out the same few streams in turn."""
    capturing = pool.Pool(gpu).stream
    feeds = [FastFeed(torch.ones(4, 8, dtype=torch.int64), 2, device=gpu) for _ in range(40)]
    streams = {feed._supply.prefetch._stream.stream_id for feed in feeds}
    assert len(streams) < len(feeds) and capturing.stream_id not in streams


def test_the_collector_frees_no_old_graph_during_a_capture(gpu, monkeypatch):
    dropped = [fuse(llama().to(gpu))]
    train(dropped[0], packed(gpu, 3))
    embed = F.embedding

    def embed_and_collect(*given, **options):
        """The collector may run at any allocation, unless it is paused."""
        if torch.cuda.is_current_stream_capturing():
            cycle = [*dropped]
            cycle.append(cycle)
            dropped.clear()
            del cycle
            if gc.isenabled():
                gc.collect()
        return embed(*given, **options)

    monkeypatch.setattr(F, "embedding", embed_and_collect)
    train(model := fuse(llama().to(gpu)), packed(gpu, 4))
    assert replays(model) == 2 and gc.isenabled()


def test_another_threads_random_numbers_are_neither_rewound_nor_blamed(gpu, monkeypatch):
    drawn, embed = [], F.embedding

    def draw():
        drawn.append((random.random(), np.random.rand(), torch.rand(1, device="cpu").item()))

    def embed_while_a_loader_draws(*given, **options):
        (thread := threading.Thread(target=draw)).start()
        thread.join()
        return embed(*given, **options)

    monkeypatch.setattr(F, "embedding", embed_while_a_loader_draws)
    train(model := fuse(llama().to(gpu)), [rows(gpu)] * 4)
    assert replays(model) == 2 and all(len(set(values)) == len(drawn) for values in zip(*drawn, strict=True))


def test_a_layer_that_draws_from_pythons_generator_is_not_captured(gpu):
    from transformers.models.musicgen.modeling_musicgen import MusicgenDecoder

    model = fuse(llama().to(gpu))
    model.model.spare = MusicgenDecoder.__new__(MusicgenDecoder)
    torch.nn.Module.__init__(model.model.spare)
    train(model, packed(gpu, 3))
    assert replays(model) == 0 and "random numbers on the host" in repr(model)


def test_gradients_that_are_kept_in_fp32_come_so_from_a_replay(gpu):
    def loop(model):
        for weight in model.parameters():
            weight.grad_dtype = torch.float32
        for batch in packed(gpu):
            model(**batch).loss.backward()
        assert {weight.grad.dtype for weight in model.parameters()} == {torch.float32}
        return [weight.grad for weight in model.parameters()]

    assert same_as_eager(llama().bfloat16(), gpu, loop, 1e-2, None).replays == 3


@pytest.mark.kernels
def test_a_limit_on_the_processs_share_of_the_gpu_counts(monkeypatch):
    from tests.gpusim.cuda import Card

    with Card(memory=1 << 30), monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "get_per_process_memory_fraction", lambda device: 0.25)
        patch.setattr(pool, "_pools", weakref.WeakSet())  # or an earlier test's graphs would count
        assert pool.Pool(torch.device("cuda", 0)).room() == pool.USABLE * (1 << 28)


def test_an_allocator_that_reports_no_memory_keeps_the_step_eager(gpu, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "get_allocator_backend", lambda: "pluggable")
        train(model := fuse(llama().to(gpu)), [rows(gpu)] * 3)
    assert replays(model) == 0 and "allocator has been replaced" in repr(model)
