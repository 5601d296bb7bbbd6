"""Conversations to the documents of a feed, each of which fits a row."""

import math
from collections.abc import Callable, Iterator

import numpy as np

from fastfeed.chat import cutting
from fastfeed.chat.account import Reason
from fastfeed.chat.conversation import ChatStats, Conversation
from fastfeed.chat.encoding import Document, Encoder, Rendered, encode
from fastfeed.progress import progress
from fastfeed.source.options import Reading, ReadOptions
from fastfeed.source.refusals import NothingToLearn
from fastfeed.source.text.tokenizing import identity
from fastfeed.source.values.flat import Numbering, Tokens, offsets_of

ROW_STEP = 64  # tokens: the commands choose a multiple of this
EXPORT_ROW = 512  # tokens: some dozens of short turns
EXPORT_FIT = 0.995  # of an export's exchanges fit the row that the commands choose, so that one essay does not set it

UNANSWERED = Reason("conversation", "have no answer to learn, and are left out")


def to_tokens(
    given: list[Conversation], are_exports: bool, options: ReadOptions, reading: Reading, stats: ChatStats
) -> Tokens:
    encoder = Encoder(options.tokenizer, options.today, stats.account)
    reading.traits.add("chats")
    reading.used_options |= {"seq_len", "overflow"}
    answered = _answered(given, stats)
    cuts = options.overflow is None  # or else long ones are left to the feed
    with progress("tokenizing the conversations", len(answered)) as advance:
        wholes = _encoded(encoder, answered, cuts, advance)
    if not wholes:
        raise NothingToLearn(f"no conversation is left to learn from: {'. '.join(stats.account.lines())}")
    stats.has_reasoning = 2 * sum(whole[-1].has_reasoning for whole in wholes.values()) > len(wholes)
    seq_len = options.seq_len or _row_length(wholes, options, are_exports)
    first = reading.ids.count
    lengths = []
    numbers = []
    for number, document in _fitted(encoder, wholes, seq_len, cuts, stats):
        stats.conversations[number] = answered[number]
        reading.ids.extend(document.ids)
        reading.loss_mask.extend(document.loss_mask)
        lengths.append(len(document.ids))
        numbers.append(number)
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


def _answered(given: list[Conversation], stats: ChatStats) -> dict[int, Conversation]:
    answered = {}
    for number, conversation in enumerate(given):
        if conversation.learnt():
            answered[number] = conversation
        else:
            stats.unanswered += 1
            stats.account.add(UNANSWERED, conversation.place)
    if not answered:
        raise NothingToLearn(
            f"none of the {len(given):,} conversations has an answer to learn: "
            "a turn of the assistant, or of `me`, that has text and comes after another turn"
        )
    return answered


def _encoded(
    encoder: Encoder, given: dict[int, Conversation], cuts: bool, advance: Callable[[int], None]
) -> dict[int, list[Document]]:
    """Each conversation whole, or if it is very long, in blocks."""
    owners = []

    def blocks() -> Iterator[Rendered]:
        for number, conversation in given.items():
            conversation = encoder.adapted(conversation)
            for block in cutting.in_blocks(conversation) if cuts else [conversation]:
                if rendered := encoder.rendered(block):
                    owners.append(number)
                    yield rendered
            advance(1)

    wholes: dict[int, list[Document]] = {}
    for at, document in enumerate(encode(encoder.tokens, blocks())):
        wholes.setdefault(owners[at], []).append(document)
    return wholes


def _row_length(wholes: dict[int, list[Document]], options: ReadOptions, are_exports: bool) -> int:
    """The longest conversation, up to the context. An export's can be of any length, so the commands cut them."""
    documents = [document for whole in wholes.values() for document in whole]
    longest = max(len(document.ids) for document in documents)
    if options.context is None:
        return min(longest, int(options.tokenizer.model_max_length))
    if are_exports:
        exchanges = np.concatenate([np.diff(document.answer_ends, prepend=0) for document in documents])
        opening = min(int(document.loss_mask.argmax()) for document in documents)  # about the system prompt
        longest = min(longest, max(EXPORT_ROW, opening + int(np.quantile(exchanges, EXPORT_FIT, method="higher"))))
    return min(math.ceil(longest / ROW_STEP) * ROW_STEP, options.context)


def _fitted(
    encoder: Encoder, wholes: dict[int, list[Document]], seq_len: int, cuts: bool, stats: ChatStats
) -> Iterator[tuple[int, Document]]:
    """Each document with its conversation's number."""

    def encode_part(part: Conversation) -> Document | None:
        rendered = encoder.rendered(part, is_part=True)
        return next(encode(encoder.tokens, [rendered])) if rendered else None

    first_lost = ""
    for number, whole in wholes.items():
        parts: list[Document] = []
        for block in whole:
            is_long = cuts and len(block.ids) > seq_len
            parts += cutting.fitted(encode_part, block, seq_len, stats) if is_long else [block]
        if stats.lost_answers and not first_lost:
            first_lost = whole[0].conversation.place
        parts = [part for part in parts if part.loss_mask.any()]
        stats.cut += bool(parts) and (len(whole) > 1 or parts[0] is not whole[0])
        yield from ((number, part) for part in parts)
    if not stats.conversations:
        raise NothingToLearn(
            f"no answer fits a row of {seq_len} tokens together with its question; "
            f"raise seq_len, to {stats.longest_lost:,} for all of them"
        )
    lost = f"do not fit a row of {seq_len} tokens with their question and any calls between, and are left out"
    cure = f"a seq_len of {stats.longest_lost:,} would fit them all"
    stats.account.add(Reason("answer", lost, cure), first_lost, stats.lost_answers)
