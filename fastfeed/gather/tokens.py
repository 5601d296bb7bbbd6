"""Language-model batches.

A block is one int64 buffer of up to four planes: inputs, next tokens, labels and positions. A pair uses the first
two, a dict three, and a packed dict all four. The three backends fill it with the same bits.
"""

from collections.abc import Iterable
from typing import Any

import torch

from fastfeed.corpus import Corpus
from fastfeed.gather import Filled, with_numba, with_torch
from fastfeed.order import Block, samples_on_host
from fastfeed.samples import Samples


class Planes:
    def __init__(self, samples: Samples, output: str) -> None:
        self.seq_len = samples.seq_len
        self.planes = 2 if output == "pair" else 3 if samples.firsts is None else 4
        self.row_bytes = 8 * self.planes * samples.seq_len

    def split(self, filled: Filled) -> Iterable[Any]:
        # Plain views share one version counter, so editing one batch would break another's backward. These do not.
        steps = filled.block.steps
        views = filled.buffers[0].unsafe_split_with_sizes([filled.block.rows] * (steps * self.planes))
        if self.planes == 2:
            return zip(views[:steps], views[steps:], strict=True)
        batches: list[dict[str, Any]] = [
            {"input_ids": views[step], "labels": views[2 * steps + step], "shift_labels": views[steps + step]}
            for step in range(steps)
        ]
        if self.planes == 4:
            for batch, positions in zip(batches, views[3 * steps :], strict=True):
                batch.update(position_ids=positions, use_cache=False)
        return batches


class TokenGather(Planes):
    def __init__(self, corpus: Corpus, samples: Samples, pad: int, output: str, backend: str) -> None:
        super().__init__(samples, output)
        self._device, self._fill, self._inputs = corpus.tokens.device, _filler(backend), (corpus, samples, pad)
        self._arrays = with_numba.arrays(corpus, samples, pad) if backend == "numba" else None
        self.tensors = corpus.tensors + samples.tensors

    def fill(self, block: Block) -> Filled:
        if self._arrays is not None:
            return Filled(block, [with_numba.fill(self.planes, self.seq_len, samples_on_host(block), self._arrays)])
        out = torch.empty((self.planes, block.steps * block.rows, self.seq_len), dtype=torch.int64, device=self._device)
        self._fill(out, block, *self._inputs)
        return Filled(block, [out.view(-1, self.seq_len)])


def _filler(backend: str) -> Any:
    if backend == "triton":
        from fastfeed.kernels import gather

        return gather.fill
    return with_torch.fill
