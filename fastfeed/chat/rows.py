"""Turn conversations into documents of tokens with a loss mask, and cut long ones between turns to fit a row."""

import bisect
import collections
import heapq
import itertools
import math
import re
from collections.abc import Iterator
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from fastfeed.chat.conversation import Account, ChatStats, Conversation, Reason
from fastfeed.chat.masking import MaskedText, WrongMask
from fastfeed.chat.omissions import Omissions
from fastfeed.chat.template import Template
from fastfeed.progress import progress
from fastfeed.source.options import NothingToLearn, Reading, ReadOptions
from fastfeed.source.slices import offsets_of
from fastfeed.source.text.passages import END_MARKS, end_mark, passages_of, without_end_mark
from fastfeed.source.text.tokenizing import identity, in_batches, tokenize
from fastfeed.source.tokens import Numbering, Tokens

ROW_MULTIPLE = 64  # the commands round the row length up to a multiple of this
MIN_EXPORT_ROW = 512  # tokens, which is some dozens of short turns
EXPORT_QUANTILE = 0.995  # this share of an export's exchanges fits a row, so that one essay does not set its length
BLOCK_MESSAGES = 4096  # about this many messages are rendered at once, since some templates take quadratic time
MIN_END_MARKS = 3  # a mark that ends this many answers, or both of two, was not typed as a word
SURROGATE = re.compile("[\ud800-\udfff]")

UNANSWERED = Reason("conversation", "have no answer to learn, and are left out")


class Document(NamedTuple):
    conversation: Conversation
    ids: np.ndarray
    loss_mask: np.ndarray
    answer_ends: np.ndarray  # the token position at which each learnt answer ends
    has_reasoning: bool


def to_tokens(
    given: list[Conversation], are_exports: bool, options: ReadOptions, reading: Reading, stats: ChatStats
) -> Tokens:
    template = Template(options.tokenizer, options.today)
    reading.traits.add("chats")
    reading.used_options |= {"seq_len", "overflow"}
    _remove_end_marks(given, template, options, reading, stats.account)
    answered = _answered(given, stats)
    texts = {number: each for number, each in answered.items() if each.text}
    spoken = {number: each for number, each in answered.items() if not each.text}
    may_cut = options.overflow is None  # otherwise the feed applies `overflow` to long conversations
    blocks = _encode_all(template, spoken, may_cut, stats.account) if spoken else {}
    stats.has_reasoning = 2 * sum(each[-1].has_reasoning for each in blocks.values()) > len(blocks)
    plain = list(_encode_texts(texts, options, reading)) if texts else []
    uncut = [*itertools.chain(*blocks.values()), *(document for _, document in plain)]
    seq_len = options.seq_len or _row_length(uncut, options, are_exports and not plain)
    first = reading.ids.count
    lengths = []
    numbers = []
    for number, document in heapq.merge(_fit_all(template, blocks, seq_len, may_cut, stats), plain, key=itemgetter(0)):
        if number in spoken:
            stats.conversations[number] = spoken[number]
        reading.ids.extend(document.ids)
        reading.loss_mask.extend(document.loss_mask)
        lengths.append(len(document.ids))
        numbers.append(number)
    if not numbers:
        raise NothingToLearn(
            f"no answer fits a row of {seq_len} tokens together with its question; "
            f"raise seq_len, to {stats.longest_lost:,} for all of them"
        )
    withheld = tuple(number for number, each in enumerate(given) if each.is_withheld and number not in answered)
    return Tokens(
        reading.ids.since(first),
        offsets=offsets_of(lengths),
        loss_mask=reading.loss_mask.since(first),
        seq_len=seq_len,
        on_disk=True,
        is_spooled=True,
        tokenizer=identity(options.tokenizer),
        is_settled=True,
        numbering=Numbering(np.array(numbers), np.array(list(answered)), withheld=withheld),
    )


def _remove_end_marks(
    given: list[Conversation], template: Template, options: ReadOptions, reading: Reading, account: Account
) -> None:
    """Removes, in place, a token such as <|endoftext|> with which the data ends its answers. The template adds one."""
    marks = tuple(filter(None, (*END_MARKS, template.tokenizer.eos_token, *template.delimiters.generation_stops())))
    answers = [(each.messages[at], each.place) for each in given for at in each.answers()]
    found = [end_mark(answer["content"], marks) for answer, _ in answers]
    least = min(MIN_END_MARKS, max(len(answers), 2))
    reading.decided |= {mark for mark, count in collections.Counter(found).items() if mark and count >= least}
    for (answer, place), mark in zip(answers, found, strict=True):
        if mark in options.decided or mark in reading.decided:
            answer["content"] = without_end_mark(answer["content"], mark)
            account.add(Reason("answer", f"end in {mark}, which is taken for their end", is_expected=True), place)
            account.traits.add("end marks")


def _encode_texts(
    texts: dict[int, Conversation], options: ReadOptions, reading: Reading
) -> Iterator[tuple[int, Document]]:
    """Tokenizes the plain texts among the conversations, as they would be without those."""
    tokens = tokenize(
        passages_of(((each.place, each.text) for each in texts.values()), options, reading), options, reading
    )
    for (number, each), (start, stop) in zip(texts.items(), itertools.pairwise(tokens.boundaries()), strict=True):
        yield number, Document(each, tokens.ids[start:stop], np.ones(stop - start, np.uint8), np.array([]), False)


def _answered(given: list[Conversation], stats: ChatStats) -> dict[int, Conversation]:
    """Returns the conversations that have an answer to learn, by their index."""
    answered = {}
    for number, conversation in enumerate(given):
        if conversation.text or conversation.learnt():
            answered[number] = conversation
        elif not conversation.is_withheld:  # those are counted already
            stats.unanswered += 1
            stats.account.add(UNANSWERED, conversation.place)
    if not answered:
        raise NothingToLearn(
            f"none of the {len(given):,} conversations has an answer to learn: "
            "a turn of the assistant, or of `me`, that has text and comes after another turn"
        )
    return answered


def _encode_all(
    template: Template, conversations: dict[int, Conversation], may_cut: bool, account: Account
) -> dict[int, list[Document]]:
    """Returns one document for each conversation, or one for each block of a very long conversation."""
    omissions = Omissions(template, account)

    def masked_blocks(number: int) -> Iterator[tuple[int, MaskedText]]:
        adapted = template.adapt(conversations[number], account)
        for block in _in_blocks(adapted) if may_cut else [adapted]:
            if masked := _mask(template, block, account, "conversation"):
                if SURROGATE.search(masked.text):
                    raise ValueError(f"{block.place} holds half of a surrogate pair, such as a cut emoji; remove it")
                if "\ufdd0" in masked.text:
                    account.traits.add("as written")
                omissions.count(masked)
                yield number, masked
        advance(1)

    documents = collections.defaultdict(list)
    with progress("tokenizing the conversations", len(conversations)) as advance:
        numbered = itertools.chain.from_iterable(map(masked_blocks, conversations))
        for batch in in_batches(numbered, size=lambda pair: len(pair[1].text)):
            encoded = template.tokens.encode([masked.text for _, masked in batch])
            for (number, masked), (ids, offsets) in zip(batch, encoded, strict=True):
                documents[number].append(_document(masked, ids, offsets))
    if not documents:
        raise NothingToLearn(f"no conversation is left to learn from: {'. '.join(account.lines())}")
    return documents


def _mask(template: Template, conversation: Conversation, account: Account, unit: str) -> MaskedText | None:
    """Returns None, and counts the conversation as left out, if its mask fails a check."""
    try:
        return template.mask(conversation)
    except WrongMask as error:
        reason = Reason(unit, f"are left out, since {error}", "change those turns, or use another template")
        account.add(reason, conversation.place)
        return None


def _document(masked: MaskedText, ids: np.ndarray, offsets: np.ndarray) -> Document:
    """Turns spans of characters into a mask of tokens. A token that holds any part of an answer is learnt."""
    turns, starts, stops = np.array(masked.spans, np.int64).reshape(-1, 3).T
    firsts: Any = offsets[:, 1].searchsorted(starts, "right")
    # Some tokenizers report an empty range for a token that is a space, and place it after that space.
    ends = np.maximum(offsets[:, 0].searchsorted(stops, "left"), offsets[:, 1].searchsorted(stops, "right"))
    loss_mask = np.zeros(len(ids), np.uint8)
    for first, end in zip(firsts, ends, strict=True):
        loss_mask[first:end] = 1
    end_by_turn = dict(zip(turns.tolist(), ends.tolist(), strict=True))  # a turn's last span wins
    answer_ends = np.array(list(end_by_turn.values()), np.int64)
    return Document(masked.conversation, ids, loss_mask, answer_ends, masked.has_reasoning)


def _row_length(documents: list[Document], options: ReadOptions, are_exports: bool) -> int:
    """Returns the longest document's length, up to the context. The commands choose shorter rows for an export."""
    longest = max(len(document.ids) for document in documents)
    if options.context is None:
        return min(longest, int(options.tokenizer.model_max_length))
    if are_exports:
        exchanges = np.concatenate([np.diff(document.answer_ends, prepend=0) for document in documents])
        long_exchange = int(np.quantile(exchanges, EXPORT_QUANTILE, method="higher"))
        preamble = min(int(document.loss_mask.argmax()) for document in documents)  # roughly the system prompt
        longest = min(longest, max(MIN_EXPORT_ROW, preamble + long_exchange))
    return min(math.ceil(longest / ROW_MULTIPLE) * ROW_MULTIPLE, options.context)


def _in_blocks(conversation: Conversation) -> Iterator[Conversation]:
    """Cuts a conversation of very many messages, each time between an answer and the next question."""
    messages = conversation.messages
    edges = [0]
    for at in range(BLOCK_MESSAGES, len(messages)):
        begins_exchange = messages[at - 1]["role"] == "assistant" and messages[at]["role"] == "user"
        if begins_exchange and at - edges[-1] >= BLOCK_MESSAGES:
            edges.append(at)
    for start, stop in itertools.pairwise([*edges, len(messages)]):
        yield _slice(conversation, start, stop, conversation.first_learnt)


def _slice(conversation: Conversation, start: int, stop: int, first_learnt: int) -> Conversation:
    """Returns the system prompt followed by `messages[start:stop]`."""
    messages = conversation.messages
    system = messages[:1] if start and messages[0]["role"] == "system" else []
    first_learnt = max(first_learnt - start + len(system), 0)
    return conversation._replace(messages=system + messages[start:stop], first_learnt=first_learnt)


def _fit_all(
    template: Template, blocks: dict[int, list[Document]], seq_len: int, may_cut: bool, stats: ChatStats
) -> Iterator[tuple[int, Document]]:
    """Yields each final document with the index of its conversation, and counts the answers that fit no row."""
    first_lost = ""
    for number, uncut in blocks.items():
        parts: list[Document] = []
        for block in uncut:
            parts += _cut(template, block, seq_len, stats) if may_cut and len(block.ids) > seq_len else [block]
        if stats.lost_answers and not first_lost:
            first_lost = uncut[0].conversation.place
        parts = [part for part in parts if part.loss_mask.any()]
        stats.cut += bool(parts) and (len(uncut) > 1 or parts[0] is not uncut[0])
        yield from ((number, part) for part in parts)
    lost = f"do not fit a row of {seq_len} tokens with their question and any calls between, and are left out"
    cure = f"a seq_len of {stats.longest_lost:,} would fit them all"
    stats.account.add(Reason("answer", lost, cure), first_lost, stats.lost_answers)


def _cut(template: Template, whole: Document, seq_len: int, stats: ChatStats) -> Iterator[Document]:
    """Yields parts that begin with a user's turn, end with an answer and fit a row. No answer is learnt twice.

    The whole document gives an estimate of how many answers fit. The part is then rendered, and shortened if need be.
    """
    conversation = whole.conversation
    answers = conversation.learnt()
    starts = _question_starts(conversation, answers)
    ends = whole.answer_ends.tolist()
    overhead = 0  # the tokens that a part takes beyond its own turns, such as the system prompt's
    first = 0  # indexes `answers`, as `last` does
    while first < len(answers):
        offset = ends[first - 1] if first else 0
        estimate = max(bisect.bisect_right(ends, offset + seq_len - overhead) - 1, first)
        earliest, latest = starts[first]
        candidates = [(earliest, last) for last in range(estimate, first - 1, -1)]
        if latest > earliest:
            candidates.append((latest, first))
        for start, last in candidates:
            sliced = _slice(conversation, start, answers[last] + 1, answers[first])
            masked = _mask(template, sliced, stats.account, "conversation part")
            if masked is None:
                break
            part = _document(masked, *template.tokens.encode([masked.text])[0])
            if len(part.ids) <= seq_len:
                overhead = max(len(part.ids) - (ends[last] - offset), 0)
                yield part
                break
        else:
            # In a chain of tool calls each answer needs all before it, so a chain that is too long even without this
            # answer is skipped. Its last answer is still tried, since templates drop earlier reasoning.
            if len(part.ids) - seq_len > ends[first] - offset:
                last = max(bisect.bisect_right(starts, starts[first]) - 2, first)
            stats.lost_answers += last + 1 - first
            stats.longest_lost = max(stats.longest_lost, len(part.ids))
        first = last + 1


def _question_starts(conversation: Conversation, answers: list[int]) -> list[tuple[int, int]]:
    """Returns, for each answer, the first and the last of the consecutive user's turns that led to it."""
    found = []
    first = last = 0
    previous_role = None
    for at, message in enumerate(conversation.messages):
        if message["role"] == "user":
            first, last = first if previous_role == "user" else at, at
        previous_role = message["role"]
        found.append((first, last))
    return [found[answer] for answer in answers]
