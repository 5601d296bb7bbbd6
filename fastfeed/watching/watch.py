"""`watch`: one line around a training loop that says where its time goes, and what is wrong with it."""

import contextlib
import sys
import threading
import time
from collections.abc import Iterable, Iterator, Sized
from typing import Any

import torch

from fastfeed.arguments import integer
from fastfeed.watching.model import ModelProbe
from fastfeed.watching.optimizer import OptimizerProbe
from fastfeed.watching.report import INPUT_BOUND, Finding, Report
from fastfeed.watching.waits import WaitProbe

WARM_UP = 2  # steps that start workers and compile kernels, and so are not timed
MOST_LAG = 0.2  # of a step. A GPU that is the slower one falls a whole launch queue behind, which is most of a step

_hooked = threading.Lock()  # the hooks are global, so a second watch only passes batches through while one is at work


def watch(loader: Iterable[Any], steps: int = 20, *, epochs: int = 1) -> "Watch":
    """`for batch in watch(loader)` yields the same batches, and prints a report to stderr after `steps` of them.

    From then on it only passes batches through. It changes no result, and removes its hooks however the loop ends.
    `epochs` tells it how long the run will be, to judge the learning-rate schedule.
    """
    return Watch(loader, integer("steps", steps, 1), integer("epochs", epochs, 1))


class Watch:
    def __init__(self, loader: Iterable[Any], steps: int, epochs: int) -> None:
        self._loader = loader
        self._steps = steps
        self._epochs = epochs
        self.report: Report | None = None

    def __len__(self) -> int:
        return len(self._loader)  # type: ignore[arg-type]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._loader, name)

    def __iter__(self) -> Iterator[Any]:
        batches = iter(self._loader)
        if self.report is None and not _hooked.locked() and not (yield from self._watching(batches)):
            return
        for batch in batches:  # noqa: UP028 (`yield from` would close an iterator that the user may still want)
            yield batch

    def _watching(self, batches: Iterator[Any]) -> Any:
        """Returns whether the loader may have more."""
        model = ModelProbe()
        optimizer = OptimizerProbe(model)
        waits = WaitProbe(model)
        steps: list[tuple[float, float, float]] = []  # seconds: in all, for data, for the device
        try:
            with contextlib.ExitStack() as hooks:
                hooks.enter_context(_hooked)
                for probe in (waits, model, optimizer):
                    probe.install(hooks)
                hooks.callback(lambda: _drain(model.device, waits, steps))
                while len(steps) < self._steps:
                    began = time.perf_counter()
                    waited = waits.seconds
                    with waits.loading() as loading:
                        batch = next(batches, _END)
                    if batch is _END:
                        return False
                    data = 0.0 if loading.hidden else time.perf_counter() - began - (waits.seconds - waited)
                    optimizer.batch += 1
                    try:
                        yield batch
                    finally:
                        steps.append((time.perf_counter() - began, data, waits.seconds - waited))
            return True
        finally:
            if steps:
                findings = model.findings() + optimizer.findings(self._planned()) + waits.findings(len(steps))
                self.report = _report(steps, model, findings)
                print(self.report, file=sys.stderr)

    def _planned(self) -> int | None:
        with contextlib.suppress(TypeError):  # a DataLoader over an iterable has the method, but no length
            return len(self._loader) * self._epochs if isinstance(self._loader, Sized) else None
        return None


_END = object()


def _report(steps: list[tuple[float, float, float]], model: ModelProbe, findings: list[Finding]) -> Report:
    timed = steps[WARM_UP + model.has_graphs :] or steps[-1:]  # the next step captures
    total, data, device = map(sum, zip(*timed, strict=True))
    shares = data / total, 1 - (data + device) / total, device / total
    is_on_gpu = model.device is not None and model.device.type == "cuda"
    could_replay = is_on_gpu and model.trains_transformers and not model.has_graphs and len(steps) > WARM_UP
    lag = steps[-1][2] if could_replay else 0.0  # how long the GPU went on after the host's last launch
    needs_graphs = could_replay and shares[0] < INPUT_BOUND and lag < MOST_LAG * (total / len(timed))
    return Report(len(steps), total / len(timed), *shares, model.padding(), findings, needs_graphs)


def _drain(device: torch.device | None, waits: WaitProbe, steps: list[tuple[float, float, float]]) -> None:
    """Work that the host has queued but the card has not done belongs to the last step."""
    if steps and device is not None and device.type == "cuda":
        began = time.perf_counter()
        with waits.unrecorded():
            torch.cuda.current_stream(device).synchronize()
        seconds = time.perf_counter() - began
        total, data, waited = steps[-1]
        steps[-1] = total + seconds, data, waited + seconds
