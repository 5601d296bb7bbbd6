"""`watch`, which hooks a training loop for its first steps, and the report that it prints."""

import contextlib
import sys
import threading
from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from fastfeed.arguments import integer
from fastfeed.watching.model import ModelProbe
from fastfeed.watching.optimizer import OptimizerProbe
from fastfeed.watching.timeline import Timeline

WARM_UP = 2  # steps that are not timed, since they start workers and compile kernels
INPUT_BOUND = 0.2  # the share of time spent waiting for data from which the loader is worth mending
MAX_LAG = 0.2  # in steps. A GPU that is slower than the host falls a whole launch queue behind, which is most of a step

_hooked = threading.Lock()  # the hooks are global, so a second watch only passes batches through while one is at work


class Finding(NamedTuple):
    code: str
    text: str


@dataclass(frozen=True)
class Report:
    """`data`, `compute` and `device` are shares of the host's time, and add up to 1."""

    steps: int
    seconds_a_step: float
    data: float
    compute: float
    device: float
    padding: float | None
    findings: list[Finding]
    needs_graphs: bool = False  # whether a transformers model's GPU waits for the host to launch its kernels

    @property
    def verdict(self) -> str:
        return "input-bound" if self.data >= INPUT_BOUND else "compute-bound"

    @property
    def loader_gain(self) -> float:
        """How many times faster the loop would be with a loader that took no time."""
        return 1 / max(1 - self.data, 1e-6)

    def __str__(self) -> str:
        meaning = "the loader holds it back" if self.data >= INPUT_BOUND else "the loader is not what holds it back"
        lines = [
            f"fastfeed watched {self.steps} steps of {1e3 * self.seconds_a_step:,.1f} ms: {self.data:.0%} waiting for "
            f"data, {self.compute:.0%} computing, {self.device:.0%} synchronizing with the GPU.",
            f"The loop is {self.verdict}: {meaning}. A faster loader could gain at most {self.loader_gain:.2f}x.",
        ]
        if self.needs_graphs:
            lines.append("The GPU waits for Python to launch its kernels. fuse(model) replays them as CUDA graphs.")
        if self.padding is not None:
            lines.append(f"Padding is {self.padding:.0%} of the tokens.")
        return "\n".join(lines + ([f"- {finding.text}" for finding in self.findings] or ["No fault was found."]))


def watch(loader: Iterable[Any], steps: int = 20, *, epochs: int = 1) -> "Watch":
    """`for batch in watch(loader)` yields the same batches, and prints a report to stderr after `steps` of them.

    From then on it only passes batches through. It changes no result, and removes its hooks however the loop ends.
    `epochs` tells it how long the run will be, to judge the learning-rate schedule.
    """
    return Watch(loader, integer("steps", steps, 1), integer("epochs", epochs, 1))


class Watch:
    """An iterable with its loader's batches, length and attributes."""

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
        if self.report is None and not _hooked.locked() and not (yield from self._first_steps(batches)):
            return
        for batch in batches:  # noqa: UP028 (`yield from` would close an iterator that the user may still want)
            yield batch

    def _first_steps(self, batches: Iterator[Any]) -> Generator[Any, None, bool]:
        """Yields the batches that are watched, and returns whether the loader may have more."""
        with _hooked, contextlib.ExitStack() as hooks:
            timeline = Timeline(hooks)
            model = ModelProbe(hooks, timeline)
            optimizer = OptimizerProbe(hooks, timeline, model)
            try:
                while timeline.steps < self._steps:
                    try:
                        batch = timeline.draw(batches)
                    except StopIteration:
                        return False
                    yield batch
                return True
            finally:
                timeline.mark()
                hooks.close()  # the report synchronizes and may call the model, which must not be watched
                if timeline.steps:
                    self.report = self._report(timeline, model, optimizer)
                    print(self.report, file=sys.stderr)

    def _report(self, timeline: Timeline, model: ModelProbe, optimizer: OptimizerProbe) -> Report:
        steps = timeline.finish()
        timed = steps[WARM_UP + model.has_graphs :] or steps[-1:]  # the step after the warm-up captures the graphs
        total = sum(step.total for step in timed)
        data = sum(step.data for step in timed) / total
        device = sum(step.device for step in timed) / total
        seconds_a_step = total / len(timed)

        is_on_gpu = model.device is not None and model.device.type == "cuda"
        could_replay = is_on_gpu and model.trains_transformers and not model.has_graphs and len(steps) > WARM_UP
        lag = steps[-1].device  # how long the GPU went on after the host's last launch
        findings = model.findings() + optimizer.findings(self._planned_batches()) + timeline.findings()
        return Report(
            steps=len(steps),
            seconds_a_step=seconds_a_step,
            data=data,
            compute=1 - data - device,
            device=device,
            padding=model.padding.read() if model.padding.counts else None,
            findings=[Finding(*each) for each in findings],
            needs_graphs=could_replay and data < INPUT_BOUND and lag < MAX_LAG * seconds_a_step,
        )

    def _planned_batches(self) -> int | None:
        try:
            return len(self) * self._epochs
        except TypeError:  # the loader has no length
            return None
