"""`chats`, and the way to it from a feed that is given conversations directly."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from fastfeed import arguments
from fastfeed.chat import exports, layouts, mapping, records
from fastfeed.chat.account import Account
from fastfeed.chat.conversation import ChatStats, Conversation
from fastfeed.chat.kinds import is_plain_text, kind_of
from fastfeed.chat.records import Kind, Listing
from fastfeed.chat.rows import to_tokens
from fastfeed.chat.system import with_system
from fastfeed.notices import notice
from fastfeed.source.description import Description, nesting
from fastfeed.source.options import Reading, ReadOptions
from fastfeed.source.read import read_plain
from fastfeed.source.tables.table import Table
from fastfeed.source.text.tokenizing import identity
from fastfeed.source.values.flat import Tokens

GAP_HOURS = 4.0


@nesting
def chats(
    data: Any,
    tokenizer: Any,
    *,
    me: str | None = None,
    gap_hours: float = GAP_HOURS,
    system: str | None = None,
    fields: Mapping[str, str] | None = None,
) -> Description:
    """Conversations as documents in the tokenizer's chat template, of which only the answers are learnt.

    `data` is records, a table, or paths to those or to WhatsApp and Telegram exports. In an export, `me` is the
    name or Telegram id of the speaker whose answers are learnt, and `gap_hours` of silence end a conversation. One
    that is longer than the feed's rows is cut between turns. A tokenizer with no chat template is given a plain one.

    `system` is the system prompt of every conversation, in place of its own and of the template's. `fields` says which
    column has which role, as in `{"question": "problem", "answer": "solution"}`.
    """
    if (tokenizer := arguments.tokenizer(tokenizer)) is None:
        raise TypeError("tokenizer is None; pass a transformers tokenizer, or its name")
    if me is not None and not isinstance(me, str):
        raise TypeError(f"me is a {type(me).__name__}; pass a speaker's name, as the export has it")
    if not (isinstance(gap_hours, int | float) and gap_hours > 0):
        raise ValueError(f"gap_hours={gap_hours!r} is no length of time; pass a number above 0")
    if system is not None and not isinstance(system, str):
        raise TypeError(f"system is a {type(system).__name__}; pass the text of the system prompt")
    fields = None if fields is None else mapping.checked(fields)
    if paths := records.as_paths(data):
        return Chats(paths, tokenizer, me, gap_hours, system, fields)
    return Chats(list(records.in_memory(data)), tokenizer, me, gap_hours, system, fields, records.is_arrow(data))


def read_text(data: Any, options: ReadOptions, reading: Reading) -> Tokens | Table:
    """Read a source that comes with a tokenizer: as plain text if it can be, and else as chats."""
    kind = kind_of(data, options)
    if kind is Kind.CHATS or (kind is Kind.EXPORT and not is_plain_text(data, options)):
        return chats(data, options.tokenizer).read(options, reading)  # for an export, it asks for `me`
    found = read_plain(data, options, reading)
    if kind and options.suggests_chats and (kind is not Kind.PROMPTS or options.tokenizer.chat_template):
        speaker = ", me=NAME" if kind is Kind.EXPORT else ""
        notice(
            f"the data is read as plain text, and it looks like {kind.value}; to learn only the answers, "
            f"in the model's chat template, pass chats(data, tokenizer{speaker})"
        )
    return found


@dataclass(frozen=True)
class Chats(Description):
    data: list[Any]  # paths, or records with their places
    tokenizer: Any
    me: str | None
    gap_hours: float
    system: str | None = None
    fields: dict[str, str] | None = None
    is_arrow: bool = False

    def read(self, options: ReadOptions, reading: Reading) -> Tokens:
        if options.tokenizer is not None and identity(options.tokenizer)["hash"] != identity(self.tokenizer)["hash"]:
            notice("chats() reads with its own tokenizer, so the feed's other one has no effect; leave it out")
        options = replace(options, tokenizer=self.tokenizer)
        stats = reading.chats = ChatStats()
        given, are_exports = self._conversations(options, reading, stats.account)
        if self.system is not None:
            given = [with_system(conversation, self.system, stats.account) for conversation in given]
        tokens = to_tokens(given, are_exports, options, reading, stats)
        stats.account.warn()
        return tokens

    def _conversations(
        self, options: ReadOptions, reading: Reading, account: Account
    ) -> tuple[list[Conversation], bool]:
        """And whether they all come from exports."""
        fields = self.fields or {}
        listings, exported = self._load(functools.partial(records.in_text, fields), options, reading, account)
        found = layouts.conversations_of(listings, fields, account)
        if not exported and (self.me is not None or self.gap_hours != GAP_HOURS):
            notice("`me` and `gap_hours` have no effect, since the data holds no WhatsApp or Telegram export")
        if not exported:
            return found, False
        if fields and not found:
            notice("`fields` and --field have no effect, since a chat export has no columns; leave them out")
        return [*found, *exports.conversations(exported, self.me, self.gap_hours, options, account)], not found

    def _load(
        self, finder: records.Finder, options: ReadOptions, reading: Reading, account: Account
    ) -> tuple[list[Listing], list[exports.Chat]]:
        if not (self.data and isinstance(self.data[0], Path)):
            return [Listing(self.data, self.is_arrow)], []
        listings = []
        exported: list[exports.Chat] = []
        for path in records.files_of(self.data, options, reading):
            try:
                if exports.is_export(path, options):
                    exported += exports.read(path, options, account)
                else:
                    listings.append(records.in_file(path, options, reading, finder))
            except ValueError as error:
                raise ValueError(f"{path}: {error}") from error
        return listings, exported
