"""Copy each token to its experts' rows, and add those rows up again. fastfeed/models/ops/experts.py has the references.

`places` is [tokens, TOP], and holds each row's number once. So no two programs write one row, and nothing is atomic.
Rows move 128 bits at a time if their width is a multiple of 16.
"""

import torch
import triton
import triton.language as tl

from fastfeed.kernels.launching import Launcher
from fastfeed.kernels.tiling import LEAST_TILE, load_for_rows, load_wide, tile_rows, tiling


@triton.jit(do_not_specialize=["count"])
def spread_tokens(
    tokens: tl.tensor,
    places: tl.tensor,
    rows: tl.tensor,
    count: tl.int64,
    TOP: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A program reads one tile of the tokens, and writes it TOP times."""
    token = tile_rows(0, 1, ROWS)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    mask = (token < count) & (column < WIDTH)
    values = load_wide(tokens + token * WIDTH + column, mask)
    for choice in tl.static_range(TOP):
        row = load_for_rows(places + choice, 0, 1, count, TOP, ROWS)
        tl.store(rows + row * WIDTH + column, values, mask=mask)


@triton.jit(do_not_specialize=["count"])
def collect_rows(
    rows: tl.tensor,
    places: tl.tensor,
    tokens: tl.tensor,
    count: tl.int64,
    TOP: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A program reads the TOP rows of each token in one tile, and writes their sum."""
    token = tile_rows(0, 1, ROWS)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    mask = (token < count) & (column < WIDTH)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for choice in tl.static_range(TOP):
        row = load_for_rows(places + choice, 0, 1, count, TOP, ROWS)
        total += load_wide(rows + row * WIDTH + column, mask)
    tl.store(tokens + token * WIDTH + column, total, mask=mask)


_SPREAD = Launcher(spread_tokens)
_COLLECT = Launcher(collect_rows)


def _launch(launcher: Launcher, source: torch.Tensor, places: torch.Tensor, out: torch.Tensor) -> torch.Tensor:
    count, top = places.shape
    width = source.shape[1]
    shape = tiling(count, min(width, LEAST_TILE), programs=count)  # one tile for each program
    grid = shape.programs, -(-width // shape.columns), 1
    scalars = count, top, width, shape.rows, shape.columns
    launcher.launch(source.device, grid, shape.warps, (source, places, out), scalars)
    return out


def spread(tokens: torch.Tensor, places: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return _launch(_SPREAD, tokens, places, tokens.new_empty((places.numel(), tokens.shape[1]), dtype=dtype))


def collect(rows: torch.Tensor, places: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return _launch(_COLLECT, rows, places, rows.new_empty((len(places), rows.shape[1]), dtype=dtype))
