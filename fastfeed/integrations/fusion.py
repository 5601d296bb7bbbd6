"""`fuse` and `unfuse` for transformers' causal language models.

Fusing gives one model a subclass of its own class, whose `forward` goes from the backbone straight to the fused loss.
A class, unlike a hook or an instance attribute, is still found when PEFT calls `forward` directly, when DataParallel
copies the module, and when accelerate wraps it.
"""

import functools
import inspect
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from fastfeed.integrations import attention
from fastfeed.loss import cross_entropy, linear_cross_entropy
from fastfeed.source.flat import IGNORE_INDEX

Model = TypeVar("Model", bound=torch.nn.Module)


@dataclass(frozen=True)
class Family:
    """A model whose logits are exactly `lm_head(backbone(...).last_hidden_state)`."""

    attention: str  # the class of its attention layers
    output: str  # the class in transformers.modeling_outputs that it returns


FAMILIES = {
    "GPT2LMHeadModel": Family("GPT2Attention", "CausalLMOutputWithCrossAttentions"),
    "LlamaForCausalLM": Family("LlamaAttention", "CausalLMOutputWithPast"),
}


class OneOpGELU(torch.nn.GELU):
    """`gelu_new` is this function, written as a chain of eight elementwise ops."""

    def __init__(self, stock: torch.nn.Module) -> None:
        super().__init__(approximate="tanh")
        self.stock = type(stock)


def fuse(model: Model) -> Model:
    """Give a transformers model the fused loss, a one-op GELU and a forward that never waits for the device.

    The model is changed in place and returned; no other model changes. Its arguments, `state_dict`, `generate` and
    `save_pretrained` stay as they were. Given labels, it returns no logits, except in eval mode under `no_grad`;
    `skip_logits=True` or `False` in the call overrides that.
    """
    if (inner := _inside_peft(model)) is not model:
        fuse(inner)
        return model
    if _is_fused(model):
        return model
    kind: type = type(model)
    family = _family(kind)
    if "forward" in vars(model):
        raise ValueError(
            f"this {type(model).__name__}'s forward has been replaced, as accelerate's prepare() and device maps do; "
            "call fuse() before them"
        )
    model.__class__ = _fused_class(kind)
    for module in list(model.modules()):
        if any(base.__name__ == family.attention for base in type(module).__mro__):
            module.register_forward_pre_hook(attention.drop_marker, with_kwargs=True)
        for name, child in module.named_children():
            if type(child).__name__ == "NewGELUActivation":
                setattr(module, name, OneOpGELU(child).train(child.training))
    return model


def unfuse(model: Model) -> Model:
    """Undo `fuse`, in place. A model that is not fused is returned as it is."""
    if (inner := _inside_peft(model)) is not model:
        unfuse(inner)
    if not _is_fused(model):
        return model
    if "_stock_class" not in vars(type(model)):
        raise ValueError(f"this model became a {type(model).__name__} after fuse(); call unfuse() before sharding it")
    model.__class__ = model._stock_class  # type: ignore[assignment]
    for module in list(model.modules()):
        for key in [key for key, hook in module._forward_pre_hooks.items() if hook is attention.drop_marker]:
            del module._forward_pre_hooks[key], module._forward_pre_hooks_with_kwargs[key]
        for name, child in module.named_children():
            if isinstance(child, OneOpGELU):
                setattr(module, name, child.stock().train(child.training))
    return model


def _inside_peft(model: Any) -> torch.nn.Module:
    return model.get_base_model() if hasattr(type(model), "get_base_model") else model


def _is_fused(model: torch.nn.Module) -> bool:
    return hasattr(type(model), "_stock_class")


def _family(kind: type) -> Family:
    """A subclass is as good as its parent, unless it has a forward or a loss of its own."""
    owner = next((base for base in kind.__mro__ if {"forward", "loss_function"} & vars(base).keys()), kind)
    if owner.__name__ not in FAMILIES or not owner.__module__.startswith("transformers.models."):
        raise TypeError(
            f"fuse() cannot fuse a {kind.__name__} exactly; it knows {' and '.join(FAMILIES)}. "
            "For another model, call linear_cross_entropy on its last hidden state"
        )
    return FAMILIES[owner.__name__]


@functools.cache
def _fused_class(stock: Any) -> type:
    from transformers import modeling_outputs

    output_class = getattr(modeling_outputs, _family(stock).output)
    positional = list(inspect.signature(stock.forward).parameters)[1:]

    @functools.wraps(stock.forward)  # Trainer and generate read the signature
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not _is_fused(self):  # a wrapper kept this function past unfuse()
            return stock.forward(self, *args, **kwargs)
        for name, value in zip(positional, args, strict=False):
            if name in kwargs:
                raise TypeError(f"forward() got multiple values for argument {name!r}")
            kwargs[name] = value
        return _forward(self, stock.forward, output_class, kwargs)

    def reduce(self: Any, protocol: int) -> tuple[Any, ...]:
        return _new_fused, (stock,), self.__getstate__()  # by name, pickle would find the stock class

    members = {"forward": forward, "__reduce_ex__": reduce, "_stock_class": stock, "__module__": stock.__module__}
    return type(stock.__name__, (stock,), members)  # save_pretrained records the name


def _new_fused(stock: type) -> Any:
    """Pickles of fused models name this function."""
    return object.__new__(_fused_class(stock))


def _forward(model: Any, stock_forward: Any, output_class: Any, kwargs: dict[str, Any]) -> Any:
    skip_logits = kwargs.pop("skip_logits", None)
    has_targets = kwargs.get("labels") is not None or kwargs.get("shift_labels") is not None
    _avoid_waits(model, kwargs, has_targets)
    own_loss = "_loss_function" in vars(model) or model.loss_type not in (None, "ForCausalLM")
    if own_loss or not has_targets:
        return stock_forward(model, **kwargs)

    ignore_index = kwargs.pop("ignore_index", IGNORE_INDEX)
    targets, labels = kwargs.pop("shift_labels", None), kwargs.pop("labels", None)
    if targets is None:
        targets = torch.nn.functional.pad(labels[..., 1:], (0, 1), value=ignore_index)
    items, as_dict = kwargs.pop("num_items_in_batch", None), kwargs.pop("return_dict", None)
    options = {"ignore_index": ignore_index, "reduction": "mean" if items is None else "sum"}
    if skip_logits is None:
        skip_logits = labels is not None and (model.training or torch.is_grad_enabled())

    kept = kwargs.pop("logits_to_keep", 0)
    if skip_logits and isinstance(kept, int) and kept == 0 and _is_plain(model.lm_head):
        fields = dict(model.base_model(**kwargs, return_dict=True))
        hidden, head = fields.pop("last_hidden_state"), model.lm_head
        loss = linear_cross_entropy(hidden, head.weight, _like(targets, hidden), bias=head.bias, **options)
    else:
        fields = dict(stock_forward(model, **kwargs, logits_to_keep=kept, return_dict=True))
        logits = fields.pop("logits") if skip_logits else fields["logits"]
        loss = cross_entropy(logits, _like(targets, logits), **options)
    if items is not None:
        loss = loss / (items.to(loss.device) if isinstance(items, torch.Tensor) else items)
    output = output_class(loss=loss, **fields)
    return output if (model.config.return_dict if as_dict is None else as_dict) else output.to_tuple()


def _like(targets: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    if targets.numel() * rows.shape[-1] != rows.numel():
        raise ValueError(
            f"the targets are {list(targets.shape)}, but the model has outputs for {list(rows.shape[:-1])}; "
            "with prompt tuning, pass `labels` without `shift_labels`"
        )
    return targets.to(rows.device).reshape(rows.shape[:-1])


def _is_plain(head: torch.nn.Module) -> bool:
    """Whether calling the head is just `F.linear` on its weight. Any other head is called, so that it stays exact."""
    hooked = head._forward_hooks or head._forward_pre_hooks or head._backward_hooks or head._backward_pre_hooks
    return (
        type(head) is torch.nn.Linear
        and not hooked
        and "forward" not in head.__dict__
        and type(head.weight) in (torch.nn.Parameter, torch.Tensor)
    )


def _avoid_waits(model: Any, kwargs: dict[str, Any], has_targets: bool) -> None:
    """Drop the cache that training never reads, and build the mask that transformers would read the device for."""
    config, ids, padding = model.config, kwargs.get("input_ids"), kwargs.get("attention_mask")
    inputs = kwargs.get("inputs_embeds") if ids is None else ids
    if inputs is None or kwargs.get("cache") is not None or kwargs.get("past_key_values") is not None:
        return
    _check_context(config, inputs.shape[-2 if ids is None else -1], kwargs.get("position_ids"))
    use_cache = kwargs.get("use_cache")
    # The stock model tells documents apart by their positions only when it has no cache.
    checkpointing = model.base_model.gradient_checkpointing and model.training and torch.is_grad_enabled()
    stock_caches = (config.use_cache if use_cache is None else use_cache) and not checkpointing
    positions = None if stock_caches else kwargs.get("position_ids")
    usual = (
        config._attn_implementation in attention.IMPLEMENTATIONS
        and kwargs.get("is_causal", getattr(config, "is_causal", True))
        and inputs.ndim == (3 if ids is None else 2)
        and (padding is None or padding.shape == inputs.shape[:2])
    )
    if usual:
        dtype = model.get_input_embeddings().weight.dtype if ids is not None else inputs.dtype
        kwargs["attention_mask"] = attention.mask_for(inputs, padding, positions, config._attn_implementation, dtype)
    if has_targets and use_cache is None and (usual or padding is not None or kwargs.get("position_ids") is None):
        kwargs["use_cache"] = False


def _check_context(config: Any, length: int, positions: torch.Tensor | None) -> None:
    """On a GPU the stock model ends in a device-side assert. Packed rows may be longer, if no document in them is."""
    if length <= getattr(config, "n_positions", length):
        return
    visible = positions is not None and positions.device.type == "cpu" and not torch.compiler.is_compiling()
    if positions is None or (visible and positions.max() >= config.n_positions):
        raise ValueError(
            f"rows of {length} tokens are longer than the model's context; pass seq_len={config.n_positions}"
        )
