"""Reads what a model's classes, code and config say about it, so that no family needs code of its own."""

import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import CodeType, ModuleType
from typing import Any

import torch
from transformers import GenerationMixin, PreTrainedModel
from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

TRANSFORMERS = ("transformers.", "kernels.")  # transformers decorates its layers with the `kernels` package
LIBRARIES = (*TRANSFORMERS, "torch.nn.")
MASKS = "ALL_MASK_ATTENTION_FUNCTIONS"
RECURRENT_MASK = "create_recurrent_attention_mask"
KEPT_FUNCTIONS = 4096  # the size of the caches that are keyed by function. Every step asks about the same few
CONTEXT_SETTINGS = ("max_position_embeddings", "max_target_positions", "max_seq_len")


@dataclass(frozen=True)
class Traits:
    """How a model of one class can be called."""

    unmodified: Any  # the class that the model had before it was fused
    positional: tuple[str, ...]  # forward's positional parameters, in order
    keywords: tuple[str, ...]  # all of forward's named parameters
    takes_any: bool  # whether forward has **kwargs
    generates: bool
    is_language_model: bool
    home: ModuleType  # the module that defines forward
    with_masks: tuple[str, ...]  # the attention implementations under which forward can take our masks
    is_hybrid: bool  # whether forward makes a mask for recurrent layers
    parent: "Traits | None"  # for a user's subclass, the traits of the transformers class whose forward it overrides

    @staticmethod
    @functools.cache
    def of(kind: Any) -> "Traits":
        """A subclass's `forward(self, *args, **kwargs)` is assumed to pass its arguments on to its parent's."""
        for base in kind.__mro__:
            parameters = list(inspect.signature(base.forward).parameters.values())[1:]
            if all(parameter.kind is not parameter.VAR_POSITIONAL for parameter in parameters):
                break
        keywords = tuple(p.name for p in parameters if p.kind is not p.VAR_KEYWORD)
        models = [base for base in kind.__mro__ if issubclass(base, PreTrainedModel)]
        parents = [base for base in models if _is_from_transformers(base) and _is_from_transformers(base.forward)]
        generates = issubclass(kind, GenerationMixin)
        return Traits(
            unmodified=kind,
            positional=tuple(p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD),
            keywords=keywords,
            takes_any=any(p.kind is p.VAR_KEYWORD for p in parameters),
            generates=generates,
            is_language_model=generates or any(base.__name__.endswith("ForMaskedLM") for base in models),
            home=sys.modules.get(kind.forward.__module__) or sys.modules[kind.__module__],
            with_masks=implementations_with_masks(kind) if "attention_mask" in keywords else (),
            is_hybrid=RECURRENT_MASK in words_in(kind),
            parent=Traits.of(parents[0]) if parents and not _is_from_transformers(kind.forward) else None,
        )

    @property
    def has_transformers_forward(self) -> bool:
        """True if transformers wrote the forward. Only such code is given stand-ins for tensors.

        Other code may pass a stand-in to something that cannot take one, such as an autograd function.
        """
        return _is_from_transformers(self.unmodified.forward)

    def takes(self, name: str) -> bool:
        return self.takes_any or name in self.keywords

    def is_causal(self, model: Any) -> bool:
        config = model.config
        if config.is_encoder_decoder or not model._fusion.is_backbone:
            return self.generates and not config.is_encoder_decoder
        return getattr(config, "is_decoder", False) or config.model_type not in MODEL_FOR_MASKED_LM_MAPPING_NAMES

    def by_name(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """Adds the positional arguments to `kwargs`, and returns that."""
        if len(args) > len(self.positional):
            raise TypeError(f"forward() takes {len(self.positional)} positional arguments, and got {len(args)}")
        for name, value in zip(self.positional, args, strict=False):
            if name in kwargs:
                raise TypeError(f"forward() got multiple values for argument {name!r}")
            kwargs[name] = value
        return kwargs


def _is_from_transformers(code: Any) -> bool:
    return code.__module__.startswith("transformers.")


def implementations_with_masks(kind: type) -> tuple[str, ...]:
    """Returns the attention implementations under which a backbone of this class can be given our mask function.

    It must take its masks from transformers' mask interface, and must never test for the implementation's name, except
    in a method that is shown the real name.
    """
    words = words_in(kind, without=methods_that_test_the_name(kind))
    return tuple(name for name in ("sdpa", "eager") if MASKS in words and name not in words)


def methods_that_test_the_name(kind: Any) -> tuple[str, ...]:
    """Returns the methods that a forward calls which test for the attention implementation's name, and make no mask."""
    methods = [name for name in words_in(kind) if inspect.isfunction(inspect.getattr_static(kind, name, None))]
    words = {name: words_in(kind, name) for name in methods}
    return tuple(
        name for name, own in words.items() if own & {"sdpa", "eager"} and MASKS not in own and name != "forward"
    )


def context_of(model: Any) -> int | None:
    return context_in(model.config)


def context_in(config: Any) -> int | None:
    """Returns the context length. Recurrent models and those with ALiBi may have none."""
    config = config.get_text_config(decoder=True) if config.sub_configs else config
    sizes = (getattr(config, name, None) for name in CONTEXT_SETTINGS)
    return next((size for size in sizes if isinstance(size, int) and size > 0), None)


def has_position_table(model: Any) -> bool:
    """True if positions index a table that ends with the context. Some tables have two more rows, for padding."""
    context = context_of(model) or 0
    embeddings = [module for module in model.modules() if isinstance(module, torch.nn.Embedding)]
    sizes = [module.num_embeddings for module in embeddings if module is not model.get_input_embeddings()]
    is_learnt = any(context <= size <= context + 2 for size in sizes)
    return is_learnt or any(buffer.ndim == 2 and len(buffer) == context for buffer in model.buffers())


def unmodified_forward(module: torch.nn.Module) -> Callable[..., Any]:
    """Returns the forward of the module's class. For a swapped layer, that is the class that it had before."""
    kind = type(module)
    return (_swapped_from(kind.forward) or kind).forward


@functools.lru_cache(KEPT_FUNCTIONS)
def _swapped_from(forward: Any) -> Any:
    """Returns the unmodified class, if this is a swapped class's forward and no one has patched it."""
    while hasattr(forward, "unswapped") and is_written_in(TRANSFORMERS, forward):  # it wraps each subclass's forward
        forward = forward.__wrapped__
    return getattr(forward, "unswapped", None) if is_written_in(("fastfeed.",), forward) else None


@functools.lru_cache(KEPT_FUNCTIONS)
def is_written_in(libraries: tuple[str, ...], function: Any) -> bool:
    """Goes by the function's globals, since a wrapper copies `__module__` from the function that it wraps."""
    return getattr(function, "__globals__", {}).get("__name__", "").startswith(libraries)


@functools.cache
def words_in(kind: Any, method: str = "forward", without: tuple[str, ...] = ()) -> frozenset[str]:
    """Returns the names and strings in a class's method, and in all of transformers' code that the method calls."""
    words: set[str] = set()
    functions = [getattr(kind, method)]
    for function in functions:
        function = inspect.unwrap(function)
        if is_written_in(TRANSFORMERS, function):
            own = set(_words(function.__code__))
            named = [function.__globals__.get(word) or getattr(kind, word, None) for word in own.difference(without)]
            functions += [each for each in named if inspect.isfunction(each) and each not in functions]
            words |= own
    return frozenset(words)


def _words(item: Any) -> Iterator[str]:
    if isinstance(item, str):
        yield item
    elif isinstance(item, CodeType):
        yield from _words(item.co_names + item.co_consts)
    elif isinstance(item, tuple | frozenset):
        for each in item:
            yield from _words(each)
