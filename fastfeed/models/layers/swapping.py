"""Swap a model's layers for ones that run our kernels, swap them back, and describe what the kernels take over.

A swapped layer is the same object, with a subclass of its own class. On a CUDA GPU, a norm then runs our kernel, and a
block, an attention layer or an MLP runs a rewritten forward. Anywhere else they run their original code. On every
device, `gelu_new` becomes one op, an attention layer calls fastfeed's attention function in place of sdpa, a recurrent
layer keeps packed documents apart, and a model around a backbone leaves the masks to it.
"""

import collections
import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
import transformers

from fastfeed.backends.operands import Activation
from fastfeed.models import backbone
from fastfeed.models.attention import function
from fastfeed.models.fusion import Call
from fastfeed.models.layers import binding, experts, recognition, recurrent, steps
from fastfeed.models.layers.patterns import Part
from fastfeed.models.ops import gate, running
from fastfeed.models.traits import unmodified_forward, words_in
from fastfeed.upstream.torch import CHILDREN
from fastfeed.upstream.transformers import HUB_REPOSITORY, has_hub_function, hub_functions, implementation_of

GELU_CHAIN = "NewGELUActivation"  # torch's tanh GELU, written as eight ops
STAYS_UNMODIFIED = "_stays_stock"  # marks a layer that `restore` could not give its class back. Pickles hold the name


def swap(model: torch.nn.Module) -> None:
    """Swaps all layers of a class or none, since FSDP and others choose the layers to wrap by one class."""
    candidates = [module for module in model.modules() if _may_swap(module)]
    classes = {type(module) for module in candidates if _is_model(module) or _parts(module) or _calls_attention(module)}
    for module in candidates:
        if type(module) in classes:
            module.__class__ = _swapped_class(type(module))  # type: ignore[arg-type]
            _pass_config_through_class(module)
    for module in model.modules():
        vars(module).pop(STAYS_UNMODIFIED, None)


def restore(model: torch.nn.Module) -> None:
    for module in model.modules():
        if "_unswapped" in vars(type(module)):
            module.__class__ = module._unswapped  # type: ignore[assignment]
            vars(module).pop("_real_config", None)
        elif hasattr(module, "_unswapped"):  # FSDP or a parametrization has since made a subclass, which has to stay
            vars(module)[STAYS_UNMODIFIED] = True


def new_swapped(original: type) -> Any:
    """Pickles of fused models name this function."""
    return object.__new__(_swapped_class(original))


def _may_swap(module: torch.nn.Module) -> bool:
    cls = type(module)
    is_a_layer = cls.__module__.startswith("transformers.") and (not _is_model(module) or backbone.is_wrapper(module))
    return is_a_layer and not hasattr(cls, "_unswapped") and "forward" not in vars(module)


def _is_model(module: torch.nn.Module) -> bool:
    return isinstance(module, transformers.PreTrainedModel)


def _calls_attention(module: torch.nn.Module) -> bool:
    return "config" in vars(module) and function.calls_attention(type(module))


def _pass_config_through_class(module: torch.nn.Module) -> None:
    """Sets the config again, so that the swapped class's property sees it."""
    if "config" in vars(module):
        module.config = vars(module)["config"]


def _is_patched(module: Any) -> bool:
    return isinstance(module, torch.nn.Module) and ("forward" in vars(module) or has_hub_function(module))


def _parts(module: torch.nn.Module) -> list[Part]:
    """Returns what kernels would take over in this module's own forward."""
    if type(module).__name__ == GELU_CHAIN and recognition.activation_kind(module) is Activation.GELU:
        return [Part.GELU]
    if (kind := recognition.norm_kind(module)) and kind.widens is not None:  # a LayerNorm alone is one op already
        return [Part.RMS_NORM]
    if recurrent.is_known(unmodified_forward(module)):
        return [Part.CONVOLUTION]
    if recognition.gated_norm_kind(module):
        return [Part.RMS_NORM, Part.ACTIVATION]
    if experts.activation_of(module):
        return [Part.EXPERTS]
    if not (vars(module)[CHILDREN] and (rewriting := steps.rewriting_of(module))):
        return []

    def child(name: str) -> Any:
        found = getattr(module, name, None)
        return None if _is_patched(found) else found

    scope = inspect.unwrap(unmodified_forward(module)).__globals__
    is_known: dict[Part, Callable[[str], Any]] = {
        Part.BRANCH: lambda name: recognition.norm_kind(child(name)),
        Part.ACTIVATION: lambda name: recognition.activation_kind(child(name)),
        Part.ROTATION: lambda name: any(
            recognition.is_rotation(scope.get(name), is_alone=each) for each in (False, True)
        ),
    }
    return [part for part, name in rewriting.sites if is_known[part](name)]


def _kernel_input(module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> torch.Tensor | None:
    """Returns the call's first argument, or None if the call may not run kernels.

    Generation and validation run the original code. A checkpoint's first forward has no gradient, but it trains.
    """
    if not running.is_eager() or not (module.training or torch.is_grad_enabled()):
        return None
    if STAYS_UNMODIFIED in module.__dict__ or has_hub_function(module):
        return None
    first: Any = args[0] if args else next(iter(kwargs.values()), None)
    if type(first) not in running.PLAIN:
        return None
    return first if binding.is_inside_a_layer() or running.suits(first.device) else None


@functools.cache
def _swapped_class(original: Any) -> type:
    unpatched_forward = original.forward

    def with_kernels(self: Any, *args: Any, **kwargs: Any) -> Any:
        if (first := _kernel_input(self, args, kwargs)) is not None:
            if experts.uses_interface(original.forward):
                return binding.call(functools.partial(experts.forward, original.forward), self, first, args, kwargs)
            if self.__dict__[CHILDREN] and (rewriting := steps.rewritten(original.forward)):
                return binding.call(rewriting.forward, self, first, args, kwargs)
            if len(args) == 1 and not kwargs and (form := steps.norm_for(recognition.norm_kind(self), self, first)):
                return steps.add_norm(first, form)[1]
            if len(args) == 2 and not kwargs and (output := steps.gated_norm(self, *args)) is not None:
                return output
        return original.forward(self, *args, **kwargs)

    def within_documents(self: Any, *args: Any, **kwargs: Any) -> Any:
        first = _kernel_input(self, args, kwargs)
        if (first is None and not recurrent.mask_in(args, kwargs)) or not recurrent.is_known(original.forward):
            return original.forward(self, *args, **kwargs)
        if first is None or not (rewriting := steps.rewritten(original.forward)):
            return recurrent.run(original.forward, self, *args, **kwargs)
        return binding.call(functools.partial(recurrent.run, rewriting.forward), self, first, args, kwargs)

    def around_backbone(self: Any, *args: Any, **kwargs: Any) -> Any:
        return backbone.run_wrapper(original.forward, self, args, kwargs)

    def gelu_in_one_op(self: Any, input: torch.Tensor) -> torch.Tensor:
        if original.forward is not unpatched_forward:
            return original.forward(self, input)
        if not torch.compiler.is_compiling():
            binding.count(Part.GELU)
        return gate.activate(Activation.GELU, input)

    def config(self: Any) -> Any:
        state = self.__dict__
        is_known = original.forward is unpatched_forward and "forward" not in state and STAYS_UNMODIFIED not in state
        is_sdpa = implementation_of(self._real_config) == "sdpa"  # our function takes the place of no other
        return function.Renamed(self._real_config) if is_known and is_sdpa else self._real_config

    def set_config(self: Any, config: Any) -> None:
        real = config.real_config if isinstance(config, function.Renamed) else config
        vars(self).update(config=real, _real_config=real)  # Dynamo cannot read `config` from behind this property

    def set_state(self: Any, state: dict[str, Any]) -> None:
        original.__setstate__(self, state)
        _pass_config_through_class(self)

    def reduce(self: Any, protocol: int) -> tuple[Any, ...]:
        return new_swapped, (original,), self.__getstate__()  # by name, pickle would find the original class

    ours: Callable[..., Any] = gelu_in_one_op if original.__name__ == GELU_CHAIN else with_kernels
    if recurrent.is_known(original.forward):
        ours = within_documents
    elif issubclass(original, transformers.PreTrainedModel):
        ours = around_backbone
    forward = functools.wraps(original.forward)(ours)
    vars(forward)["unswapped"] = original
    members = {"forward": forward, "__reduce_ex__": reduce, "_unswapped": original, "__module__": original.__module__}
    if function.calls_attention(original) and "config" in words_in(original):
        members |= {"config": property(config, set_config), "__setstate__": set_state}
    return type(original.__name__, (original,), members)


def take_over_from_hub(model: Any) -> bool:
    """Removes the Hugging Face hub's kernels from the layers that ours can compute. Returns whether there were any.

    transformers installs them in `from_pretrained`, and again at each `train()` and `eval()`. Each replaces one small
    layer's forward, which could then not be fused with the ops around it. Those from a user's `kernel_config` stay.
    """
    if not getattr(model, "use_kernels", False) or getattr(model, "kernel_config", None) is not None:
        return False
    layers = [module for module in model.modules() if _runs_hub_kernel(module)]
    ours = [layer for layer in layers if recognition.norm_kind(layer) or recognition.activation_kind(layer)]
    functions = [each for module in model.modules() for each in hub_functions(module) if _runs_hub_kernel(each)]
    ours += [each for each in functions if _wraps_rotation(type(each))]  # type: ignore[arg-type]
    for layer in ours:
        del layer.forward
        delattr(layer, HUB_REPOSITORY)
    return bool(ours)


def _runs_hub_kernel(layer: torch.nn.Module) -> bool:
    """Whether the layer's forward is the hub's, and not a patch that someone has put over that."""
    repository = vars(layer).get(HUB_REPOSITORY)
    forward = getattr(vars(layer).get("forward"), "__func__", None)
    return repository is not None and forward is _hub_forward(repository)


@functools.cache
def _hub_forward(repository: Any) -> Any:
    return repository.load().forward


@functools.cache
def _wraps_rotation(cls: type) -> bool:
    """Probes a new module of this class, which calls transformers' own function and not the hub's."""
    return recognition.is_rotation(cls())


def describe_expected(model: torch.nn.Module) -> str:
    """Says what kernels would take over on a GPU."""
    swapped = [module for module in model.modules() if hasattr(module, "_unswapped") and not _is_patched(module)]
    parts = [part for module in swapped for part in _parts(module)]
    return _listed(parts, "not trained yet; on a GPU, expect") or "left alone"


def describe_call(call: Call) -> str:
    return _listed(call.kernels, "in the latest training call,") or "left alone, since no kernel ran"


def _listed(parts: list[Part], when: str) -> str | None:
    counts = collections.Counter(parts)
    changes = [f"{counts[Part.GELU]} {Part.GELU}"] if Part.GELU in counts else []
    if kernels := [f"{counts[part]} {part}" for part in Part if part in counts and part is not Part.GELU]:
        changes.append(f"{when} kernels for {', '.join(kernels)}")
    return "; ".join([*changes, "the rest left alone"]) if changes else None
