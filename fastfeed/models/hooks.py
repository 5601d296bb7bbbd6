"""Two hooks that see what goes around a fused model's forward. Pickles of fused models name them."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from fastfeed.models import fusion
from fastfeed.models.fusion import calling
from fastfeed.models.modules import remove_pre_hook
from fastfeed.models.packing import calls, guard, verdict


def add(model: Any) -> None:
    remove(model)
    with contextlib.suppress(NotImplementedError):
        if isinstance(embedding := model.get_input_embeddings(), torch.nn.Module):
            embedding.register_forward_pre_hook(before_embedding)
    if model.base_model is not model:
        model.base_model.register_forward_pre_hook(before_backbone, with_kwargs=True)


def remove(model: torch.nn.Module) -> None:
    for module in model.modules():
        remove_pre_hook(module, before_embedding)
        remove_pre_hook(module, before_backbone)


@contextlib.contextmanager
def inside() -> Iterator[None]:
    before = calling.is_inside
    calling.is_inside = True
    try:
        yield
    finally:
        calling.is_inside = before
        calling.embedded = None


def before_embedding(_: torch.nn.Module, args: tuple[Any, ...]) -> None:
    """Prompt tuning embeds the ids by itself, and hands the model no tensor of the batch."""
    if not torch.compiler.is_compiling() and not calling.is_inside and args:
        calling.embedded = args[0]


def before_backbone(backbone: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Some trainers, as TRL's do, call the backbone by themselves, and so pass the fused forward by."""
    if torch.compiler.is_compiling() or calling.is_inside or not (backbone.training and torch.is_grad_enabled()):
        return
    if (model := fusion.owner_of(backbone)) is None:
        return
    fusion.record(model, "loss", "not in use, since the caller runs the backbone by itself")
    fusion.tell(
        model,
        "own loss",
        f"fastfeed's fused loss is not in use: something trains this {type(model).__name__} through its backbone, with "
        "a loss of its own, as TRL's trainers do. To use it, call model(**batch), as transformers' Trainer does",
    )
    if not model.can_generate() or model.config.is_encoder_decoder:
        return
    with inside():
        if calls.check_stock(model, args, kwargs):
            positions = kwargs["position_ids"]
            obstacle = verdict.obstacle(model, positions.device, False)
            guard.check(model._fusion.key, [], positions, positions.shape[1], obstacle, True, None, False)
