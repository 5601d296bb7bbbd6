"""What a fused model remembers between calls, and what one call knows."""

import contextlib
import itertools
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch

from fastfeed.models.attention.boundaries import Boundary
from fastfeed.notices import notice

Result = TypeVar("Result")

_models: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
_numbers = itertools.count()


@dataclass
class Fusion:
    """The `_fusion` of a fused model, and of each backbone in it. Copies and pickles start a new one."""

    key: str  # names the module where only a constant can go. It is the same in each run, for the compiler's cache
    owner: str  # the key of the model that was given to `fuse`
    is_backbone: bool
    head: tuple[str, ...] = ()  # the names on the way from the model to its output layer
    outcomes: dict[str, str] = field(default_factory=dict)  # for each part, what the latest call did with it
    told: set[str] = field(default_factory=set)  # the topics of the warnings given
    verdicts: dict[Any, Any] = field(default_factory=dict)  # on packing, for each kind of call
    displaced_hub_kernels: bool = False
    graphs: Any = None  # a backbone's `Graphs`, unless they are switched off


def attach(model: Any, head: str | None, backbones: Sequence[Any]) -> None:
    """`model` may be its own backbone."""
    owner = _register(model)
    model._fusion = Fusion(owner, owner, model in backbones, tuple(head.split(".")) if head else ())
    for backbone in backbones:
        if backbone is not model:
            shared = {"outcomes": model._fusion.outcomes, "told": model._fusion.told}
            backbone._fusion = Fusion(_register(backbone), owner, is_backbone=True, **shared)


def _register(module: Any) -> str:
    key = f"model {next(_numbers)}"
    _models[key] = module
    return key


def model_of(key: str) -> Any:
    """None once it is gone, which a backbone may outlive."""
    return _models.get(key)


def graphs_in(model: torch.nn.Module) -> list[Any]:
    """The `Graphs` of each backbone that has them."""
    states = [vars(module).get("_fusion") for module in model.modules()]
    return [state.graphs for state in states if state and state.graphs]


class Call:
    """What the outermost fused forward has decided, for the ones inside it."""

    def __init__(self, owner: str, takes_stand_in: bool = False) -> None:
        self.owner = owner
        self.boundary: Boundary | None = None  # where the positions part documents, if they do
        self.takes_stand_in = takes_stand_in  # whether the model may get one for its attention mask
        self.most_documents: int | None = None  # in any batch that the graph being captured will be replayed on
        self.may_read_positions = False  # to count their documents, where transformers would synchronize too
        self.is_probe = False
        self.skip_logits: bool | None = None  # as the caller gave it
        self.is_from_subclass = False  # whether a user's forward has handed labels on to transformers'
        self.unknown_mask_uses = 0
        self.kernels: dict[Any, int] = {}  # how often each has run


class _Thread(threading.local):
    def __init__(self) -> None:
        self.call: Call | None = None
        self.embedded: torch.Tensor | None = None  # the ids that were embedded just before that
        self.scores: Any = None  # the `Scores` that a trainer is collecting


this_thread = _Thread()


@contextlib.contextmanager
def inside(call: Call | None) -> Iterator[None]:
    before = this_thread.call
    this_thread.call = call
    try:
        yield
    finally:
        this_thread.call = before
        this_thread.embedded = None


def untraced(function: Callable[..., Result]) -> Callable[..., Result]:
    """For `function(model, ...)`. Under torch.compile it runs once, while tracing, and its result is a constant.

    Dynamo hands such a function only constants and copies of tensors, so the model goes by its key.
    """

    @torch.compiler.assume_constant_result
    def by_key(key: str, *arguments: Any) -> Result:
        return function(_models[key], *arguments)

    def call(model: Any, *arguments: Any) -> Result:
        return by_key(model._fusion.key, *arguments) if torch.compiler.is_compiling() else function(model, *arguments)

    return call


@untraced
def warn_once(model: Any, topic: str, message: str) -> None:
    if topic not in model._fusion.told:
        model._fusion.told.add(topic)
        notice(message)


@untraced
def record(model: Any, part: str, outcome: str) -> None:
    """For `print(model)`."""
    model._fusion.outcomes[part] = outcome
