"""The state of a fused model: what it remembers between calls, and what is known about the current call."""

import contextlib
import itertools
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch

from fastfeed.models.attention.documents import Boundary
from fastfeed.notices import notice

Result = TypeVar("Result")

TARGETS = ("labels", "shift_labels")
AUDIO = "input_features"  # what a speech encoder takes in place of tokens
CACHES = ("cache", "past_key_values", "cache_params")  # the arguments that bring the state of earlier tokens

_models: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
_numbers = itertools.count()


@dataclass
class Fusion:
    """The `_fusion` attribute of a fused model, and of each backbone in it. Copies and pickles start a new one."""

    key: str  # stands for the module in compiled code. It is the same in each run, so the compiler's cache hits
    owner: str  # the key of the model that was given to `fuse`
    is_backbone: bool
    head: tuple[str, ...] = ()  # the attribute names that lead from the model to its output layer
    outcomes: dict[str, str] = field(default_factory=dict)  # what `print(model)` says of each part
    warned: set[str] = field(default_factory=set)  # the topics that have had their warning
    verdicts: dict[Any, Any] = field(default_factory=dict)  # the packing probe's result for each kind of call
    displaced_hub_kernels: bool = False
    graphs: Any = None  # a backbone's `Graphs`, unless they are switched off


def is_fused(model: torch.nn.Module) -> bool:
    return "_fusion" in vars(model)


def inside_peft(model: Any) -> torch.nn.Module:
    """Returns the transformers model that a PEFT model wraps. Any other model is returned as it is."""
    return model.get_base_model() if hasattr(type(model), "get_base_model") else model


def attach(model: Any, head: str | None, backbones: Sequence[Any]) -> None:
    """Gives the model and its backbones a new state. The model may itself be one of the backbones."""
    owner = _register(model)
    model._fusion = Fusion(owner, owner, model in backbones, tuple(head.split(".")) if head else ())
    for backbone in backbones:
        if backbone is not model:
            shared = {"outcomes": model._fusion.outcomes, "warned": model._fusion.warned}
            backbone._fusion = Fusion(_register(backbone), owner, is_backbone=True, **shared)


def _register(module: Any) -> str:
    key = f"model {next(_numbers)}"
    _models[key] = module
    return key


def model_of(key: str) -> Any:
    """Returns None if that model has been freed, since a backbone can outlive its owner."""
    return _models.get(key)


def graphs_in(model: torch.nn.Module) -> list[Any]:
    """Returns the `Graphs` of each backbone whose graphs are not switched off."""
    states = [vars(module).get("_fusion") for module in model.modules()]
    return [state.graphs for state in states if state and state.graphs]


def untraced(function: Callable[..., Result]) -> Callable[..., Result]:
    """Decorates `function(model, ...)`, so that torch.compile runs it once while tracing and keeps its result.

    Dynamo passes such a function only constants and copies of tensors, so the model is passed as its key.
    """

    @torch.compiler.assume_constant_result
    def by_key(key: str, *arguments: Any) -> Result:
        return function(_models[key], *arguments)

    def call(model: Any, *arguments: Any) -> Result:
        return by_key(model._fusion.key, *arguments) if torch.compiler.is_compiling() else function(model, *arguments)

    return call


@untraced
def warn_once(model: Any, topic: str, message: str) -> None:
    if topic not in model._fusion.warned:
        model._fusion.warned.add(topic)
        notice(message)


@untraced
def record(model: Any, part: str, outcome: str) -> None:
    """Sets what `print(model)` says of one part: "loss", "attention" or "layers"."""
    model._fusion.outcomes[part] = outcome


class Call:
    """What the outermost fused forward has decided. The forwards inside it read that from `this_thread.call`."""

    def __init__(
        self,
        owner: str,
        takes_stand_in: bool = False,
        boundary: Boundary | None = None,
        made_up_positions: bool = False,
    ) -> None:
        self.owner = owner
        self.made_up_positions = made_up_positions  # whether the backbone gets positions that the caller never gave
        self.boundary = boundary  # how the positions mark the start of a document. None if they mark none
        self.takes_stand_in = takes_stand_in  # whether the layers may get a `DocumentMask` as their attention mask
        self.most_documents: int | None = None  # in a capture, the most documents that a replayed batch can hold
        self.is_real: torch.Tensor | None = None  # in a capture of eager attention, bool [B, T]: False for filler
        self.may_read_positions = False  # whether counting the documents may sync, because transformers would too
        self.has_router_mask = False  # whether the attention mask was made up for a router's loss alone
        self.is_probe = False
        self.skip_logits: bool | None = None  # as the caller passed it
        self.is_from_subclass = False  # whether a user's forward has passed labels to `super().forward`
        self.unknown_mask_uses = 0  # how often code other than our attention function has read a `DocumentMask`
        self.kernels: list[Any] = []  # the `Part` that each layer kernel has taken over


class _Thread(threading.local):
    def __init__(self) -> None:
        self.call: Call | None = None
        self.embedded: torch.Tensor | None = None  # the ids that the caller embedded by itself, before the call
        self.scores: Any = None  # the `Scores` that a trainer is collecting


this_thread = _Thread()


@contextlib.contextmanager
def inside(call: Call | None) -> Iterator[None]:
    """Makes `call` this thread's current call for the length of the block."""
    before = this_thread.call
    this_thread.call = call
    try:
        yield
    finally:
        this_thread.call = before
        this_thread.embedded = None


def has_any(kwargs: dict[str, Any], names: tuple[str, ...]) -> bool:
    return any(kwargs.get(name) is not None for name in names)


def is_generation(kwargs: dict[str, Any]) -> bool:
    return not torch.is_grad_enabled() and has_any(kwargs, CACHES) and not has_any(kwargs, TARGETS)


def has_own_mask(kwargs: dict[str, Any]) -> bool:
    """True if the attention mask says more than where the padding is, as a 4-D mask does."""
    mask = kwargs.get("attention_mask")
    return mask is not None and getattr(mask, "ndim", 4) != 2


def input_name(kwargs: dict[str, Any]) -> str | None:
    """Returns "input_ids" or "inputs_embeds", whichever holds the call's rows of tokens. None if neither does."""
    name = "input_ids" if kwargs.get("input_ids") is not None else "inputs_embeds"
    return name if getattr(kwargs.get(name), "ndim", None) == (2 if name == "input_ids" else 3) else None


def main_input(kwargs: dict[str, Any]) -> str | None:
    """Returns the name of the call's tokens, or else that of its audio. None if it has neither."""
    return input_name(kwargs) or (AUDIO if getattr(kwargs.get(AUDIO), "ndim", None) == 3 else None)
