"""`chats`, and the way to it from a feed that is given conversations directly."""

import collections
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from fastfeed import arguments
from fastfeed.notices import notice
from fastfeed.source.description import Description, nesting
from fastfeed.source.options import Reading, ReadOptions
from fastfeed.source.text.chat import exports, layouts, records
from fastfeed.source.text.chat.conversation import ChatStats, Conversation
from fastfeed.source.text.chat.rows import to_tokens
from fastfeed.source.text.tokenizing import identity
from fastfeed.source.values.flat import Tokens

GAP_HOURS = 4.0


@nesting
def chats(data: Any, tokenizer: Any, *, me: str | None = None, gap_hours: float = GAP_HOURS) -> Description:
    """Conversations as documents in the tokenizer's chat template, of which only the answers are learnt.

    `data` is records, a table, or paths to those or to WhatsApp and Telegram exports. In an export, `me` is the
    speaker whose answers are learnt, and `gap_hours` of silence end a conversation. A conversation that is longer than
    the feed's rows is cut between turns. A tokenizer that has no chat template is given a plain one.
    """
    if (tokenizer := arguments.tokenizer(tokenizer)) is None:
        raise TypeError("tokenizer is None; pass a transformers tokenizer, or its name")
    if me is not None and not isinstance(me, str):
        raise TypeError(f"me is a {type(me).__name__}; pass a speaker's name, as the export has it")
    if not (isinstance(gap_hours, int | float) and gap_hours > 0):
        raise ValueError(f"gap_hours={gap_hours!r} is no length of time; pass a number above 0")
    return Chats(records.as_paths(data) or list(records.in_memory(data)), tokenizer, me, gap_hours)


@dataclass(frozen=True)
class Chats(Description):
    data: list[Any]  # paths, or records with their places
    tokenizer: Any
    me: str | None
    gap_hours: float

    def read(self, options: ReadOptions, reading: Reading) -> Tokens:
        if options.tokenizer is not None and identity(options.tokenizer)["hash"] != identity(self.tokenizer)["hash"]:
            notice("chats() reads with its own tokenizer, so the feed's other one has no effect; leave it out")
        options = replace(options, tokenizer=self.tokenizer)
        stats = reading.chats = ChatStats()
        unused: collections.Counter[Any] = collections.Counter()  # records, by field
        given, are_exports = self._conversations(options, reading, unused)
        tokens = to_tokens(given, are_exports, options, reading, stats)
        stats.account.warn()
        _warn(unused)
        return tokens

    def _conversations(
        self, options: ReadOptions, reading: Reading, unused: collections.Counter[Any]
    ) -> tuple[list[Conversation], bool]:
        """And whether they all come from exports."""
        assert reading.chats is not None
        are_paths = bool(self.data) and isinstance(self.data[0], Path)
        found = [] if are_paths else [layouts.conversation_of(record, place, unused) for place, record in self.data]
        exported: list[exports.Chat] = []
        for path in records.files_of(self.data, options, reading) if are_paths else []:
            try:
                if exports.is_export(path):
                    exported += exports.read(path, options, reading.chats.account)
                    continue
                listed = list(records.in_file(path, options, reading))
            except ValueError as error:
                raise ValueError(f"{path}: {error}") from error
            found += [layouts.conversation_of(record, place, unused) for place, record in listed]
        if exported:
            return [
                *found,
                *exports.conversations(exported, self.me, self.gap_hours, options, reading.chats.account),
            ], not found
        if self.me is not None or self.gap_hours != GAP_HOURS:
            notice("`me` and `gap_hours` have no effect, since the data holds no WhatsApp or Telegram export")
        return found, False


def _warn(unused: collections.Counter[Any]) -> None:
    if unused:
        fields = ", ".join(f"{name!r} ({count:,} records)" for name, count in unused.most_common(20))
        notice(
            f"these fields of the conversations are not read: {fields}. Every answer is learnt, whatever its label or "
            "rating, so remove the bad ones first, and put what else the model should read into the messages"
        )
