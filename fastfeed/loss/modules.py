"""The losses as modules. Pickles name this file and its classes."""

from collections.abc import Callable
from typing import Any

import torch

from fastfeed.backends.operands import LossOptions
from fastfeed.loss.functional import checked_options, cross_entropy, linear_cross_entropy
from fastfeed.loss.targets import check_class_weights


class _Loss(torch.nn.Module):
    """Holds the keyword arguments of a loss function as attributes. Tensors are buffers, and move with it."""

    def __init__(self, function: Callable[..., Any], options: dict[str, Any]) -> None:
        super().__init__()
        defaults = {name: value for name, value in (function.__kwdefaults__ or {}).items() if name != "bias"}
        if unknown := options.keys() - defaults.keys():
            raise TypeError(f"{type(self).__name__} takes no {min(unknown)!r}; it takes {', '.join(defaults)}")
        self._names = tuple(defaults)
        given = defaults | options
        checked_options(**{name: given[name] for name in LossOptions._fields if name in given})
        if isinstance(given["class_weights"], torch.Tensor):
            check_class_weights(given["class_weights"])
        for name, value in given.items():
            if isinstance(value, torch.Tensor) and not isinstance(value, torch.nn.Parameter):
                self.register_buffer(name, value)
            else:
                setattr(self, name, value)

    def _options(self, **of_this_call: Any) -> dict[str, Any]:
        given = {name: value for name, value in of_this_call.items() if value is not None}
        return {name: getattr(self, name) for name in self._names} | given

    def extra_repr(self) -> str:
        shown = {
            name: list(value.shape) if torch.is_tensor(value) else value for name, value in self._options().items()
        }
        return ", ".join(f"{name}={value!r}" for name, value in shown.items())


class LinearCrossEntropyLoss(_Loss):
    """`linear_cross_entropy` as a module, with its keyword arguments. It owns no weight, so a tied head stays tied."""

    def __init__(self, **options: Any) -> None:
        super().__init__(linear_cross_entropy, options)

    def forward(
        self,
        hidden: torch.Tensor,
        weight: torch.Tensor,
        targets: torch.Tensor,
        bias: torch.Tensor | None = None,
        *,
        token_weights: torch.Tensor | None = None,
        max_targets: int | None = None,
    ) -> Any:
        options = self._options(token_weights=token_weights, max_targets=max_targets)
        return linear_cross_entropy(hidden, weight, targets, bias=bias, **options)


class CrossEntropyLoss(_Loss):
    """`cross_entropy` as a module, with its keyword arguments."""

    def __init__(self, **options: Any) -> None:
        super().__init__(cross_entropy, options)

    def forward(self, logits: torch.Tensor, targets: torch.Tensor, *, token_weights: torch.Tensor | None = None) -> Any:
        return cross_entropy(logits, targets, **self._options(token_weights=token_weights))
