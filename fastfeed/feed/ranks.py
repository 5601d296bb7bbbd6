"""Find this process's share of each step, and check that all processes serve the same data.

Lightning and accelerate are not imported here: one that the program has not imported is not running.
"""

import functools
import json
import os
import sys
from typing import Any, NamedTuple

import torch.distributed as dist

from fastfeed import launcher
from fastfeed.arguments import integer
from fastfeed.feed.state import differing
from fastfeed.notices import notice
from fastfeed.upstream import lightning
from fastfeed.upstream.torch import timeout_of

CURE = "pass the data-parallel rank and world_size to the feed"

_last_run_ranks_per_batch = 1  # a model stays sharded after Lightning's run has ended
_notice_once = functools.cache(notice)  # the ranks are looked up several times for each pass


class Ranks(NamedTuple):
    """The user's arguments. What they leave open is looked up at each use, since the process group may start later."""

    rank: int | None
    world_size: int | None

    def resolve(self) -> tuple[int, int]:
        """Return the data-parallel rank and world size."""
        process, processes = launcher.rank_and_world_size()
        is_left_open = self.rank is None and self.world_size is None
        rank, world_size = _data_parallel(process, processes, warn=is_left_open)
        if world_size < processes and self.world_size == processes:
            raise ValueError(
                f"world_size={processes} would give each rank its own rows, but groups of {processes // world_size} "
                "are tensor or context parallel and need the same batch; leave out rank and world_size"
            )
        if self.rank is None and self.world_size not in (None, 1, world_size):
            raise ValueError(f"world_size={self.world_size} is not the process group's ({world_size}); pass rank too")
        world_size = self.world_size or world_size
        if self.rank is not None:
            rank = self.rank
        elif world_size == 1:
            rank = 0
        return integer(f"with world_size={world_size}, rank", rank, 0, world_size - 1), world_size


def _data_parallel(process: int, processes: int, warn: bool = False) -> tuple[int, int]:
    """Return the rank and world size. Tensor or context parallel ranks are consecutive, and count as one.

    With `warn`, it warns where there seems to be such a split but its size is unknown.
    """
    sharing = (_under_lightning(warn) or _under_accelerate() or 1) if processes > 1 else 1
    return process // sharing, processes // sharing


def _under_lightning(warn: bool) -> int | None:
    global _last_run_ranks_per_batch
    # Until the process group has started, a Trainer in another thread has no mesh.
    trainer = lightning.running_trainer() if launcher.process_group() else lightning.calling_trainer()
    if trainer is None:
        if warn and _last_run_ranks_per_batch > 1:
            _notice_once(
                f"Lightning's last run was tensor parallel over {_last_run_ranks_per_batch} ranks, but outside a "
                f"run a feed gives each rank its own rows; {CURE}"
            )
        return None
    mesh: Any = getattr(trainer.strategy, "device_mesh", None)
    names = getattr(mesh, "mesh_dim_names", None) or ()
    size = mesh["tensor_parallel"].size() if "tensor_parallel" in names else None
    if warn and size is None and len(names) > 1:
        _notice_once(f"the strategy's mesh {names} has no 'tensor_parallel', so each rank gets its own rows; {CURE}")
    _last_run_ranks_per_batch = size or 1
    return size


def _under_accelerate() -> int | None:
    accelerate = sys.modules.get("accelerate.state")
    if accelerate is None or not accelerate.is_initialized():
        return None
    state = accelerate.AcceleratorState()
    if deepspeed := state.deepspeed_plugin:
        return deepspeed.deepspeed_config.get("tensor_parallel", {}).get("autotp_size")
    layout = getattr(state, "parallelism_config", None)  # accelerate has had it since 1.10
    return layout.tp_size * layout.cp_size if layout else None


def agree(rank: int, world_size: int, facts: dict[str, Any], advice: str = "") -> None:
    """Raise on every rank unless all have the same facts. `advice` ends the error's message.

    They meet in the group's key-value store. Unlike a collective, that touches no device, and it can time out.
    """
    group = launcher.process_group()
    if group is None or _data_parallel(*group) != (rank, world_size):
        return
    rank, world_size = group
    world: Any = dist.group.WORLD
    store = world.get_group_store()
    if store is None:  # a backend that is written in Python has no store
        notice(f"the {dist.get_backend()} process group has no store, so the ranks' data and seeds are not compared")
        return
    # torchrun's store outlives the workers, and those that it stopped may have been at different meetings.
    attempt = f"fastfeed/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{world_size}"
    meeting = store.add(f"{attempt}/meetings/{rank}", 1)
    keys = [f"{attempt}/{meeting}/{other}" for other in range(world_size)]
    timeout = timeout_of(world)
    store.set(keys[rank], json.dumps(facts))
    try:
        store.wait(keys, timeout)
    except RuntimeError as error:
        raise ValueError(
            f"rank {rank} started a pass, and not every other rank did within {timeout}; draw from a feed on all "
            "ranks alike, and pass world_size=1 to one that only some use; for ranks that are only slow, raise the "
            f"process group's timeout{advice}"
        ) from error
    everyone = [json.loads(store.get(key)) for key in keys]
    store.set(f"{keys[rank]}/read", "")
    if rank == 0:  # it may host the store, so it must not raise before all ranks have read
        store.wait([f"{key}/read" for key in keys], timeout)
    for other, theirs in enumerate(everyone):
        if names := differing(everyone[0], theirs):
            name = names[0]
            raise ValueError(
                f"the ranks disagree on {name}: rank 0 has {everyone[0][name]}, rank {other} has {theirs.get(name)}; "
                f"give every rank the same data, seed and state, and let the feed do the sharding{advice}"
            )
