"""Decide whether what the user's code gives for each sample can be stored. What is not shown to be fixed, cannot."""

import contextlib
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.nn.modules.module import register_module_forward_pre_hook

from fastfeed.backends.devices import CPU, free_bytes
from fastfeed.source.arrays import Array, to_numpy
from fastfeed.source.collated.snapshot import SCALARS, Part, Snapshot, global_states, preserved_generators

WITNESSES = 32  # samples that are made before and after the reading. The size of the whole is estimated from them
WITNESS_BYTES = 256 << 20  # or as many samples as fill these
COPIES = 2  # the data is in host memory twice while it loads: as it was read, and as it is stored


class Unstorable(ValueError):
    """The data needs the DataLoader path. It reaches the user only where a builder or an argument rules that out."""

    def __init__(self, reason: str) -> None:
        super().__init__(
            f"the dataset cannot be stored, since {reason}; pass it to FastFeed by itself, which then runs it in a "
            "DataLoader, and use torch's random_split or ConcatDataset in place of split or mix"
        )
        self.reason = reason


@contextlib.contextmanager
def on_trial(make: Callable[[int], Any], count: int, *code: Any) -> Iterator[None]:
    """Raise Unstorable unless `make` gives each sample in one way, before and after the block has read them all.

    `code` is the dataset and the collator that `make` runs. If this raises, they are left as they were found.
    """
    try:
        before = Snapshot(*code)
    except Exception as error:  # a proxy may raise at any look
        raise Unstorable(f"its state cannot be followed ({type(error).__name__}: {error})") from error
    if before.iterator:
        raise Unstorable(f"`{before.iterator}` is an iterator, whose later values are unknown")
    with preserved_generators():
        try:
            with register_module_forward_pre_hook(_check_frozen):
                make(0)  # before the generators are watched, since its imports may draw
            global_before = global_states()
            witnesses = _witnesses(make, count, before.changed())
            _check_no_draws(before, global_before)
            before.restore()
            yield
            _check_no_draws(before, global_before)
            after = Snapshot(*code)  # it also holds the generators that were made on first use
            _check_later(make, witnesses, before)
            _check_no_draws(after, global_before)
            after.restore()
        except Exception as error:  # it is the user's code, which may need a worker, or other samples than these
            before.restore()
            if isinstance(error, Unstorable):
                raise
            raise Unstorable(f"reading it failed ({type(error).__name__}: {error})") from error


def _check_frozen(module: torch.nn.Module, inputs: Any) -> None:
    if any(weight.requires_grad for weight in module.parameters()):
        raise Unstorable(f"it runs a {type(module).__name__}, whose weights may be trained")


def _witnesses(make: Callable[[int], Any], count: int, state: list[Part]) -> dict[int, int]:
    """Return the checksums of some samples, each made as if it were the first. Refuses data that would not fit."""
    checksums = {}
    nbytes = 0
    for sample in np.random.default_rng(0).choice(count, min(count, WITNESSES), replace=False).tolist():
        for part in state:
            if not part.is_generator:
                part.restore()
        made = make(sample)
        checksums[sample] = checksum(made)
        nbytes += sum(map(len, _bytes_of(made)))
        if nbytes > WITNESS_BYTES:
            break
    check_host(nbytes * count // len(checksums), f"its {count:,} samples")
    return checksums


def _check_no_draws(before: Snapshot, global_before: list[str]) -> None:
    if global_states() != global_before or any(part.is_generator and part.has_changed() for part in before.parts):
        raise Unstorable("it draws random numbers")


def _check_later(make: Callable[[int], Any], witnesses: dict[int, int], before: Snapshot) -> None:
    """A cache, or a count of the calls, changes no sample. A vocabulary that grows, or a schedule, does."""
    names = [part.name for part in before.changed()]
    before.advance_counters()
    for sample, expected in witnesses.items():
        if checksum(make(sample)) != expected:
            raise Unstorable(f"its samples depend on `{names[-1]}`, which changes" if names else differs(sample))


def differs(sample: int) -> str:
    return f"sample {sample} came out in two ways"


def watch(make: Callable[[int], Any], *code: Any) -> list[Part]:
    """Return the state on which stored samples may depend. What making one changes has been shown not to matter."""
    snapshot = Snapshot(*code)
    snapshot.add_all_records()
    with preserved_generators():
        make(0)
    watched = [part for part in snapshot.parts if not (part.is_generator or part.has_changed())]
    snapshot.restore()
    return watched


def checksum(sample: Any) -> int:
    total = 0
    for part in _bytes_of(sample):
        total = zlib.crc32(part, total)
    return total


def _bytes_of(sample: Any) -> Iterator[bytes]:
    """Yield what a feed could store of a sample. That leaves out objects such as images."""
    if isinstance(sample, Array):
        yield repr((sample.shape, sample.dtype)).encode()
        yield to_numpy(sample).tobytes() if sample.dtype != object else b""
    elif isinstance(sample, (*SCALARS, np.generic)) or is_flat_list(sample):
        yield repr(sample).encode()
    elif isinstance(sample, Mapping | list | tuple):
        for member in sample.items() if isinstance(sample, Mapping) else sample:
            yield from _bytes_of(member)


def is_flat_list(part: Any) -> bool:
    return type(part) is list and bool(part) and type(part[0]) is type(part[-1]) in (int, float)


def check_host(nbytes: int, what: str) -> None:
    free = free_bytes(CPU)
    if free is not None and COPIES * nbytes > free:
        raise Unstorable(f"{what} would take {COPIES} x {nbytes:,} bytes to load, and the host has {free:,} free")
