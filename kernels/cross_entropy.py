"""Turn rows of logits into their losses and their gradient, in one launch.

fastfeed/loss/rows.py has the reference.
"""

import triton
import triton.language as tl

from fastfeed import constants
from fastfeed.backends.devices import launch_on
from fastfeed.backends.operands import Rows

VECTOR = tl.constexpr(8)  # logits in a 128-bit access at 16 bits each; fp32 makes two accesses of them
LOWEST = tl.constexpr(-3.4028234663852886e38)  # a finite start for the maximum, since -inf minus -inf is NaN
NEGLIGIBLE = tl.constexpr(constants.NEGLIGIBLE)
SERIES_BELOW = tl.constexpr(0.09)  # of x squared: up to here, five terms of tanh's series are exact in fp32
WARP_BYTES = 1024  # two 128-bit loads a thread; more spills registers in fp32
MAX_WARPS = 16  # wide programs keep few rows in flight, so that the second read of one should hit L2


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    """Near 0 the exponential form cancels, and the GPU's own tanh has only 11 bits."""
    square = x * x
    series = x + x * square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835))))
    return tl.where(square < SERIES_BELOW, series, 1 - 2 / (tl.exp(2 * x) + 1))


@triton.jit
def _load(
    logits: tl.tensor,
    bias: tl.tensor,
    factor: tl.tensor,
    softcap: tl.tensor,
    at: tl.tensor,
    column: tl.tensor,
    mask: tl.tensor,
) -> tl.tensor:
    x = tl.load(logits + at, mask=mask, other=0.0).to(tl.float32)
    if bias is not None:
        x += tl.load(bias + column, mask=mask, other=0.0)
    if factor is not None:
        x *= factor
    if softcap is not None:
        x = softcap * _tanh(x * (1 / softcap))
    return tl.where(mask, x, float("-inf"))


@triton.jit
def _blanked(value: tl.tensor, counted: tl.tensor, known: tl.tensor) -> tl.tensor:
    return tl.where(counted, tl.where(known, value, float("nan")), 0.0)


@triton.jit
def _slope(below_peak: tl.tensor, share: tl.tensor, tilt: tl.tensor) -> tl.tensor:
    if tilt is not None:
        share = share + tilt * tl.maximum(below_peak, NEGLIGIBLE)
    return tl.exp(below_peak) * share


@triton.jit
def _through_softcap(gradient: tl.tensor, capped: tl.tensor, softcap: tl.tensor) -> tl.tensor:
    if softcap is not None:
        squashed = capped * (1 / softcap)
        gradient *= tl.maximum(1 - squashed * squashed, 0.0)  # an ignored row holds -inf
    return gradient


@triton.jit
def _floor(
    smoothing: tl.tensor, classes: tl.tensor, column: tl.tensor, mask: tl.tensor, VOCAB: tl.constexpr
) -> tl.tensor:
    """Returns the probability that label smoothing gives each of these classes."""
    floor = smoothing / VOCAB
    if classes is not None:
        floor = floor * tl.load(classes + column, mask=mask, other=0.0)
    return tl.where(mask, floor, 0.0)


@triton.jit(
    do_not_specialize=["ignore_index"],
    do_not_specialize_on_alignment=["targets", "losses", "hits", "entropies", "loss_weights", "entropy_weights"],
)
def cross_entropy_rows(
    logits: tl.tensor,
    gradient: tl.tensor,
    targets: tl.tensor,
    losses: tl.tensor,
    hits: tl.tensor,
    entropies: tl.tensor,
    bias: tl.tensor,
    classes: tl.tensor,
    loss_weights: tl.tensor,
    entropy_weights: tl.tensor,
    ignore_index: tl.int64,
    smoothing: tl.float32,
    z_loss: tl.float32,
    gain: tl.float32,
    factor: tl.tensor,
    softcap: tl.tensor,
    VOCAB: tl.constexpr,
    WIDTH: tl.constexpr,
    SMOOTH: tl.constexpr,
    Z_LOSS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """One program reads a row for its log-sum-exp, then reads it again and writes the gradient, perhaps over it.

    A row may start anywhere, so it is cut into a body of whole 16-byte vectors and an edge of up to 7 logits on each
    side. The body moves 128 bits at a time, if `logits` and `gradient` start on a 16-byte boundary. Columns from
    VOCAB to WIDTH are never touched, and an ignored row is never read. An argument that is None is compiled out.

    The loss is `-sum(q * log(p))`, where q is `hit` at the target, plus a floor everywhere.
    """
    row = tl.program_id(0).to(tl.int64)  # int32 offsets wrap at 42,730 rows of GPT-2's logits
    start = row * WIDTH
    if WIDTH % VECTOR.value == 0:
        body_start = start
        head = 0
    else:
        body_start = (start + VECTOR - 1) // VECTOR * VECTOR
        head = (body_start - start).to(tl.int32)
    body = tl.maximum(VOCAB - head, 0) // VECTOR * VECTOR
    lane = tl.arange(0, 2 * VECTOR)
    edge = tl.where(lane < VECTOR, lane, head + body + lane - VECTOR)
    in_edge = (edge < VOCAB) & ((lane < head) | (lane >= VECTOR))

    target = tl.load(targets + row)
    counted = target != ignore_index
    known = (target >= 0) & (target < VOCAB)
    target = tl.where(known, target, 0).to(tl.int32)
    wanted = _load(logits, bias, factor, softcap, start + target + lane, target + lane, (lane == 0) & counted)
    wanted = tl.sum(tl.where(lane == 0, wanted, 0.0))  # the target's logit, which not every thread need read
    hit = 1 - smoothing
    if classes is not None:
        hit *= tl.load(classes + target)

    edge_x = _load(logits, bias, factor, softcap, start + edge, edge, in_edge & counted)
    peak = tl.maximum(tl.max(edge_x), LOWEST)
    mass = tl.sum(tl.exp(edge_x - peak))
    floors = smoothing  # the sum of the floors
    if SMOOTH:
        edge_floor = _floor(smoothing, classes, edge, in_edge, VOCAB)
        floored = tl.sum(tl.where(in_edge, edge_x * edge_floor, 0.0))
        if classes is not None:
            floors = tl.sum(edge_floor)
    if entropies is not None:  # the sum of exp(x - peak) * (x - peak)
        moment = tl.sum(tl.exp(edge_x - peak) * tl.maximum(edge_x - peak, NEGLIGIBLE))
    if hits is not None:  # as in argmax, the first of equal logits wins
        earlier = tl.max(tl.where(edge < target, edge_x, float("-inf")))
    for offset in range(0, VOCAB, COLUMNS):
        index = offset + tl.arange(0, COLUMNS)
        x = _load(logits, bias, factor, softcap, body_start + index, head + index, (index < body) & counted)
        higher = tl.maximum(peak, tl.max(x))
        shrink = tl.exp(peak - higher)
        powers = tl.exp(x - higher)
        if entropies is not None:
            moment = (moment + mass * tl.maximum(peak - higher, NEGLIGIBLE)) * shrink
            moment += tl.sum(powers * tl.maximum(x - higher, NEGLIGIBLE))
        mass = mass * shrink + tl.sum(powers)
        peak = higher
        if SMOOTH:
            floor = _floor(smoothing, classes, head + index, index < body, VOCAB)
            floored += tl.sum(tl.where(index < body, x * floor, 0.0))
            if classes is not None:
                floors += tl.sum(floor)
        if hits is not None:
            earlier = tl.maximum(earlier, tl.max(tl.where(head + index < target, x, float("-inf"))))

    # The peak is kept apart from the logarithm: added up, a large peak would round the logarithm away.
    mass = tl.where(counted, mass, 1.0)
    total = hit + floors  # the sum of q
    loss = hit * (peak - wanted) + total * tl.log(mass)
    if SMOOTH:
        loss += floors * peak - floored
    if Z_LOSS:
        log_z = tl.where(counted, peak + tl.log(mass), 0.0)
        loss += z_loss * log_z * log_z
        total += 2 * z_loss * log_z
    tl.store(losses + row, _blanked(loss, counted, known))
    if hits is not None:
        tl.store(hits + row, tl.where(counted & known & (wanted >= peak) & (wanted > earlier), 1.0, 0.0))
    if entropies is not None:
        expected = moment / mass
        tl.store(entropies + row, _blanked(tl.log(mass) - expected, counted, known))

    if gradient is not None:
        scale = gain
        if loss_weights is not None:
            scale *= tl.load(loss_weights + row)
        scale = _blanked(scale, counted, known)
        share = scale * total / mass  # the factor on exp(x - peak)
        hit *= scale
        tilt = None  # how that share changes with x - peak
        if entropy_weights is not None:
            tilt = -_blanked(gain * tl.load(entropy_weights + row), counted, known) / mass
            share -= tilt * expected
        edge_slope = _slope(edge_x - peak, share, tilt) - tl.where(edge == target, hit, 0.0)
        if SMOOTH:
            edge_slope -= scale * edge_floor
        tl.store(gradient + start + edge, _through_softcap(edge_slope, edge_x, softcap), mask=in_edge)
        for offset in range(0, VOCAB, COLUMNS):
            index = offset + tl.arange(0, COLUMNS)
            x = _load(logits, bias, factor, softcap, body_start + index, head + index, (index < body) & counted)
            slope = _slope(x - peak, share, tilt) - tl.where(head + index == target, hit, 0.0)
            if SMOOTH:
                slope -= scale * _floor(smoothing, classes, head + index, index < body, VOCAB)
            tl.store(gradient + body_start + index, _through_softcap(slope, x, softcap), mask=index < body)


def run(rows: Rows) -> None:
    count, width = rows.logits.shape
    warps = min(MAX_WARPS, triton.next_power_of_2(triton.cdiv(rows.vocab * rows.logits.itemsize, WARP_BYTES)))
    with launch_on(rows.logits.device):
        cross_entropy_rows[(count,)](
            rows.logits,
            rows.gradient,
            rows.targets,
            rows.losses,
            rows.hits,
            rows.entropies,
            rows.bias,
            *rows.weights,
            rows.options.ignore_index,
            rows.options.label_smoothing,
            rows.options.z_loss,
            rows.gain * rows.options.logit_scale,
            None if rows.options.logit_scale == 1 else rows.options.logit_scale,
            rows.options.softcap,
            VOCAB=rows.vocab,
            WIDTH=width,
            SMOOTH=rows.options.label_smoothing > 0,
            Z_LOSS=rows.options.z_loss > 0,
            COLUMNS=warps * WARP_BYTES // rows.logits.itemsize,
            num_warps=warps,
        )
