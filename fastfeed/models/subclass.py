"""Converts a model to its fused class, and back.

The model, and each backbone in it, gets a subclass of its own class, whose `forward` wraps the unmodified one.
A class, unlike a hook or an instance attribute, is still found when PEFT calls `forward` directly, when DataParallel
copies the module, and when accelerate wraps it.
"""

import contextlib
import functools
import inspect
from typing import Any

import torch
import transformers
from transformers.loss.loss_utils import LOSS_MAPPING

from fastfeed.models import backbone, forward, fusion, layers
from fastfeed.models.fusion import is_fused, this_thread
from fastfeed.models.graphs import cache
from fastfeed.models.head import layer, targets
from fastfeed.models.layers import swapping, weights
from fastfeed.models.traits import Traits, is_written_in, methods_that_test_the_name
from fastfeed.notices import notice
from fastfeed.upstream import trl
from fastfeed.upstream.torch import MOVE, remove_pre_hook
from fastfeed.upstream.transformers import forward_slot, has_assigned_loss, implementation_of

PADDING_WARNING = "warn_if_padding_and_no_attention_mask"
LIGERS_FORWARD = "_ligers_forward"
WANTS_GRAPHS = "_wants_graphs"  # a backbone's attribute with `fuse`'s option, so that copies and pickles keep it


def convert(model: Any) -> None:
    name = type(model).__name__
    if not isinstance(model, transformers.PreTrainedModel):
        raise TypeError(
            f"fuse() takes a transformers model, and a {name} is not one. "
            "For another model, call linear_cross_entropy on its last hidden state; for a wrapper, fuse what it wraps"
        )
    _set_ligers_loss_aside(model)
    own_forward = vars(model).get(forward_slot(model))
    if own_forward is not None and not _is_class_forward(model, own_forward) and not trl.below_head(model):
        raise ValueError(
            f"this {name}'s forward has been replaced, as accelerate's prepare() does; call fuse() before that"
        )
    if not hasattr(model, "_unmodified_class"):
        _change_class(model, fused_class(type(model)))  # type: ignore[arg-type]
    _go_below_trls_head(model)
    had_hub_kernels = swapping.take_over_from_hub(model)  # first, since a patched layer is not swapped
    _attach(model)
    model._fusion.displaced_hub_kernels = had_hub_kernels


def revert(model: Any) -> None:
    if _is_part_of_another(model):
        return
    if "_unmodified_class" not in vars(type(model)):
        raise ValueError(f"this model became a {type(model).__name__} after fuse(); call unfuse() before sharding it")
    set_graphs(model, False)
    set_fp8(model, False)
    weights.separate(model)
    had_hub_kernels = model._fusion.displaced_hub_kernels
    for module in model.modules():
        if "_unmodified_class" in vars(type(module)):  # a sharded backbone keeps its class, but runs unfused
            _change_class(module, module._unmodified_class)
        for name in ("_fusion", PADDING_WARNING, WANTS_GRAPHS):
            vars(module).pop(name, None)
        remove_pre_hook(module, before_embedding)
    layers.restore(model)
    if had_hub_kernels and model.use_kernels:
        model.set_use_kernels(True)
    if LIGERS_FORWARD in vars(model):
        vars(model)[forward_slot(model)] = vars(model).pop(LIGERS_FORWARD).__get__(model)


def configure(model: Any, graphs: bool | None, fp8: bool) -> None:
    """Applies `fuse`'s options, and merges any weights that have been replaced."""
    weights.merge(model)
    set_graphs(model, graphs)
    set_fp8(model, fp8)


def check_fp8(model: Any) -> None:
    """Refuses a GPU that is too old before anything has changed. A model on the CPU may yet be moved."""
    if isinstance(model, transformers.PreTrainedModel) and model.device.type == "cuda":
        weights.check_gpu(model.device)


def set_fp8(model: Any, wanted: bool) -> None:
    copies = weights.Fp8Copies()
    for module in filter(is_fused, model.modules()):
        if old := vars(module).pop(weights.COPIES, None):
            old.drop()
        if wanted:
            vars(module)[weights.COPIES] = copies


def set_graphs(model: Any, wanted: bool | None) -> None:
    backbones = _backbones(model)
    for each in backbones:
        vars(each)[WANTS_GRAPHS] = wanted
        if wanted or wanted is None:
            each._fusion.graphs = each._fusion.graphs or cache.Graphs()
            each._fusion.graphs.is_asked_for = bool(wanted)
        elif each._fusion.graphs:
            each._fusion.graphs.release()
            each._fusion.graphs = None
    if wanted and not backbones:
        cache.warn(model, f"this {type(model).__name__} has no backbone with transformers' own forward")


def _backbones(model: Any) -> list[Any]:
    """Returns the backbones whose forward is transformers' own, or calls that through `super()`."""
    fused = [module for module in model.modules() if is_fused(module) and module._fusion.is_backbone]
    traits = [Traits.of(module._unmodified_class) for module in fused]
    return [module for module, its in zip(fused, traits, strict=True) if its.has_transformers_forward or its.parent]


def _set_ligers_loss_aside(model: Any) -> None:
    """Removes, until `unfuse`, the forward that Liger binds to a model. It only adds a fused loss, as ours does."""
    slot = forward_slot(model)
    function = getattr(vars(model).get(slot), "__func__", None)
    if is_written_in(("liger_kernel.",), function):
        notice("fastfeed's fused loss takes the place of Liger's, until unfuse(); the layers that Liger patched stay")
        vars(model)[LIGERS_FORWARD] = function
        del vars(model)[slot]
        if slot != "forward":
            vars(model)[slot] = type(model).forward.__get__(model)


def _go_below_trls_head(model: Any) -> None:
    """Makes TRL's wrapper call the fused forward, as if the model had been fused before the trainer was built."""
    cell = trl.below_head(model)
    if cell and cell.cell_contents == model._unmodified_class.forward.__get__(model):
        cell.cell_contents = type(model).forward.__get__(model)


def _attach(model: Any) -> None:
    """Fuses the parts of a model that has its fused class, also after it was built, copied or unpickled."""
    head = layer.find(model)
    has_loss = head or Traits.of(model._unmodified_class).is_language_model
    backbones = [each for each in backbone.find(model) if not (each is model and has_loss)]
    for each in backbones:
        if not hasattr(each, "_unmodified_class"):
            _change_class(each, fused_class(type(each)))  # type: ignore[arg-type]
    fusion.attach(model, head, backbones)
    layers.swap(model)
    for module in model.modules():
        remove_pre_hook(module, before_embedding)  # a copy brings the hook along
        if isinstance(module, transformers.PreTrainedModel):
            setattr(module, PADDING_WARNING, no_padding_warning)
    with contextlib.suppress(NotImplementedError):
        if isinstance(embedding := model.get_input_embeddings(), torch.nn.Module):
            embedding.register_forward_pre_hook(before_embedding)
    graphs = next((vars(each).get(WANTS_GRAPHS) for each in backbones), None)
    configure(model, graphs, weights.COPIES in vars(model))


def _describe(model: Any) -> list[str]:
    """Returns the lines that the model's `repr` gains."""
    head = ".".join(model._fusion.head)
    outcomes = {
        "loss": f"{head} and the loss become one op if they can, which the first call with labels will show",
        "attention": f"{implementation_of(model.config)}, not called yet",
        "layers": swapping.describe_expected(model),
    }
    if not head:
        outcomes["loss"] = "left alone, since the model has no language-model head"
    lines = [f"fastfeed {part}: {outcome}" for part, outcome in (outcomes | model._fusion.outcomes).items()]
    return lines + [f"fastfeed graphs: {each.describe()}" for each in fusion.graphs_in(model)]


def _is_part_of_another(model: Any) -> bool:
    return fusion.model_of(model._fusion.owner) not in (None, model)


def _is_class_forward(model: Any, method: Any) -> bool:
    """True if an instance attribute only repeats the class's forward. accelerate leaves one when it unwraps."""
    function = getattr(method, "__func__", None)
    is_mapped = forward_slot(model) != "forward"
    is_fused_forward = hasattr(function, "wraps_unmodified") and not trl.is_head(function)
    return is_fused_forward or (is_mapped and function is type(model).forward)


def _change_class(model: Any, kind: type) -> None:
    """Also updates any instance attribute that would go on calling the previous class's forward."""
    slot = forward_slot(model)
    repeats_class = _is_class_forward(model, vars(model).get(slot))
    model.__class__ = kind
    if repeats_class and slot == "forward":
        del model.forward
    elif repeats_class:
        vars(model)[slot] = type(model).forward.__get__(model)


@functools.cache
def fused_class(unmodified: Any) -> type:
    """Returns the subclass that models of this class take. It has the same name, which `save_pretrained` records."""
    traits = Traits.of(unmodified)

    @functools.wraps(unmodified.__init__)
    def init(self: Any, *args: Any, **kwargs: Any) -> None:  # as in `type(model).from_pretrained(...)`
        unmodified.__init__(self, *args, **kwargs)
        _attach(self)

    @functools.wraps(unmodified.set_use_kernels)
    def set_use_kernels(self: Any, *args: Any, **kwargs: Any) -> None:  # which `train()` and `eval()` call too
        unmodified.set_use_kernels(self, *args, **kwargs)
        if is_fused(self):
            self._fusion.displaced_hub_kernels |= swapping.take_over_from_hub(self)

    def move(self: Any, *args: Any, **kwargs: Any) -> Any:
        moved = getattr(unmodified, MOVE)(self, *args, **kwargs)
        if is_fused(self):
            weights.merge(self)
            for holder in filter(
                None, (vars(self).get(weights.COPIES), self._fusion.graphs)
            ):  # of the weights' old memory
                holder.forget_if_changed(self)
        return moved

    def reduce(self: Any, protocol: int) -> tuple[Any, ...]:
        state = {name: value for name, value in self.__getstate__().items() if name != "_fusion"}
        return new_fused, (unmodified,), state  # by name, pickle would find the unmodified class

    def set_state(self: Any, state: dict[str, Any]) -> None:
        unmodified.__setstate__(self, state)
        _attach(self)

    def extra_repr(self: Any) -> str:
        lines = _describe(self) if is_fused(self) and not _is_part_of_another(self) else []
        return "\n".join(filter(None, [unmodified.extra_repr(self), *lines]))

    def init_subclass(subclass: type, **options: Any) -> None:
        super(fused, subclass).__init_subclass__(**options)  # type: ignore[arg-type]
        targets.hide_count_from_fsdp(subclass)

    members = {
        "forward": _wrapped(traits, forward.forward),
        "extra_repr": extra_repr,
        "set_use_kernels": set_use_kernels,
        MOVE: move,
        "__init__": init,
        "__reduce_ex__": reduce,
        "__setstate__": set_state,
        "__init_subclass__": classmethod(init_subclass),
        "_unmodified_class": unmodified,
        "__module__": unmodified.__module__,
        "__qualname__": unmodified.__qualname__,
    }
    if traits.with_masks:
        members |= {
            name: backbone.with_real_config(getattr(unmodified, name))
            for name in methods_that_test_the_name(unmodified)
        }
    if unmodified.loss_function is transformers.PreTrainedModel.loss_function:
        members["loss_function"] = unmodified.loss_function.getter(_loss_function)
    bases = (unmodified,) if traits.parent is None else (unmodified, _below_subclass(traits.parent.unmodified))
    fused = type(unmodified.__name__, bases, members)
    return fused


@functools.cache
def _below_subclass(unmodified: Any) -> type:
    """Returns a class that goes between a user's subclass and transformers' class, where `super().forward` finds it."""
    members = {"forward": _wrapped(Traits.of(unmodified), forward.from_subclass), "__module__": unmodified.__module__}
    return type(unmodified.__name__, (unmodified,), members)


def _wrapped(traits: Traits, fused_forward: Any) -> Any:
    unmodified = traits.unmodified

    @functools.wraps(unmodified.forward)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not hasattr(self, "_fusion"):  # a wrapper or FSDP kept this function past unfuse()
            return unmodified.forward(self, *args, **kwargs)
        return fused_forward(self, traits, traits.by_name(args, kwargs))

    # Trainer and generate read the signature. accelerate would follow `__wrapped__` to the unfused forward.
    vars(forward).update(__signature__=inspect.signature(unmodified.forward), wraps_unmodified=True)
    del forward.__wrapped__
    return forward


def _loss_function(model: Any) -> Any:
    """Acts as transformers' property, without the line that it logs for GPT-2, which torch.compile cannot trace."""
    if getattr(model, "loss_type", None) is None and not has_assigned_loss(model):
        return LOSS_MAPPING["ForCausalLM"]
    return transformers.PreTrainedModel.loss_function.fget(model)


# Pickles of fused models name the three functions below, so they must keep their names and this module.


def new_fused(unmodified: type) -> Any:
    return object.__new__(fused_class(unmodified))


def before_embedding(_: torch.nn.Module, args: tuple[Any, ...]) -> None:
    """Notes the ids that prompt tuning embeds by itself. It passes the model no tensor that shows a packed batch."""
    if not torch.compiler.is_compiling() and this_thread.call is None and args:
        this_thread.embedded = args[0]


def no_padding_warning(input_ids: Any, attention_mask: Any) -> None:
    """Replaces transformers' warning of a missing attention mask, which synchronizes to read the ids."""
