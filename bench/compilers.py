"""Compile many steps at once, each in a process of its own, and then time them one at a time.

A whole model takes minutes to compile, on one core. Each process stops between compiling and its first step, so it
holds no activations while it waits, and none compiles while another is timed.
"""

import multiprocessing
import os
import time
import traceback
from collections.abc import Sequence
from multiprocessing.connection import Connection
from typing import Any

import psutil
import torch

from bench import step, training, variants
from bench.machine import COMPILER, ON_GPU

PROCESS_BYTES = 4 << 30  # of the host's memory, and of the card's
PROCESSES_A_CORE = 1.25  # the small models finish early
TURN_SECONDS = 5  # set aside for timing one case


class NotCompiledInTime(Exception):
    pass


class Compilers:
    def __init__(self, cases: Sequence[step.Case], deadline: float | None) -> None:
        """`cases` are timed in their order, all before `deadline`, which is in seconds since the epoch."""
        self.waiting = list(cases)
        self.deadline = deadline
        self.started: dict[step.Case, tuple[Any, Connection]] = {}

    def time(self, case: step.Case) -> step.Record:
        if case in self.waiting:
            self._compile_some()
        if case not in self.started:
            raise NotCompiledInTime
        process, pipe = self.started.pop(case)
        if (answer := _receive(pipe)) is None:  # which says that it is ready
            pipe.send("go")
            answer = _receive(pipe)
        process.join()
        if isinstance(answer, str):
            raise RuntimeError(answer)
        return answer

    def close(self) -> None:
        for case in list(self.started):
            self._stop(case)

    def _compile_some(self) -> None:
        count = _at_once()
        chosen, self.waiting = self.waiting[:count], self.waiting[count:]
        context = multiprocessing.get_context("spawn")
        for case in chosen:
            ours, theirs = context.Pipe()
            process = context.Process(target=_work, args=(case, theirs))
            process.start()
            theirs.close()  # so that its death shows as the end of the pipe
            self.started[case] = process, ours
        for case in chosen:
            left = self.deadline and max(self.deadline - time.time() - TURN_SECONDS * len(chosen), 0)
            if not self.started[case][1].poll(left):
                self._stop(case)

    def _stop(self, case: step.Case) -> None:
        process, _ = self.started.pop(case)
        process.kill()
        process.join()


def _at_once() -> int:
    memories = [psutil.virtual_memory().available, *([torch.cuda.mem_get_info()[0]] if ON_GPU else [])]
    return max(min(int(PROCESSES_A_CORE * (os.cpu_count() or 1)), min(memories) // PROCESS_BYTES), 1)


def _receive(pipe: Connection) -> Any:
    try:
        return pipe.recv()
    except EOFError:
        return "the process that compiled this step died; the log may say why"


def _work(case: step.Case, pipe: Connection) -> None:
    """Sends None when it has compiled, and then its record. A traceback may take the place of either."""
    try:
        pipe.send(step.unless_out_of_memory(case, lambda: _compile_and_time(case, pipe)))
    except Exception:
        pipe.send(traceback.format_exc())


def _compile_and_time(case: step.Case, pipe: Connection) -> step.Record:
    from torch._functorch import config as autograd_config
    from torch._inductor import config as inductor_config

    autograd_config.force_non_lazy_backward_lowering = True  # or backward would be compiled in its turn
    inductor_config.compile_threads = 1
    has_graphs = case.variant == variants.REDUCE_OVERHEAD
    inductor_config.triton.cudagraphs = has_graphs  # all that the mode sets; a backend of ours cannot take it by name
    compiler = torch._dynamo.lookup_backend(COMPILER)
    start, figures = time.monotonic(), {}

    def compile_and_wait(graph: Any, examples: Any) -> Any:
        compiled = compiler(graph, examples)
        if not figures:
            figures["compile_seconds"] = time.monotonic() - start
            pipe.send(None)
            pipe.recv()
        return compiled

    model, _ = step.prepared(case.model, case.weights, case.variant)
    model = torch.compile(model, backend=compile_and_wait, fullgraph=True, dynamic=False)
    one_step = step.fed(training.stepper(model, case.variant in variants.WITH_FUSE), case)
    record = step.times(one_step) | step.device_time(one_step) | figures
    return record | {"peak_bytes": None} if has_graphs else record  # a replay allocates nothing
