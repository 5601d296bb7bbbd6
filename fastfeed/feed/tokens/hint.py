"""Work out a block's documents and targets on the host, so that a model need not synchronize. See hints.py."""

from collections.abc import Iterator

import numpy as np
import torch

from fastfeed.backends.operands import BatchFormat, Samples
from fastfeed.constants import FILLER
from fastfeed.feed.order import Selection
from fastfeed.feed.tokens.samples import pieces_of, ranges
from fastfeed.hints import Documents, TokenHint
from fastfeed.source.slices import offsets_of


class BlockHint(TokenHint):
    """Describes one block of one pipeline. `samples` and `loss_mask` are on the host."""

    def __init__(
        self, selection: Selection, samples: Samples, loss_mask: torch.Tensor | None, batch_format: BatchFormat
    ) -> None:
        self._selection = selection
        self._samples = samples
        self._loss_mask = loss_mask
        self.rows = selection.block.steps * selection.block.rows
        self.seq_len = samples.seq_len
        self.keys = batch_format.keys
        self.ignore_index = batch_format.ignore_index

    def documents(self, rows: slice) -> Documents:
        chosen = self._selection.on_host.ravel()[rows]
        is_real = chosen != FILLER
        pieces = pieces_of(self._samples, chosen[is_real])
        counts = np.zeros(len(is_real), np.int64)
        counts[is_real] = pieces.counts
        lengths = np.minimum(pieces.spans, self.seq_len)
        return Documents(lengths, counts, self.seq_len - np.diff(offsets_of(lengths)[offsets_of(counts)]))

    def most_targets(self, first: int, last: int) -> int | None:
        plane, first_row = divmod(first // self.seq_len, self.rows)
        last_plane, last_row = divmod(last // self.seq_len, self.rows)
        key = self.keys[plane]
        if plane != last_plane or key not in ("labels", "shift_labels"):
            return None
        skipped = int(key == "shift_labels" or "position_ids" in self.keys)
        return self.targets(slice(first_row, last_row + 1), skipped)

    def targets(self, rows: slice, skipped: int) -> int:
        """Count the targets in these rows, leaving out the first `skipped` tokens of each piece."""
        chosen = self._selection.on_host.ravel()[rows]
        pieces = pieces_of(self._samples, chosen[chosen != FILLER])
        counts = pieces.spans - skipped
        if self._loss_mask is None:
            return int(counts.sum())
        tokens = ranges(pieces.starts + skipped, counts)
        return int(((self._loss_mask.numpy()[tokens >> 3] >> (tokens & 7)) & 1).sum())


class JoinedHint(BlockHint):
    """Describes a batch that a stream has put together from the rows of several windows."""

    def __init__(self, parts: list[BlockHint]) -> None:
        self._parts = parts
        self.rows = sum(part.rows for part in parts)
        self.seq_len = parts[0].seq_len
        self.keys = parts[0].keys
        self.ignore_index = parts[0].ignore_index

    def documents(self, rows: slice) -> Documents:
        found = [part.documents(share) for part, share in self._shares(rows)]
        return Documents(*map(np.concatenate, zip(*found, strict=True)))

    def targets(self, rows: slice, skipped: int) -> int:
        return sum(part.targets(share, skipped) for part, share in self._shares(rows))

    def _shares(self, rows: slice) -> Iterator[tuple[BlockHint, slice]]:
        """Yield each part with those of its own rows that lie in `rows`, which may be none."""
        start, stop, _ = rows.indices(self.rows)
        for part in self._parts:
            yield part, slice(max(start, 0), max(stop, 0))
            start -= part.rows
            stop -= part.rows
