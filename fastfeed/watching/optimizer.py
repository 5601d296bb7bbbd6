"""Find mistakes in the use of the optimizer, its learning-rate schedule and its GradScaler."""

import contextlib
from typing import Any

import numpy as np
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from fastfeed.upstream.torch import is_unused
from fastfeed.watching.calls import observed, users_line
from fastfeed.watching.model import ModelProbe
from fastfeed.watching.timeline import Timeline

EARLY = 0.5  # a learning rate that reaches zero within this share of the run is reported
MAX_LOOK_AHEAD = 200_000  # steps of a LambdaLR that are evaluated


class OptimizerProbe:
    """Hooks every optimizer, scheduler and GradScaler until `hooks` closes."""

    def __init__(self, hooks: contextlib.ExitStack, timeline: Timeline, model: ModelProbe) -> None:
        self._timeline = timeline
        self._model = model
        self._depth = 0  # of calls of `step`
        self._found: dict[str, str] = {}
        self._last_step: dict[int, tuple[int, int]] = {}  # for each optimizer, the batch and the forward call
        self._rates: dict[int, float] = {}  # the first optimizer's learning rate at each batch
        self._scheduler: Any = None
        self._scheduler_steps = 0
        self._has_new_scaler = False
        hooks.enter_context(register_optimizer_step_pre_hook(self._before_step))
        hooks.enter_context(register_optimizer_step_post_hook(self._after_step))
        hooks.enter_context(observed(torch.optim.lr_scheduler.LRScheduler, "step", self._before_scheduler_step))
        hooks.enter_context(observed(torch.amp.GradScaler, "scale", self._before_scale))

    def _before_step(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        self._depth += 1
        if self._depth > 1:  # a subclass is calling its parent's step
            return
        now = self._timeline.steps, self._model.calls
        if self._last_step.get(id(optimizer)) == now:
            self._found["double_step"] = (
                f"{users_line()}: the optimizer is stepped twice on the same gradients. scaler.step(optimizer) steps "
                "it already, and the second step applies an fp16 overflow that the scaler had skipped. Remove it."
            )
        if id(optimizer) not in self._last_step and (dtype := _rounding_dtype(optimizer)):
            self._found["lost_updates"] = (
                f"torch's {type(optimizer).__name__} steps {str(dtype).removeprefix('torch.')} weights, so each update "
                "that is small beside its weight is rounded away, and most are. Use fastfeed.AdamW, which keeps them."
            )
        if self._has_new_scaler and not self._last_step and optimizer.state:
            self._found["new_scaler"] = (
                "The GradScaler is new though training is not, so its scale starts again and steps are skipped. "
                "Make one for the whole run."
            )
        self._last_step[id(optimizer)] = now
        rates = [group["lr"] for group in optimizer.param_groups]
        is_first_optimizer = id(optimizer) == next(iter(self._last_step))
        if is_first_optimizer and not any(map(torch.is_tensor, rates)):  # reading a tensor could synchronize
            self._rates[self._timeline.steps] = max(rates)

    def _after_step(self, *_: Any) -> None:
        self._depth -= 1

    def _before_scheduler_step(self, scheduler: Any, *_: Any, **__: Any) -> None:
        self._scheduler = self._scheduler or scheduler
        self._scheduler_steps += scheduler is self._scheduler

    def _before_scale(self, scaler: Any, *_: Any, **__: Any) -> None:
        self._has_new_scaler |= scaler.is_enabled() and is_unused(scaler)

    def _batch_of_zero_rate(self, horizon: float) -> float | None:
        """Returns the batch at which the learning rate reached zero, or is expected to."""
        batches = list(self._rates)
        rates = np.array(list(self._rates.values()))
        if len(rates) < 3:
            return None
        if not rates[-2:].any():
            return batches[len(np.trim_zeros(rates, "b"))]
        if lambdas := getattr(self._scheduler, "lr_lambdas", None):  # transformers' schedules are such functions
            pace = self._scheduler_steps / self._timeline.steps
            ahead = range(min(int(horizon * pace), MAX_LOOK_AHEAD))
            zeros = (n for n in ahead if all(rule(self._scheduler.last_epoch + n) <= 1e-9 for rule in lambdas))
            return next((self._timeline.steps + n / pace for n in zeros), None)
        slopes = np.diff(rates[-3:]) / np.diff(batches[-3:])
        is_falling = slopes[1] <= 0.999 * slopes[0] < 0  # linearly or faster: a decay that flattens never reaches zero
        return batches[-1] - rates[-1] / slopes[1] if is_falling else None

    def findings(self, planned: int | None) -> list[tuple[str, str]]:
        """`planned` is the number of batches in the whole run, if that is known."""
        found = dict(self._found)
        horizon = EARLY * (planned or self._timeline.steps)
        if (zero := self._batch_of_zero_rate(horizon)) is not None and zero <= horizon:
            length = f" of {planned:,}, and is zero for {1 - zero / planned:.2%} of the run" if planned else ""
            found["zero_rate"] = (
                f"The learning rate reaches zero at batch {zero:,.0f}{length}. "
                "Size the schedule as optimizer steps an epoch times epochs."
            )
        return list(found.items())


def _rounding_dtype(optimizer: torch.optim.Optimizer) -> torch.dtype | None:
    """Returns the dtype of a 16-bit weight that one of torch's optimizers steps. Others may keep an fp32 copy."""
    algorithms = [kind for kind in type(optimizer).__mro__ if kind is not torch.optim.Optimizer]
    if not any(kind.__module__.startswith("torch.optim.") for kind in algorithms):
        return None
    weights = (weight for group in optimizer.param_groups for weight in group["params"] if weight.grad is not None)
    return next((weight.dtype for weight in weights if weight.itemsize == 2), None)
