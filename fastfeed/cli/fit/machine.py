"""What a run is planned for: the device at hand, or the GPU that `--memory` describes."""

import sys
from dataclasses import dataclass

import torch

from fastfeed.backends.devices import free_bytes, precision_for
from fastfeed.cli.train.distributed import Ranks
from fastfeed.loss import folded

GB = 10**9


@dataclass(frozen=True)
class Machine:
    device: torch.device  # only its type counts
    precision: torch.dtype
    free: int  # bytes, on the rank that has the fewest
    ranks: int = 1
    folds: bool = False  # whether its loss folds the softmax into the head's product, which takes larger chunks


def machine_for(device: torch.device, gigabytes: float | None, ranks: Ranks) -> Machine:
    if gigabytes is None:
        free = free_bytes(device)
        least = ranks.least(sys.maxsize if free is None else free)
        return Machine(device, precision_for(device), least, ranks.world_size, folded.suits(device))
    if not 0 < gigabytes < GB:
        raise ValueError(f"--memory {gigabytes:g} is no size; pass the GPU's free memory in GB, such as --memory 8")
    if device.type == "cuda":
        return Machine(device, precision_for(device), round(gigabytes * GB), ranks.world_size, folded.suits(device))
    return Machine(torch.device("cuda"), torch.bfloat16, round(gigabytes * GB), ranks.world_size, folds=True)


def in_gb(size: float) -> str:
    return f"{size / GB:,.2f} GB" if size >= GB / 100 else f"{size / GB:.2g} GB"
