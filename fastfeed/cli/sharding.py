"""`--shard`: spreads a model's weights over the ranks with FSDP2, and moves its tensors between whole and sharded."""

import collections
import warnings
from collections.abc import Iterator
from typing import Any

import torch

from fastfeed.backends.devices import precision_for
from fastfeed.cli import weights
from fastfeed.cli.settings import Settings
from fastfeed.optim.sharded import is_sharded


def obstacle(settings: Settings, is_quantized: bool) -> str | None:
    """Returns what keeps a run from being sharded, if anything does."""
    obstacles = {
        "--4bit": settings.four_bit,
        "--fp8": settings.fp8,
        "--compile": settings.compile,
        f"the quantized weights of {settings.model}": is_quantized,
    }
    return next((name for name, is_there in obstacles.items() if is_there), None)


def blocks_of(model: torch.nn.Module) -> list[torch.nn.Module]:
    """Returns the layers that are gathered one at a time. One that shares a weight stays with the rest of the model."""

    def listed(module: torch.nn.Module) -> Iterator[torch.nn.Module]:
        for child in module.children():
            is_block = isinstance(module, torch.nn.ModuleList) and type(child).forward is not torch.nn.Module.forward
            yield from [child] if is_block else listed(child)

    def uses(module: torch.nn.Module) -> collections.Counter[torch.Tensor]:
        return collections.Counter(weight for _, weight in module.named_parameters(remove_duplicate=False))

    everywhere = uses(model)
    return [block for block in listed(model) if uses(block).items() <= everywhere.items()]


def shard(model: Any, settings: Settings, device: torch.device) -> None:
    """Moves a model from the host to `device` a block at a time, and keeps only this rank's part of each weight."""
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    # Adapters are small, and stay whole. So do the weights that FSDP2 cannot take: scalars, and those of another dtype.
    dtype = model.get_input_embeddings().weight.dtype
    whole = {
        weight
        for weight in model.parameters()
        if weight.ndim == 0 or (weight.requires_grad and (settings.lora or weight.dtype != dtype))
    }
    if getattr(model, weights.HAS_ADAPTERS_EMBEDDINGS, False):  # they are saved with the adapters
        whole |= {*model.get_input_embeddings().parameters(), *model.get_output_embeddings().parameters()}
    for weight in whole:
        weight.data = weight.data.to(device)

    warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view")  # it is advice for a model's author
    mesh = torch.distributed.init_device_mesh(device.type, (torch.distributed.get_world_size(),))
    usual = MixedPrecisionPolicy(reduce_dtype=torch.float32 if settings.accumulate > 1 else None)
    # Unless a block is checkpointed, autocast's copies of its weights stay until backward, and add up to a whole model.
    # If FSDP2 gathers them in 16 bits itself, there is nothing to copy.
    in_16_bits = MixedPrecisionPolicy(precision_for(device), torch.float32, cast_forward_inputs=False)
    is_copied = dtype != precision_for(device) and not settings.checkpointing
    for block in blocks_of(model):
        fully_shard(block, mesh=mesh, mp_policy=in_16_bits if is_copied else usual, ignored_params=whole)
    # The root is resharded too, so that between two calls the model holds the same tensors as the optimizer.
    fully_shard(model, mesh=mesh, reshard_after_forward=True, mp_policy=usual, ignored_params=whole)


def widen_gradients(weights: list[Any]) -> None:
    """FSDP2 makes a bf16 weight's gradient in bf16, and then adds each later one to whatever it finds."""
    for weight in weights:
        weight.grad = None if weight.grad is None else weight.grad.float()


def placed_like(saved: torch.Tensor, like: Any) -> torch.Tensor:
    """Returns `saved` on the host, sharded as `like` is. For a tensor on the meta device, it returns room to fill."""
    if not is_sharded(like) or like.shape != saved.shape:
        return torch.empty_like(saved, device="cpu") if saved.is_meta else saved
    if saved.is_meta:
        return torch.empty_like(like, dtype=saved.dtype, device="cpu")
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(saved, like.device_mesh, like.placements, src_data_rank=None).cpu()


@torch.no_grad()
def gathered(model: torch.nn.Module, is_wanted: bool) -> dict[str, torch.Tensor]:
    """Returns the whole state on the host, to the rank that wants it. The GPUs hold one whole tensor at a time."""
    state: dict[str, Any] = model.state_dict(keep_vars=True)
    copies = {}
    for tensor in dict.fromkeys(state.values()):  # tied weights stay one tensor
        whole = tensor.full_tensor() if is_sharded(tensor) else tensor
        if is_wanted:
            copies[tensor] = whole.detach().cpu()
    return {name: copies[tensor] for name, tensor in state.items() if is_wanted}
