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
from fastfeed.chat.kinds import is_text_export, kind_of
from fastfeed.chat.records import Kind, Listing
from fastfeed.chat.rows import to_tokens
from fastfeed.notices import notice
from fastfeed.source.description import Description, nesting
from fastfeed.source.files import paths
from fastfeed.source.options import Reading, ReadOptions
from fastfeed.source.read import read_plain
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

    `data` is records, a table, or paths to those or to WhatsApp and Telegram exports. In an export, `me` is the
    name or Telegram id of the speaker whose answers are learnt, and `gap_hours` of silence end a conversation.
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
    if given := records.as_paths(data):
        return Chats(given, tokenizer, me, gap_hours, system, fields)
    return Chats(list(records.in_memory(data)), tokenizer, me, gap_hours, system, fields, records.is_arrow(data))


def read_text(data: Any, options: ReadOptions, reading: Reading) -> Tokens | Table:
    """Read a source that comes with a tokenizer: as plain text if it can be, and else as chats."""
    kind = kind_of(data, options)
    if kind is Kind.CHATS or (kind is Kind.EXPORT and not is_text_export(data, options)):
        return chats(data, options.tokenizer).read(options, reading)  # for an export, this raises and asks for `me`
    try:
        found = read_plain(data, options, reading)
    except ValueError as error:
        cause = error.__cause__ or error  # a file's error is raised again with its path
        if not (isinstance(cause, NoText) and cause.record):
            raise
        advice = roles.advice(roles.guess(cause.record))
        raise ValueError(f"{error}. For conversations, say which field is which, as in {advice}") from cause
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

    data: list[Any]  # paths, or records with their places
    tokenizer: Any
    me: str | None
    gap_hours: float
    system: str | None
    fields: dict[str, str]
    is_arrow: bool = False

    def read(self, options: ReadOptions, reading: Reading) -> Tokens:
        if options.tokenizer is not None and identity(options.tokenizer)["hash"] != identity(self.tokenizer)["hash"]:
            notice("chats() reads with its own tokenizer, so the feed's other one has no effect; leave it out")
        options = replace(options, tokenizer=self.tokenizer)
        stats = reading.chats = ChatStats()
        account = stats.account
        listings, exported = self._load(options, reading, account)
        found = layouts.conversations_of(listings, self.fields, account)
        only_exports = bool(exported) and not found
        if exported:
            found += sessions.conversations(exported, self.me, self.gap_hours, account)
        elif self.me is not None or self.gap_hours != GAP_HOURS:
            notice("`me` and `gap_hours` have no effect, since the data holds no WhatsApp or Telegram export")
        if self.fields and only_exports:
            notice("`fields` and --field have no effect, since a chat export has no columns; leave them out")
        if self.system is not None:
            found = [_with_system(conversation, self.system, account) for conversation in found]
        tokens = to_tokens(found, only_exports, options, reading, stats)
        account.warn()
        return tokens

    def _load(
        self, options: ReadOptions, reading: Reading, account: Account
    ) -> tuple[list[Listing], list[sessions.Chat]]:
        """Return the records, and the chats that come from exports."""
        if not (self.data and isinstance(self.data[0], Path)):
            return [Listing(self.data, self.is_arrow)], []
        listings = []
        exported: list[sessions.Chat] = []
        for path in [file for given in self.data for file in _files_of(given, options, reading)]:
            try:
                if export_files.is_export(path):
                    exported += export_files.read(path, account)
                else:
                    listings.append(records.in_file(path, self.fields, options, reading))
            except ValueError as error:
                raise ValueError(f"{path}: {error}") from error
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
    messages = conversation.messages
    own = next((at for at, message in enumerate(messages) if message["role"] != "system"), len(messages))
    if any(message["content"] not in ("", system) for message in messages[:own]):
        account.add(REPLACED, conversation.place)
    first = (messages[0] if own else {}) | {"role": "system", "content": system}
    first_learnt = max(conversation.first_learnt, 1) + 1 - own
    return conversation._replace(messages=[first, *messages[own:]], first_learnt=max(first_learnt, 0))
