"""Attention masks for a fused model, built without asking the device anything.

transformers reads the device to learn whether a mask has padding, or whether positions restart. It skips all that
when handed a 4-D mask. So a fused model always hands it one: a real mask where it needs one, else an empty marker
that a hook takes away again just before attention, which leaves sdpa on its causal fast path.
"""

from typing import Any

import torch

IMPLEMENTATIONS = ("sdpa", "eager")  # the others take no 4-D mask, and are left to transformers


def mask_for(
    inputs: torch.Tensor,
    padding: torch.Tensor | None,
    positions: torch.Tensor | None,
    implementation: str,
    dtype: torch.dtype,
) -> torch.Tensor:
    """The mask that the stock model would build. inputs: [B, T, ...]; a restart in `positions` starts a document."""
    batch, length = inputs.shape[:2]
    if implementation == "sdpa" and padding is None and positions is None:
        return inputs.new_empty((0, 0, 0, 0), dtype=torch.bool)
    index = torch.arange(length, device=inputs.device)
    visible = (index[:, None] >= index)[None]
    if padding is not None:
        visible = visible & padding.to(inputs.device, torch.bool)[:, None, :]
    elif positions is not None:
        positions = positions.reshape(-1, length)
        document = (positions.diff(prepend=positions[:, :1] - 1) != 1).cumsum(1)
        visible = visible & (document[:, :, None] == document[:, None, :])
    visible = visible[:, None]
    if implementation == "eager":  # it adds the mask to the scores
        visible = torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, torch.finfo(dtype).min)
    return visible.expand(batch, 1, length, length)


def drop_marker(_: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A forward pre-hook for attention layers."""
    mask = kwargs.get("attention_mask")
    if isinstance(mask, torch.Tensor) and mask.numel() == 0:
        return args, {**kwargs, "attention_mask": None}
    return None


def add_hooks(model: torch.nn.Module, layer_class: str) -> None:
    for module in model.modules():
        if any(base.__name__ == layer_class for base in type(module).__mro__):
            module.register_forward_pre_hook(drop_marker, with_kwargs=True)


def remove_hooks(model: torch.nn.Module) -> None:
    """By identity and not by handle, since a copy or a pickle of the model has the hooks but no handles."""
    for module in model.modules():
        for key in [key for key, hook in module._forward_pre_hooks.items() if hook is drop_marker]:
            del module._forward_pre_hooks[key]
            del module._forward_pre_hooks_with_kwargs[key]


def avoid_waits(model: Any, kwargs: dict[str, Any], has_targets: bool) -> None:
    """Drop the cache that training never reads, and build the mask that transformers would read the device for."""
    config = model.config
    ids = kwargs.get("input_ids")
    padding = kwargs.get("attention_mask")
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
        config._attn_implementation in IMPLEMENTATIONS
        and kwargs.get("is_causal", getattr(config, "is_causal", True))
        and inputs.ndim == (3 if ids is None else 2)
        and (padding is None or padding.shape == inputs.shape[:2])
    )
    if usual:
        dtype = model.get_input_embeddings().weight.dtype if ids is not None else inputs.dtype
        kwargs["attention_mask"] = mask_for(inputs, padding, positions, config._attn_implementation, dtype)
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
