"""The `chats` builder, and the reader that calls it when a feed is given conversations directly."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from fastfeed import arguments
from fastfeed.chat import layouts, records, roles
from fastfeed.chat.conversation import Account, ChatStats, Conversation, Reason
from fastfeed.chat.exports import files as export_files
from fastfeed.chat.exports import sessions
from fastfeed.chat.kinds import Kind, is_chat, is_text_export, kind_of
from fastfeed.chat.records import Listing
from fastfeed.chat.rows import to_tokens
from fastfeed.notices import notice
from fastfeed.source.description import Description, nesting
from fastfeed.source.files import paths
from fastfeed.source.options import Reading, ReadOptions
from fastfeed.source.read import is_one_shot, naming, read_plain
from fastfeed.source.table import Table
from fastfeed.source.text.passages import NoText
from fastfeed.source.text.tokenizing import identity
from fastfeed.source.tokens import Tokens

GAP_HOURS = 4.0

REPLACED = Reason(
    "conversation", "have a system prompt of their own, which is replaced", "to keep it, leave out `system` or --system"
)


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
    """Serve conversations in the tokenizer's chat template, with a loss on the answers alone.

    `data` is records, a table, a StreamFeed's source, or paths to records or to WhatsApp and Telegram exports. In an
    export, `me` is the name or Telegram id of whoever's answers are learnt, and `gap_hours` of silence end a chat.
    A conversation that is longer than a row is cut between turns. A tokenizer with no chat template gets a plain one.

    `system` is the system prompt of every conversation, in place of its own and of the template's. `fields` says which
    column has which role, as in `{"question": "problem", "answer": "solution"}`.
    """
    if (tokenizer := arguments.tokenizer(tokenizer)) is None:
        raise TypeError("tokenizer is None; pass a transformers tokenizer, or its name")
    if me is not None and not isinstance(me, str):
        raise TypeError(f"me is a {type(me).__name__}; pass a speaker's name, as the export has it")
    if not (isinstance(gap_hours, int | float) and gap_hours > 0):
        raise ValueError(f"gap_hours={gap_hours!r} is not a length of time; pass a number above 0")
    if system is not None and not isinstance(system, str):
        raise TypeError(f"system is a {type(system).__name__}; pass the text of the system prompt")
    fields = {} if fields is None else roles.checked(fields)
    records.check(data)
    is_copied = isinstance(data, list) or is_one_shot(data)
    return Chats(list(data) if is_copied else data, tokenizer, me, gap_hours, system, fields)


class _HoldsChats(Exception):
    """Ends the reading of plain text at a record that can only be a conversation."""


def _stop_at_a_chat(record: Any) -> None:
    if is_chat(record):
        raise _HoldsChats


def read_text(data: Any, options: ReadOptions, reading: Reading, system: str | None = None) -> Tokens | Table:
    """Read a source that comes with a tokenizer: as plain text if all of it can be, and else as chats."""
    kind = Kind.CHATS if "chats" in options.decided else None if options.decided else kind_of(data, options)
    if kind is Kind.CHATS or (kind is Kind.EXPORT and not is_text_export(data, options)):
        return chats(data, options.tokenizer, system=system).read(options, reading)  # for an export, this asks for `me`
    before = reading.on_no_text, reading.unused_fields.copy(), reading.bad_examples
    reading.on_no_text = _stop_at_a_chat
    try:
        found = read_plain(data, options, reading)
    except _HoldsChats:
        if "prompts" in options.decided:
            raise ValueError(
                "the source has conversations after prompts that have been served as plain text; "
                "to read them all in the model's chat template, as a FastFeed does, pass chats(source, tokenizer)"
            ) from None
        reading.on_no_text, reading.unused_fields, reading.bad_examples = before
        return chats(data, options.tokenizer, system=system).read(options, reading)
    except ValueError as error:
        cause = error.__cause__ or error  # a file's error is raised again with its path
        if not (isinstance(cause, NoText) and cause.record):
            raise
        raise ValueError(f"{error}. For conversations, {layouts.advice_for(cause.record, {})}") from cause
    reading.on_no_text = before[0]
    has_prompts = getattr(found, "loss_mask", None) is not None or roles.is_layout(reading.unused_fields)
    reading.decided.add("prompts" if has_prompts else "text")  # beside conversations, prompts would be some too
    if kind and options.suggests_chats and (kind is not Kind.PROMPTS or options.tokenizer.chat_template):
        speaker = ", me=NAME" if kind is Kind.EXPORT else ""
        notice(
            f"the data is read as plain text, and it looks like {kind.value}; to learn only the answers, "
            f"in the model's chat template, pass chats(data, tokenizer{speaker})"
        )
    return found


@dataclass(frozen=True)
class Chats(Description):
    """The arguments of `chats`, until a feed reads them."""

    data: Any
    tokenizer: Any
    me: str | None
    gap_hours: float
    system: str | None
    fields: dict[str, str]

    def read(self, options: ReadOptions, reading: Reading) -> Tokens:
        if options.tokenizer is not None and identity(options.tokenizer)["hash"] != identity(self.tokenizer)["hash"]:
            notice("chats() reads with its own tokenizer, so the feed's other one has no effect; leave it out")
        options = replace(options, tokenizer=self.tokenizer)
        stats = reading.chats = ChatStats()
        account = stats.account
        listings, exported = self._load(options, reading, account)
        found = layouts.conversations_of(listings, self.fields, account, options)
        only_exports = bool(exported) and not found
        if exported:
            found += sessions.conversations(exported, self.me, self.gap_hours, account)
        elif self.me is not None or self.gap_hours != GAP_HOURS:
            notice("`me` and `gap_hours` have no effect, since the data holds no WhatsApp or Telegram export")
        if self.fields and only_exports:
            notice("`fields` and --field have no effect, since a chat export has no columns; leave them out")
        if self.system is not None:
            found = [_with_system(conversation, self.system, account) for conversation in found]
        reading.decided |= {"chats"} if any(each.messages for each in found) else set()
        reading.traits |= {"filled nulls"} if options.from_arrow else set()
        tokens = to_tokens(found, only_exports, options, reading, stats)
        reading.traits |= account.traits
        account.warn()
        return tokens

    def _load(
        self, options: ReadOptions, reading: Reading, account: Account
    ) -> tuple[list[Listing], list[sessions.Chat]]:
        """Return the records, and the chats that come from exports."""
        if not (given_paths := records.as_paths(self.data)):
            return [Listing(list(records.in_memory(self.data)), options.from_arrow or records.is_arrow(self.data))], []
        listings = []
        exported: list[sessions.Chat] = []
        for path in [file for given in given_paths for file in _files_of(given, options, reading)]:
            with naming(path):
                if export_files.is_export(path):
                    exported += export_files.read(path, account)
                else:
                    listings.append(records.in_file(path, self.fields, options, reading))
        return listings, exported


def _files_of(path: Path, options: ReadOptions, reading: Reading) -> list[Path]:
    """List the files to read. In a folder with exports those are the only ones, since the rest is their media."""
    if not (path.is_dir() and (exported := export_files.in_folder(path))):
        return paths.shards([path], options, reading)
    unread = sorted(set(path.iterdir()) - set(exported))
    if names := [other.name for other in unread if other.suffix.lower() in (*paths.TEXT, *records.TABLES, ".zip")]:
        notice(f"{path} holds chat exports, so {names[: paths.NAMED]} are not read; to read one, pass its path too")
    return exported


def _with_system(conversation: Conversation, system: str, account: Account) -> Conversation:
    """Replace a conversation's system prompt, without changing which answers are learnt.

    An empty prompt is a turn too, which keeps a template from adding its own.
    """
    if not (messages := conversation.messages):
        return conversation
    own = next((at for at, message in enumerate(messages) if message["role"] != "system"), len(messages))
    if any(message["content"] not in ("", system) for message in messages[:own]):
        account.add(REPLACED, conversation.place)
    first = (messages[0] if own else {}) | {"role": "system", "content": system}
    first_learnt = max(conversation.first_learnt, 1) + 1 - own
    return conversation._replace(messages=[first, *messages[own:]], first_learnt=max(first_learnt, 0))
