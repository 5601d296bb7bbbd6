"""The class that a fused model takes.

Fusing gives one model a subclass of its own class, whose `forward` goes from the backbone straight to the fused loss.
A class, unlike a hook or an instance attribute, is still found when PEFT calls `forward` directly, when DataParallel
copies the module, and when accelerate wraps it.
"""

import functools
import inspect
from typing import Any

import torch

from fastfeed.models import counts, head
from fastfeed.models.families import family_of


def is_fused(model: torch.nn.Module) -> bool:
    return hasattr(type(model), "_stock_class")


@functools.cache
def fused_class(stock: Any) -> type:
    from transformers import modeling_outputs

    output_class = getattr(modeling_outputs, family_of(stock).output)
    positional = list(inspect.signature(stock.forward).parameters)[1:]

    @functools.wraps(stock.forward)  # Trainer and generate read the signature
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not is_fused(self):  # a wrapper kept this function past unfuse()
            return stock.forward(self, *args, **kwargs)
        for name, value in zip(positional, args, strict=False):
            if name in kwargs:
                raise TypeError(f"forward() got multiple values for argument {name!r}")
            kwargs[name] = value
        return head.forward(self, stock.forward, output_class, kwargs)

    def reduce(self: Any, protocol: int) -> tuple[Any, ...]:
        return new_fused, (stock,), self.__getstate__()  # by name, pickle would find the stock class

    def init_subclass(subclass: type, **options: Any) -> None:
        super(fused, subclass).__init_subclass__(**options)  # type: ignore[arg-type]
        counts.cover_under_fsdp(subclass)

    members = {
        "forward": forward,
        "__reduce_ex__": reduce,
        "__init_subclass__": classmethod(init_subclass),
        "_stock_class": stock,
        "__module__": stock.__module__,
    }
    fused = type(stock.__name__, (stock,), members)  # save_pretrained records the name
    return fused


def new_fused(stock: type) -> Any:
    """Pickles of fused models name this function."""
    return object.__new__(fused_class(stock))
