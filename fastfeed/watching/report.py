"""What `watch` found."""

from dataclasses import dataclass
from typing import NamedTuple

INPUT_BOUND = 0.2  # the share of time spent waiting for data from which the loader is worth mending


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
        meaning = (
            "the loader holds it back" if self.verdict == "input-bound" else "the loader is not what holds it back"
        )
        lines = [
            f"fastfeed watched {self.steps} steps of {1e3 * self.seconds_a_step:,.1f} ms: {self.data:.0%} waiting for "
            f"data, {self.compute:.0%} computing, {self.device:.0%} waiting on the device.",
            f"The loop is {self.verdict}: {meaning}. A faster loader could gain at most {self.loader_gain:.2f}x.",
        ]
        if self.needs_graphs:
            lines.append("The GPU waits for Python to launch its kernels. fuse(model) replays them as CUDA graphs.")
        if self.padding is not None:
            lines.append(f"Padding is {self.padding:.0%} of the tokens.")
        return "\n".join(lines + ([f"- {finding.text}" for finding in self.findings] or ["No fault was found."]))
