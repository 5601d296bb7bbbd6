"""Look at the optimizer, its schedule and its loss scale."""

import contextlib
from typing import Any

import numpy as np
import torch
from torch.optim import optimizer as optimizers

from fastfeed.upstream.torch import is_unused
from fastfeed.watching.model import ModelProbe
from fastfeed.watching.patches import callers, wrap
from fastfeed.watching.report import Finding

LONG_BEFORE = 0.5  # of the run
FURTHEST = 200_000  # steps of a schedule that are looked at


class OptimizerProbe:
    def __init__(self, model: ModelProbe) -> None:
        self.batch = 0
        self._model = model
        self._depth = 0
        self._found: dict[str, str] = {}
        self._last_step: dict[int, tuple[int, int]] = {}  # the batch and the forward call, for each optimizer
        self._rates: dict[int, float] = {}  # by batch, for the first optimizer
        self._schedule: Any = None
        self._schedule_steps = 0
        self._fresh_scaler = False

    def install(self, hooks: contextlib.ExitStack) -> None:
        hooks.enter_context(optimizers.register_optimizer_step_pre_hook(self._before_step))
        hooks.enter_context(optimizers.register_optimizer_step_post_hook(self._after_step))
        wrap(hooks, torch.optim.lr_scheduler.LRScheduler, "step", self._schedule_step)
        wrap(hooks, torch.amp.GradScaler, "scale", self._scale)

    def _before_step(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        self._depth += 1
        if self._depth > 1:  # a subclass calls its parent's step
            return
        if self._last_step.get(id(optimizer)) == (now := (self.batch, self._model.calls)):
            self._found["double_step"] = (
                f"{callers()[1]}: the optimizer is stepped twice on the same gradients. scaler.step(optimizer) steps "
                "it already, and the second step applies an fp16 overflow that the scaler had skipped. Remove it."
            )
        if id(optimizer) not in self._last_step and (dtype := _rounding_dtype(optimizer)):
            self._found["lost_updates"] = (
                f"torch's {type(optimizer).__name__} steps {str(dtype).removeprefix('torch.')} weights, so each update "
                "that is small beside its weight is rounded away, and most are. Use fastfeed.AdamW, which keeps them."
            )
        if self._fresh_scaler and not self._last_step and optimizer.state:
            self._found["new_scaler"] = (
                "The GradScaler is new though training is not, so its scale starts again and steps are skipped. "
                "Make one for the whole run."
            )
        self._last_step[id(optimizer)] = now
        if id(optimizer) == next(iter(self._last_step)):
            rates = [group["lr"] for group in optimizer.param_groups]
            if not any(isinstance(rate, torch.Tensor) for rate in rates):  # reading one could be a wait
                self._rates[self.batch] = max(rates)

    def _after_step(self, *_: Any) -> None:
        self._depth -= 1

    def _schedule_step(self, original: Any, schedule: Any, *args: Any, **kwargs: Any) -> Any:
        self._schedule = self._schedule or schedule
        self._schedule_steps += schedule is self._schedule
        return original(schedule, *args, **kwargs)

    def _scale(self, original: Any, scaler: Any, *args: Any, **kwargs: Any) -> Any:
        if scaler.is_enabled() and is_unused(scaler):
            self._fresh_scaler = True
        return original(scaler, *args, **kwargs)

    def _zero_at(self, horizon: float) -> float | None:
        """The batch at which the learning rate is, or will be, zero."""
        batches = list(self._rates)
        rates = np.array(list(self._rates.values()))
        if len(rates) < 3:
            return None
        if not rates[-2:].any():
            return batches[len(np.trim_zeros(rates, "b"))]
        if lambdas := getattr(self._schedule, "lr_lambdas", None):  # transformers' schedules: plain functions
            pace = self._schedule_steps / self.batch
            now = self._schedule.last_epoch
            ahead = range(min(int(horizon * pace), FURTHEST))
            return next((self.batch + n / pace for n in ahead if all(f(now + n) <= 1e-9 for f in lambdas)), None)
        slopes = np.diff(rates[-3:]) / np.diff(batches[-3:])
        falling = slopes[1] <= 0.999 * slopes[0] < 0  # in a line or faster; a decay that flattens never gets there
        return batches[-1] - rates[-1] / slopes[1] if falling else None

    def findings(self, planned: int | None) -> list[Finding]:
        found = dict(self._found)
        horizon = LONG_BEFORE * (planned or self.batch)
        if (zero := self._zero_at(horizon)) is not None and zero <= horizon:
            length = f" of {planned:,}, and is zero for {1 - zero / planned:.2%} of the run" if planned else ""
            found["zero_rate"] = (
                f"The learning rate reaches zero at batch {zero:,.0f}{length}. "
                "Size the schedule as optimizer steps an epoch times epochs."
            )
        return [Finding(*item) for item in found.items()]


def _rounding_dtype(optimizer: torch.optim.Optimizer) -> torch.dtype | None:
    """That of a 16-bit weight which one of torch's own algorithms steps. Other libraries' may keep a master copy."""
    if not any(kind.__module__.startswith("torch.optim.") for kind in type(optimizer).__mro__ if _is_algorithm(kind)):
        return None
    weights = (weight for group in optimizer.param_groups for weight in group["params"] if weight.grad is not None)
    return next((weight.dtype for weight in weights if weight.itemsize == 2), None)


def _is_algorithm(kind: type) -> bool:
    return kind is not torch.optim.Optimizer and issubclass(kind, torch.optim.Optimizer)
