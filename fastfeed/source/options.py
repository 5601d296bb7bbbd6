"""The arguments that say how data is read, and what one reading collects on its way."""

import collections
import datetime
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fastfeed.constants import IGNORE_INDEX
from fastfeed.source.revisions import CURRENT_RULES, FIRST_RULES, SECOND_RULES, Revision
from fastfeed.source.text.chat.conversation import ChatStats
from fastfeed.source.values.spool import Spool

ROW_OPTIONS = frozenset({"seq_len", "overflow", "pack"})  # most data is read without them, and cut by the feed


@dataclass
class Reading:
    """What one read collects over all its shards, so that each warning is given, and each spool opened, once."""

    revisions: set[Revision] = field(default_factory=set)  # those that this data has met
    unused_fields: collections.Counter[Any] = field(default_factory=collections.Counter)  # records, by field
    left_out: set[str] = field(default_factory=set)  # inputs beside a table's token ids, such as images
    used_options: set[str] = field(default_factory=set)  # of ROW_OPTIONS, "pad_id" and "token_dtype"
    ids: Spool = field(default_factory=lambda: Spool("<u4"))
    loss_mask: Spool = field(default_factory=lambda: Spool("u1"))
    chats: ChatStats | None = None  # if it was read as conversations
    chat_checksums: list[int] = field(default_factory=list)  # of the tokens and masks of each source of chats
    advance: Callable[[int], None] = lambda characters: None  # moves the progress bar


@dataclass(frozen=True)
class ReadOptions:
    pad_id: int | None = None
    eos_id: int | None = None
    tokenizer: Any = None
    token_dtype: np.dtype | None = None
    column: str | None = None  # the one that holds the text
    seq_len: int | None = None
    pack: bool = False
    ignore_index: int = IGNORE_INDEX
    overflow: str | None = None
    strips_padding: bool = False  # from rows of ids that are served as columns
    for_encoder: bool = False  # whether text becomes rows for a masked language model, and not documents
    context: int | None = None  # from the commands: the longest row that `chats` may choose
    today: datetime.date | None = None  # from the commands: what a chat template prints as the date
    suggests_chats: bool = True  # whether to say so when text looks like conversations
    rules: int = CURRENT_RULES

    @property
    def as_released(self) -> bool:
        """Whether to read as release c21d359 did, for a run that it began."""
        return self.rules == FIRST_RULES

    @property
    def has_released_chats(self) -> bool:
        """Whether to read chats as release 67afed9 did, for a run or a feed state that it began."""
        return self.rules <= SECOND_RULES

    @property
    def end_of_text(self) -> int | None:
        return getattr(self.tokenizer, "eos_token_id", None) if self.eos_id is None else self.eos_id

    @property
    def pad_candidates(self) -> tuple[int | None, ...]:
        """The ids that could stand for padding, best first."""
        of_tokenizer = [getattr(self.tokenizer, name, None) for name in ("pad_token_id", "eos_token_id")]
        return self.pad_id, self.eos_id, *of_tokenizer
