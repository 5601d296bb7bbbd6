"""The arguments that say how data is read, what a reading collects on its way, and the errors that it can end in."""

import collections
import datetime
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fastfeed.constants import IGNORE_INDEX
from fastfeed.source.disk import Spool

ROW_OPTIONS = frozenset({"seq_len", "overflow", "pack"})  # most data is read without them, and cut by the feed

Trait = str  # a key of CORRECTIONS in migrations/states.py


class Empty(ValueError):
    """The data holds no token. A stream passes over such a window."""


class NothingToLearn(ValueError):
    """The data holds tokens, but none of them is a target that fits a row. A stream passes over such a window."""


@dataclass
class Reading:
    """What one read collects over all its shards, so that each warning is given, and each spool opened, once."""

    traits: set[Trait] = field(default_factory=set)  # tell migrations/ whether the data was once read otherwise
    unused_fields: collections.Counter[Any] = field(default_factory=collections.Counter)  # how many records have each
    left_out: set[str] = field(default_factory=set)  # inputs beside a table's token ids, such as images
    used_options: set[str] = field(default_factory=set)  # those of ROW_OPTIONS, "pad_id" and "token_dtype" that counted
    bad_examples: int = 0  # the records of plain text that are left out for their label
    decided: set[str] = field(default_factory=set)  # what the data has shown itself to be; see `ReadOptions.decided`
    ids: Spool = field(default_factory=lambda: Spool("<u4"))
    loss_mask: Spool = field(default_factory=lambda: Spool("u1"))
    chats: Any = None  # the ChatStats of data that was read as conversations
    advance: Callable[[int], None] = lambda characters: None  # moves the progress bar
    on_no_text: Callable[[Any], None] = lambda record: None  # sees each record with no text, which may be a chat


@dataclass(frozen=True)
class ReadOptions:
    pad_id: int | None = None
    eos_id: int | None = None
    tokenizer: Any = None
    token_dtype: np.dtype | None = None
    column: str | None = None  # the column that holds the text
    seq_len: int | None = None
    pack: bool = False
    ignore_index: int = IGNORE_INDEX
    overflow: str | None = None
    strips_padding: bool = False  # whether to strip rows of ids that are served as columns
    for_encoder: bool = False  # whether text becomes rows for a masked language model, and not documents
    context: int | None = None  # from the commands: the longest row that `chats` may choose
    today: datetime.date | None = None  # from the commands: what a chat template prints as the date
    suggests_chats: bool = True  # whether to say so when text looks like conversations
    from_arrow: bool = False  # from a stream: whether its records were Arrow's structs, which are filled with nulls
    awaits_records: bool = False  # from a stream: whether later windows may bring more of them
    # From a stream: how its earlier windows were read ("text", "prompts" or "chats"), and their answers' end marks.
    decided: frozenset[str] = frozenset()
    # Reads a source that comes with a tokenizer. The feeds and commands pass one that recognizes chats.
    text_reader: "Callable[[Any, ReadOptions, Reading], Any] | None" = None

    @property
    def end_of_text(self) -> int | None:
        return getattr(self.tokenizer, "eos_token_id", None) if self.eos_id is None else self.eos_id

    @property
    def pad_candidates(self) -> tuple[int | None, ...]:
        """The ids that could stand for padding, best first."""
        of_tokenizer = [getattr(self.tokenizer, name, None) for name in ("pad_token_id", "eos_token_id")]
        return self.pad_id, self.eos_id, *of_tokenizer
