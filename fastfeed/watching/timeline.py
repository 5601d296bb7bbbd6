"""Split a loop's time into loading, computing and synchronizing, and find the lines that synchronize.

The timeline is a list of marks, each with the host's clock and a CUDA event. Between two marks, the host takes longer
than the GPU by the time that the GPU still needed for earlier work. That backlog is what a synchronization waits for,
and what hides a slow loader.
"""

import collections
import contextlib
import itertools
import threading
import time
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from fastfeed.backends.devices import is_capturing
from fastfeed.backends.fast_paths import SYNC_WARNING
from fastfeed.watching.calls import users_line


class Mark(NamedTuple):
    """The end of a stretch of time. The last three fields describe that stretch."""

    host_time: float
    event: Any  # None without a GPU
    step: int
    in_loader: bool
    ends_in_sync: bool


@dataclass
class StepSeconds:
    total: float = 0.0
    data: float = 0.0
    device: float = 0.0


class Timeline:
    def __init__(self, hooks: contextlib.ExitStack) -> None:
        self.steps = 0  # the number of batches that the loop has been given
        self._in_loader = False
        self._hooks = hooks
        self._gpu: torch.device | None = None
        self._thread = threading.current_thread()
        self._marks: list[Mark] = []
        self._syncs: collections.Counter[str] = collections.Counter()  # by the user's line
        hooks.enter_context(register_optimizer_step_post_hook(lambda *_: self.mark()))
        if torch.cuda.is_available():
            self._catch_sync_warnings()

    def _catch_sync_warnings(self) -> None:
        """In sync debug mode, torch warns as each synchronizing op returns."""
        self._hooks.enter_context(warnings.catch_warnings())  # it also restores `showwarning`
        warnings.filterwarnings("always", SYNC_WARNING)
        warnings.filterwarnings("ignore", "Synchronization debug mode")
        show_other = warnings.showwarning

        def show(message: Any, *args: Any, **kwargs: Any) -> None:
            if SYNC_WARNING not in str(message):
                show_other(message, *args, **kwargs)
            elif threading.current_thread() is self._thread:
                self.mark(ends_in_sync=True)
                self._syncs[users_line()] += 1

        warnings.showwarning = show
        mode = torch.cuda.get_sync_debug_mode()
        self._hooks.callback(torch.cuda.set_sync_debug_mode, mode)
        torch.cuda.set_sync_debug_mode(mode or "warn")

    def mark(self, ends_in_sync: bool = False) -> None:
        event = None
        if self._gpu and not is_capturing(self._gpu):  # a captured event has no time
            event = torch.cuda.current_stream(self._gpu).record_event(torch.cuda.Event(enable_timing=True))
        self._marks.append(Mark(time.perf_counter(), event, self.steps, self._in_loader, ends_in_sync))

    def draw(self, batches: Iterator[Any]) -> Any:
        """Returns the next batch, which starts a step. Raises StopIteration if there is none."""
        self.mark()
        self.steps += 1
        self._in_loader = True
        try:
            batch = next(batches)
            self.mark()
            return batch
        except BaseException:
            self.steps -= 1
            raise
        finally:
            self._in_loader = False

    def after_forward(self, model: torch.nn.Module, device: torch.device) -> None:
        """Marks the end of a forward pass. The first model on a GPU also gets the end of each backward marked."""
        if self._gpu is None and device.type == "cuda":
            self._gpu = device
            trained = (weight for weight in model.parameters() if weight.requires_grad and weight.is_leaf)
            for weight in itertools.islice(trained, 1):  # backward reaches the first weight last
                self._hooks.enter_context(weight.register_post_accumulate_grad_hook(lambda _: self.mark()))
        self.mark()

    def finish(self) -> list[StepSeconds]:
        """Returns each step's times. The work that the GPU still has queued counts towards the last step."""
        if self._gpu:
            torch.cuda.current_stream(self._gpu).synchronize()
            self.mark(ends_in_sync=True)
            torch.cuda.synchronize(self._gpu)  # an event has a time only once the GPU has reached it
        steps = [StepSeconds() for _ in range(self.steps)]
        for start, end in itertools.pairwise(self._marks):
            seconds = end.host_time - start.host_time
            backlog = max(seconds - start.event.elapsed_time(end.event) / 1000, 0) if start.event and end.event else 0
            step = steps[min(end.step, self.steps) - 1]  # the loader may synchronize and then end
            step.total += seconds
            step.data += seconds - backlog if end.in_loader else 0
            step.device += backlog if end.ends_in_sync else 0
        return steps

    def findings(self) -> list[tuple[str, str]]:
        found = []
        for line, count in self._syncs.most_common():
            text = f"{line}: this line synchronizes with the GPU, {count} time(s) in {self.steps} steps."
            if 2 * count > self.steps:
                found.append(("host_wait", f"{text} Keep data and sums on the GPU, and read them now and then."))
            else:
                found.append(("rare_host_wait", f"{text} That is cheap."))
        return found
