"""Find the text in records, and cut long text where that changes no token."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from fastfeed.source.options import Reading, ReadOptions
from fastfeed.source.text.decoding import TextFile

Record = tuple[str, Any]  # a place for messages, such as "line 3", and the record that stands there

TEXT_COLUMNS: list[tuple[str, ...]] = [  # the first that a record has is read
    ("text",),
    *(("prompt", answer) for answer in ("completion", "response", "answer")),
    *((name,) for name in ("content", "message", "body", "sentence", "document")),
]
PIECE = 1 << 16  # characters of one document that are tokenized at once
LONGEST_WORD = 16 * PIECE  # characters after which text with no space is cut anyway
# Tokenizers begin a new word at a lone space, or after a lone line end.
WORD_START = re.compile(r".*\S(?= \S)|.*\S\n(?=\S)", re.DOTALL)


class NoText(ValueError):
    """A record has no field with a known name for text. A caller can word further advice from `record`."""

    def __init__(self, message: str, record: Mapping[Any, Any] | None = None) -> None:
        super().__init__(message)
        self.record = record


class Passage(NamedTuple):
    """A document, or a part of one."""

    text: str
    ends: bool = True  # whether it is the last part of its document
    prompt: int | None = None  # how many characters, from the first, are read but not learnt
    record: int = 0  # the number of its record, counting blank ones too


def plain_name(name: Any) -> str:
    """Normalize a field's name: lower case, with no outer spaces."""
    return str(name).strip("\ufeff \xa0\t").lower()


def by_plain_name(names: Iterable[Any]) -> dict[str, Any]:
    """Map each normalized name to its own spelling."""
    return {plain_name(name): name for name in names}


def text_columns(names: Iterable[Any], column: str | None) -> list[Any]:
    """Find the name of the text, or those of a prompt and its answer. `column` is a name that the user chose."""
    known = by_plain_name(names)
    for choice in [(column.strip().lower(),)] if column else TEXT_COLUMNS:
        if all(name in known for name in choice):
            return [known[name] for name in choice]
    return []


def passages_of(records: Iterable[Record], options: ReadOptions, reading: Reading) -> Iterator[Passage | None]:
    """Yield each record's document, or None for a blank record. Count the fields that are not read."""
    column = options.column
    lone = None  # if the first record has only one field, that is the text, whatever its name
    for place, record in records:
        texts = [record]
        if isinstance(record, Mapping):
            if lone is None:
                lone = list(record) if list(map(type, record.values())) == [str] and not column else []
            names = text_columns(record, column) or [name for name in lone if name in record]
            if not names:
                raise NoText(
                    f"{place} has no {column or 'text'!r}, nor 'prompt' and 'completion' (only {list(record)}); "
                    "rename the fields to those, or name the text's field with --column in `fastfeed prepare`",
                    record,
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


def passages_in_file(file: TextFile) -> Iterator[Passage]:
    """Yield a file of plain text as one document, a piece at a time."""
    rest = ""
    with file.open() as text:
        while block := text.read(PIECE):
            rest += block
            if len(rest) >= PIECE:
                cut = _cut_point(rest)
                yield Passage(rest[:cut], ends=False)
                rest = rest[cut:]
    yield Passage(rest)


def _cut_point(text: str) -> int:
    """Return the last position at which `text` can be cut, or 0 if more text is needed."""
    if match := WORD_START.match(text):
        return match.end()
    return len(text) if len(text) >= LONGEST_WORD else 0


def in_pieces(passages: Iterable[Passage]) -> Iterator[Passage]:
    """Cut long passages into pieces of about `PIECE` characters."""
    for passage in passages:
        text = passage.text
        start = 0
        while len(text) - start > 2 * PIECE:
            size = _cut_point(text[start : start + PIECE]) or _cut_point(text[start : start + LONGEST_WORD])
            if not 0 < size < len(text) - start:
                break
            yield Passage(text[start : start + size], False, _prompt_after(passage.prompt, start), passage.record)
            start += size
        yield passage._replace(text=text[start:], prompt=_prompt_after(passage.prompt, start)) if start else passage


def _prompt_after(prompt: int | None, start: int) -> int | None:
    return None if prompt is None else max(prompt - start, 0)
