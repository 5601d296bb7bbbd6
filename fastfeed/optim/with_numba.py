"""AdamW's step on a CPU, in one pass over memory and on torch's number of threads. with_torch.py is the reference."""

import itertools
import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numba
import numpy as np
import torch

from fastfeed.backends.jit import as_pointer, compiled, vectorized
from fastfeed.backends.updates import CHUNK, CLIP_EPS, LARGEST_REST, STEP_STRIDE, Updates
from fastfeed.constants import MULTIPLIERS

CHUNKS_A_THREAD = 32  # with fewer, starting a thread takes longer than its work


def norms(given: Updates) -> torch.Tensor:
    return _over_chunks(_norms, given)


def step(given: Updates, all_norms: torch.Tensor | None, max_norm: float) -> torch.Tensor:
    overflows = given.overflow is not None and bool(given.overflow)
    total = None if all_norms is None else torch.linalg.vector_norm(all_norms)
    if overflows or (total is not None and not total.isfinite()):
        return torch.linalg.vector_norm(norms(given)) if total is None else total
    _count_step(given.table, 1.0 if total is None else min(max_norm / (float(total) + CLIP_EPS), 1.0))
    own_norms = _over_chunks(_update, given, given.moments == torch.bfloat16, STEP_STRIDE, LARGEST_REST)
    return torch.linalg.vector_norm(own_norms) if total is None else total


def _over_chunks(function: Callable[..., None], given: Updates, *arguments: Any) -> torch.Tensor:
    """Each thread takes a run of chunks. Returns the norm of each chunk's gradient."""
    out = np.empty(given.chunks, np.float32)
    unscale = np.float32(1 if given.loss_scale is None else 1 / float(given.loss_scale))
    owners = given.table["first_chunk"].searchsorted(np.arange(given.chunks), "right") - 1
    threads = max(min(torch.get_num_threads(), given.chunks // CHUNKS_A_THREAD), 1)
    own, *others = itertools.pairwise(given.chunks * thread // threads for thread in range(threads + 1))
    with ThreadPoolExecutor(threads, "fastfeed-adamw") as pool:
        shared = given.table, owners, out, CHUNK, unscale, *arguments
        running = [pool.submit(function, *run, *shared) for run in others]
        function(*own, *shared)
        for each in running:
            each.result()
    return torch.from_numpy(out)


@compiled
def _floats(address: int, start: int, size: int) -> np.ndarray:
    return numba.carray(as_pointer(address + 4 * start), size, np.float32)


@compiled
def _shorts(address: int, start: int, size: int) -> np.ndarray:
    return numba.carray(as_pointer(address + 2 * start), size, np.int16)


@compiled
def _in_fp32(address: int, is_bf16: bool, start: int, size: int, spare: np.ndarray) -> np.ndarray:
    """Returns fp32 values where they lie, and bf16 values widened into `spare`."""
    if not is_bf16:
        return _floats(address, start, size)
    source, bits = _shorts(address, start, size), spare.view(np.int32)
    for at in range(size):
        bits[at] = np.int32(source[at]) << 16
    return spare[:size]


@vectorized
def _sum_of_squares(values: np.ndarray, factor: np.float32) -> np.float32:
    total = np.float32(0)
    for at in range(len(values)):
        value = values[at] * factor
        total += value * value
    return total


@compiled
def _norms(
    first: int, last: int, table: np.ndarray, owners: np.ndarray, out: np.ndarray, length: int, unscale: np.float32
) -> None:
    spare = np.empty(length, np.float32)
    for chunk in range(first, last):
        row = table[owners[chunk]]
        start = (chunk - row.first_chunk) * length
        gradient = _in_fp32(row.gradient, row.has_bf16_gradient != 0, start, min(row.size - start, length), spare)
        out[chunk] = math.sqrt(_sum_of_squares(gradient, unscale))


@compiled
def _count_step(table: np.ndarray, clip: float) -> None:
    """Advances each tensor's step count, and fills in its row's DERIVED numbers."""
    for row in table:
        count = _floats(row.step, 0, 1)
        count[0] += 1
        lr = np.float64(_floats(row.lr_address, 0, 1)[0] if row.lr_address else row.lr)
        row.next_step = count[0]
        row.step_size = lr / -math.expm1(np.float64(count[0]) * row.log_beta1)
        row.unbias = 1 / math.sqrt(-math.expm1(np.float64(count[0]) * row.log_beta2))
        row.shrink = 1 - lr * row.weight_decay
        row.clip = clip


@vectorized
def _adamw(
    row: Any, unscale: np.float32, master: np.ndarray, gradient: np.ndarray, mean: np.ndarray, square: np.ndarray
) -> np.float32:
    """Returns the sum of the gradient's squares."""
    beta1, gain1, beta2, gain2 = row.beta1, row.gain1, row.beta2, row.gain2
    clip, shrink, step_size, unbias, eps = row.clip, row.shrink, row.step_size, row.unbias, row.eps
    total = np.float32(0)
    for at in range(len(master)):
        value = gradient[at] * unscale
        total += value * value
        value *= clip
        new_mean = beta1 * mean[at] + gain1 * value
        new_square = beta2 * square[at] + gain2 * value * value
        master[at] = master[at] * shrink - step_size * (new_mean / (np.sqrt(new_square) * unbias + eps))
        mean[at] = new_mean
        square[at] = new_square
    return total


@compiled
def _add_rests(master: np.ndarray, rests: np.ndarray) -> None:
    bits = master.view(np.int32)
    for at in range(len(bits)):
        bits[at] += max(rests[at], 0) if bits[at] & 0x7FFFFFFF == 0 else rests[at]


@compiled
def _split(master: np.ndarray, weights: np.ndarray, rests: np.ndarray, largest: int) -> None:
    bits = master.view(np.int32)
    for at in range(len(bits)):
        nearest = np.int32(bits[at] + 0x7FFF + ((bits[at] >> 16) & 1)) >> 16
        weights[at] = nearest if master[at] == master[at] else 0x7FC0
        rests[at] = min(max(np.int32(bits[at] - (nearest << 16)), np.int32(-largest)), np.int32(largest))


@compiled
def _round_at_random(mean: np.ndarray, square: np.ndarray, means: np.ndarray, squares: np.ndarray, first: int) -> None:
    mean_bits, square_bits = mean.view(np.uint32), square.view(np.uint32)
    for at in range(len(means)):
        noise = np.uint32(first + at)
        noise = np.uint32((noise ^ (noise >> 16)) * MULTIPLIERS[0])
        noise = np.uint32((noise ^ (noise >> 15)) * MULTIPLIERS[1])
        noise = np.uint32(noise ^ (noise >> 15))
        means[at] = (mean_bits[at] + (noise & 0xFFFF)) >> 16
        squares[at] = (square_bits[at] + (noise >> 16)) >> 16


@compiled
def _update(
    first: int,
    last: int,
    table: np.ndarray,
    owners: np.ndarray,
    out: np.ndarray,
    length: int,
    unscale: np.float32,
    has_bf16_moments: bool,
    step_stride: int,
    largest_rest: int,
) -> None:
    spare = np.empty((4, length), np.float32)
    for chunk in range(first, last):
        row = table[owners[chunk]]
        start = (chunk - row.first_chunk) * length
        size = min(row.size - start, length)
        master = _in_fp32(row.weight, row.rest != 0, start, size, spare[0])
        gradient = _in_fp32(row.gradient, row.has_bf16_gradient != 0, start, size, spare[1])
        mean = _in_fp32(row.mean, has_bf16_moments, start, size, spare[2])
        square = _in_fp32(row.square, has_bf16_moments, start, size, spare[3])
        if row.rest:
            _add_rests(master, _shorts(row.rest, start, size))
        out[chunk] = math.sqrt(_adamw(row, unscale, master, gradient, mean, square))
        if row.rest:
            _split(master, _shorts(row.weight, start, size), _shorts(row.rest, start, size), largest_rest)
        if has_bf16_moments:
            counter = start + int(row.next_step) * step_stride
            _round_at_random(mean, square, _shorts(row.mean, start, size), _shorts(row.square, start, size), counter)
