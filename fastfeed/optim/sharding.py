"""Weights that FSDP2 or tensor parallelism has spread over ranks. Each rank steps its own part."""

from typing import Any

import torch

Sharding = tuple[Any, tuple[bool, ...]]  # the mesh, and along which of its axes the ranks hold different parts


def is_sharded(tensor: Any) -> bool:
    """Whether it is a DTensor. Importing that class takes long, and not every build of torch has it."""
    return hasattr(type(tensor), "device_mesh")


def of(weight: Any) -> Sharding | None:
    if not is_sharded(weight):
        return None
    return weight.device_mesh, tuple(not placement.is_replicate() for placement in weight.placements)


def local(tensor: Any, weight: Any) -> Any:
    """This rank's part of `tensor`, which is the part that it has of `weight`."""
    if not is_sharded(tensor):
        return tensor
    if tensor.placements != weight.placements:
        tensor = tensor.redistribute(placements=weight.placements)
    part = tensor.to_local()
    return part.wait() if hasattr(part, "wait") else part


def whole_norm(norms: torch.Tensor, sharding: Sharding | None) -> torch.Tensor:
    """The norm of `norms`, together with those of the ranks that hold other parts."""
    if sharding is None:
        return torch.linalg.vector_norm(norms)
    mesh, is_split = sharding
    squares = norms.square().sum().to(mesh.device_type)
    for axis in range(mesh.ndim):
        if is_split[axis]:
            torch.distributed.all_reduce(squares, group=mesh.get_group(axis))
    return squares.sqrt()
