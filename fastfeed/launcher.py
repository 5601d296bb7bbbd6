"""Find this process's rank, from torch.distributed or from a launcher such as torchrun."""

import os

import torch.distributed as dist


def process_group() -> tuple[int, int] | None:
    """Returns the rank and world size of the process group, or None if it has not started."""
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    return None


def rank_and_world_size() -> tuple[int, int]:
    """Asks the process group or, before that has started, reads the launcher's environment variables."""
    if started := process_group():
        return started
    if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
        return int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    return 0, 1


def local_rank() -> int:
    rank, _ = rank_and_world_size()
    return int(os.environ.get("LOCAL_RANK", rank))


def local_world_size() -> int:
    """Returns how many ranks torchrun has started on this machine."""
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))
