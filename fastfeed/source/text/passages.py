"""Find the text in records, and cut long text where that changes no token."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from fastfeed.chat import mapping
from fastfeed.source.options import Reading, ReadOptions

Record = tuple[str, Any]  # with its place, such as "line 3"

TEXT_NAMES = ("text", "content", "message", "body", "sentence", "document")
ANSWER_NAMES = ("completion", "response", "answer")
PIECE = 1 << 16  # characters of one document that are tokenized at once
LONGEST_WORD = 16 * PIECE  # text with no space in it for this long is cut all the same
# Tokenizers begin a new word at a lone space, or after a lone line end.
WORD_START = re.compile(r".*\S(?= \S)|.*\S\n(?=\S)", re.DOTALL)


class Passage(NamedTuple):
    """A document, or a part of one."""

    text: str
    ends: bool = True  # its document
    prompt: int | None = None  # how many characters, from the first, are read but not learnt
    record: int = 0  # its number among the records, blank ones included


def plain_name(name: Any) -> str:
    """Case and outer spaces do not count."""
    return str(name).strip("\ufeff \xa0\t").lower()


def by_plain_name(names: Iterable[Any]) -> dict[str, Any]:
    return {plain_name(name): name for name in names}


def text_columns(names: Iterable[Any], column: str | None) -> list[Any]:
    """The column of text, or those of a prompt and its answer, or none."""
    known = by_plain_name(names)
    choices = [[name] for name in TEXT_NAMES]
    choices[1:1] = [["prompt", answer] for answer in ANSWER_NAMES]
    for choice in [[column.strip().lower()]] if column else choices:
        if all(name in known for name in choice):
            return [known[name] for name in choice]
    return []


def passages_of(records: Iterable[Record], options: ReadOptions, reading: Reading) -> Iterator[Passage | None]:
    """One document for each record, or None for a blank one. The fields that are not read are counted."""
    column = options.column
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
                    "rename the fields to those, or name the text's field with --column in `fastfeed prepare`. "
                    f"For conversations, say which field is which, as in {mapping.example(mapping.guess(record))}"
                )
            texts = [record[name] for name in names]
            for name, value in record.items():
                if name not in names and value is not None and value != "":
                    reading.unused_fields[name] += 1
        if odd := [text for text in texts if not isinstance(text, str)]:
            raise ValueError(f"{place} holds {odd[0]!r:.40} where text should be; give every record a string")
        *prompts, answer = texts
        if not any(text.strip() for text in texts):
            yield None
        elif not prompts:
            yield Passage(answer)
        else:
            yield Passage(prompts[0] + answer, prompt=len(prompts[0]))


def cut_point(text: str) -> int:
    """The last place at which `text` can be cut, or 0 to wait for more of it."""
    if match := WORD_START.match(text):
        return match.end()
    return len(text) if len(text) >= LONGEST_WORD else 0


def in_pieces(passages: Iterable[Passage]) -> Iterator[Passage]:
    for passage in passages:
        text = passage.text
        start = 0
        while len(text) - start > 2 * PIECE:
            size = cut_point(text[start : start + PIECE]) or cut_point(text[start : start + LONGEST_WORD])
            if not 0 < size < len(text) - start:
                break
            yield Passage(text[start : start + size], False, _rest_of(passage.prompt, start), passage.record)
            start += size
        yield passage._replace(text=text[start:], prompt=_rest_of(passage.prompt, start)) if start else passage


def _rest_of(prompt: int | None, start: int) -> int | None:
    return None if prompt is None else max(prompt - start, 0)
