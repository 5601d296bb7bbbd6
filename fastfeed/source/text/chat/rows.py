"""Conversations to the documents of a feed, each of which fits a row."""

import math
from collections.abc import Callable, Iterator

import numpy as np

from fastfeed.notices import notice
from fastfeed.progress import progress
from fastfeed.source.options import Reading, ReadOptions
from fastfeed.source.text.chat import encoding
from fastfeed.source.text.chat.conversation import ChatStats, Conversation
from fastfeed.source.text.chat.encoding import Document
from fastfeed.source.text.chat.template import Template
from fastfeed.source.text.tokenizing import identity
from fastfeed.source.values.flat import Numbering, Tokens, offsets_of

ROW_STEP = 64  # tokens: the commands choose a multiple of this
EXPORT_ROW = 512  # tokens: some dozens of short turns
EXPORT_FIT = 0.995  # of an export's exchanges fit the row that the commands choose, so that one essay does not set it


def to_tokens(
    given: list[Conversation], are_exports: bool, options: ReadOptions, reading: Reading, stats: ChatStats
) -> Tokens:
    template = Template(options.tokenizer, options.today)
    reading.used_options |= {"seq_len", "overflow"}
    answered = {number: conversation for number, conversation in enumerate(given) if conversation.learnt()}
    stats.unanswered = len(given) - len(answered)
    if not answered:
        raise ValueError(
            f"none of the {len(given):,} conversations has an answer to learn: "
            "a turn of the assistant, or of `me`, that has text and comes after another turn"
        )
    with progress("tokenizing the conversations", len(answered)) as advance:
        wholes = _encoded(template, list(answered.values()), options.overflow is None, advance)
    seq_len = options.seq_len or _row_length(wholes, options, are_exports)
    first = reading.ids.count
    lengths = []
    numbers = []
    for number, document in _fitted(template, answered, wholes, seq_len, options.overflow is None, stats):
        reading.ids.extend(document.ids)
        reading.loss_mask.extend(document.loss_mask)
        lengths.append(len(document.ids))
        numbers.append(number)
    _warn(stats, template, seq_len)
    return Tokens(
        reading.ids.since(first),
        offsets=offsets_of(lengths),
        loss_mask=reading.loss_mask.since(first),
        seq_len=seq_len,
        on_disk=True,
        tokenizer=identity(options.tokenizer),
        is_settled=True,
        numbering=Numbering(np.array(numbers), np.array(list(answered))),
    )


def _encoded(
    template: Template, conversations: list[Conversation], cuts: bool, advance: Callable[[int], None]
) -> list[list[Document]]:
    """Each conversation whole, or if it is very long, in blocks."""
    owners = []

    def blocks() -> Iterator[Conversation]:
        for number, conversation in enumerate(map(template.adapted, conversations)):
            for block in encoding.in_blocks(conversation) if cuts else [conversation]:
                owners.append(number)
                yield block
            advance(1)

    wholes: list[list[Document]] = [[] for _ in conversations]
    for at, document in enumerate(encoding.encode(template, blocks())):
        wholes[owners[at]].append(document)
    return wholes


def _row_length(wholes: list[list[Document]], options: ReadOptions, are_exports: bool) -> int:
    """The longest conversation, up to the context. An export's can be of any length, so the commands cut them."""
    documents = [document for whole in wholes for document in whole]
    longest = max(len(document.ids) for document in documents)
    if options.context is None:
        return min(longest, int(options.tokenizer.model_max_length))
    if are_exports:
        exchanges = np.concatenate([np.diff(document.answer_ends, prepend=0) for document in documents])
        opening = min(int(document.loss_mask.argmax()) for document in documents)  # about the system prompt
        longest = min(longest, max(EXPORT_ROW, opening + int(np.quantile(exchanges, EXPORT_FIT, method="higher"))))
    return min(math.ceil(longest / ROW_STEP) * ROW_STEP, options.context)


def _fitted(
    template: Template,
    conversations: dict[int, Conversation],
    wholes: list[list[Document]],
    seq_len: int,
    cuts: bool,
    stats: ChatStats,
) -> Iterator[tuple[int, Document]]:
    """Each document with its conversation's number. Without `cuts`, long ones are left for the feed's `overflow`."""
    for (number, conversation), whole in zip(conversations.items(), wholes, strict=True):
        parts: list[Document] = []
        for block in whole:
            is_long = cuts and len(block.ids) > seq_len
            parts += encoding.fitted(template, block, seq_len, stats) if is_long else [block]
        parts = [part for part in parts if part.loss_mask.any()]
        if parts:
            stats.cut += len(whole) > 1 or parts[0] is not whole[0]
            stats.conversations[number] = conversation
        yield from ((number, part) for part in parts)
    if not stats.conversations:
        raise ValueError(
            f"no answer fits a row of {seq_len} tokens together with the turn before it; "
            f"raise seq_len, to {stats.longest_lost:,} for all of them"
        )


def _warn(stats: ChatStats, template: Template, seq_len: int) -> None:
    for change, count in template.changes.items():
        notice(f"the model's chat template cannot show all of {count:,} conversation(s), so {change}")
    if not template.end_of_turn:
        notice("the model's chat template puts nothing after a last answer, so from those the model learns no stop")
    if stats.unanswered:
        notice(f"{stats.unanswered:,} conversation(s) have no answer to learn, and are left out")
    if stats.lost_answers:
        notice(
            f"{stats.lost_answers:,} answer(s) do not fit a row of {seq_len} tokens together with the turn before "
            f"them, and are left out; a seq_len of {stats.longest_lost:,} would fit them all"
        )
