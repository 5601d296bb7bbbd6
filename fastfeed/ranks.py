"""Which share of each step is this process's, and whether all processes mean the same data."""

import json
import os
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from fastfeed.arguments import integer

PATIENCE = timedelta(minutes=10)  # as NCCL has with a collective


def group() -> tuple[int, int] | None:
    """The rank and world size of the process group, if it has started."""
    return (dist.get_rank(), dist.get_world_size()) if dist.is_available() and dist.is_initialized() else None


def launched() -> tuple[int, int]:
    """The process group's rank and world size, or else those that a launcher has promised it."""
    if started := group():
        return started
    if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
        return int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    return 0, 1


def local_rank() -> int:
    return int(os.environ.get("LOCAL_RANK", launched()[0]))


@dataclass(frozen=True)
class Ranks:
    """What the user stated. The rest is looked up at each use, since a feed may be older than the process group."""

    rank: int | None
    world_size: int | None

    def resolve(self) -> tuple[int, int]:
        rank, world_size = launched()
        if self.rank is None and self.world_size not in (None, 1, world_size):
            raise ValueError(f"world_size={self.world_size} is not the process group's ({world_size}); pass rank too")
        world_size = self.world_size or world_size
        rank = (rank if world_size > 1 else 0) if self.rank is None else self.rank
        return integer(f"with world_size={world_size}, rank", rank, 0, world_size - 1), world_size


def agree(rank: int, world_size: int, facts: dict[str, Any]) -> None:
    """Raise on every rank unless all have the same facts.

    They meet in the group's key-value store. Unlike a collective, that touches no device, and it can time out.
    """
    if world_size == 1 or group() != (rank, world_size):
        return
    store = dist.distributed_c10d._get_default_store()
    meeting = store.add(f"fastfeed/meetings/{rank}", 1)
    keys = [f"fastfeed/{meeting}/{other}" for other in range(world_size)]
    store.set(keys[rank], json.dumps(facts))
    try:
        store.wait(keys, PATIENCE)
    except RuntimeError as error:
        raise ValueError(
            f"rank {rank} started a pass, and not every other rank did within {PATIENCE}; draw from a feed on all "
            "ranks alike, and pass world_size=1 to one that only some use"
        ) from error
    everyone = [json.loads(store.get(key)) for key in keys]
    store.set(f"{keys[rank]}/read", "")
    if rank == 0:  # it may host the store, which would go down with an error below
        store.wait([f"{key}/read" for key in keys], PATIENCE)
    for other, theirs in enumerate(everyone):
        if differing := [name for name, value in everyone[0].items() if theirs.get(name) != value]:
            name = differing[0]
            raise ValueError(
                f"the ranks disagree on {name}: rank 0 has {everyone[0][name]}, rank {other} has {theirs.get(name)}; "
                "give every rank the same data, seed and state, and let the feed do the sharding"
            )
