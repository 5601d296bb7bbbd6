"""Weights that FSDP2 or tensor parallelism has spread over ranks. Each rank steps its own part of them."""

from typing import Any

import torch

Sharding = tuple[Any, tuple[bool, ...]]  # a DTensor's mesh, and along which of its axes the ranks hold different parts


def is_sharded(tensor: Any) -> bool:
    """Whether it is a DTensor. Importing that class takes long, and not every build of torch has it."""
    return hasattr(type(tensor), "device_mesh")


def sharding_of(weight: Any) -> Sharding | None:
    if not is_sharded(weight):
        return None
    return weight.device_mesh, tuple(not placement.is_replicate() for placement in weight.placements)


def local(tensor: Any, like: Any = None) -> Any:
    """Returns this rank's part of `tensor`, which may be all of it, or empty. It matches that of `like`, if given."""
    if not is_sharded(tensor):
        return tensor
    if like is not None and tensor.placements != like.placements:
        tensor = tensor.redistribute(placements=like.placements)
    part = tensor.to_local()
    return part.wait() if hasattr(part, "wait") else part


def norm_over_ranks(norms: torch.Tensor, sharding: Sharding | None) -> torch.Tensor:
    """Returns the norm of `norms`, together with those of the ranks that hold other parts."""
    if sharding is None:
        return torch.linalg.vector_norm(norms)
    mesh, is_split = sharding
    squares = norms.square().sum().to(mesh.device_type)
    for axis in range(mesh.ndim):
        if is_split[axis]:
            torch.distributed.all_reduce(squares, group=mesh.get_group(axis))
    return squares.sqrt()
