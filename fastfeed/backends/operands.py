"""The kernels' operands, which the Triton, numba and torch versions of a kernel share."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from enum import Enum
from typing import NamedTuple

import numpy as np
import torch

from fastfeed.backends.jit import as_array
from fastfeed.constants import DROPOUT_BITS, IGNORE_INDEX, MIN_BITS


class Block(NamedTuple):
    """The positions that one launch serves: `steps` batches of `rows` rows.

    Row r of step s has position `first + s * stride + r`, and is filler from position `end` on.
    A position before `end` but past the samples repeats the last one.
    """

    key: int  # this epoch's shuffle key, or UNSHUFFLED
    samples: int
    first: int
    steps: int
    rows: int
    stride: int
    end: int
    salt: int = 0  # seeds this epoch's other random choices, shuffled or not
    epoch: int = 0

    @property
    def bits(self) -> int:
        """The shuffle permutes the integers of this many bits."""
        return max(MIN_BITS, (self.samples - 1).bit_length())


@dataclass(frozen=True)
class Blend:
    """Which source each position of a mixture serves. A *phase* is the positions that have one set of weights."""

    sources: torch.Tensor  # int64 [K, 4]: each source's first sample, its samples, its shuffle's bits, and its key
    starts: torch.Tensor  # int64 [phases]: each phase's first position, counted over all epochs
    shares: torch.Tensor  # int64 [phases, K]: each source's fixed-point share of what earlier sources leave
    drawn: torch.Tensor  # int64 [phases, K]: the rows that each source gave in the phases before
    on_host: "Blend | None" = None  # a copy on the host, if these tables are on a device

    @property
    def tensors(self) -> list[torch.Tensor]:
        return [self.sources, self.starts, self.shares, self.drawn]

    @functools.cached_property
    def arrays(self) -> tuple[np.ndarray, ...]:
        """The host's tables, as numba takes them."""
        return tuple(table.numpy() for table in (self.on_host or self).tensors)

    def to(self, device: torch.device) -> "Blend":
        sources, starts, shares, drawn = (table.to(device) for table in self.tensors)
        return Blend(sources, starts, shares, drawn, self)


@dataclass(frozen=True)
class Corpus:
    """Every token, end to end. Ids are unsigned, but held in signed tensors because torch can index those anywhere."""

    tokens: torch.Tensor  # int16 or int32 [N]
    loss_mask: torch.Tensor | None = None  # uint8 [N / 8]: bit i % 8 of byte i // 8 says whether token i is a target
    loss_mask_on_host: torch.Tensor | None = None  # a copy, to count a batch's targets with no sync

    @property
    def unsigned(self) -> torch.Tensor:
        return self.tokens.view(torch.uint16 if self.tokens.dtype == torch.int16 else torch.uint32)

    @property
    def tensors(self) -> list[torch.Tensor]:
        return [self.tokens] if self.loss_mask is None else [self.tokens, self.loss_mask]

    @functools.cached_property
    def arrays(self) -> tuple[np.ndarray, np.ndarray | None]:
        """The unsigned tokens and the loss mask, as numba takes them."""
        return self.unsigned.numpy(), as_array(self.loss_mask)


@dataclass(frozen=True)
class Samples:
    """Which pieces of the corpus make each sample.

    A *piece* is a run of one document's tokens. Its *span* counts the tokens that may be read: its inputs, and one
    more if the document goes on, since that token is the last input's target. So a span is at most `seq_len + 1`.

    Without tables, sample i is the piece at `i * seq_len`. With `starts`, it is piece i. With `firsts`, it is a pack.
    """

    count: int
    seq_len: int
    span: int = 0  # every piece's span, where there are no tables
    starts: torch.Tensor | None = None  # int64 [pieces]
    spans: torch.Tensor | None = None  # int32 [pieces]
    firsts: torch.Tensor | None = None  # int64 [count + 1]: each pack's first piece
    columns: torch.Tensor | None = None  # int32 [pieces]: where each piece starts in its pack
    search_bits: int = 0  # bisection steps that reach any piece of a pack

    @property
    def tables(self) -> tuple[torch.Tensor | None, ...]:
        return self.starts, self.spans, self.firsts, self.columns

    @property
    def tensors(self) -> list[torch.Tensor]:
        return [table for table in self.tables if table is not None]

    @functools.cached_property
    def arrays(self) -> tuple[np.ndarray | None, np.ndarray | None, np.ndarray | None]:
        """`starts`, `spans` and `firsts`, as numba takes them."""
        return as_array(self.starts), as_array(self.spans), as_array(self.firsts)

    def moved(self, move: Callable[[torch.Tensor], torch.Tensor]) -> "Samples":
        starts, spans, firsts, columns = (None if table is None else move(table) for table in self.tables)
        return replace(self, starts=starts, spans=spans, firsts=firsts, columns=columns)


class Outputs(NamedTuple):
    """The place of each tensor in the token gather's buffer, or None where batches do not have it.

    They share one buffer, in this order, because making three costs a CPU a tenth of a block's time.
    """

    input_ids: int
    shift_labels: int
    labels: int | None = None
    position_ids: int | None = None


@dataclass(frozen=True)
class BatchFormat:
    outputs: Outputs
    pad_id: int
    ignore_index: int = IGNORE_INDEX

    @functools.cached_property
    def size(self) -> int:
        """The number of tensors in a batch."""
        return len(self.outputs) - self.outputs.count(None)

    @functools.cached_property
    def keys(self) -> tuple[str, ...]:
        """The tensors' names, in the buffer's order."""
        return Outputs._fields[: self.size]


@dataclass(frozen=True)
class Field:
    """One tensor of a column batch. A *word* is one integer of its stored values.

    Row i is `length` words from `i * item + skip`, or with offsets, from `offsets[i] * item` to the next row's.
    A block is [steps, slot] words. Each slot begins with one batch, whose rows are as long as its longest.
    """

    values: torch.Tensor | None  # None stands for ones: an attention mask
    offsets: torch.Tensor | None  # int64 [rows + 1]
    item: int
    length: int  # with offsets, the longest row's length
    skip: int = 0
    bias: int = 0  # added to each word
    pad: int = 0


@dataclass(frozen=True)
class Masker:
    """How tokens are chosen for masked language modelling."""

    special: torch.Tensor  # uint8 [vocabulary]: nonzero for the tokens that are never chosen
    threshold: int  # a token is chosen when its 32-bit hash is below this
    mask_id: int
    ignore_index: int = IGNORE_INDEX


class LossOptions(NamedTuple):
    """The options of both losses, under their public names."""

    ignore_index: int = IGNORE_INDEX
    label_smoothing: float = 0.0
    z_loss: float = 0.0
    return_accuracy: bool = False
    reduction: str = "mean"
    backend: str = "auto"
    softcap: float | None = None
    logit_scale: float = 1.0
    return_entropy: bool = False


class Weights(NamedTuple):
    """Optional factors on the loss. Each is contiguous, and in the dtype of the losses."""

    classes: torch.Tensor | None = None  # [vocab]: torch's `weight`
    tokens: torch.Tensor | None = None  # [N]: multiplies each row's loss
    entropies: torch.Tensor | None = None  # [N]: multiplies each row's entropy, in the gradient only

    def of_rows(self, rows: slice | torch.Tensor) -> "Weights":
        tokens, entropies = (None if weights is None else weights[rows] for weights in self[1:])
        return Weights(self.classes, tokens, entropies)


@dataclass(frozen=True)
class Rows:
    """Rows of logits, before their bias, scale and softcap.

    gradient[i] = gain * d (weights.tokens[i] * losses[i] + weights.entropies[i] * entropies[i]) / d logits[i].
    Every output is 0 for an ignored row.
    """

    logits: torch.Tensor  # [N, width], contiguous; columns from `vocab` on are padding
    vocab: int
    targets: torch.Tensor  # int64 [N], contiguous
    losses: torch.Tensor  # out: [N], in fp32 or float64
    options: LossOptions
    gradient: torch.Tensor | None = None  # out: like `logits`, and may be `logits`
    bias: torch.Tensor | None = None  # [vocab], in the dtype of `losses`
    weights: Weights = field(default_factory=Weights)
    gain: float = 1.0
    hits: torch.Tensor | None = None  # out: like `losses`; 1 where the first largest logit is the target's
    entropies: torch.Tensor | None = None  # out: like `losses`; needed for `weights.entropies`


class Folded(NamedTuple):
    """The operands of the softmax matmul: hidden states and an output layer, both bf16 and contiguous.

    out[i] * shares[i] = d (weights[i] * losses[i]) / d logits[i]. An ignored row gets 0, and a loss of 0.
    """

    hidden: torch.Tensor  # [N, D]
    weight: torch.Tensor  # [vocab or more, D]
    vocab: int
    targets: torch.Tensor  # int64 [N], contiguous
    ignore_index: int
    losses: torch.Tensor  # out: fp32 [N]
    weights: torch.Tensor | None  # fp32 [N]
    out: torch.Tensor | None  # out: bf16 [N, width], with 0 from column `vocab` on; None if no gradient is wanted
    shares: torch.Tensor | None  # out: fp32 [N], with `out`


class Norm(NamedTuple):
    """`y * (offset + weight) + bias`, where y is a row divided by its root mean square."""

    weight: torch.Tensor  # [D]
    bias: torch.Tensor | None
    eps: float
    centres: bool  # whether the row's mean is taken off first, as in LayerNorm
    offset: float  # 1 for Gemma, which stores its weight minus one
    dtype: torch.dtype  # the result's


class Branch(NamedTuple):
    """What is done to a layer's output before it joins the residual stream: `dropout(output + bias)`."""

    dtype: torch.dtype  # the output's
    bias: torch.Tensor | None = None  # [D]
    dropout: float = 0.0
    seed: torch.Tensor | None = None  # int64 [1], on the device, so that a CUDA graph draws a new one in each replay

    @property
    def threshold(self) -> int:
        """A value is dropped if its DROPOUT_BITS random bits are below this."""
        return round(self.dropout * 2**DROPOUT_BITS)


class NormGradients(NamedTuple):
    """The gradients of the norm kernel's inputs. One is None if its input was absent, or it was not asked for."""

    stream: torch.Tensor
    output: torch.Tensor | None  # the branch's output
    weight: torch.Tensor | None
    bias: torch.Tensor | None
    branch_bias: torch.Tensor | None


class Activation(Enum):
    """The activations that the gate kernel computes. Each is x times a function that rises from 0 to 1."""

    SILU = "silu"
    GELU = "gelu"  # the tanh approximation
    EXACT_GELU = "exact gelu"
