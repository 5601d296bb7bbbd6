"""Validate the tokens once, narrow them, and place them on the device."""

from dataclasses import dataclass

import numpy as np
import psutil
import torch

from fastfeed.source.flat import Tokens, chunks, probes

NARROW_IDS = 1 << 16
WIDE_IDS = 1 << 32


class DoesNotFit(MemoryError, ValueError):
    """The data is larger than the device's free memory."""


@dataclass(frozen=True)
class Corpus:
    """Every token, end to end. Ids are unsigned, but held in signed tensors because torch can index those anywhere."""

    tokens: torch.Tensor  # int16 or int32 [N]
    learnt: torch.Tensor | None = None  # uint8 [N / 8]: bit i % 8 of byte i // 8 says whether token i is a target

    @property
    def unsigned(self) -> torch.Tensor:
        return self.tokens.view(torch.uint16 if self.tokens.dtype == torch.int16 else torch.uint32)

    @property
    def tensors(self) -> list[torch.Tensor]:
        return [self.tokens] if self.learnt is None else [self.tokens, self.learnt]


def free_bytes(device: torch.device) -> int | None:
    """What a new allocation on `device` could take, where that is known."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    return psutil.virtual_memory().available if device.type in ("cpu", "mps") else None


def allocate(count: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    needed, free = count * dtype.itemsize, free_bytes(device)
    problem = DoesNotFit(
        f"the data needs {needed:,} bytes on {device} and {free or 0:,} are free; "
        + ("pass it as a file or a memory map" if device.type == "cpu" else "pass residency='host'")
    )
    if free is not None and needed > free:
        raise problem
    if device.type == "cpu" and count:  # numpy asks for huge pages, which spare a shuffled read its TLB misses
        return torch.from_numpy(np.empty(needed, np.uint8)).view(dtype)
    try:
        return torch.empty(count, dtype=dtype, device=device)
    except torch.OutOfMemoryError as error:  # enough in total, but not in one piece
        raise problem from error


def check_ids(ids: np.ndarray, start: int, source: Tokens, vocab_size: int | None) -> int:
    """Refuse what cannot be a token, in a slice that begins at flat index `start`. Returns the largest id."""
    limit = min(vocab_size or WIDE_IDS, WIDE_IDS)
    whole = ids.dtype.kind != "f" or bool((ids == np.floor(ids)).all())
    if whole and ids.min() >= 0 and (largest := ids.max().item()) < limit:
        return int(largest)
    at, value = next((at, x) for at, x in enumerate(ids.tolist()) if not 0 <= x < limit or x != int(x))
    if value < 0:
        problem = "is negative; pass the input ids, not the labels"
    elif not value >= limit:
        problem = "is not a whole number; are these token ids?"
    elif vocab_size:
        problem = f"is outside the vocabulary (size {vocab_size}); was this text tokenized for another model?"
    else:
        problem = "does not fit in 32 bits; are these token ids?"
    raise ValueError(f"token {value} at {source.place(start + at)} {problem}")


def estimate_bytes(source: Tokens, vocab_size: int | None) -> int:
    """What `load` would take, going by a sample, whose ids are checked on the way."""
    largest = max(check_ids(ids, start, source, vocab_size) for start, ids in probes(source.ids))
    return len(source.ids) * (2 if largest < NARROW_IDS else 4) + (source.learnt is not None) * len(source.ids) // 8


def load(source: Tokens, device: torch.device, vocab_size: int | None) -> Corpus:
    """Upload in chunks at 2 bytes a token, and start again at 4 on meeting an id that needs them."""
    tokens = _upload(source, device, vocab_size, torch.int16)
    if tokens is None:
        tokens = _upload(source, device, vocab_size, torch.int32)
    assert tokens is not None
    if source.learnt is None:
        return Corpus(tokens)
    learnt = allocate(-(-len(tokens) // 8), torch.uint8, device)
    for start, chunk in chunks(source.learnt):
        bits = torch.from_numpy(np.packbits(chunk != 0, bitorder="little"))
        learnt[start // 8 : start // 8 + len(bits)].copy_(bits)
    return Corpus(tokens, learnt)


def _upload(source: Tokens, device: torch.device, vocab_size: int | None, dtype: torch.dtype) -> torch.Tensor | None:
    tokens = allocate(len(source.ids), dtype, device)
    for start, ids in chunks(source.ids):
        if check_ids(ids, start, source, vocab_size) >= NARROW_IDS and dtype == torch.int16:
            return None
        narrow = ids.astype(f"u{dtype.itemsize}").view(f"i{dtype.itemsize}")
        tokens[start : start + len(ids)].copy_(torch.from_numpy(narrow))
    return tokens
