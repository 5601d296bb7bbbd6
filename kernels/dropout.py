"""Several dropouts of one tensor, each with a mask of its own. fastfeed/models/linear/adapters.py has the reference.

All tensors are contiguous, and move 128 bits at a time if their width is a multiple of 16.
"""

import torch
import triton
import triton.language as tl

from fastfeed.backends.operands import Branch
from fastfeed.kernels.launching import Launcher
from fastfeed.kernels.norm import dropped
from fastfeed.kernels.tiling import load_wide, strip_tiling, tile_rows


@triton.jit(do_not_specialize=["count", "tiles", "threshold"])
def dropouts(
    source: tl.tensor,
    seed: tl.tensor,
    out: tl.tensor,
    count: tl.int64,
    tiles: tl.int32,
    threshold: tl.int32,
    gain: tl.float32,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    COPIES: tl.constexpr,
    SUMS: tl.constexpr,
) -> None:
    """In one strip of columns of its rows, a program writes each copy of `source`, or with SUMS adds each to `out`."""
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    key = tl.load(seed)
    for tile in range(tiles):
        row = tile_rows(tile, tiles, ROWS)
        mask = (row < count) & (column < WIDTH)
        if SUMS:
            total = load_wide(out + row * WIDTH + column, mask)
            for copy in tl.static_range(COPIES):
                line = copy * count + row
                total += dropped(load_wide(source + line * WIDTH + column, mask), key, line, column, threshold, gain)
            tl.store(out + row * WIDTH + column, total, mask=mask)
        else:
            x = load_wide(source + row * WIDTH + column, mask)
            for copy in tl.static_range(COPIES):
                line = copy * count + row
                tl.store(out + line * WIDTH + column, dropped(x, key, line, column, threshold, gain), mask=mask)


_LAUNCHER = Launcher(dropouts)


def run(source: torch.Tensor, branch: Branch, copies: int, total: torch.Tensor | None) -> torch.Tensor:
    count, width = source.shape[-2:]
    out = source.new_empty((copies, count, width)) if total is None else total
    shape = strip_tiling(count, width)
    grid = shape.programs, -(-width // shape.columns), 1
    gain = 1 / (1 - branch.dropout)
    scalars = count, shape.tiles, branch.threshold, gain, width, shape.rows, shape.columns, copies, total is not None
    _LAUNCHER.launch(source.device, grid, shape.warps, (source, branch.seed, out), scalars)
    return out
