"""The host's time for a step, with clipping and AdamW, measured with no GPU.

Models have their real depth, and are so thin that their arithmetic takes no time. They take the CUDA path on CPU
tensors, through Triton's real Python and a launcher that does nothing. What the driver would add is charged for.
"""

import contextlib
import gc
import multiprocessing
import statistics
import time
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import torch
import transformers
from triton.runtime import driver as triton_driver

from bench import models, training, variants
from fastfeed import FastFeed, fuse
from fastfeed.backends import Backend, fast_paths, toolchain
from fastfeed.backends.devices import CPU
from fastfeed.kernels import softmax_matmul
from fastfeed.loss import folded, matmul, targets
from fastfeed.models.attention import varlen
from fastfeed.models.graphs import capture, check, obstacles, program
from fastfeed.models.packing import verdict
from fastfeed.optim import stepping
from fastfeed.upstream import torch as private
from tests.gpusim import driver
from tests.gpusim.ledger import Ledger

LAUNCH_SECONDS = 4e-6  # the driver's share of one launch, for torch's kernels and Triton's alike
WARM_UP = 3  # steps, the last of which captures


class Case(NamedTuple):
    model: str
    variant: str
    weights: str = models.FP32
    is_packed: bool = False


class Timing(NamedTuple):
    rounds: list[float]  # seconds, before the charge
    launches: int

    @property
    def own(self) -> float:
        return statistics.median(self.rounds)

    @property
    def charged(self) -> float:
        return self.own + self.launches * LAUNCH_SECONDS


def measure(cases: Sequence[Case], rounds: int = 30) -> dict[Case, Timing]:
    """In a process of its own, since that replaces Triton's driver for good."""
    launches = {case: _launches(case) for case in cases}
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        taken = pool.submit(_measure, cases, rounds).result()
    return {case: Timing(taken[case], launches[case]) for case in cases}


def _launches(case: Case) -> int:
    with Ledger() as card:
        step = _step(case, "cuda")
        for _ in range(WARM_UP if case.variant == variants.GRAPHED else 1):
            step()
        with card.counting() as counts:
            step()
    return counts.launches


def _measure(cases: Sequence[Case], rounds: int) -> dict[Case, list[float]]:
    _pass_for_a_card()
    steps = {case: _step(case, "cpu") for case in cases}
    for step in [*steps.values()] * WARM_UP:
        step()
    gc.freeze()  # or each collection would walk all the other cases' models
    taken = [[step() for step in steps.values()] for _ in range(rounds)]  # in turn, so that a busy spell hits all
    return dict(zip(cases, map(list, zip(*taken, strict=True)), strict=True))


def _pass_for_a_card() -> None:
    idle = driver.Driver(90, None)
    idle.launcher_cls = lambda source, metadata: lambda *arguments: None
    idle.utils.load_binary = lambda name, binary, shared, device: (1, binary, 0, 0, 1024)  # loaded once, as on a card
    triton_driver.set_active(idle)
    toolchain.suits = lambda device: True
    for path in fast_paths.ALL:
        if isinstance(path, fast_paths.Kernel):
            path.suits = toolchain.suits
            path.verdicts[CPU] = None
    targets.can_look = lambda tensor, backend: False  # as on a GPU, the loss does not read its targets

    for path in matmul.WIDENING.values():
        path.suits = toolchain.suits
        path.verdicts[CPU] = None
    matmul._can_widen = lambda dtype, device: True
    matmul._widening = lambda out, left, right, add: left @ right  # one op as on a card, with no casts before it
    verdict.judge = lambda *_: verdict.Verdict(None, takes_stand_in=True)  # no kernel runs, so no probe could pass
    varlen.has_flash = lambda dtype, device: True
    varlen.VARLEN.suits = toolchain.suits
    varlen.VARLEN.verdicts[CPU] = None
    folded.suits = toolchain.suits
    softmax_matmul._tiles_for = lambda device: (softmax_matmul.LARGE, 132)
    stepping.feed_backend = lambda name, device: Backend.AUTO
    torch.Tensor.pin_memory = torch.Tensor.clone
    _replay_nothing()

    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # no kernel writes its output
    torch.backends.mkldnn.enabled = False  # its set-up would be most of a tiny product's time
    transformers.logging.set_verbosity_error()
    warnings.filterwarnings("error", ".*(plain torch takes over|graphs are not used)")  # a fallback would be timed


def _replay_nothing() -> None:
    """A capture runs the step, and a replay does nothing."""

    def nothing(*_: object, **__: object) -> int:
        return 0

    for name in ("graph_pool_handle", "empty_cache", "set_sync_debug_mode", "synchronize"):
        setattr(torch.cuda, name, nothing)
    torch.cuda.memory_reserved = torch.cuda.memory_allocated = torch.cuda.max_memory_allocated = nothing
    torch.cuda.CUDAGraph = lambda: SimpleNamespace(capture_begin=nothing, capture_end=nothing, replay=nothing)
    torch.cuda.current_stream = nothing
    torch.cuda.Stream = lambda device, priority: SimpleNamespace(device=device)
    torch.cuda.stream = torch.cuda.device = contextlib.nullcontext
    torch.cuda.get_rng_state = lambda device: torch.get_rng_state()
    torch.cuda.set_rng_state = lambda state, device: torch.set_rng_state(state)
    obstacles.suits = lambda device: True
    with_values = mock.patch.object(torch, "empty_like", torch.zeros_like)  # here, a capture reads its inputs
    capture.Graph.__init__ = with_values(capture.Graph.__init__)
    check.agree = lambda *_: True
    program.may_draw = lambda name: False  # here, dropout draws on the host
    private.borrowed = capture.borrowed = lambda tensor, owner=None: tensor.detach().clone()  # there is no pool


def _step(case: Case, device: str) -> Callable[[], float]:
    model = models.thin(case.model).to(device)
    scope = variants.apply(case.variant, model)
    if case.variant == variants.GRAPHED:
        fuse(model, graphs=True)  # so that a step that is not replayed warns
    model = models.with_weights(model, case.weights)
    ids = torch.randint(0, model.config.vocab_size, (2, 2), device=device)
    batch = {"input_ids": ids, "labels": ids}
    if case.is_packed:
        chats = {"input_ids": [[1, 2]] * 4, "labels": [[-100, 2]] * 4}
        batch = next(iter(FastFeed(chats, 2, seq_len=4, pack=True, device=device, backend="torch")))

    update = training.updater(model, is_ours=case.variant in variants.WITH_FUSE)

    def step() -> float:
        with scope():
            start = time.thread_time()
            with torch.autocast(device, torch.bfloat16):
                loss = model(**batch).loss
            loss.backward()
            update()
            return time.thread_time() - start

    return step
