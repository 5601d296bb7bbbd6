"""Turn text into documents of tokens, in bounded memory."""

import hashlib
import json
import os
import tempfile
import weakref
from array import array
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fastfeed.source.flat import CONTEXT, Sliceable, Tokens
from fastfeed.source.formats.stored import Stored
from fastfeed.source.options import ReadOptions

TEXT_NAMES = ("text", "content", "message", "body", "sentence", "document")
ANSWER_NAMES = ("completion", "response", "answer")
BATCH_CHARACTERS = 1 << 19  # a tokenizer takes about 100 bytes for each character
BATCH_PASSAGES = 2048


class Passage(NamedTuple):
    text: str
    ends: bool = True  # its document
    learnt: bool = True


def text_columns(names: Iterable[Any], column: str | None) -> list[Any]:
    """The column of text, or those of a prompt and its answer, or none. Case and outer spaces do not count."""
    known = {str(name).strip("\ufeff \xa0\t").lower(): name for name in names}
    choices = [[name] for name in TEXT_NAMES]
    choices[1:1] = [["prompt", answer] for answer in ANSWER_NAMES]
    for choice in [[column.strip().lower()]] if column else choices:
        if all(name in known for name in choice):
            return [known[name] for name in choice]
    return []


def passages_of(records: Iterable[tuple[str, Any]], column: str | None) -> Iterator[Passage]:
    """One document for each (place, record) that is not blank. A prompt is read, but not learnt."""
    lone = None  # the field of records that have only one, whatever its name
    for place, record in records:
        texts = [record]
        if isinstance(record, Mapping):
            if lone is None:
                lone = list(record) if list(map(type, record.values())) == [str] and not column else []
            names = text_columns(record, column) or [name for name in lone if name in record]
            if not names:
                raise ValueError(
                    f"{place} has no {column or 'text'!r}, nor 'prompt' and 'completion' (only {list(record)}); "
                    "rename the field, or name it with --column in `fastfeed prepare`"
                )
            texts = [record[name] for name in names]
        if odd := [text for text in texts if not isinstance(text, str)]:
            raise ValueError(f"{place} holds {odd[0]!r:.40} where text should be; give every record a string")
        if any(text.strip() for text in texts):
            yield from (Passage(prompt, ends=False, learnt=False) for prompt in texts[:-1])
            yield Passage(texts[-1])


def identity(tokenizer: Any) -> dict[str, str]:
    """Models that share a vocabulary share the hash, whatever their names and added tokens."""
    words = sorted((at, word) for word, at in tokenizer.get_vocab().items() if at < tokenizer.vocab_size)
    return {"name": tokenizer.name_or_path, "hash": hashlib.sha256(json.dumps(words).encode()).hexdigest()[:16]}


def check_tokenizer(tokens: Tokens, tokenizer: Any) -> None:
    if tokens.tokenizer and tokenizer is not None and tokens.tokenizer["hash"] != identity(tokenizer)["hash"]:
        raise ValueError(
            f"the data was tokenized by {tokens.tokenizer['name']!r}, whose vocabulary is not that of "
            f"{tokenizer.name_or_path!r}; run `fastfeed prepare` again with this model"
        )


class _Spool:
    """An array that grows in a temporary file, which lasts as long as the array is in use."""

    def __init__(self, dtype: str) -> None:
        handle, name = tempfile.mkstemp(prefix="fastfeed-")
        os.close(handle)
        self._path = Path(name)
        self._dtype = dtype
        self.count = 0
        owner = os.getpid()  # a forked child must not remove it
        path = self._path
        self._remove = lambda: path.unlink(missing_ok=True) if os.getpid() == owner else None
        self._guard = weakref.finalize(self, self._remove)

    def extend(self, values: list[int]) -> None:
        with self._path.open("ab") as file:
            file.write(np.array(values, self._dtype).data)
        self.count += len(values)

    def finish(self) -> Sliceable:
        stored = Stored(self._path, self._dtype, self.count)
        self._guard.detach()
        weakref.finalize(stored, self._remove)
        return stored


def _batches(passages: Iterable[Passage]) -> Iterator[list[Passage]]:
    batch = []
    size = 0
    for passage in passages:
        batch.append(passage)
        size += len(passage.text)
        if size >= BATCH_CHARACTERS or len(batch) == BATCH_PASSAGES:
            yield batch
            batch = []
            size = 0
    if batch:
        yield batch


def tokenize(passages: Iterable[Passage], options: ReadOptions) -> Tokens:
    """Each document ends with end-of-text, and begins with beginning-of-text if the tokenizer adds that by itself."""
    tokenizer = options.tokenizer
    if tokenizer is None:
        raise ValueError("it is text, not tokens; pass tokenizer=, or run `fastfeed prepare` on it")
    if (end := tokenizer.eos_token_id if options.eos_id is None else options.eos_id) is None:
        raise ValueError("the tokenizer has no end-of-text token; pass eos_id")
    begin = [token for token in tokenizer("a")["input_ids"][:1] if token == tokenizer.bos_token_id]
    ids = _Spool("<u4")
    learnt = _Spool("u1")
    offsets = array("q", [0])
    masked = False
    blank = True
    for batch in _batches(passages):
        texts = [passage.text for passage in batch]
        try:
            encoded = tokenizer(texts, add_special_tokens=False, return_attention_mask=False, verbose=False)
        except TypeError as error:
            raise ValueError("the text holds half of a surrogate pair, such as a cut emoji; remove it") from error
        tokens: list[int] = []
        flags: list[int] = []
        for passage, body in zip(batch, encoded["input_ids"], strict=True):
            whole = begin * (offsets[-1] == ids.count + len(tokens)) + body + [end] * passage.ends
            tokens += whole
            flags += [passage.learnt] * len(whole)
            if passage.ends:
                offsets.append(ids.count + len(tokens))
        ids.extend(tokens)
        learnt.extend(flags)
        masked = masked or not all(flags)
        blank = blank and not any(map(str.strip, texts))
        if options.progress:
            options.progress(sum(map(len, texts)))
    if blank:
        raise ValueError("the text is empty; there is nothing to serve")
    mask = learnt.finish() if masked else None
    documents = Tokens(ids.finish(), None, np.array(offsets), mask, on_disk=True, tokenizer=identity(tokenizer))
    return limited(documents, tokenizer.model_max_length)


def limited(tokens: Tokens, context: int = CONTEXT) -> Tokens:
    """The longest document is no use as a row's length where a model cannot take it, as with running text."""
    return replace(tokens, seq_len=min(tokens.row_length(), int(context)))
