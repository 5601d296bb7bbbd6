"""Decide whether the data lives on the device or stays on the host."""

import psutil
import torch

from fastfeed.corpus import free_bytes
from fastfeed.notices import notice

SHARE_OF_TOTAL = 0.25  # the model, its optimizer and its activations need the rest
SHARE_OF_FREE = 0.5


def stays_on_host(residency: str, nbytes: int, on_disk: bool, device: torch.device) -> bool:
    if device.type == "meta" or (device.type == "cpu" and not on_disk):
        return False  # there is nowhere else
    if residency != "auto":
        return residency == "host"
    total = torch.cuda.mem_get_info(device)[1] if device.type == "cuda" else psutil.virtual_memory().total
    if (free := free_bytes(device)) is None or nbytes <= min(SHARE_OF_TOTAL * total, SHARE_OF_FREE * free):
        return False
    notice(
        f"the data ({nbytes:,} bytes) would crowd out the model on {device} ({free:,} bytes free), so it stays "
        f"{'on disk' if on_disk else 'in host memory'} and is read ahead; pass residency='device' to load it anyway"
    )
    return True
