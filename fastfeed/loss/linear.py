"""The head and the loss as one op: chunked matrix products around the in-place row step.

Forward already computes the gradients, unnormalised and in fp32, while each chunk of logits is at hand. Backward
only scales them. Dividing by the count any earlier would flush most fp16 entries to zero.
"""

from typing import Any

import torch

from fastfeed.loss import rows
from fastfeed.loss.products import wide_product
from fastfeed.loss.targets import check_range, divisor, reduce

VOCAB_ALIGN = 64  # keeps cuBLAS on its aligned kernels
ROW_ALIGN = 64  # the same, for the rows of a chunk
LOGITS_BYTES = 288 << 20  # 8192 rows of GPT-2 in three chunks: more chunks move dW more often, fewer take more memory
MIN_ROWS, MAX_ROWS = 2048, 4096  # with fewer rows, moving dW takes a large share of the time
CPU_ROWS = 1024
CARD_SHARE = 32  # on a small card, a chunk takes no more than this fraction of its memory
FP16_GAIN = 1024.0  # a probability of 1 / 50257 is subnormal in fp16; scaled, it keeps all its bits


def chunk_rows(count: int, row_bytes: int, device: torch.device) -> int:
    """Rows a chunk: as even as alignment allows, so that no product is left with a sliver."""
    most = CPU_ROWS if device.type == "cpu" else min(max(LOGITS_BYTES // row_bytes, MIN_ROWS), MAX_ROWS)
    if device.type == "cuda":
        most = min(most, torch.cuda.get_device_properties(device).total_memory // CARD_SHARE // row_bytes)
    most = max(most // ROW_ALIGN, 1) * ROW_ALIGN
    even = -(-count // -(-count // most))
    return min(count, _round_up(even, ROW_ALIGN))


def _round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def _gain(dtype: torch.dtype) -> float:
    return FP16_GAIN if dtype == torch.float16 else 1.0


def _centred_head(weight: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """A padded copy of the head, less its mean row.

    That moves all of a row's logits alike, which softmax cannot see. GPT-2's logits sit near -100, where bf16 steps
    by 0.5; centred, they keep several more bits.
    """
    vocab, depth = weight.shape
    head = weight.new_empty((_round_up(vocab, VOCAB_ALIGN), depth), dtype=dtype)
    torch.sub(weight, weight.mean(0, dtype=rows.wide_dtype(dtype)), out=head[:vocab])
    head[vocab:].zero_()
    return head


def _gradient_buffers(
    hidden: torch.Tensor, weight: torch.Tensor, dtype: torch.dtype, wanted: list[bool]
) -> list[torch.Tensor]:
    width = _round_up(len(weight), VOCAB_ALIGN)
    shapes = (hidden.shape, (width, weight.shape[1]), (width,))
    wide = rows.wide_dtype(dtype)
    return [hidden.new_empty(shape if want else (0,), dtype=wide) for shape, want in zip(shapes, wanted, strict=True)]


@torch.library.custom_op("fastfeed::linear_cross_entropy", mutates_args=())
def op(
    hidden: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    targets: torch.Tensor,
    row_weights: torch.Tensor | None,
    wanted: list[bool],
    dtype: torch.dtype,
    ignore_index: int,
    smoothing: float,
    reduction: str,
    backend: str,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor]:
    """hidden: [N, D], weight: [V, D], targets: [N]. Products run in `dtype`.

    Returns the loss, its divisor, and the `wanted` gradients of `gain * sum(row_weights * losses)` with respect to
    hidden, weight and bias; the last two are padded.
    """
    backend = rows.backend_for(backend, hidden.device, dtype)
    check_range(targets, len(weight), ignore_index, backend)
    wide = rows.wide_dtype(dtype)
    count, losses = divisor(targets, ignore_index, reduction), hidden.new_empty(len(hidden), dtype=wide)
    d_hidden, d_weight, d_bias = _gradient_buffers(hidden, weight, dtype, wanted)
    if len(hidden) == 0:
        return reduce(losses, count, reduction), count, d_hidden, d_weight.zero_(), d_bias.zero_()

    # Every product names its output, which also keeps autocast away from it.
    head, hidden, targets = _centred_head(weight, dtype), hidden.to(dtype).contiguous(), targets.contiguous()
    if bias is not None:
        bias = bias.to(wide) - bias.max()  # softmax cannot see this either
    size = chunk_rows(len(hidden), len(head) * dtype.itemsize, hidden.device)
    scratch = head.new_empty((size, len(head)))
    d_bias.zero_()
    for start in range(0, len(hidden), size):
        chunk = slice(start, start + size)
        logits = scratch[: len(hidden[chunk])]
        torch.mm(hidden[chunk], head.T, out=logits)
        step = rows.Rows(
            logits,
            len(weight),
            targets[chunk],
            losses[chunk],
            ignore_index,
            smoothing,
            gradient=logits if any(wanted) else None,  # the padding's logits are 0, and so its gradient
            bias=bias,
            weights=None if row_weights is None else row_weights[chunk],
            gain=_gain(dtype),
        )
        rows.run(step, backend)
        if wanted[0]:
            wide_product(d_hidden[chunk], logits, head)
        if wanted[1]:
            wide_product(d_weight, logits.T, hidden[chunk], add=start > 0)
        if wanted[2]:
            d_bias += logits.sum(0, dtype=wide)
    return reduce(losses, count, reduction), count, d_hidden, d_weight, d_bias


@op.register_fake
def _shapes(*inputs: Any) -> tuple[torch.Tensor, ...]:
    hidden, weight, _, targets, _, wanted, dtype, _, _, reduction, _ = inputs
    loss = hidden.new_empty(targets.shape if reduction == "none" else (), dtype=rows.wide_dtype(dtype))
    return loss, targets.new_empty(()), *_gradient_buffers(hidden, weight, dtype, wanted)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[torch.Tensor, ...]) -> None:
    hidden, weight, bias, targets, _, wanted, *ctx.options = inputs
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    ctx.vocab, ctx.dtypes = len(weight), [None if tensor is None else tensor.dtype for tensor in inputs[:3]]
    ctx.recompute = not any(wanted)
    ctx.save_for_backward(*((hidden, weight, bias, targets, output[1]) if ctx.recompute else output[1:]))


def _backward(ctx: Any, upstream: torch.Tensor | None, *_: None) -> tuple[torch.Tensor | None, ...]:
    if upstream is None:
        return (None,) * len(ctx.needs_input_grad)
    if torch.is_grad_enabled():
        raise RuntimeError("linear_cross_entropy has no second derivative; call backward without create_graph=True")
    needed = list(ctx.needs_input_grad[:3])
    if ctx.recompute:  # each row has an upstream gradient of its own, which forward could not know
        hidden, weight, bias, targets, count = ctx.saved_tensors
        upstream = upstream.expand(targets.shape).masked_fill(targets == ctx.options[1], 0)
        # The largest goes into `scale`, so that no loss scale can overflow a 16-bit gradient.
        scale = torch.cat([upstream.abs(), upstream.new_full((1,), torch.finfo(upstream.dtype).tiny)]).max()
        gradients = op(hidden, weight, bias, targets, upstream / scale, needed, *ctx.options)[2:]
    else:
        scale, (count, *gradients) = upstream, ctx.saved_tensors
    scale = scale / count / _gain(ctx.options[0])
    unpadded = (gradients[0], gradients[1][: ctx.vocab], gradients[2][: ctx.vocab])
    scaled = [
        (g * scale).to(dtype) if need else None for g, dtype, need in zip(unpadded, ctx.dtypes, needed, strict=True)
    ]
    return *scaled, *(None,) * (len(ctx.needs_input_grad) - 3)


op.register_autograd(_backward, setup_context=_save)
