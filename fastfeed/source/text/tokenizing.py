"""Turn text into documents of tokens, in bounded memory."""

import bisect
import hashlib
import itertools
import json
import operator
import weakref
from array import array
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

import numpy as np

from fastfeed.notices import notice
from fastfeed.source.options import Empty, NothingToLearn, Reading, ReadOptions
from fastfeed.source.text.passages import BAD_EXAMPLE, Passage, in_pieces
from fastfeed.source.tokens import CONTEXT, Numbering, Tokens

Item = TypeVar("Item")

BATCH_CHARACTERS = 1 << 19  # bounds a tokenizer's memory, which is about 100 bytes for each character
BATCH_PASSAGES = 2048
LEAD_IN = 32  # characters before a cut that are tokenized again with what follows it
ENCODER_CONTEXT = 512  # BERT's context, which is assumed for a tokenizer that states none

_vocabulary_hashes: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()


def identity(tokenizer: Any) -> dict[str, str]:
    """Return the tokenizer's name and a hash of its vocabulary. Added tokens do not change the hash."""
    if tokenizer not in _vocabulary_hashes:
        size = tokenizer.vocab_size
        words = sorted((at, word) for word, at in tokenizer.get_vocab().items() if at < size)
        _vocabulary_hashes[tokenizer] = hashlib.sha256(json.dumps(words).encode()).hexdigest()[:16]
    return {"name": tokenizer.name_or_path, "hash": _vocabulary_hashes[tokenizer]}


def check_tokenizer(tokens: Tokens, tokenizer: Any) -> None:
    """Raise if the tokens record that they were made with another vocabulary."""
    if tokens.tokenizer and tokenizer is not None and tokens.tokenizer["hash"] != identity(tokenizer)["hash"]:
        raise ValueError(
            f"the data was tokenized by {tokens.tokenizer['name']!r}, whose vocabulary is not that of "
            f"{tokenizer.name_or_path!r}; run `fastfeed prepare` again with this model"
        )


class _Encoded(NamedTuple):
    passage: Passage
    ids: list[int]
    prompt_tokens: int  # how many ids, from the first, are not learnt


def tokenize(passages: Iterable[Passage | None], options: ReadOptions, reading: Reading) -> Tokens:
    """Tokenize passages into documents, in a temporary file. None is a blank record, which keeps its number."""
    tokenizer = options.tokenizer
    if tokenizer is None:
        raise ValueError("it is text, not tokens; pass tokenizer=, or run `fastfeed prepare` on it")
    frame = _as_encoder_rows if options.for_encoder else _as_documents
    first = reading.ids.count
    offsets = array("q", [0])
    numbers = array("q")  # the number of the record that each document comes from
    has_text = bytearray()  # one flag for each record
    bad: list[int] = []  # the numbers of the bad examples
    has_prompts = False
    ids: list[int] = []  # these are not in the temporary file yet
    loss_mask = bytearray()

    def flush() -> None:
        reading.ids.extend(ids)
        reading.loss_mask.extend(np.array(loss_mask, np.uint8))
        ids.clear()
        loss_mask.clear()

    encoded = _encode(_numbered(passages, has_text, bad), options, reading)
    for passage, own_ids, prompt_tokens in frame(encoded, options, reading):
        ids += own_ids
        loss_mask += bytes(prompt_tokens) + b"\1" * (len(own_ids) - prompt_tokens)
        has_prompts = has_prompts or prompt_tokens > 0
        if passage.ends:
            offsets.append(reading.ids.count - first + len(ids))
            numbers.append(passage.record)
        if len(ids) >= BATCH_CHARACTERS:
            flush()
    flush()
    if len(offsets) == 1:
        raise NothingToLearn("no text is left to serve; raise seq_len, or leave out overflow='drop'")
    numbering = Numbering(np.array(numbers), np.flatnonzero(has_text), len(has_text), tuple(bad))
    reading.bad_examples += len(bad)
    documents = Tokens(
        reading.ids.since(first),
        offsets=np.array(offsets),
        loss_mask=reading.loss_mask.since(first) if has_prompts else None,
        on_disk=True,
        is_spooled=True,
        tokenizer=identity(tokenizer),
        numbering=None if np.array_equal(numbers, np.arange(len(has_text))) else numbering,
    )
    return limited(documents, tokenizer.model_max_length)


def _numbered(passages: Iterable[Passage | None], has_text: bytearray, bad: list[int]) -> Iterator[Passage]:
    """Give each passage the number of its record. Append each record's flag to `has_text`, and bad ones to `bad`."""
    for passage in passages:
        if passage is BAD_EXAMPLE:
            bad.append(len(has_text))
            passage = None
        if passage is not None:
            yield Passage(passage.text, passage.ends, passage.prompt, record=len(has_text))
        if passage is None or passage.ends:
            has_text.append(passage is not None)
    if bad and not any(has_text):
        raise NothingToLearn(
            "every record is labelled false, which marks a bad example; to learn them, remove the label"
        )


def limited(tokens: Tokens, context: int = CONTEXT) -> Tokens:
    """Cap the default row length at `context`, since the longest document may be a whole book."""
    return replace(tokens, seq_len=min(tokens.row_length(), int(context)))


def _as_documents(encoded: Iterable[_Encoded], options: ReadOptions, reading: Reading) -> Iterator[_Encoded]:
    """End each document with end-of-text. Begin it with beginning-of-text, if the tokenizer adds that by itself."""
    tokenizer = options.tokenizer
    end = options.end_of_text
    if end is None:
        raise ValueError(
            "the tokenizer has no end-of-text token; use a causal model's. "
            "In Python you can also pass eos_id, or for a model like BERT use masked()"
        )
    begin = [token for token in tokenizer("a")["input_ids"][:1] if token == tokenizer.bos_token_id]
    begins = True
    for passage, ids, prompt_tokens in encoded:
        has_begin = bool(begins and begin) and ids[:1] == begin
        if begins and begin and not has_begin:
            ids = begin + ids
            prompt_tokens += passage.prompt is not None
        has_end = passage.ends and _ends_with(end, ids, tokenizer)
        if passage.ends and not has_end:
            ids = [*ids, end]
        if has_begin or has_end:
            reading.traits.add("special tokens")
        begins = passage.ends or (begins and not ids)
        yield _Encoded(passage, ids, prompt_tokens)


def _ends_with(end: int, ids: list[int], tokenizer: Any) -> bool:
    """Tell whether `end` is the last token but for white space, which chat templates and editors put after it."""
    tail = ids[-3:]
    return end in tail and (tail[-1] == end or not tokenizer.decode(tail[tail.index(end) + 1 :]).strip())


def _as_encoder_rows(encoded: Iterable[_Encoded], options: ReadOptions, reading: Reading) -> Iterator[_Encoded]:
    """Cut each text into rows, and give each row the tokenizer's special tokens, such as [CLS] and [SEP]."""
    tokenizer = options.tokenizer
    framed = tokenizer("a")["input_ids"]
    bare = tokenizer("a", add_special_tokens=False)["input_ids"]
    before = framed[: framed.index(bare[0])]
    after = framed[len(before) + len(bare) :]
    context = tokenizer.model_max_length if tokenizer.model_max_length < 1 << 24 else ENCODER_CONTEXT
    reading.used_options |= {"seq_len", "overflow"}
    room = (options.seq_len or context) - len(before) - len(after)
    if room < 1:
        raise ValueError(f"seq_len={options.seq_len} leaves no room beside the special tokens; raise it")
    pending: list[int] = []
    begins = True
    is_long = False  # whether the current text has outgrown one row
    for passage, ids, prompt_tokens in encoded:
        if prompt_tokens:
            notice("masked() learns all of a text, so prompts are learnt too; give it the completions alone")
        pending += ids[len(before) :] if begins and ids[: len(before)] == before else ids
        if passage.ends and after and pending[-len(after) :] == after:
            del pending[-len(after) :]
        was_long = is_long
        is_long = is_long or len(pending) > room
        if is_long and options.overflow == "error":
            raise ValueError(f"a text is longer than a row's {room} tokens; raise seq_len, or pass overflow='truncate'")
        ready = len(pending) if passage.ends else max(len(pending) - 1, 0) // room * room
        starts = range(0, ready, room)
        if is_long and options.overflow in ("truncate", "drop"):
            starts = starts[: options.overflow == "truncate" and not was_long]
        for start in starts:
            yield _Encoded(Passage("", record=passage.record), before + pending[start : start + room] + after, 0)
        del pending[:ready]
        begins = passage.ends
        is_long = is_long and not passage.ends


def _encode(passages: Iterable[Passage], options: ReadOptions, reading: Reading) -> Iterator[_Encoded]:
    """Yield the tokens that each passage has within its whole document.

    Many tokenizers put a space before whatever they are given. So a passage that continues another is tokenized
    together with the end of that one, its *lead-in*, whose own tokens are then dropped.
    """
    tokenizer = options.tokenizer
    lead_in = ""
    is_blank = True
    for batch in in_batches(in_pieces(passages), size=lambda each: len(each.text)):
        lead_ins = []
        for passage in batch:
            lead_ins.append(lead_in)
            lead_in = "" if passage.ends else (lead_in + passage.text[-LEAD_IN:])[-LEAD_IN:]
        has_prompts = any(0 < (passage.prompt or 0) < len(passage.text) for passage in batch)
        if has_prompts or any(lead_ins):
            reading.traits.add("text in parts")
        texts = [before + passage.text for before, passage in zip(lead_ins, batch, strict=True)]
        encoded = run_tokenizer(tokenizer, texts, has_prompts)
        for at, (before, passage) in enumerate(zip(lead_ins, batch, strict=True)):
            spans = encoded["offset_mapping"][at] if "offset_mapping" in encoded else None
            yield _without_lead_in(tokenizer, before, passage, encoded["input_ids"][at], spans)
        is_blank = is_blank and not any(passage.text.strip() for passage in batch)
        reading.advance(sum(len(passage.text) for passage in batch))
    if is_blank:
        raise Empty("the text is empty; there is nothing to serve")


def run_tokenizer(tokenizer: Any, texts: list[str], with_spans: bool = False) -> Any:
    spans = {"return_offsets_mapping": True} if with_spans and getattr(tokenizer, "is_fast", False) else {}
    try:
        return tokenizer(texts, add_special_tokens=False, return_attention_mask=False, verbose=False, **spans)
    except TypeError as error:
        raise ValueError("the text holds half of a surrogate pair, such as a cut emoji; remove it") from error


def _without_lead_in(tokenizer: Any, lead_in: str, passage: Passage, ids: list[int], spans: Any) -> _Encoded:
    """Drop the lead-in's tokens from `ids`, and count the prompt's. `spans` are the tokens' character offsets."""
    dropped = run_tokenizer(tokenizer, [lead_in])["input_ids"][0] if lead_in else []
    if ids[: len(dropped)] != dropped:  # a token spans the cut, as in text with no spaces
        alone = run_tokenizer(tokenizer, [passage.text])["input_ids"][0]
        return _without_lead_in(tokenizer, "", passage, alone, None)
    if not passage.prompt:
        unlearnt = 0
    elif passage.prompt >= len(passage.text):
        unlearnt = len(ids)
    elif spans is not None:  # a token that holds any of the answer is learnt
        unlearnt = bisect.bisect_right(spans, len(lead_in) + passage.prompt, key=lambda span: span[1])
    else:
        alone = run_tokenizer(tokenizer, [lead_in + passage.text[: passage.prompt]])["input_ids"][0]
        unlearnt = sum(1 for _ in itertools.takewhile(bool, map(operator.eq, alone, ids)))
    return _Encoded(passage, ids[len(dropped) :], max(unlearnt - len(dropped), 0))


def in_batches(items: Iterable[Item], size: Callable[[Item], int]) -> Iterator[list[Item]]:
    """Group items into batches for a tokenizer. `size` returns the number of characters in an item."""
    batch = []
    total = 0
    for item in items:
        batch.append(item)
        total += size(item)
        if total >= BATCH_CHARACTERS or len(batch) == BATCH_PASSAGES:
            yield batch
            batch = []
            total = 0
    if batch:
        yield batch
