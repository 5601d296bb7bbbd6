"""Language-model batches. A block has one int64 buffer, with the same bits on every backend."""

from collections.abc import Iterable
from typing import Any

from fastfeed.backends.kernel import Kernel
from fastfeed.backends.operands import BatchFormat, Corpus, Outputs, Samples
from fastfeed.feed.order import Selection
from fastfeed.feed.pipeline import Filled
from fastfeed.feed.residency import Placement
from fastfeed.feed.tokens import with_numba, with_torch

PAIR = Outputs(input_ids=0, shift_labels=1)
UNPACKED = PAIR._replace(labels=2)
PACKED = UNPACKED._replace(position_ids=3)

GATHER = Kernel("fastfeed.kernels.gather:gather", with_torch.gather, with_numba.gather)


class TokenBatches:
    """What the gathers from memory and from disk share."""

    def __init__(self, samples: Samples, batch_format: BatchFormat, placement: Placement) -> None:
        self._samples = samples
        self._format = batch_format
        self._placement = placement
        self.row_bytes = 8 * batch_format.size * samples.seq_len

    def split(self, filled: Filled) -> Iterable[Any]:
        # Plain views share one version counter, so editing one batch would break another's backward. These do not.
        steps = filled.block.steps
        views = filled.buffers[None].unsafe_split_with_sizes([filled.block.rows] * (steps * self._format.size))
        input_ids, shift_labels, labels, positions = [
            () if place is None else views[place * steps : (place + 1) * steps] for place in self._format.outputs
        ]
        if not labels:
            return zip(input_ids, shift_labels, strict=True)
        batches: list[dict[str, Any]] = [
            {"input_ids": input_ids[step], "labels": labels[step], "shift_labels": shift_labels[step]}
            for step in range(steps)
        ]
        if positions:
            for batch, position_ids in zip(batches, positions, strict=True):
                batch.update(position_ids=position_ids, use_cache=False)
        return batches


class TokenGather(TokenBatches):
    def __init__(self, corpus: Corpus, samples: Samples, batch_format: BatchFormat, placement: Placement) -> None:
        super().__init__(samples, batch_format, placement)
        self._corpus = corpus
        self.tensors = corpus.tensors + samples.tensors

    def fill(self, selection: Selection) -> Filled:
        buffer = self._placement.run(GATHER, selection.samples, self._corpus, self._samples, self._format)
        return Filled(selection.block, {None: buffer})
