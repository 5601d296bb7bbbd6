"""Reports a run's progress: in a progress bar or in lines, to TensorBoard, and as a plot. It also catches Ctrl-C."""

import math
import signal
import time
from pathlib import Path
from typing import Any, Self

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from fastfeed.cli.settings import History
from fastfeed.cli.terminal import printable

STOPS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]


class Display:
    """While it is entered, a signal to stop only sets `interrupted`, so that the step can end and be saved."""

    def __init__(self, shown: bool) -> None:
        self.interrupted = False
        self._console = Console(highlight=False, markup=False, emoji=False, soft_wrap=True, quiet=not shown)
        columns = (BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}"))
        self._bar = Progress(
            *columns, console=self._console, transient=True, disable=not (shown and self._console.is_terminal)
        )
        self._task = self._bar.add_task("", visible=False)
        self._tensorboard: Any = None

    def __enter__(self) -> Self:
        # Under nohup, SIGHUP is ignored, and stays so.
        caught = [each for each in STOPS if each.name != "SIGHUP" or signal.getsignal(each) != signal.SIG_IGN]
        self._handlers = {number: signal.signal(number, self._interrupt) for number in caught}
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.stop()
        for number, handler in self._handlers.items():
            signal.signal(number, handler)
        if self._tensorboard:
            self._tensorboard.close()

    def _interrupt(self, number: int, _: object) -> None:
        if self.interrupted and number == signal.SIGINT:
            raise KeyboardInterrupt
        self.interrupted = True

    def say(self, text: str) -> None:
        encoding = self._console.encoding
        self._console.print(printable(text).encode(encoding, "replace").decode(encoding))

    def start(self, history: History, steps: int, tensorboard_folder: Path | None) -> None:
        self._bar.reset(self._task, total=steps, completed=history.step, visible=True)
        self._steps = steps
        self._first_step = history.step
        self._began = self._logged = time.monotonic()
        if tensorboard_folder and not self._console.quiet:
            from torch.utils.tensorboard import SummaryWriter

            # The steps after the checkpoint are taken again, so TensorBoard is told to drop what it has of them.
            first_dropped = history.step + 1 if history.step else 0
            self._tensorboard = SummaryWriter(str(tensorboard_folder), purge_step=first_dropped, flush_secs=10)
        if history.step:
            self.say(f"resuming after step {history.step} of {steps}")
        else:
            self.validated(history)

    def advance(self) -> None:
        self._bar.advance(self._task)

    def log(self, history: History, learning_rate: float, tokens: float) -> None:
        """Reports the last training loss. `tokens` is how many were trained on since the last call."""
        now = time.monotonic()
        seconds_per_step = (now - self._began) / (history.step - self._first_step)
        minutes, seconds = divmod(round(seconds_per_step * (self._steps - history.step)), 60)
        speed = tokens / max(now - self._logged, 1e-9)
        self._logged = now
        loss = history.training[-1][1]
        text = f"loss {loss:.3f}, {speed:,.0f} tokens/s, {minutes}:{seconds:02} left"
        self._bar.update(self._task, description=text)
        if self._bar.disable:
            self.say(f"step {history.step}/{self._steps}: {text}")
        self._record(history.step, {"loss/training": loss, "learning_rate": learning_rate, "tokens_per_second": speed})

    def validated(self, history: History) -> None:
        loss = history.validation[-1][1]
        self.say(f"step {history.step}/{self._steps}: validation loss {loss:.4f}")
        self._record(history.step, {"loss/validation": loss})

    def restart_clock(self) -> None:
        """Leaves the time since the last log, which a validation and a save took, out of the next speed."""
        self._logged = time.monotonic()

    def _record(self, step: int, values: dict[str, float]) -> None:
        for name, value in values.items() if self._tensorboard else ():
            self._tensorboard.add_scalar(name, value, step)


def perplexity(loss: float) -> float:
    return math.exp(loss) if loss < 700 else math.inf


def plot(history: History, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots(subplot_kw={"xlabel": "step", "ylabel": "loss"})
    curves = [("training", history.training, ".-"), ("validation", history.validation, "o-")]
    if history.superseded:
        curves.append(("validation, before the data was corrected", history.superseded, "o:"))
    for label, points, style in curves:
        axes.plot([step for step, _ in points], [loss for _, loss in points], style, label=label)
    axes.legend()
    figure.savefig(path, dpi=120)
