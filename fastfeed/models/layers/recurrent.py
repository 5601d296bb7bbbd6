"""Keeps packed documents apart in a hybrid's recurrent layers: short convolutions, gated delta nets and Mamba.

Such a layer carries earlier tokens in a few functions, which have the same names in every family. transformers runs
them with flash-linear-attention or mamba_ssm if those are installed, and else with torch. The layer runs its own
forward here, with a version of each function that starts afresh at every document. No shape depends on the documents,
so nothing synchronizes, and a CUDA graph serves any batch.
"""

import functools
import inspect
import math
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from transformers.activations import ACT2FN

from fastfeed.models.backbone import IGNORES_DOCUMENTS, RecurrentMask
from fastfeed.models.layers.binding import count
from fastfeed.models.layers.patterns import Part
from fastfeed.models.ops import convolution, running
from fastfeed.models.rebinding import is_transformers_own, rebound
from fastfeed.models.traits import KEPT_FUNCTIONS, unmodified_forward

# The log of the decay at a document's first token. It leaves 1e-13 of the state, which fp32 cannot see. A lower one
# would cost precision, since the decays are summed over each chunk of tokens.
FORGET = -30.0
CHUNK = 64  # tokens, unless a layer has a `chunk_size`
CONVOLUTIONS = {"causal_conv1d_fn", "causal_conv1d_forward"}
# These carry nothing from token to token, or run only on a cache that the caller has brought.
HARMLESS = {
    "apply_mask_to_padding_states",
    "causal_conv1d_update",
    "torch_recurrent_gated_delta_rule",
    "recurrent_kimi_delta_attention",
    "mamba_selective_state_update",
    "mamba2_selective_state_update",
}


@functools.lru_cache(KEPT_FUNCTIONS)
def is_known(forward: Any) -> bool:
    """Whether this is a recurrent layer's forward, and every function that it calls is one that is known here."""
    inner = inspect.unwrap(forward)
    if not (is_transformers_own(forward) and is_transformers_own(inner)):
        return False
    found = {name: inner.__globals__.get(name) for name in inner.__code__.co_names}
    called = {name for name, each in found.items() if inspect.isfunction(each) or isinstance(each, torch.nn.Module)}
    return bool(called & CONVOLUTIONS) and called <= HARMLESS | OURS.keys()


def chunk_of(model: torch.nn.Module) -> int | None:
    """Returns the number of tokens over which the model's recurrent layers sum their decays. None if it has none."""
    layers = [module for module in model.modules() if is_known(unmodified_forward(module))]
    return math.lcm(CHUNK, *(getattr(layer, "chunk_size", CHUNK) for layer in layers)) if layers else None


def mask_in(args: tuple[Any, ...], kwargs: dict[str, Any]) -> RecurrentMask | None:
    return next((each for each in (*args, *kwargs.values()) if isinstance(each, RecurrentMask)), None)


@torch.compiler.disable
def run(forward: Callable[..., Any], layer: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """Runs a known layer's forward. On rows that are not packed, it only gains the convolution's kernel."""
    if mask := mask_in(args, kwargs):
        args = tuple(mask.padding if each is mask else each for each in args)
        kwargs = {name: mask.padding if each is mask else each for name, each in kwargs.items()}
    return _helper(mask, forward, layer, *args, **kwargs)


def _helper(mask: RecurrentMask | None, theirs: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Runs a function that calls others of `OURS`."""
    if mask and not is_transformers_own(theirs):
        raise ValueError(IGNORES_DOCUMENTS)
    ours = {name: functools.partial(OURS[name], mask) for name in (OURS if mask else CONVOLUTIONS)}
    return rebound(theirs, ours)(*args, **kwargs)


def _convolution(
    mask: RecurrentMask | None, theirs: Any, x: Any, weight: Any, bias: Any = None, activation: Any = None, **more: Any
) -> torch.Tensor:
    """x: [B, D, T]. weight: [D, taps]."""
    has_kernel = running.takes(convolution.FORWARD, x, weight, bias) and weight.shape[1] <= convolution.MOST_TAPS
    is_plain = is_transformers_own(theirs) and more.get("seq_idx") is None
    if more.get("dilation", 1) != 1 or not (mask or (has_kernel and is_plain)):
        return theirs(x, weight, bias, activation=activation, **more)
    places = mask.places if mask else None
    if places is not None and (cached := x.shape[2] - places.shape[1]):  # a new cache may put zeros before the row
        places = F.pad(places, (cached, 0))
    has_silu = activation in ("silu", "swish")
    if has_kernel:
        count(Part.CONVOLUTION)
    convolve = convolution.convolve if has_kernel else convolution.forward_with_torch
    out = convolve(x.transpose(1, 2), weight, bias, places, has_silu).transpose(1, 2)
    return out if has_silu or activation is None else ACT2FN[activation](out)


def _delta_rule(mask: RecurrentMask, theirs: Any, *args: Any, g: torch.Tensor, **more: Any) -> Any:
    """g: [B, T, heads, ...], the log of the state's decay.

    flash-linear-attention also takes `cu_seqlens`, but launches for the number of documents, which no graph can replay.
    """
    starts = mask.starts.view(*mask.shape, *(1,) * (g.ndim - 2))
    return theirs(*args, g=g.masked_fill(starts, FORGET), **_without_boundaries(more))


def _scan(mask: RecurrentMask, theirs: Any, x: Any, dt: Any, A: Any, *args: Any, **more: Any) -> Any:
    """Mamba-2's state decays by exp(A * dt), and then gains x * dt. x: [B, T, heads, D]. dt: [B, T, heads].

    torch's version ignores `seq_idx`. So there a document's first token takes a dt that is long enough to forget, with
    an x that is smaller by as much.
    """
    more = _without_boundaries(more)
    if x.is_cuda and "mamba_ssm" in sys.modules:
        return theirs(x, dt, A, *args, **more, seq_idx=mask.starts.cumsum(1, dtype=torch.int32))
    bias, skip = more.pop("dt_bias"), more.pop("D")
    dt = dt + bias.to(dt.dtype)
    dt = (F.softplus(dt) if more.pop("dt_softplus") else dt).clamp(*more.pop("dt_limit", (0.0, math.inf))).float()
    starts, longer = mask.starts[..., None], FORGET / A.detach()
    smaller = x * torch.where(starts, dt / longer, 1.0)[..., None]
    result = theirs(smaller, torch.where(starts, longer, dt), A, *args, **more)
    out, *state = result if isinstance(result, tuple) else (result,)
    out = out + skip[:, None] * x.float()
    return (out, *state) if state else out


def _selective_scan(mask: RecurrentMask, theirs: Any, x: Any, dt: Any, A: Any, *args: Any, **more: Any) -> Any:
    """The first Mamba forgets in the same way, and no version takes boundaries. x, dt: [B, D, T]. A: [D, states]."""
    bias, skip, opening = more.pop("delta_bias"), more.pop("D"), more.pop("z")
    dt = dt.float() if bias is None else dt.float() + bias[:, None]
    dt = F.softplus(dt) if more.pop("delta_softplus") else dt
    starts, longer = mask.starts[:, None], (FORGET / A.detach().amax(1, keepdim=True)).to(x.dtype)
    smaller = (x * torch.where(starts, dt / longer, 1.0)).to(x.dtype)  # mamba_ssm takes x and dt in one dtype
    result = theirs(smaller, torch.where(starts, longer, dt.to(x.dtype)), A, *args, **more)
    out, *state = result if isinstance(result, tuple) else (result,)
    out = (out + skip[:, None] * x) * F.silu(opening)
    return (out, *state) if state else out


def _without_boundaries(arguments: dict[str, Any]) -> dict[str, Any]:
    """The mask holds those of the caller too, and torch's versions would refuse or ignore them."""
    return {name: value for name, value in arguments.items() if name not in ("cu_seqlens", "seq_idx")}


OURS: dict[str, Callable[..., Any]] = {
    "causal_conv1d_forward": _helper,
    "causal_conv1d_fn": _convolution,
    "torch_chunk_gated_delta_rule": _delta_rule,
    "chunk_kimi_delta_attention": _delta_rule,
    "mamba_scan_forward": _helper,
    "mamba_selective_scan": _selective_scan,
    "mamba2_scan_forward": _helper,
    "mamba2_chunk_scan": _scan,
    "mamba2_split_conv1d_scan_combined": lambda *_, **__: None,  # the layer then takes the path that was probed
}
