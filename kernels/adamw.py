"""AdamW for any number of tensors, found through a table of addresses. fastfeed/optim/with_torch.py has the reference.

A bf16 weight with fp32 moments costs 26 bytes to update, and 2 more if its gradient's norm is needed first. A whole
chunk whose tensors all start on a 16-byte boundary moves 4 values at a time, and any other a value at a time.
"""

import torch
import triton
import triton.language as tl

from fastfeed import constants
from fastfeed.backends import updates
from fastfeed.backends.updates import Updates
from fastfeed.kernels.launching import Launcher

WARPS = 8
TILE = tl.constexpr(1024)  # 4 values a thread. With 8, fp32 and bf16 would need a shuffle through shared memory
CHUNK = tl.constexpr(updates.CHUNK)
LARGEST_REST = tl.constexpr(updates.LARGEST_REST)
STEP_STRIDE = tl.constexpr(updates.STEP_STRIDE)
CLIP_EPS = tl.constexpr(updates.CLIP_EPS)
FIRST_MULTIPLIER, SECOND_MULTIPLIER = map(tl.constexpr, constants.MULTIPLIERS)
ROW_BYTES = tl.constexpr(updates.ROW.itemsize)
SKIP = tl.constexpr(-1.0)  # stored in place of the clipping factor, to skip the step


@triton.constexpr_function
def _offset(name: str) -> int:
    return updates.ROW.fields[name][1]  # type: ignore[index]


@triton.jit
def _number(row: tl.tensor, NAME: tl.constexpr) -> tl.tensor:
    """Returns the address of one of a row's floats."""
    return (row + _offset(NAME)).to(tl.pointer_type(tl.float32))


@triton.jit
def _integer(row: tl.tensor, NAME: tl.constexpr) -> tl.tensor:
    return tl.load((row + _offset(NAME)).to(tl.pointer_type(tl.int64)))


@triton.jit
def _own_chunk(table: tl.tensor, count: tl.tensor) -> tl.tuple:
    """Returns the address of this program's row, where its chunk starts in the tensor, and the chunk's size."""
    low = 0
    high = count
    while high - low > 1:
        middle = (low + high) // 2
        is_later = _integer(table.to(tl.int64) + middle * ROW_BYTES, "first_chunk") > tl.program_id(0)
        low = tl.where(is_later, low, middle)
        high = tl.where(is_later, middle, high)
    row = table.to(tl.int64) + low * ROW_BYTES
    start = (tl.program_id(0) - _integer(row, "first_chunk")) * CHUNK
    return row, start, tl.minimum(_integer(row, "size") - start, CHUNK).to(tl.int32)


@triton.jit
def _at(address: tl.tensor, index: tl.tensor, DTYPE: tl.constexpr, WHOLE: tl.constexpr) -> tl.tensor:
    pointer = address.to(tl.pointer_type(DTYPE))
    if WHOLE:
        pointer = tl.multiple_of(pointer, 16)
    return pointer + index


@triton.jit
def _load(address: tl.tensor, index: tl.tensor, end: tl.tensor, DTYPE: tl.constexpr, WHOLE: tl.constexpr) -> tl.tensor:
    if WHOLE:
        return tl.load(_at(address, index, DTYPE, WHOLE))
    else:
        return tl.load(_at(address, index, DTYPE, WHOLE), mask=index < end, other=0)


@triton.jit
def _store(address: tl.tensor, index: tl.tensor, end: tl.tensor, values: tl.tensor, WHOLE: tl.constexpr) -> None:
    tl.store(_at(address, index, values.dtype, WHOLE), values, mask=None if WHOLE else index < end)


@triton.jit
def _gradient(row: tl.tensor, index: tl.tensor, end: tl.tensor, WHOLE: tl.constexpr) -> tl.tensor:
    if _integer(row, "has_bf16_gradient") != 0:
        gradient = _load(_integer(row, "gradient"), index, end, tl.bfloat16, WHOLE).to(tl.float32)
    else:
        gradient = _load(_integer(row, "gradient"), index, end, tl.float32, WHOLE)
    return gradient


@triton.jit
def _unscale(loss_scale: tl.tensor) -> tl.tensor:
    return 1.0 if loss_scale is None else 1 / tl.load(loss_scale)


@triton.jit
def _chunk_norm(
    row: tl.tensor, start: tl.tensor, size: tl.tensor, unscale: tl.tensor, WHOLE: tl.constexpr
) -> tl.tensor:
    WIDTH: tl.constexpr = 4 * TILE if WHOLE else TILE // 4
    squares = tl.zeros((WIDTH,), tl.float32)
    for offset in range(0, size, WIDTH):
        gradient = _gradient(row, start + tl.multiple_of(offset, WIDTH) + tl.arange(0, WIDTH), start + size, WHOLE)
        gradient *= unscale
        squares += gradient * gradient
    return tl.sqrt(tl.sum(squares))


@triton.jit(do_not_specialize=["count"])
def gradient_norms(table: tl.tensor, loss_scale: tl.tensor, norms: tl.tensor, count: tl.int32) -> None:
    """One program reads a chunk of one gradient, and writes its norm."""
    row, start, size = _own_chunk(table, count)
    if (size == CHUNK) & (_integer(row, "gradient") % 16 == 0):
        norm = _chunk_norm(row, start, CHUNK, _unscale(loss_scale), True)
    else:
        norm = _chunk_norm(row, start, size, _unscale(loss_scale), False)
    tl.store(norms + tl.program_id(0), norm)


@triton.jit
def _bias_correction(log_beta: tl.tensor, step: tl.tensor) -> tl.tensor:
    """Returns 1 - beta ** step. In the first steps that difference would cancel, so they take the series."""
    x = step * log_beta
    series = -x * (1 + x * (1 / 2 + x * (1 / 6 + x * (1 / 24 + x * (1 / 120 + x * (1 / 720))))))
    return tl.where(x > -0.25, series, 1 - tl.exp(x))


@triton.jit(do_not_specialize=["count", "chunks"])
def adamw_scalars(
    table: tl.tensor,
    norms: tl.tensor,
    overflow: tl.tensor,
    total: tl.tensor,
    count: tl.int32,
    chunks: tl.int32,
    max_norm: tl.float32,
) -> None:
    """The one program adds up the norms, if it clips, and fills in each row's DERIVED numbers."""
    clip = 1.0
    if norms is not None:
        squares = tl.zeros((4 * TILE,), tl.float32)
        for offset in range(0, chunks, 4 * TILE):
            index = offset + tl.arange(0, 4 * TILE)
            part = tl.load(norms + index, mask=index < chunks, other=0.0)
            squares += part * part
        norm = tl.sqrt(tl.sum(squares))
        tl.store(total, norm)
        clip = tl.where(norm < float("inf"), tl.minimum(max_norm / (norm + CLIP_EPS), 1.0), SKIP)
    if overflow is not None:
        clip = tl.where(tl.load(overflow) == 0, clip, SKIP)

    for offset in range(0, count, TILE // 8):
        index = offset + tl.arange(0, TILE // 8)
        row = table.to(tl.int64) + tl.minimum(index, count - 1) * ROW_BYTES  # spare threads repeat the last
        step = tl.load(_integer(row, "step").to(tl.pointer_type(tl.float32))) + 1
        lr_address = _integer(row, "lr_address")
        lr = tl.load(tl.where(lr_address == 0, row + _offset("lr"), lr_address).to(tl.pointer_type(tl.float32)))
        tl.store(_number(row, "next_step"), step)
        tl.store(_number(row, "step_size"), lr / _bias_correction(tl.load(_number(row, "log_beta1")), step))
        tl.store(_number(row, "unbias"), tl.rsqrt(_bias_correction(tl.load(_number(row, "log_beta2")), step)))
        tl.store(_number(row, "shrink"), 1 - lr * tl.load(_number(row, "weight_decay")))
        tl.store(_number(row, "clip"), clip)


@triton.jit
def _noise(index: tl.tensor, step: tl.tensor) -> tl.tensor:
    bits = index.to(tl.uint32) + step.to(tl.uint32) * STEP_STRIDE
    bits = (bits ^ (bits >> 16)) * FIRST_MULTIPLIER
    bits = (bits ^ (bits >> 15)) * SECOND_MULTIPLIER
    return bits ^ (bits >> 15)


@triton.jit
def _rounded_at_random(values: tl.tensor, noise: tl.tensor) -> tl.tensor:
    return ((values.to(tl.uint32, bitcast=True) + (noise & 0xFFFF)) >> 16).to(tl.uint16)


@triton.jit
def _update_chunk(
    row: tl.tensor, start: tl.tensor, size: tl.tensor, unscale: tl.tensor, MOMENTS: tl.constexpr, WHOLE: tl.constexpr
) -> tl.tensor:
    """Updates one chunk, and returns the norm of its gradient."""
    end = start + size
    weights, rests = _integer(row, "weight"), _integer(row, "rest")
    means, squares = _integer(row, "mean"), _integer(row, "square")
    beta1, gain1 = tl.load(_number(row, "beta1")), tl.load(_number(row, "gain1"))
    beta2, gain2 = tl.load(_number(row, "beta2")), tl.load(_number(row, "gain2"))
    step, step_size = tl.load(_number(row, "next_step")), tl.load(_number(row, "step_size"))
    unbias, eps = tl.load(_number(row, "unbias")), tl.load(_number(row, "eps"))
    shrink, clip = tl.load(_number(row, "shrink")), tl.load(_number(row, "clip"))
    WIDTH: tl.constexpr = TILE if WHOLE else TILE // 4
    total = tl.zeros((WIDTH,), tl.float32)
    for offset in range(0, size, WIDTH):
        index = start + tl.multiple_of(offset, WIDTH) + tl.arange(0, WIDTH)
        mean = _load(means, index, end, MOMENTS, WHOLE).to(tl.float32)
        square = _load(squares, index, end, MOMENTS, WHOLE).to(tl.float32)
        if rests != 0:
            high = _load(weights, index, end, tl.int16, WHOLE).to(tl.int32) << 16
            rest = _load(rests, index, end, tl.int16, WHOLE).to(tl.int32)
            rest = tl.where(high << 1 == 0, tl.maximum(rest, 0), rest)  # someone may have set the weight to 0
            master = (high + rest).to(tl.float32, bitcast=True)
        else:
            master = _load(weights, index, end, tl.float32, WHOLE)
        gradient = _gradient(row, index, end, WHOLE) * unscale
        total += gradient * gradient

        gradient *= clip
        mean = beta1 * mean + gain1 * gradient
        square = beta2 * square + gain2 * gradient * gradient
        master = master * shrink - step_size * (mean / (tl.sqrt(square) * unbias + eps))

        if MOMENTS.is_bf16():
            noise = _noise(index, step)
            _store(means, index, end, _rounded_at_random(mean, noise), WHOLE)
            _store(squares, index, end, _rounded_at_random(square, noise >> 16), WHOLE)
        else:
            _store(means, index, end, mean, WHOLE)
            _store(squares, index, end, square, WHOLE)
        if rests != 0:
            rounded = master.to(tl.bfloat16)
            left = master.to(tl.int32, bitcast=True) - rounded.to(tl.float32).to(tl.int32, bitcast=True)
            _store(weights, index, end, rounded, WHOLE)
            _store(rests, index, end, tl.minimum(tl.maximum(left, -LARGEST_REST), LARGEST_REST).to(tl.int16), WHOLE)
        else:
            _store(weights, index, end, master, WHOLE)
    if start == 0:
        tl.store(_integer(row, "step").to(tl.pointer_type(tl.float32)), step)
    return tl.sqrt(tl.sum(total))


@triton.jit(do_not_specialize=["count"])
def adamw_update(
    table: tl.tensor, loss_scale: tl.tensor, norms: tl.tensor, count: tl.int32, MOMENTS: tl.constexpr
) -> None:
    """One program reads a chunk of a weight, its gradient and its state, and writes back all but the gradient."""
    row, start, size = _own_chunk(table, count)
    addresses = _integer(row, "weight") | _integer(row, "rest") | _integer(row, "gradient")
    addresses |= _integer(row, "mean") | _integer(row, "square")
    if tl.load(_number(row, "clip")) == SKIP:
        norm = float("inf")
    elif (size == CHUNK) & (addresses % 16 == 0):
        norm = _update_chunk(row, start, CHUNK, _unscale(loss_scale), MOMENTS, True)
    else:
        norm = _update_chunk(row, start, size, _unscale(loss_scale), MOMENTS, False)
    tl.store(norms + tl.program_id(0), norm)


_NORMS, _SCALARS, _UPDATE = map(Launcher, (gradient_norms, adamw_scalars, adamw_update))


def norms(given: Updates) -> torch.Tensor:
    out = torch.empty(given.chunks, dtype=torch.float32, device=given.device)
    tensors = given.uploaded, given.loss_scale, out
    _NORMS.launch(given.device, (given.chunks, 1, 1), WARPS, tensors, (len(given.groups),))
    return out


def step(given: Updates, all_norms: torch.Tensor | None, max_norm: float) -> torch.Tensor:
    count = len(given.groups)
    total = torch.empty((), dtype=torch.float32, device=given.device)
    scalars = count, 0 if all_norms is None else len(all_norms), max_norm
    _SCALARS.launch(given.device, (1, 1, 1), WARPS, (given.uploaded, all_norms, given.overflow, total), scalars)

    own_norms = total.new_empty(given.chunks)
    moments = tl.bfloat16 if given.moments == torch.bfloat16 else tl.float32
    tensors = given.uploaded, given.loss_scale, own_norms
    _UPDATE.launch(given.device, (given.chunks, 1, 1), WARPS, tensors, (count, moments))
    return torch.linalg.vector_norm(own_norms) if all_norms is None else total
