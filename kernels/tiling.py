"""How the layers' kernels share rows out among programs."""

from typing import NamedTuple

import triton

WARP_VALUES = 256  # 8 a thread, which is one 128-bit access at 16 bits
LEAST_TILE = 4 * WARP_VALUES
MOST_WARPS = 16  # AMD's warps are twice as wide, and a program has at most 1,024 threads
# A program loads the weights once and writes its own sums of their gradients, so fewer programs move fewer bytes.
# This many still give each of an H100's 132 multiprocessors about four.
PROGRAMS = 512


class Tiling(NamedTuple):
    """A program works through `tiles` tiles of `rows` x `columns`, one below the other."""

    rows: int
    columns: int
    tiles: int
    programs: int  # down the rows
    warps: int


def tiling(count: int, width: int, programs: int = PROGRAMS) -> Tiling:
    columns = triton.next_power_of_2(width)
    rows = max(LEAST_TILE // columns, 1)
    tiles = triton.cdiv(count, rows * programs)
    warps = min(rows * columns // WARP_VALUES, MOST_WARPS)
    return Tiling(rows, columns, tiles, triton.cdiv(count, rows * tiles), warps)
