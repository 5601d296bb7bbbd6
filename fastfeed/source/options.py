"""The arguments that say how data is read."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fastfeed.constants import IGNORE_INDEX
from fastfeed.source.revisions import CURRENT_RULES, Revision


@dataclass(frozen=True)
class ReadOptions:
    pad_id: int | None = None
    eos_id: int | None = None
    tokenizer: Any = None
    token_dtype: np.dtype | None = None
    column: str | None = None  # the one that holds the text
    progress: Callable[[int], None] | None = None  # called with the characters just tokenized
    seq_len: int | None = None
    pack: bool = False
    ignore_index: int = IGNORE_INDEX
    rules: int = CURRENT_RULES
    revisions: set[Revision] = field(default_factory=set, compare=False)  # those that this data has met

    @property
    def pad_candidates(self) -> tuple[int | None, ...]:
        """The ids that could stand for padding, best first."""
        of_tokenizer = [getattr(self.tokenizer, name, None) for name in ("pad_token_id", "eos_token_id")]
        return self.pad_id, self.eos_id, *of_tokenizer
