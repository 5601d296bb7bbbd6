"""Language-model batches. A block has one int64 buffer, with the same bits on every backend."""

import copy
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, Self

import numpy as np
import torch

from fastfeed import hints
from fastfeed.backends.fast_paths import FeedKernel, Function
from fastfeed.backends.operands import BatchFormat, Corpus, Outputs, Samples
from fastfeed.constants import FILLER
from fastfeed.feed.order import Selection
from fastfeed.feed.pipeline import Filled
from fastfeed.feed.residency import Placement
from fastfeed.feed.tokens import with_numba, with_torch
from fastfeed.feed.tokens.hint import BlockHint

PAIR = Outputs(input_ids=0, shift_labels=1)
UNPACKED = PAIR._replace(labels=2)
PACKED = UNPACKED._replace(position_ids=3)


def _trial(gather: Function, device: torch.device) -> list[torch.Tensor]:
    """A stream of 2-byte ids, and packs of 4-byte ids with a loss mask. Both have a filler row."""

    def tensor(values: Any, dtype: torch.dtype = torch.int64) -> torch.Tensor:
        return torch.from_numpy(np.array(values)).to(dtype).to(device)

    ids = np.arange(1100) * 7919
    chosen = tensor([[1, FILLER, 0]])
    stream = Samples(count=2, seq_len=512, span=513)
    packs = Samples(
        count=2,
        seq_len=8,
        starts=tensor([40, 3, 20, 70]),
        spans=tensor([2, 1, 3, 9], torch.int32),
        firsts=tensor([0, 3, 4]),
        columns=tensor([0, 2, 3, 0], torch.int32),
        search_bits=2,
    )
    masked = Corpus(tensor(ids, torch.int32), tensor(ids, torch.uint8))
    return [
        gather(chosen, Corpus(tensor(ids, torch.int16)), stream, BatchFormat(UNPACKED, pad_id=5)),
        gather(chosen, masked, packs, BatchFormat(PACKED, pad_id=5, ignore_index=-1)),
    ]


GATHER = FeedKernel("token gather", "fastfeed.kernels.gather:gather", with_torch.gather, _trial, with_numba.gather)


class TokenBatches:
    """What the gathers from memory and from disk share. `samples` has its tables on the host."""

    def __init__(self, samples: Samples, batch_format: BatchFormat, placement: Placement) -> None:
        self._samples = samples
        self._format = batch_format
        self._placement = placement
        placement.check(GATHER)
        self.row_bytes = 8 * batch_format.size * samples.seq_len

    def split(self, filled: Filled) -> Iterable[Any]:
        assert filled.hint is not None
        hints.leave(filled.buffers[None], filled.hint)
        # Plain views share one version counter, so editing one batch would break another's backward. These do not.
        steps = filled.block.steps
        views = filled.buffers[None].unsafe_split_with_sizes([filled.block.rows] * (steps * self._format.size))
        input_ids, shift_labels, labels, positions = [
            () if place is None else views[place * steps : (place + 1) * steps] for place in self._format.outputs
        ]
        if not labels:
            return zip(input_ids, shift_labels, strict=True)
        batches: list[dict[str, Any]] = [
            {"input_ids": ids, "labels": same_ids, "shift_labels": next_ids}
            for ids, same_ids, next_ids in zip(input_ids, labels, shift_labels, strict=True)
        ]
        if positions:
            for batch, position_ids in zip(batches, positions, strict=True):
                batch.update(position_ids=position_ids, use_cache=False)
        return batches


class TokenGather(TokenBatches):
    def __init__(self, corpus: Corpus, samples: Samples, batch_format: BatchFormat, placement: Placement) -> None:
        super().__init__(samples, batch_format, placement)
        self._corpus = corpus
        self._placed_samples = samples.to(placement.device)
        self.tensors = corpus.tensors + self._placed_samples.tensors

    def moved(self, placement: Placement, move: Callable[[torch.Tensor], torch.Tensor]) -> Self:
        """For one that was built on the host."""
        other = copy.copy(self)
        loss_mask = self._corpus.loss_mask
        starts, spans, firsts, columns = (None if table is None else move(table) for table in self._samples.tables)
        other._placement = placement
        other._corpus = Corpus(move(self._corpus.tokens), None if loss_mask is None else move(loss_mask), loss_mask)
        other._placed_samples = replace(self._samples, starts=starts, spans=spans, firsts=firsts, columns=columns)
        other.tensors = other._corpus.tensors + other._placed_samples.tensors
        return other

    def fill(self, selection: Selection) -> Filled:
        buffer = self._placement.run(GATHER, selection.samples, self._corpus, self._placed_samples, self._format)
        hint = BlockHint(
            selection.block, selection.on_host, self._samples, self._corpus.loss_mask_on_host, self._format
        )
        return Filled(selection.block, {None: buffer}, hint=hint)
