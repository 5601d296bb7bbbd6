"""Which share of each step is this process's, and whether all processes mean the same data."""

import json
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from fastfeed import launcher
from fastfeed.arguments import integer

PATIENCE = timedelta(minutes=10)  # as NCCL has with a collective


@dataclass(frozen=True)
class Ranks:
    """What the user stated. The rest is looked up at each use, since a feed may be older than the process group."""

    rank: int | None
    world_size: int | None

    def resolve(self) -> tuple[int, int]:
        rank, world_size = launcher.rank_and_world_size()
        if self.rank is None and self.world_size not in (None, 1, world_size):
            raise ValueError(f"world_size={self.world_size} is not the process group's ({world_size}); pass rank too")
        world_size = self.world_size or world_size
        if self.rank is not None:
            rank = self.rank
        elif world_size == 1:
            rank = 0
        return integer(f"with world_size={world_size}, rank", rank, 0, world_size - 1), world_size


def agree(rank: int, world_size: int, facts: dict[str, Any]) -> None:
    """Raise on every rank unless all have the same facts.

    They meet in the group's key-value store. Unlike a collective, that touches no device, and it can time out.
    """
    if world_size == 1 or launcher.process_group() != (rank, world_size):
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
