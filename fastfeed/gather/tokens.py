"""Language-model batches.

A block is one int64 buffer of up to four planes: inputs, next tokens, labels and positions. A pair uses the first
two, a dict three, and a packed dict all four. The three backends fill it with the same bits.
"""

from collections.abc import Iterable
from typing import Any

import torch

from fastfeed.corpus import Corpus
from fastfeed.gather import with_numba, with_torch
from fastfeed.order import Block
from fastfeed.samples import Samples


class TokenGather:
    def __init__(self, corpus: Corpus, samples: Samples, pad: int, output: str, backend: str) -> None:
        self._seq_len = samples.seq_len
        self._planes = 2 if output == "pair" else 3 if samples.firsts is None else 4
        self._device = corpus.tokens.device
        self._fill = _filler(backend)
        self._inputs = (corpus, samples, pad)
        self._arrays = with_numba.arrays(corpus, samples, pad) if backend == "numba" else None
        self.row_bytes = 8 * self._planes * samples.seq_len
        self.tensors = corpus.tensors + samples.tensors

    def fill(self, block: Block) -> list[torch.Tensor]:
        shape = (self._planes, block.steps * block.rows, self._seq_len)
        if self._arrays is not None:
            return [with_numba.fill(shape, block, self._arrays)]
        out = torch.empty(shape, dtype=torch.int64, device=self._device)
        self._fill(out, block, *self._inputs)
        return [out.view(-1, self._seq_len)]

    def split(self, block: Block, buffers: list[torch.Tensor]) -> Iterable[Any]:
        # Plain views share one version counter, so editing one batch would break another's backward. These do not.
        views, steps = buffers[0].unsafe_split(block.rows), block.steps
        if self._planes == 2:
            return zip(views[:steps], views[steps:], strict=True)
        batches: list[dict[str, Any]] = [
            {"input_ids": views[step], "labels": views[2 * steps + step], "shift_labels": views[steps + step]}
            for step in range(steps)
        ]
        if self._planes == 4:
            for batch, positions in zip(batches, views[3 * steps :], strict=True):
                batch.update(position_ids=positions, use_cache=False)
        return batches


def _filler(backend: str) -> Any:
    if backend == "triton":
        from fastfeed.kernels import gather

        return gather.fill
    return with_torch.fill
