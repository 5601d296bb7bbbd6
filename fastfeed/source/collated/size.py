"""Refuse data that would not fit once it is collated, before the work of collating it."""

import numpy as np

from fastfeed.backends.devices import CPU, free_bytes
from fastfeed.source.collated.calls import Collation

SAMPLES = 32  # from which the size of the whole is estimated
SAMPLED_BYTES = 256 << 20  # or as many as fill these
COPIES = 2  # of the data in host memory while it loads: as it was collated, and as it is stored


class TooLarge(MemoryError, ValueError):
    """The collated data is larger than the free memory."""


def check_estimate(collation: Collation, free_on_device: int | None) -> None:
    """`free_on_device` is given if the data may not stay on the host."""
    count = len(collation)
    sizes: list[int] = []
    least = 0  # as stored: integers may shrink to one byte each
    for sample in np.random.default_rng(0).choice(count, min(count, SAMPLES), replace=False).tolist():
        batch = collation([sample])
        sizes.append(sum(array.nbytes for array in batch.arrays.values()))
        for name, dtype in batch.dtypes.items():
            least += batch.arrays[name].size * (dtype.itemsize if dtype.is_floating_point else 1)
        if sum(sizes) > SAMPLED_BYTES:
            break
    check_host(sum(sizes) * count // len(sizes), f"the {count:,} samples")
    least = least * count // len(sizes)
    if free_on_device is not None and least > free_on_device:
        raise TooLarge(
            f"the {count:,} samples would take about {_in_words(least)} once collated, and the device has "
            f"{_in_words(free_on_device)} free; pass residency='host'"
        )


def check_host(nbytes: int, what: str) -> None:
    free = free_bytes(CPU)
    if free is not None and COPIES * nbytes > free:
        raise TooLarge(
            f"{what} would take about {_in_words(nbytes)} once collated. Loading needs {COPIES} times that in host "
            f"memory, which has {_in_words(free)} free; pass a part of the dataset, pass its columns as files or "
            "memory maps with no collate_fn, or keep the DataLoader"
        )


def _in_words(nbytes: int) -> str:
    return f"{nbytes:,} bytes ({nbytes / 1e9:,.1f} GB)"
