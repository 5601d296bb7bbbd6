"""What a model's class says about how it can be called."""

import inspect
import sys
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import transformers


@dataclass(frozen=True)
class Traits:
    stock: Any  # the class
    positional: tuple[str, ...]  # forward's parameters, in order
    keywords: tuple[str, ...]  # all that it names
    takes_any: bool  # whether it has **kwargs
    generates: bool
    home: ModuleType  # where forward was written

    @classmethod
    def of(cls, stock: Any) -> "Traits":
        """A subclass's `forward(self, *args, **kwargs)` is taken to hand its arguments on to its parent's."""
        for base in stock.__mro__:
            parameters = list(inspect.signature(base.forward).parameters.values())[1:]
            if all(parameter.kind is not parameter.VAR_POSITIONAL for parameter in parameters):
                break
        home = sys.modules.get(stock.forward.__module__) or sys.modules[stock.__module__]
        return cls(
            stock=stock,
            positional=tuple(p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD),
            keywords=tuple(p.name for p in parameters if p.kind is not p.VAR_KEYWORD),
            takes_any=any(p.kind is p.VAR_KEYWORD for p in parameters),
            generates=issubclass(stock, transformers.GenerationMixin),
            home=home,
        )

    @property
    def has_stock_forward(self) -> bool:
        """Other code may give a tensor's stand-in to something that cannot take one, such as an autograd function."""
        return self.stock.forward.__module__.startswith("transformers.")

    def takes(self, name: str) -> bool:
        return self.takes_any or name in self.keywords

    def is_causal(self, model: Any) -> bool:
        return self.generates and not model.config.is_encoder_decoder

    def by_name(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        if len(args) > len(self.positional):
            raise TypeError(f"forward() takes {len(self.positional)} positional arguments, and got {len(args)}")
        for name, value in zip(self.positional, args, strict=False):
            if name in kwargs:
                raise TypeError(f"forward() got multiple values for argument {name!r}")
            kwargs[name] = value
        return kwargs
