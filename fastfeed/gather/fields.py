"""What a backend needs to know to gather one tensor of a column batch."""

from dataclasses import dataclass

import torch

SLOT_ALIGN = 16  # values: each batch starts on a 16-byte boundary, whatever its dtype, so stores can be 128 bits
MASK_SHARE, RANDOM_SHARE = 8, 1  # in tenths of the chosen tokens; the rest stay. Saved states depend on these


@dataclass(frozen=True)
class Field:
    """Row i is `length` words from `i * item + skip`, or with offsets, from `offsets[i] * item` to the next row's.

    A block is [steps, slot] words. Each slot begins with one batch, whose rows are as long as its longest.
    """

    values: torch.Tensor | None  # None stands for ones: an attention mask
    offsets: torch.Tensor | None  # int64 [rows + 1]
    item: int
    length: int  # with offsets, of the longest row
    skip: int = 0
    bias: int = 0
    pad: int = 0


@dataclass(frozen=True)
class Masker:
    spared: torch.Tensor  # uint8 [vocabulary]: nonzero for special tokens
    threshold: int  # a token is chosen when its 32-bit hash is below this
    mask_id: int
