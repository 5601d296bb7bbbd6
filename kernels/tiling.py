"""Divide rows among the programs of the layers' kernels."""

import functools
from typing import NamedTuple

import triton
import triton.language as tl

WARP_VALUES = 256  # 8 a thread, which is one 128-bit access at 16 bits
LEAST_TILE = 4 * WARP_VALUES
MOST_WARPS = 16  # AMD's warps are twice as wide, and a program has at most 1,024 threads
# A program loads the weights once and writes its own sums of their gradients, so fewer programs move fewer bytes.
# This many still give each of an H100's 132 multiprocessors about four.
PROGRAMS = 512
STRIP = 256  # columns: few widths leave much of their last strip empty


class Tiling(NamedTuple):
    """A program works through `tiles` tiles of `rows` x `columns`, one below the other."""

    rows: int
    columns: int
    tiles: int
    programs: int  # how many programs divide the rows
    warps: int


@functools.lru_cache(256)  # Triton's cdiv and next_power_of_2 take microseconds each
def tiling(count: int, width: int, programs: int = PROGRAMS) -> Tiling:
    columns = triton.next_power_of_2(width)
    rows = max(LEAST_TILE // columns, 1)
    tiles = triton.cdiv(count, rows * programs)
    warps = min(rows * columns // WARP_VALUES, MOST_WARPS)
    return Tiling(rows, columns, tiles, triton.cdiv(count, rows * tiles), warps)


@functools.lru_cache(256)
def strip_tiling(count: int, width: int) -> Tiling:
    """Also divides the columns into strips, for kernels that sum nothing along a row. More programs cost little."""
    return tiling(count, min(width, STRIP), triton.cdiv(4 * PROGRAMS, triton.cdiv(width, STRIP)))


@triton.jit
def tile_rows(tile: tl.tensor, tiles: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    """Returns the rows in one of this program's tiles, as int64 [ROWS, 1]."""
    return (tl.program_id(0).to(tl.int64) * tiles + tile) * ROWS + tl.arange(0, ROWS)[:, None]


@triton.jit
def load_wide(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(pointers, mask=mask, other=0.0).to(tl.float32)


@triton.jit
def load_for_rows(
    values: tl.tensor, tile: tl.tensor, tiles: tl.tensor, count: tl.tensor, STEP: tl.constexpr, ROWS: tl.constexpr
) -> tl.tensor:
    """Returns one value for each of `tile_rows`. Loaded as [ROWS, 1], it would be loaded again for each column."""
    row = (tl.program_id(0).to(tl.int64) * tiles + tile) * ROWS + tl.arange(0, ROWS)
    return tl.load(values + row * STEP, mask=row < count, other=0)[:, None]
