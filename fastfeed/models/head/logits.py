"""The stand-in for logits. It follows the model's own forward from the output layer to the loss.

Casts, views, scalars, `tanh` and an added bias only change its formula, and `F.cross_entropy` runs the fused loss on
that. Any other use replays the recorded steps on real logits, so it costs speed and never exactness.
"""

import contextlib
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from fastfeed.constants import IGNORE_INDEX
from fastfeed.models.head.formula import Formula, Scores
from fastfeed.models.stand_in import Function, StandIn, real


class TorchModes(NamedTuple):
    """The grad mode and autocast dtype under which an op ran, and must run again if it is computed later."""

    grad: bool
    autocast: torch.dtype | None

    @classmethod
    def on(cls, device: torch.device) -> "TorchModes":
        casts = device.type != "meta" and torch.is_autocast_enabled(device.type)
        return cls(torch.is_grad_enabled(), torch.get_autocast_dtype(device.type) if casts else None)


class Trace:
    """All the stand-ins of one forward, and what became of them."""

    def __init__(
        self, targets: torch.Tensor | None, items: Any, served: list[torch.Tensor], scores: Scores | None = None
    ) -> None:
        self.targets = targets  # `shift_labels`, which replace those that the model makes
        self.items = items  # `num_items_in_batch`
        self.served = served  # `labels` and `shift_labels` as they were given, which may have hints
        self.scores = scores  # filled in for a trainer that asked for them
        self.members: list[Logits] = []
        self.formula: Formula | None = None  # the logits of which the first loss was taken
        self.took_targets = False  # whether that loss used `targets`
        self.ignored_items = False  # whether that loss was a mean, although `items` was given
        self.unknown_use: str | None = None  # names the first op that needed real logits

    def of_head(self, hidden: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> "Logits":
        dtype = hidden.dtype if hidden.dtype == torch.float64 else TorchModes.on(hidden.device).autocast or hidden.dtype
        return Logits(self, Formula(hidden, hidden, weight, bias, dtype), F.linear, (hidden, weight, bias), {})

    def of_tensor(self, tensor: torch.Tensor) -> "Logits":
        return Logits(self, Formula.of_logits(tensor), _identity, (tensor,), {})

    def compute_all(self) -> None:
        """Computes every stand-in before a real tensor gets out, so that an edit in place cannot reach earlier ones."""
        for member in self.members:
            member.formula = Formula.of_logits(member.computed())

    def loss(self, formula: Formula, targets: torch.Tensor, reduction: str, **options: Any) -> torch.Tensor:
        """Returns the fused cross-entropy. The call's `shift_labels` replace the targets of the model's first loss.

        So they take effect also in models that would drop them, or that do not shift at all.
        """
        is_first = self.formula is None
        divides = False
        if is_first and self.targets is not None and reduction != "none":
            self.took_targets = self.targets.numel() == math.prod(formula.whole.shape[:-1])
            if self.took_targets:
                formula = formula._replace(rows=formula.whole)
                targets = self.targets.reshape(formula.rows.shape[:-1])
                divides = self.items is not None and reduction == "mean"
            elif self.unknown_use is None:
                raise ValueError(
                    f"`shift_labels` is {list(self.targets.shape)}, but the model has outputs for "
                    f"{list(formula.whole.shape[:-1])}; cut it as you cut `input_ids`, or leave it out"
                )
        if is_first:
            self.formula = formula
            self.ignored_items = self.items is not None and reduction == "mean" and not divides
            if self.scores and self.took_targets:
                self.scores.take(formula, targets, self.served)
                return self.scores.loss.clone()  # the model may add its router's loss in place
        loss = formula.reduced(targets, self.served, reduction="sum" if divides else reduction, **options).loss
        if not divides:
            return loss
        return loss / (self.items.to(loss.device) if isinstance(self.items, torch.Tensor) else self.items)


class Logits(StandIn):
    """Holds a formula for the fused loss, and the op that would compute the real logits."""

    def __init__(
        self, trace: Trace, formula: Formula, step: Function, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        self.trace = trace
        self.formula = formula
        self.shape = formula.shape
        self.dtype = formula.dtype
        self.device = formula.rows.device
        self.modes = TorchModes.on(self.device)
        self.step = step, args, kwargs
        self.tensor: torch.Tensor | None = None
        trace.members.append(self)

    def computed(self) -> torch.Tensor:
        if self.tensor is None:
            step, args, kwargs = self.step
            with _under(self.modes, self.device):
                self.tensor = step(*real(args, Logits.computed), **kwargs)
        return self.tensor

    def value(self) -> torch.Tensor:
        self.trace.unknown_use = self.trace.unknown_use or "an op that it does not know"
        self.trace.compute_all()
        return self.computed()

    def use(self, name: str, function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        is_reflected = name in ("mul", "add") and len(args) == 2 and args[1] is self
        operands = args[::-1] if is_reflected else args
        if operands and operands[0] is self and TorchModes.on(self.device) == self.modes:
            if name == "cross_entropy" and (loss := self._cross_entropy(*operands[1:], **kwargs)) is not None:
                return loss
            if (formula := self.formula.after(name, operands[1:], kwargs)) is not None:
                return Logits(self.trace, formula, function, args, kwargs)
        self.trace.unknown_use = self.trace.unknown_use or f"`{name}`"
        result = super().use(name, function, args, kwargs)
        return self if result is self.tensor else result  # an edit in place

    def _cross_entropy(
        self,
        target: torch.Tensor,
        weight: torch.Tensor | None = None,
        size_average: bool | None = None,
        ignore_index: int = IGNORE_INDEX,
        reduce: bool | None = None,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
    ) -> torch.Tensor | None:
        is_usual = weight is None and size_average is None and reduce is None and not target.is_floating_point()
        if not is_usual or self.ndim != 2:
            return None
        return self.trace.loss(
            self.formula, target, reduction, ignore_index=ignore_index, label_smoothing=label_smoothing
        )


def _identity(tensor: torch.Tensor) -> torch.Tensor:
    return tensor


@contextlib.contextmanager
def _under(modes: TorchModes, device: torch.device) -> Iterator[None]:
    if TorchModes.on(device) == modes:
        yield
        return
    with torch.set_grad_enabled(modes.grad), torch.autocast(device.type, modes.autocast, modes.autocast is not None):
        yield
