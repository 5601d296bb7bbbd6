"""Finds a model's output layer, and for one call makes it return a stand-in for its logits."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from transformers.loss.loss_utils import LOSS_MAPPING

from fastfeed.models.fusion import untraced
from fastfeed.models.head.logits import Trace
from fastfeed.models.stand_in import view
from fastfeed.models.traits import Traits, is_written_in
from fastfeed.upstream.torch import CHILDREN, hooks_of
from fastfeed.upstream.transformers import forward_slot, has_assigned_loss

FSDP = "torch.distributed.fsdp"
HARMLESS_HOOKS = ("torch.", "transformers.", "accelerate.", "peft.")  # libraries whose hooks never call an output layer
# peft's wrappers for `modules_to_save` and trainable tokens. Each one's forward ends in one `F.linear` of its input.
PEFT_WRAPPERS = {"ModulesToSaveWrapper", "TrainableTokensWrapper", "TrainableTokensLayer"}

# The ways to get the output layer's weights without computing its logits.
READ = "read"  # they are plain attributes
BORROW = "borrow"  # FSDP or a device map loads them when the layer is called
ASK = "ask"  # a wrapper from peft chooses them
CALL = "call"  # there is no way, so the layer runs and builds all its logits


def find(model: Any) -> str | None:
    """Returns the output layer's name. If the model names none, it is the last layer as wide as the vocabulary."""
    head = model.get_output_embeddings()
    vocab = getattr(model.config.get_text_config(decoder=True), "vocab_size", None)
    names = [name for name, module in model.named_modules() if module is head]
    if not names and Traits.of(model._unmodified_class).is_language_model:
        names = [name for name, module in model.named_modules() if getattr(module, "out_features", 0) == vocab]
    return names[-1] if names else None


@untraced
def obstacle(model: Any, is_traced: bool) -> str | None:
    """Returns why the model cannot take a stand-in for its logits, or None. Unknown code must never meet one."""
    loss_function = getattr(type(model), "loss_function", None)
    has_own_loss = has_assigned_loss(model) or not isinstance(loss_function, property)
    usual_loss = LOSS_MAPPING.get(getattr(model, "loss_type", None), LOSS_MAPPING["ForCausalLM"])
    if has_own_loss or not usual_loss.__module__.startswith("transformers."):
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
    if is_traced and any(
        not _home_of(hook).startswith(HARMLESS_HOOKS) for each in model.modules() for hook in _hooks(each)
    ):
        return "it is compiled and has hooks, which might call its output layer"
    return None


def is_only_called(model: Any) -> bool:
    """True if the output layer has to be called, and so builds all its logits."""
    return _access(model, False) == CALL


class _Head:
    """Takes the output layer's place for one call, and returns a stand-in for the logits."""

    def __init__(self, layer: Any, trace: Trace, access: str) -> None:
        self._layer = layer
        self._trace = trace
        self._access = access

    def __getattr__(self, name: str) -> Any:
        return getattr(self._layer, name)

    def __call__(self, hidden: Any, *args: Any, **kwargs: Any) -> Any:
        layer = self._layer
        if self._access == CALL or args or kwargs or not isinstance(hidden, torch.Tensor):
            result = layer(hidden, *args, **kwargs)
        elif self._access == READ:
            result = hidden, layer.weight, layer.bias
        elif self._access == ASK:
            result = hidden, *layer(_AsksForWeights())
        else:
            result = _borrow(layer, hidden)
        if self._access != CALL and isinstance(result, tuple):
            return self._trace.of_head(*result)
        return self._trace.of_tensor(result) if type(result) is torch.Tensor else result


class _AsksForWeights:
    """An input that makes `F.linear` return its weight and bias, which peft chooses by the adapters that are active."""

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        def weights(input: Any, weight: torch.Tensor, bias: torch.Tensor | None = None) -> Any:
            return weight, bias

        return weights(*args, **kwargs or {}) if function is F.linear else NotImplemented


def run(model: Any, traits: Traits, trace: Trace, skip_logits: bool, kwargs: dict[str, Any]) -> Any:
    """Runs the unmodified forward, with an output layer that returns a stand-in."""
    access = _access(model, torch.compiler.is_compiling()) if skip_logits else CALL
    *path, name = model._fusion.head
    parent = functools.reduce(getattr, path, model)
    layer = getattr(parent, name)
    head = _Head(layer, trace, access)
    if not torch.compiler.is_compiling():
        return traits.unmodified.forward(_with_head(model, model._fusion.head, head), **kwargs)

    # Dynamo cannot trace a view. Changing the model is safe here, since Dynamo records no net mutation.
    children = getattr(parent, CHILDREN)
    children[name] = head
    try:
        with _traceable_criterion(traits):
            return traits.unmodified.forward(model, **kwargs)
    finally:
        children[name] = layer


def _with_head(module: Any, path: tuple[str, ...], head: _Head) -> Any:
    """Returns a view of `module`, with `head` at the end of `path`."""
    if not path:
        return head
    child = {path[0]: _with_head(getattr(module, path[0]), path[1:], head)}
    viewed = view(module, **child)
    slot = forward_slot(module)
    is_mapped = slot != "forward" and isinstance(module.forward, functools.partial)  # bound to the real module
    if is_mapped and getattr(vars(module)[slot], "__func__", None) is type(module).forward:
        return _with_forward(module, functools.partial(type(module).forward, viewed), **child)
    return viewed


def _with_forward(module: Any, forward: Any, **attributes: Any) -> Any:
    """Returns a view of `module` whose call ends in `forward`, after its hooks and any device map."""
    slot = forward_slot(module)
    if slot != "forward":
        forward = functools.partial(module.forward.func, view(module, **{slot: forward}))
    return view(module, forward=forward, **attributes)


@untraced
def _access(model: Any, is_traced: bool) -> str:
    layer = model.get_submodule(".".join(model._fusion.head))
    return ASK if not is_traced and _is_in_pefts_wrapper(layer) else _access_to(layer)


def _is_in_pefts_wrapper(layer: Any) -> bool:
    """True if the layer is a wrapper from peft around plain linear layers, with no hook or patch on any of them."""
    if type(layer).__name__ not in PEFT_WRAPPERS:
        return False
    called = [each for each in layer.modules() if type(each).forward is not torch.nn.Module.forward]
    named = [each for each in called if type(each).__name__ in PEFT_WRAPPERS]
    wrappers = [each for each in named if is_written_in(("peft.",), type(each).forward)]
    is_unwatched = not any(_hooks(each) or "forward" in vars(each) for each in wrappers)
    return is_unwatched and all(_access_to(each) == READ for each in called if each not in wrappers)


def _access_to(layer: Any) -> str:
    kinds = [kind for kind in type(layer).__mro__ if not kind.__module__.startswith(FSDP)]
    hooks = _hooks(layer)
    is_mapped = forward_slot(layer) != "forward"
    forward = vars(layer).get(forward_slot(layer))
    linear = torch.nn.Linear
    is_linear = kinds[0] is linear and (forward is None or getattr(forward, "__func__", 0) is linear.forward)
    is_unpatched = linear.__call__ is torch.nn.Module.__call__ and is_written_in(("torch.nn.",), linear.forward)
    if not (is_linear and is_unpatched) or any(not _home_of(hook).startswith(FSDP) for hook in hooks):
        return CALL
    if is_mapped and not isinstance(layer.forward, functools.partial):  # someone has wrapped the device map's forward
        return CALL
    if hooks or is_mapped:
        return BORROW
    return READ if _is_plain(layer.weight) else CALL


@torch.compiler.disable
def _borrow(layer: Any, hidden: torch.Tensor) -> Any:
    """Calls the layer with a forward that returns its operands, so that FSDP or a device map loads the weights."""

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
    """Returns the module's hooks, except for fastfeed's own, which change nothing."""
    return [hook for hook in hooks_of(module) if not _home_of(hook).startswith("fastfeed.")]


def _home_of(hook: Any) -> str:
    return getattr(getattr(hook, "func", hook), "__module__", None) or ""


@contextlib.contextmanager
def _traceable_criterion(traits: Traits) -> Iterator[None]:
    """Hides `CrossEntropyLoss` from Dynamo, which would make it a graph node and so bypass the stand-in."""
    original = torch.nn.CrossEntropyLoss
    owners = [torch.nn, traits.home] if hasattr(traits.home, "CrossEntropyLoss") else [torch.nn]
    for owner in owners:
        owner.CrossEntropyLoss = _criterion  # type: ignore[attr-defined]
    try:
        yield
    finally:
        for owner in owners:
            owner.CrossEntropyLoss = original  # type: ignore[attr-defined]


def _criterion(weight: torch.Tensor | None = None, **options: Any) -> Any:
    return lambda logits, targets: F.cross_entropy(logits, targets, weight, **options)
