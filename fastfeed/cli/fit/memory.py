"""Predict the memory of a training step. tests/cli/test_memory.py holds this against the simulator's count."""

from dataclasses import dataclass

import torch

from fastfeed.backends.operands import LossOptions, Weights
from fastfeed.cli.fit.machine import Machine
from fastfeed.cli.fit.sizes import Sizes
from fastfeed.cli.train.settings import Settings
from fastfeed.loss.plan import CARD_SHARE, Sweep, Wanted, plan_for

FP32 = 4  # bytes
REST = 2  # bytes of a trained bf16 weight that the optimizer holds
SCALE_BITS = 0.127  # for each quantized weight: 8 bits for a block of 64, and 32 for 256 such blocks
WITHOUT_KERNELS = 1.5  # times the activations, where torch's own ops keep what the fused kernels compute again


@dataclass(frozen=True)
class Need:
    """In bytes. Each part is given at its largest. They are not all held at once, so the peak is below their sum."""

    weights: int
    gradients: int
    optimizer: int
    activations: int
    loss: int
    peak: int


def need_of(sizes: Sizes, settings: Settings, machine: Machine) -> Need:
    """A step's memory peaks at one of three moments: in the loss, or as backward begins, or as it ends."""
    tokens = settings.batch_size * settings.seq_len
    trained = settings.lora * sizes.adapter_weights if settings.lora else sizes.parameters
    gradient_bytes = FP32 if settings.lora or settings.accumulate > 1 else _weight_bytes(settings, machine)
    table = 0 if settings.lora else gradient_bytes * sizes.vocab * sizes.hidden  # of the embedding, or of the head

    weights = _weights(sizes, settings, machine, trained)
    gradients = gradient_bytes * trained
    optimizer = (2 * FP32 + REST * settings.bf16_weights) * trained
    buckets = gradients if machine.ranks > 1 else 0  # DDP's copy
    earlier = gradients if settings.accumulate > 1 else 0  # from the step's other batches
    tied = table if sizes.is_tied else 0  # a tied weight gets two gradients, which are then added

    layer = tokens * _layer_bytes(sizes, settings, machine)
    if settings.lora:  # peft adds the adapters into a copy of the experts, which backward keeps
        layer += sizes.expert_weights // sizes.layers * machine.precision.itemsize
    stream = tokens * sizes.hidden * _weight_bytes(settings, machine)  # the residual stream, between two layers
    kept = sizes.layers * (stream if settings.checkpointing else layer) + 2 * stream
    casts = _casts(sizes, settings, machine, trained)
    recomputed = layer if settings.checkpointing else 0
    working = recomputed + _backward_bytes(sizes, settings, machine, tokens)
    activations = kept + casts + working
    loss = _loss(sizes, settings, machine, tokens)

    # A graph keeps its activations and the layers' gradients to itself. Unasked, it takes only what is spare.
    if settings.graphs:
        graphed = gradients - (2 * table - tied)
        step = activations + graphed + max(earlier + loss, gradients + 2 * tied)
    else:
        graphed = 0
        in_loss = earlier + kept + casts + loss
        as_backward_begins = earlier + kept + (0 if settings.checkpointing else casts) + working + table
        as_backward_ends = gradients + max(working + (tied if earlier else 0), 2 * tied)
        step = max(in_loss, as_backward_begins, as_backward_ends)
    peak = weights + optimizer + buckets + step
    return Need(weights, gradients + buckets + graphed, optimizer, activations, loss, peak)


def _weight_bytes(settings: Settings, machine: Machine) -> int:
    """Of one weight of the model that is not quantized. The residual stream has the same dtype."""
    return settings.weights_dtype(machine.precision).itemsize


def _bits(sizes: Sizes, settings: Settings) -> int | None:
    return 4 if settings.four_bit else sizes.stored_bits


def _weights(sizes: Sizes, settings: Settings, machine: Machine, trained: int) -> int:
    each = _weight_bytes(settings, machine)
    adapters = FP32 * trained if settings.lora else 0
    if bits := _bits(sizes, settings):
        quantized = int(sizes.linear_weights * (bits + SCALE_BITS) / 8)
        return quantized + each * (sizes.parameters - sizes.linear_weights) + adapters
    return each * sizes.parameters + adapters


def _casts(sizes: Sizes, settings: Settings, machine: Machine, trained: int) -> int:
    """The 16-bit copies of fp32 weights that a forward makes."""
    if machine.precision == torch.float32:
        return 0
    model = sizes.linear_weights if _weight_bytes(settings, machine) == FP32 else 0
    return machine.precision.itemsize * (model + (trained if settings.lora else 0))


def _layer_bytes(sizes: Sizes, settings: Settings, machine: Machine) -> int:
    """What one layer keeps of one token, for backward."""
    attention = sizes.hidden + 2 * sizes.queries + 2 * sizes.keys  # its input; queries and output; keys and values
    if sizes.norms_heads:
        attention += sizes.queries + sizes.keys
    mlp = sizes.hidden + (3 if sizes.is_gated else 2) * sizes.mlp  # its input; the activation's inputs and output
    adapters = (settings.lora or 0) * len(sizes.linears) // sizes.layers
    norms = 2 * sizes.hidden * _weight_bytes(settings, machine)  # their inputs
    masks = 2 * sizes.hidden if sizes.has_dropout else 0
    fused = (attention + mlp + adapters) * machine.precision.itemsize + norms + masks
    return fused if machine.device.type == "cuda" else int(WITHOUT_KERNELS * fused)


def _backward_bytes(sizes: Sizes, settings: Settings, machine: Machine, tokens: int) -> int:
    """What a layer's backward adds for a moment: the gradients in its MLP, and one weight that is dequantized."""
    values = tokens * ((2 if sizes.is_gated else 1) * sizes.mlp + 2 * sizes.hidden)
    if _bits(sizes, settings):
        values += max(rows * columns for rows, columns in sizes.linears)
    return values * machine.precision.itemsize


def _loss(sizes: Sizes, settings: Settings, machine: Machine, tokens: int) -> int:
    """The fused loss: a chunk of logits, a copy of the head, and the gradients of the head and of its input."""
    each = machine.precision.itemsize
    hidden = torch.empty(tokens, sizes.hidden, device="meta")
    head = torch.empty(sizes.vocab, sizes.hidden, dtype=settings.weights_dtype(machine.precision), device="meta")
    wanted = Wanted(hidden=True, weight=not settings.lora, bias=False)

    def plan_within(budget: int | None) -> tuple[int, int, bool, bool]:
        sweep = Sweep(
            hidden, head, None, hidden[:, 0], Weights(), wanted, machine.precision, budget, None, LossOptions()
        )
        return plan_for(sweep, may_fold=machine.folds)[1:5]

    chunk, width, copies_head, defers = plan_within(None)
    share = max(machine.free // CARD_SHARE, width * each)
    if chunk * width * each > share:
        chunk, width, copies_head, defers = plan_within(share)
    copy = width * sizes.hidden * each if copies_head else 0
    head_gradient = width * sizes.hidden * FP32 if wanted.weight else 0
    of_head = max(copy, head_gradient) if defers else copy + head_gradient
    return chunk * width * each + of_head + tokens * sizes.hidden * (FP32 + each)
