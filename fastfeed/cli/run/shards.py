"""Writes and reads the tensors of a sharded run's checkpoint, as one of torch's distributed checkpoints.

Each rank writes its own parts. checkpoint.pt holds the rest, and in each tensor's place one on the meta device.
"""

import pickle
import warnings
import zlib
from pathlib import Path
from typing import Any

import torch

from fastfeed.cli.distributed import Ranks
from fastfeed.cli.run.formats import DamagedError
from fastfeed.upstream.torch import IN_CHECKPOINT_METADATA, pytree

READ_AT_ONCE = 1 << 24  # bytes


def _tensors_in(states: dict[str, Any]) -> dict[str, Any]:
    return {"model": states["model"], "optimizer": states["optimizer"]["state"]}


def write(folder: Path, states: dict[str, Any], ranks: Ranks) -> dict[str, Any]:
    """Returns the states that are left for checkpoint.pt."""
    from torch.distributed import checkpoint

    tensors = _tensors_in(states)
    try:
        checkpoint.save(tensors, checkpoint_id=folder, process_group=ranks.host_group)
    except checkpoint.CheckpointException as error:  # every rank gets it
        failure = next(iter(error.failures.values()))[0]
        raise OSError(str(failure.__context__ or failure)) from error
    if min(ranks.gather(len(list(folder.glob("*.distcp"))))) < ranks.world_size:
        raise OSError("the ranks do not see each other's files; --shard needs a file system that they share")
    empty = pytree.tree_map(lambda each: torch.empty(each.shape, dtype=each.dtype, device="meta"), tensors)
    return states | {"model": empty["model"], "optimizer": states["optimizer"] | {"state": empty["optimizer"]}}


def checksum(folder: Path, ranks: Ranks) -> int:
    """Returns the sum of the files' CRCs, which is the same however many ranks share the work."""
    total = 0
    for path in sorted(folder.glob("*"))[ranks.rank :: ranks.world_size]:
        crc = zlib.crc32(path.name.encode())
        with path.open("rb") as file:
            while piece := file.read(READ_AT_ONCE):
                crc = zlib.crc32(piece, crc)
        total += crc
    return sum(ranks.gather(total))


def fill(folder: Path, states: dict[str, Any], saved_checksum: int, ranks: Ranks) -> None:
    """Reads the tensors of `states` in place. Each may be whole, or sharded over any number of ranks."""
    from torch.distributed import checkpoint

    if checksum(folder, ranks) != saved_checksum:
        raise DamagedError("its files fail their checksum")
    with (folder / ".metadata").open("rb") as file:
        _OnlyMetadata(file).load()
    with warnings.catch_warnings(action="ignore"):  # torch tells that the ranks do not communicate
        checkpoint.load(_tensors_in(states), checkpoint_id=folder, no_dist=True)


class _OnlyMetadata(pickle.Unpickler):
    """Tries a file before torch unpickles it, which would run any code in it."""

    def find_class(self, module: str, name: str) -> Any:
        if not IN_CHECKPOINT_METADATA.fullmatch(f"{module}:{name}"):
            raise DamagedError(f"its metadata names {module}.{name}")
        return super().find_class(module, name)
