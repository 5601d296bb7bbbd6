"""Flash attention over documents of any lengths: no T x T mask, and no tile of scores between two documents.

It calls the op under `torch.nn.attention.varlen`, because that function has no dropout, and GPT-2 trains with it. The
number of documents changes with each batch, so it travels in a CPU tensor: a compiled graph then never depends on it.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

from fastfeed import hints
from fastfeed.backends.devices import CPU, is_capturing
from fastfeed.backends.fast_paths import FastPath, Function, differentiating
from fastfeed.models.attention import documents
from fastfeed.upstream.torch import flash_attention, flash_attention_backward
from fastfeed.upstream.transformers import implementation_of

TILE = 128  # queries and keys in a tile of scores
OLDEST_GPU = (8, 0)
WIDEST_HEAD_ON_ANY_GPU = 192
WIDE_HEAD_GPUS = ((8, 0), (9, 0))  # others lack the shared memory for the backward of wider heads
ALIGN = 8  # values in 16 bytes


class VarlenLayout(NamedTuple):
    """Where the documents of a batch start, with its rows laid end to end."""

    offsets: torch.Tensor  # int32 [B * T + 1]: each document's start, padded with the number of tokens
    sizes: torch.Tensor  # int64 [2], on the CPU: the number of documents, and the length of the longest

    def trimmed(self) -> tuple[torch.Tensor, int]:
        """Returns the offsets without their padding, and the length of the longest document."""
        count, longest = self.sizes.tolist()
        return self.offsets[: count + 1], longest


def run_lengths(positions: torch.Tensor) -> np.ndarray:
    """Returns each document's length, in no order. Without a hint, it synchronizes."""
    served = hints.of_positions(positions)
    return served.documents().runs if served else documents.lengths(documents.starts(positions))


def saves_tiles(positions: torch.Tensor, lengths: np.ndarray | None = None) -> bool:
    """True if variable-length attention computes fewer tiles than attention under a mask.

    A mask costs every tile of each row. Here each document has tiles of its own, however short it is.
    """
    rows, length = positions.shape
    sides = -(-(run_lengths(positions) if lengths is None else lengths) // TILE)
    return int((sides * (sides + 1) // 2).sum()) < rows * (-(-length // TILE)) ** 2


def layout_of(positions: torch.Tensor, most_documents: int | None = None) -> VarlenLayout:
    """With `most_documents`, the layout fits any batch of this shape with at most that many. The spares are empty."""
    if most_documents is None:
        return VarlenLayout(_offsets(positions), _sizes(positions))
    sizes = [min(most_documents, positions.numel()), max(positions.shape[1], 2)]
    return VarlenLayout(_offsets(positions), torch.tensor(sizes, device=CPU))


def layout_if_it_saves_tiles(positions: torch.Tensor) -> VarlenLayout | None:
    """Returns None if a mask is cheaper. Without a hint, it synchronizes once."""
    lengths = run_lengths(positions)
    return VarlenLayout(_offsets(positions), _sizes_of(lengths)) if saves_tiles(positions, lengths) else None


def _offsets(positions: torch.Tensor) -> torch.Tensor:
    total = positions.numel()
    starts = F.pad(positions.diff() != 1, (1, 0), value=True).flatten()
    slots = torch.where(starts, starts.cumsum(0) - 1, total)
    tokens = torch.arange(total, dtype=torch.int32, device=positions.device).masked_fill(~starts, total)
    offsets = torch.full((total + 1,), total, dtype=torch.int32, device=positions.device)
    return offsets.scatter(0, slots, tokens)


def _sizes_of(lengths: np.ndarray) -> torch.Tensor:
    return torch.tensor([len(lengths), max(int(lengths.max()), 2)], device=CPU)  # the kernel reads 1 as decoding


@torch.library.custom_op("fastfeed::document_sizes", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def _sizes(positions: torch.Tensor) -> torch.Tensor:
    if is_capturing(positions.device):  # the graph must fit any batch
        return torch.tensor([positions.numel(), positions.shape[1]], device=CPU)
    return _sizes_of(run_lengths(positions))


@_sizes.register_fake
def _(positions: torch.Tensor) -> torch.Tensor:
    return torch.empty(2, dtype=torch.int64, device=CPU)


def is_flash(config: Any) -> bool:
    """True if transformers sends this model's attention to a flash attention package."""
    return "flash" in (implementation_of(config) or "")


def flash_arguments(positions: torch.Tensor) -> dict[str, Any]:
    """Returns the documents' offsets as keywords. Without them, transformers finds documents only in a single row."""
    offsets, longest = layout_of(positions).trimmed()
    return {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets, "max_length_q": longest, "max_length_k": longest}


def suits(device: torch.device) -> bool:
    """torch's builds for Windows have no flash attention, though they report it as enabled."""
    if device.type != "cuda" or torch.version.hip or not torch.backends.cuda.is_flash_attention_available():
        return False
    return torch.cuda.get_device_capability(device) >= OLDEST_GPU


def has_flash(dtype: torch.dtype, device: torch.device) -> bool:
    """True if attention on such values runs in 16 bits, on a GPU whose flash attention is switched on."""
    if not suits(device) or not torch.backends.cuda.flash_sdp_enabled():
        return False
    return torch.is_autocast_enabled(device.type) or dtype in (torch.float16, torch.bfloat16)


def _widest_head(device: torch.device) -> int:
    return 256 if torch.cuda.get_device_capability(device) in WIDE_HEAD_GPUS else WIDEST_HEAD_ON_ANY_GPU


def _dtype(tensor: torch.Tensor) -> torch.dtype:
    """Returns the dtype that sdpa would compute in, which autocast may lower."""
    kind = tensor.device.type
    casts = torch.is_autocast_enabled(kind) and tensor.dtype != torch.float64
    return torch.get_autocast_dtype(kind) if casts else tensor.dtype


def takes(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, layout: VarlenLayout) -> bool:
    """True if the flash kernel supports these shapes and dtypes."""
    width = query.shape[-1]
    return (
        key.shape == value.shape
        and query.shape[-1] == key.shape[-1]
        and width % ALIGN == 0
        and (width <= WIDEST_HEAD_ON_ANY_GPU or width <= _widest_head(query.device))
        and query.device == layout.offsets.device
        and {_dtype(query), _dtype(key), _dtype(value)} in ({torch.float16}, {torch.bfloat16})
    )


def attend(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    layout: VarlenLayout,
    dropout: float = 0.0,
    scale: float | None = None,
    window: int | None = None,
    registered: bool = False,
) -> torch.Tensor:
    """Attends within each document, with [B, H, T, D] in and out. The keys and values may have fewer heads.

    With `registered`, it runs as a custom op, which a compiler needs and which costs the host far more.
    """
    rows, _, length, _ = query.shape
    dtype = _dtype(query)
    flat = [tensor.to(dtype).transpose(1, 2).flatten(0, 1) for tensor in (query, key, value)]
    flash: Function = _forward if registered or torch.compiler.is_compiling() else _flash
    out, _, _ = flash(*flat, layout.offsets, layout.sizes, dropout, scale, window)
    return out.unflatten(0, (rows, length)).transpose(1, 2)


def _aligned(tensor: torch.Tensor) -> torch.Tensor:
    steps = tensor.storage_offset(), *tensor.stride()[:-1]
    is_aligned = tensor.stride(-1) == 1 and all(step % ALIGN == 0 for step in steps)
    return tensor if is_aligned else tensor.clone(memory_format=torch.contiguous_format)


def _options(scale: float | None, window: int | None) -> dict[str, Any]:
    return {"scale": scale, "window_size_left": -1 if window is None else window - 1, "window_size_right": 0}


def _flash(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    offsets: torch.Tensor,
    sizes: torch.Tensor,
    dropout: float,
    scale: float | None,
    window: int | None,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Takes [tokens, H, D]. Returns the output, each row's log-sum-exp, and the state that replays the dropout."""
    offsets, longest = VarlenLayout(offsets, sizes).trimmed()
    operands = map(_aligned, (query, key, value))
    out, log_sum, random_state, _, _ = flash_attention(
        *operands, offsets, offsets, longest, longest, dropout, True, False, **_options(scale, window)
    )
    return out.contiguous(), log_sum, random_state


_forward = torch.library.custom_op(
    "fastfeed::varlen_attention",
    _flash,
    mutates_args=(),
    tags=(torch.Tag.nondeterministic_seeded, torch.Tag.cudagraph_unsafe),
)


@_forward.register_fake
def _(query: torch.Tensor, *_: Any) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    log_sum = query.new_empty((query.shape[1], query.shape[0]), dtype=torch.float32)
    return query.new_empty(query.shape), log_sum, query.new_empty(2, dtype=torch.uint64)


@torch.library.custom_op("fastfeed::varlen_attention_backward", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def _backward(
    upstream: torch.Tensor, saved: list[torch.Tensor], dropout: float, scale: float | None, window: int | None
) -> list[torch.Tensor]:
    query, key, value, offsets, sizes, out, log_sum, random_state = saved
    offsets, longest = VarlenLayout(offsets, sizes).trimmed()
    operands = upstream.contiguous(), *map(_aligned, (query, key, value)), out, log_sum
    unused = query.new_empty(0)
    gradients = flash_attention_backward(
        *operands, offsets, offsets, longest, longest, dropout, True, random_state, unused, **_options(scale, window)
    )
    return [gradient.contiguous() for gradient in gradients]


@_backward.register_fake
def _(upstream: torch.Tensor, saved: list[torch.Tensor], *_: Any) -> list[torch.Tensor]:
    return [tensor.new_empty(tensor.shape) for tensor in saved[:3]]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[torch.Tensor, ...]) -> None:
    ctx.save_for_backward(*inputs[:5], *output)
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    ctx.options = inputs[5:]


def _differentiate(ctx: Any, upstream: torch.Tensor, *_: None) -> tuple[torch.Tensor | None, ...]:
    return *_backward(upstream, list(ctx.saved_tensors), *ctx.options), *(None,) * 5


_forward.register_autograd(_differentiate, setup_context=_save)


def _with_flash(
    operands: list[torch.Tensor], positions: torch.Tensor, dropout: float, window: int | None, registered: bool
) -> Any:
    query, key, value = operands
    layout = layout_of(positions, 8 if registered else None)  # once with empty documents, as in a CUDA graph
    return attend(query, key, value, layout, dropout, 0.2, window, registered)


def _with_mask(
    operands: list[torch.Tensor], positions: torch.Tensor, dropout: float, window: int | None, _: bool
) -> Any:
    query, key, value = (tensor.float() for tensor in operands)
    document = documents.starts(positions).cumsum(1)
    distance = positions[:, :, None] - positions[:, None, :]
    visible = (document[:, :, None] == document[:, None, :]) & (distance >= 0) & (distance < (window or torch.inf))
    out = F.scaled_dot_product_attention(query, key, value, visible[:, None], dropout, scale=0.2, enable_gqa=True)
    return out.to(operands[0].dtype)


def _trial(attention: Function, device: torch.device) -> list[torch.Tensor]:
    """Runs documents of one token up to two tiles: in bf16, with grouped keys, with a window, and with dropout."""
    lengths = [1, 140, 19, 100, 60]
    positions = torch.from_numpy(np.concatenate([np.arange(length) for length in lengths])).view(2, -1).to(device)
    values = torch.from_numpy(np.random.default_rng(0).standard_normal((4, 2, 2, 160, 32)))
    *operands, upstream = values.to(torch.float16).to(device)
    results = []
    with differentiating(device):
        operands = [tensor.detach().requires_grad_() for tensor in operands]
        results.append(attention([(tensor + 2).bfloat16() for tensor in operands], positions, 0.0, None, False))
        for registered in (False, True):
            for key_heads, window in ((2, None), (1, None), (1, 7)):
                grouped = [operands[0], *(tensor[:, :key_heads] for tensor in operands[1:])]
                out = attention(grouped, positions, 0.0, window, registered)
                results += [out, *torch.autograd.grad(out, operands, upstream)]

            # The output is linear in the values. So the two sums agree only if backward drops what forward dropped.
            dropout = 0.0 if device == CPU else 0.5  # the reference must not draw from the CPU's generator
            out = attention(operands, positions, dropout, None, registered)
            (gradient,) = torch.autograd.grad(out, operands[2], out.detach())
            results.append((gradient.float() * operands[2]).sum() / out.float().square().sum())
    return [result.detach().bfloat16() for result in results]  # flash attention rounds its probabilities to 16 bits


VARLEN = FastPath("variable-length attention", _with_flash, _with_mask, _trial, suits)
