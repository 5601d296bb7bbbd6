"""Find the weights of an output layer that peft trains whole (`modules_to_save`) or in some rows (trainable tokens)."""

from typing import Any

import torch
import torch.nn.functional as F

from fastfeed.models.traits import is_written_in

WRAPPERS = {"ModulesToSaveWrapper", "TrainableTokensWrapper", "TrainableTokensLayer"}


def only_chooses_weights(module: torch.nn.Module) -> bool:
    """Whether it is a wrapper of peft's whose forward ends in one `F.linear` of its input."""
    kind = type(module)
    return kind.__name__ in WRAPPERS and is_written_in(("peft.",), kind.forward)


def operands_of(wrapper: Any, hidden: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]:
    """Returns `(hidden, weight, bias)`. peft's own code chooses the last two, by the adapters that are active."""
    weight, bias = wrapper(_Input())
    return hidden, weight, bias


class _Input:
    """Makes `F.linear` return its weight and bias."""

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        def weights(input: Any, weight: torch.Tensor, bias: torch.Tensor | None = None) -> Any:
            return weight, bias

        return weights(*args, **kwargs or {}) if function is F.linear else NotImplemented
