"""What the user sees of a run: a progress bar, a loss plot and a text sample. Ctrl-C arrives here too."""

import signal
import sys
import time
from pathlib import Path
from typing import Any

import torch
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn
from transformers import PreTrainedModel

from fastfeed.cli.terminal import printable
from fastfeed.cli.train.settings import History
from fastfeed.models.context import context_of

SAMPLE_TOKENS = 48


class Display:
    """While it is entered, a first Ctrl-C or SIGTERM only sets `interrupted`, so that the step can end and be saved."""

    def __init__(self, shown: bool) -> None:
        self.interrupted = False
        self._console = Console(highlight=False, markup=False, emoji=False, soft_wrap=True, quiet=not shown)
        columns = (BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}"))
        self._bar = Progress(
            *columns, console=self._console, transient=True, disable=not (shown and self._console.is_terminal)
        )

    def __enter__(self) -> "Display":
        self._handlers = {number: signal.signal(number, self._interrupt) for number in (signal.SIGINT, signal.SIGTERM)}
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.stop()
        for number, handler in self._handlers.items():
            signal.signal(number, handler)

    def _interrupt(self, number: int, _: object) -> None:
        if self.interrupted and number == signal.SIGINT:
            raise KeyboardInterrupt
        self.interrupted = True

    def say(self, text: str) -> None:
        encoding = self._console.encoding
        self._console.print(printable(text).encode(encoding, "replace").decode(encoding))

    def start(self, history: History, steps: int) -> None:
        for task in self._bar.task_ids:  # of a start that ran out of memory
            self._bar.remove_task(task)
        self._task = self._bar.add_task("", total=steps, completed=history.step)
        self._steps = steps
        self._first_step = history.step
        self._began = time.monotonic()
        self._logged = self._began
        if history.step:
            self.say(f"resuming after step {history.step} of {steps}")
        else:
            self.validated(history)

    def advance(self) -> None:
        self._bar.advance(self._task)

    def log(self, history: History, tokens: float) -> float:
        """`tokens` were served since the last call. Returns how many that makes a second."""
        now = time.monotonic()
        seconds_per_step = (now - self._began) / (history.step - self._first_step)
        minutes, seconds = divmod(round(seconds_per_step * (self._steps - history.step)), 60)
        speed = tokens / max(now - self._logged, 1e-9)
        self._logged = now
        text = f"loss {history.training[-1][1]:.3f}, {speed:,.0f} tokens/s, {minutes}:{seconds:02} left"
        self._bar.update(self._task, description=text)
        if self._bar.disable:
            self.say(f"step {history.step}/{self._steps}: {text}")
        return speed

    def restart_clock(self) -> None:
        """The time since the last log, which a validation and a save took, then counts towards no speed."""
        self._logged = time.monotonic()

    def validated(self, history: History) -> None:
        self.say(f"step {history.step}/{self._steps}: validation loss {history.validation[-1][1]:.4f}")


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


def sample(model: PreTrainedModel, tokenizer: Any, prompt: torch.Tensor) -> str:
    """prompt: [1, T]."""
    length = min(prompt.shape[1] + SAMPLE_TOKENS, context_of(model) or sys.maxsize)
    options = {"do_sample": True, "top_k": 40, "max_length": length, "pad_token_id": tokenizer.eos_token_id}
    ids = model.eval().generate(prompt, attention_mask=torch.ones_like(prompt), **options)
    return str(tokenizer.decode(ids[0], skip_special_tokens=True))
