"""One batch from the rows of several windows, with a hint like that of any other batch."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from fastfeed import hints
from fastfeed.backends.operands import Block
from fastfeed.constants import UNSHUFFLED
from fastfeed.feed.pipeline import Filled, Gather
from fastfeed.hints import Documents, TokenHint


def join(parts: list[Any], gather: Gather) -> Any:
    """Each part is the only batch of its block. `gather` is that of any of their windows."""
    if len(parts) == 1:
        return parts[0]
    named = [part if isinstance(part, dict) else {"input_ids": part[0], "shift_labels": part[1]} for part in parts]
    hint = JoinedHint([getattr(part["input_ids"].untyped_storage(), hints.ATTRIBUTE) for part in named])
    block = Block(UNSHUFFLED, hint.rows, 0, 1, hint.rows, hint.rows, hint.rows)
    with torch.inference_mode(False):
        buffer = torch.cat([part[key] for key in hint.keys for part in named])
        [batch] = gather.split(Filled(block, {None: buffer}, hint=hint))
    return batch


class JoinedHint(TokenHint):
    def __init__(self, parts: list[TokenHint]) -> None:
        self._parts = parts
        self.rows = sum(part.rows for part in parts)
        self.seq_len = parts[0].seq_len
        self.keys = parts[0].keys
        self.ignore_index = parts[0].ignore_index

    def documents(self, rows: slice) -> Documents:
        start, stop, _ = rows.indices(self.rows)
        found = [part.documents(slice(low, high)) for part, low, high in self._shares(start, stop)]
        return Documents(*map(np.concatenate, zip(*found, strict=True)))

    def most_targets(self, first: int, last: int) -> int | None:
        plane, first_row = divmod(first // self.seq_len, self.rows)
        last_plane, last_row = divmod(last // self.seq_len, self.rows)
        if plane != last_plane or self.keys[plane] not in ("labels", "shift_labels"):
            return None
        total = 0
        for part, low, high in self._shares(first_row, last_row + 1):
            above = plane * part.rows
            if low < high:
                total += part.most_targets((above + low) * self.seq_len, (above + high) * self.seq_len - 1) or 0
        return total

    def _shares(self, start: int, stop: int) -> Iterator[tuple[TokenHint, int, int]]:
        """Each part, with the range of its own rows that lie between these two. That may be empty."""
        for part in self._parts:
            yield part, min(max(start, 0), part.rows), min(max(stop, 0), part.rows)
            start -= part.rows
            stop -= part.rows
