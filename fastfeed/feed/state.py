"""Check a saved state, and fingerprint the data that it belongs to. See docs/formats.md."""

import hashlib
import math
import operator
import reprlib
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from fastfeed.feed.mixing import Phase
from fastfeed.source.slices import Sliceable, probes
from fastfeed.source.table import Column, Table
from fastfeed.source.tokens import Tokens

RUN = 1 << 18  # values that a checksum narrows together. Saved states depend on it
SMALL_FILE = 1 << 24  # values: a file that stays on disk is read in full for its checksum only up to this size


class OtherData(ValueError):
    """A state does not fit the feed."""

    changes: str  # what differs, without the cure


class CannotResume(ValueError):
    """The rest of a saved pass cannot be served."""


def check_form(saved: Any, newest: int, kinds: dict[str, type]) -> None:
    """Refuse a state unless it is a mapping of a known version, with a value of each of these types."""
    if not isinstance(saved, Mapping):
        raise TypeError(f"the state is a {type(saved).__name__}; pass the dict that state_dict() returned")
    if saved.get("version", 1) not in range(1, newest + 1):
        raise ValueError(
            f"the state has version {saved['version']!r}, and the newest known is {newest}; upgrade fastfeed"
        )
    for name, kind in kinds.items():
        if type(saved.get(name)) is not kind or (name in ("epoch", "position") and saved[name] < 0):
            raise ValueError(f"the state's {name!r} is {saved.get(name)!r}; pass what state_dict() returned")


def differing(one: Mapping[str, Any], other: Mapping[str, Any]) -> list[str]:
    """Name the facts that differ. A `sample` goes on with checksums where there are any, so its start is compared."""

    def is_same(name: str, own: Any, theirs: Any) -> bool:
        if isinstance(own, dict) and isinstance(theirs, dict) and name == "data":
            return not differing(own, theirs)
        if isinstance(own, str) and isinstance(theirs, str) and name.startswith("sample"):
            return all(map(operator.eq, own.split("-"), theirs.split("-")))
        return bool(own == theirs)

    return [name for name in {**one, **other} if not is_same(name, one.get(name), other.get(name))]


def comparable(*fingerprints: dict[str, Any]) -> list[dict[str, Any]]:
    """Of data that is not stored, only the rows are known. A state passes from either path to the other by those."""
    if all(each.keys() - {"rows", "sampler"} for each in fingerprints):
        return list(fingerprints)
    return [{"rows": each.get("rows", each.get("documents")), "sampler": each.get("sampler")} for each in fingerprints]


def check_fits(saved: Mapping[str, Any], here: Mapping[str, Any], advice: str = "") -> None:
    """Refuse a state whose facts are not this feed's."""
    if names := differing(saved, here):
        changes = ", ".join(f"{name} was {saved.get(name)} and is {here.get(name)}" for name in names)
        error = OtherData(f"the state was saved for other data ({changes}); build the feed as it was then{advice}")
        error.changes = changes
        raise error


def phases_of(saved: Any, sources: int) -> tuple[Phase, ...]:
    """Check and return the `weights` in a mixture's state."""
    try:
        phases = tuple(Phase(operator.index(start), tuple(map(float, weights))) for start, weights in saved)
        starts = [phase.start for phase in phases]
        is_whole = starts[:1] == [0] and starts == sorted(set(starts))
        is_whole &= all(len(w) == sources and min(w) >= 0 and 0 < sum(w) < math.inf for _, w in phases)
    except (TypeError, ValueError):
        is_whole = False
    if not is_whole:
        raise ValueError(f"the state's 'weights' is {reprlib.repr(saved)}; pass what state_dict() returned")
    return phases


def digest(*parts: Sliceable | None) -> str:
    """Hash evenly spaced values. The hash does not depend on their dtype, so a corpus may be saved again narrower."""
    sample = hashlib.blake2b(digest_size=8)
    for part in parts:
        if part is not None:
            for _, values in probes(part):
                sample.update(np.asarray(values.real, "<f8").tobytes())
    return sample.hexdigest()


def checksum(*parts: Sliceable | None) -> str:
    """Return a CRC-32 of all values, in the narrowest type that holds each run, so that no dtype changes it."""
    crc = 0
    runs = (part[at : at + RUN] for part in parts if part is not None for at in range(0, len(part), RUN))
    for values in runs:
        if values.dtype.kind in "fc":
            with np.errstate(over="ignore"):
                narrow = values.astype("<f4" if values.dtype.kind == "f" else "<c8", copy=False)
        else:
            low, high = int(values.min()), int(values.max())
            size = np.min_scalar_type(high if low >= 0 else min(low, -high - 1)).itemsize
            narrow = values.astype(f"<u{size}", copy=False)
        crc = zlib.crc32(np.ascontiguousarray(narrow).data, crc)
    return f"{crc:08x}"


def with_checksum(fingerprint: dict[str, Any], *parts: Sliceable | None) -> dict[str, Any]:
    """Add a checksum to each source's `sample`. A new key would keep torch.distributed.checkpoint from older states."""
    crc = checksum(*parts)
    return {name: f"{fact}-{crc}" if name.startswith("sample") else fact for name, fact in fingerprint.items()}


def fingerprint_tokens(source: Tokens, seq_len: int, pack: bool) -> dict[str, Any]:
    """Return what a state must match. Rows count as documents of one length, since both are served alike."""
    size = len(source.ids)
    offsets = source.offsets
    documents = size // source.width if source.width else 0 if offsets is None else len(offsets) - 1
    ragged = offsets is not None and np.diff(offsets).max() * documents != size
    sample = digest(source.ids, offsets if ragged else None, source.loss_mask)
    facts = {"tokens": size, "documents": documents, "seq_len": seq_len, "pack": pack, "sample": sample}
    return with_checksum(facts, offsets if ragged else None)


def fingerprint_mixture(sources: dict[Any, dict[str, Any]]) -> dict[str, Any]:
    """Join the sources' fingerprints. The weights are left out, since they may change."""
    facts = {f"{fact} of source {name!r}": value for name, own in sources.items() for fact, value in own.items()}
    return {"sources": list(sources), **facts}


def fingerprint_table(table: Table) -> dict[str, Any]:
    """Return what a state must match. That is neither the order of the columns nor how they are stored."""
    windows = table.windows
    return {
        "rows": table.samples,
        "columns": {str(name): list(column.shape) for name, column in _given(table)},
        "by_length": table.by_length,
        "masking": table.masking and table.masking.probability,
        "windows": windows and [windows.past, windows.future, windows.stride],
        "sample": digest(*parts_of(table)),
    }


def parts_of(table: Table) -> list[Sliceable | None]:
    parts = [part for _, column in _given(table) for part in (column.values, column.offsets)]
    return [*parts, table.windows.offsets if table.windows else None]


def _given(table: Table) -> list[tuple[Any, Column]]:
    given = [(name, column) for name, column in table.columns.items() if name not in table.derived]
    return sorted(given, key=lambda item: str(item[0]))
