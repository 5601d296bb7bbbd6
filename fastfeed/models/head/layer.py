"""Find a model's output layer, and for one call make it return a stand-in for its logits."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from transformers.loss.loss_utils import LOSS_MAPPING

from fastfeed.models.fusion import untraced
from fastfeed.models.head.logits import Trace
from fastfeed.models.lora import heads
from fastfeed.models.modules import is_written_in
from fastfeed.models.traits import Traits
from fastfeed.models.views import view
from fastfeed.upstream.torch import CHILDREN, hooks_of
from fastfeed.upstream.transformers import forward_slot, has_assigned_loss

FSDP = "torch.distributed.fsdp"
OWN_HOOKS = ("torch.", "transformers.", "accelerate.", "peft.")  # libraries whose hooks never call an output layer


def find(model: Any) -> str | None:
    """The output layer's name. Where the model does not say, it is the last layer with an output for each token id."""
    head = model.get_output_embeddings()
    vocab = getattr(model.config.get_text_config(decoder=True), "vocab_size", None)
    names = [name for name, module in model.named_modules() if module is head]
    if not names and Traits.of(model._stock_class).is_language_model:
        names = [name for name, module in model.named_modules() if getattr(module, "out_features", 0) == vocab]
    return names[-1] if names else None


@untraced
def obstacle(model: Any, is_traced: bool) -> str | None:
    """Why no stand-in may enter this model's forward: code would see it that was not written for one."""
    loss_function = getattr(type(model), "loss_function", None)
    has_own_loss = has_assigned_loss(model) or not isinstance(loss_function, property)
    stock_loss = LOSS_MAPPING.get(getattr(model, "loss_type", None), LOSS_MAPPING["ForCausalLM"])
    if has_own_loss or not stock_loss.__module__.startswith("transformers."):
        return "it has a loss_function of its own"
    if F.cross_entropy.__module__ != F.__name__:
        return "torch's cross_entropy has been replaced"
    if not model._fusion.head:
        return "it has no output layer"
    module = model
    for name in model._fusion.head[:-1]:
        module = getattr(module, name)
        if _hooks(module) or not type(module).__module__.startswith(("transformers.", "torch.nn.")):
            return f"`{name}`, around its output layer, is hooked or replaced"
    if is_traced and any(not _home_of(hook).startswith(OWN_HOOKS) for each in model.modules() for hook in _hooks(each)):
        return "it is compiled and has hooks, which might call its output layer"
    return None


def is_only_called(model: Any) -> bool:
    """Whether the output layer has to be called, and so builds all its logits."""
    return _way_to_weights(model, False) == "call"


class _Head:
    """Takes the output layer's place, and answers for its attributes."""

    def __init__(self, layer: Any, trace: Trace, way: str) -> None:
        self._layer = layer
        self._trace = trace
        self._way = way

    def __getattr__(self, name: str) -> Any:
        return getattr(self._layer, name)

    def __call__(self, hidden: Any, *args: Any, **kwargs: Any) -> Any:
        layer = self._layer
        if self._way == "call" or args or kwargs or not isinstance(hidden, torch.Tensor):
            result = layer(hidden, *args, **kwargs)
        elif self._way == "read":
            result = hidden, layer.weight, layer.bias
        elif self._way == "ask":
            result = heads.operands_of(layer, hidden)
        else:
            result = _borrow(layer, hidden)
        if self._way != "call" and isinstance(result, tuple):
            return self._trace.of_head(*result)
        return self._trace.of_tensor(result) if type(result) is torch.Tensor else result


def run(model: Any, traits: Traits, trace: Trace, skip_logits: bool, kwargs: dict[str, Any]) -> Any:
    """The stock forward, in which the output layer returns a stand-in."""
    way = _way_to_weights(model, torch.compiler.is_compiling()) if skip_logits else "call"
    *path, name = model._fusion.head
    parent = model
    for step in path:
        parent = getattr(parent, step)
    layer = getattr(parent, name)
    head = _Head(layer, trace, way)
    if not torch.compiler.is_compiling():
        return traits.stock.forward(_with_head(model, model._fusion.head, head), **kwargs)

    # Dynamo cannot trace a view. What is changed and changed back within a trace never really is.
    children = getattr(parent, CHILDREN)
    children[name] = head
    try:
        with _traceable_criterion(traits):
            return traits.stock.forward(model, **kwargs)
    finally:
        children[name] = layer


def _with_head(module: Any, path: tuple[str, ...], head: _Head) -> Any:
    """A view of `module`, with `head` at the end of `path`."""
    if not path:
        return head
    child = {path[0]: _with_head(getattr(module, path[0]), path[1:], head)}
    twin = view(module, **child)
    slot = forward_slot(module)
    is_mapped = slot != "forward" and isinstance(module.forward, functools.partial)  # which binds it to the module
    if is_mapped and getattr(vars(module)[slot], "__func__", None) is type(module).forward:
        return _with_forward(module, functools.partial(type(module).forward, twin), **child)
    return twin


def _with_forward(module: Any, forward: Any, **attributes: Any) -> Any:
    """A view of `module` whose call ends in `forward`, after its hooks and any device map."""
    slot = forward_slot(module)
    if slot != "forward":
        forward = functools.partial(module.forward.func, view(module, **{slot: forward}))
    return view(module, forward=forward, **attributes)


@untraced
def _way_to_weights(model: Any, is_traced: bool) -> str:
    """To "read" the output layer's weights, "borrow" them through its hooks, "ask" peft for them, or else "call" it."""
    layer = model.get_submodule(".".join(model._fusion.head))
    return "ask" if not is_traced and _is_in_pefts_wrapper(layer) else _way_to(layer)


def _is_in_pefts_wrapper(layer: Any) -> bool:
    """With only plain linear layers inside, and nothing that would see the call."""
    if not heads.only_chooses_weights(layer):
        return False
    called = [each for each in layer.modules() if type(each).forward is not torch.nn.Module.forward]
    wrappers = [each for each in called if heads.only_chooses_weights(each)]
    is_unwatched = not any(_hooks(each) or "forward" in vars(each) for each in wrappers)
    return is_unwatched and all(_way_to(each) == "read" for each in called if each not in wrappers)


def _way_to(layer: Any) -> str:
    kinds = [kind for kind in type(layer).__mro__ if not kind.__module__.startswith(FSDP)]
    hooks = _hooks(layer)
    is_mapped = forward_slot(layer) != "forward"
    forward = vars(layer).get(forward_slot(layer))
    linear = torch.nn.Linear
    is_linear = kinds[0] is linear and (forward is None or getattr(forward, "__func__", 0) is linear.forward)
    is_stock = linear.__call__ is torch.nn.Module.__call__ and is_written_in(("torch.nn.",), linear.forward)
    if not (is_linear and is_stock) or any(not _home_of(hook).startswith(FSDP) for hook in hooks):
        return "call"
    if is_mapped and not isinstance(layer.forward, functools.partial):  # someone has wrapped the device map's forward
        return "call"
    if hooks or is_mapped:
        return "borrow"
    return "read" if _is_plain(layer.weight) else "call"


@torch.compiler.disable
def _borrow(layer: Any, hidden: torch.Tensor) -> Any:
    """FSDP gathers the weights in a hook, and a device map loads them. So call the layer, with a forward that lends."""

    def lend(hidden: torch.Tensor) -> Any:
        if not _is_plain(layer.weight):
            return F.linear(hidden, layer.weight, layer.bias)
        operands = hidden, layer.weight, layer.bias
        if not _hooks(layer):
            return operands
        return tuple(None if tensor is None else tensor.clone() for tensor in operands)  # FSDP may free them on return

    return _with_forward(layer, lend)(hidden)


def _is_plain(weight: torch.Tensor) -> bool:
    return type(weight) in (torch.nn.Parameter, torch.Tensor) and weight.is_floating_point()


def _hooks(module: torch.nn.Module) -> list[Any]:
    """Less fastfeed's own, which only look."""
    return [hook for hook in hooks_of(module) if not _home_of(hook).startswith("fastfeed.")]


def _home_of(hook: Any) -> str:
    return getattr(getattr(hook, "func", hook), "__module__", None) or ""


@contextlib.contextmanager
def _traceable_criterion(traits: Traits) -> Iterator[None]:
    """Dynamo makes `CrossEntropyLoss()` a graph node without asking its arguments, so it must not see that class."""
    stock = torch.nn.CrossEntropyLoss
    owners = [torch.nn, traits.home] if hasattr(traits.home, "CrossEntropyLoss") else [torch.nn]
    for owner in owners:
        owner.CrossEntropyLoss = _criterion  # type: ignore[attr-defined]
    try:
        yield
    finally:
        for owner in owners:
            owner.CrossEntropyLoss = stock  # type: ignore[attr-defined]


def _criterion(weight: torch.Tensor | None = None, **options: Any) -> Any:
    return lambda logits, targets: F.cross_entropy(logits, targets, weight, **options)
