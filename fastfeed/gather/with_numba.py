"""The token gather on a CPU."""

from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

from fastfeed.backends import compiled
from fastfeed.corpus import Corpus
from fastfeed.samples import Samples
from fastfeed.source.flat import IGNORE_INDEX

LINE = 64  # bytes; a store that crosses a cache line costs two
AHEAD = 2  # rows: shuffled reads miss the cache, and this is about how long a miss takes
PREFETCH_BYTES = 1024  # of a row; from there on the CPU's own prefetcher has caught on


def arrays(corpus: Corpus, samples: Samples, pad: int) -> tuple[Any, ...]:
    """`_assemble`'s fixed arguments, converted once."""
    tensors = (corpus.unsigned, corpus.learnt, samples.starts, samples.spans, samples.firsts)
    return (*(None if tensor is None else tensor.numpy() for tensor in tensors), samples.span, pad)


def fill(planes: int, seq_len: int, samples: np.ndarray, fixed: tuple[Any, ...]) -> torch.Tensor:
    """A new block, with its planes one below the other: [planes * rows, seq_len]."""
    memory = np.empty(planes * len(samples) * seq_len + LINE // 8, np.int64)
    skip = _assemble(memory, planes, seq_len, samples, *fixed)
    return torch.from_numpy(memory[skip : skip - LINE // 8].reshape(-1, seq_len))


@intrinsic
def _prefetch(_: Any, address: Any) -> Any:
    """Ask for the cache line at an address, without waiting for it. It cannot fault."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pointer, word = ir.IntType(8).as_pointer(), ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [pointer, word, word, word])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [builder.inttoptr(arguments[0], pointer), word(0), word(3), word(1)])

    return types.void(types.intp), generate


@compiled
def _copy(out: np.ndarray, cell: int, count: int, tokens: np.ndarray, learnt: np.ndarray | None, start: int) -> None:
    """Unsigned indices spare numba its check for negative ones, which lets the loop vectorize."""
    for at in range(count):
        out[np.uint64(cell + at)] = tokens[np.uint64(start + at)]
    if learnt is not None:
        for at in range(count):
            if not learnt[(start + at) >> 3] >> ((start + at) & 7) & 1:
                out[cell + at] = IGNORE_INDEX


@compiled
def _count_up(out: np.ndarray) -> None:
    for at in range(len(out)):
        out[at] = at


@compiled
def _assemble(
    out: np.ndarray,
    planes: int,
    seq_len: int,
    samples: np.ndarray,
    tokens: np.ndarray,
    learnt: np.ndarray | None,
    starts: np.ndarray | None,
    spans: np.ndarray | None,
    firsts: np.ndarray | None,
    span: int,
    pad: int,
) -> int:
    """Fill `out` from its first whole cache line on. Returns the cells that it skipped to get there."""
    skip, plane = int(-np.intp(out.ctypes.data) % LINE // 8), len(samples) * seq_len
    for row in range(len(samples)):
        if starts is None and row + AHEAD < len(samples):
            address = np.intp(tokens.ctypes.data) + samples[row + AHEAD] * seq_len * tokens.itemsize
            for line in range(0, min(span * tokens.itemsize, PREFETCH_BYTES), LINE):
                _prefetch(address + line)
        first = samples[row]
        stop = first + (first >= 0)  # filler has no piece
        if firsts is not None:  # noqa: SIM102 (numba prunes a branch on None only when it stands alone)
            if first >= 0:
                first, stop = firsts[first], firsts[first + 1]
        cell = skip + row * seq_len
        end = cell + seq_len
        for piece in range(first, stop):
            start = piece * seq_len
            if starts is not None:
                start = starts[piece]
            if spans is not None:
                span = spans[piece]
            count = min(span, seq_len)
            _copy(out, cell, count, tokens, None, start)
            out[plane + cell + count - 1] = IGNORE_INDEX  # unless the document goes on
            _copy(out, plane + cell, span - 1, tokens, learnt, start + 1)
            if planes > 2:
                _copy(out, 2 * plane + cell, count, tokens, learnt, start)
            if planes > 3:
                out[2 * plane + cell] = IGNORE_INDEX
                _count_up(out[3 * plane + cell : 3 * plane + cell + count])
            cell += count
        if cell < end:
            out[cell:end] = pad
            out[plane + cell : plane + end] = IGNORE_INDEX
            if planes > 2:
                out[2 * plane + cell : 2 * plane + end] = IGNORE_INDEX
            if planes > 3:
                _count_up(out[3 * plane + cell : 3 * plane + end])
    return skip
