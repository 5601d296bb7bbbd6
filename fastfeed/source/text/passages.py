"""Find the text in records, and cut long text where that changes no token."""

import itertools
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from fastfeed.source.options import Reading, ReadOptions
from fastfeed.source.text.decoding import TextFile
from fastfeed.source.text.values import Record, as_bool, by_plain_name, filled, is_missing, is_number, plain_name

TEXT_COLUMNS: list[tuple[str, ...]] = [  # the first that a record has is read
    ("text",),
    *(("prompt", answer) for answer in ("completion", "response", "answer")),
    *((name,) for name in ("content", "message", "body", "sentence", "document")),
]
LABELS = ("label", "kto_tag")  # in KTO data, false marks a bad example
READ = {*itertools.chain(*TEXT_COLUMNS), *LABELS}  # all the fields that plain text may be read from
# The tokens that end a text or a turn in the common vocabularies. Data that was made for one model often has its own.
END_MARKS = (
    *("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "<\uff5cend\u2581of\u2581sentence\uff5c>"),
    *("<|im_end|>", "<|eot_id|>", "<end_of_turn>", "<|end|>", "<|return|>"),
)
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


BAD_EXAMPLE = Passage("")  # stands for a record that is left out for its label


def end_mark(text: str, marks: tuple[str, ...]) -> str:
    """Return the mark that ends the text, or "". HTML's <s>, which is a strike, closes with no mark."""
    if not (text := text.rstrip()).endswith(marks):
        return ""
    mark = next(mark for mark in marks if text.endswith(mark))
    return "" if mark == "</s>" and "<s>" in text else mark


def without_end_mark(text: str, mark: str) -> str:
    while text.rstrip().endswith(mark):
        text = text.rstrip().removesuffix(mark)
    return text.rstrip(" ")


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
    own_marks = getattr(options.tokenizer, "added_tokens_encoder", ())
    spelt_marks = tuple(mark for mark in END_MARKS if mark not in own_marks)  # these would be learnt letter by letter
    lone = None  # if the first record has only one field, that is the text, whatever its name
    for place, record in records:
        texts = [record]
        if isinstance(record, Mapping):
            if lone is None:
                lone = list(record) if list(map(type, record.values())) == [str] and not column else []
            names = _text_names(record, column, reading) or [name for name in lone if name in record]
            if not names:
                raise NoText(
                    f"{place} has no {column or 'text'!r}, nor 'prompt' and 'completion' (only {list(record)}); "
                    "rename the fields to those, or name the text's field with --column in the commands",
                    record,
                )
            if len(record) > len(names) and _count_the_rest(record, names, reading):
                reading.traits.add("bad examples")
                yield BAD_EXAMPLE
                continue
            texts = [record[name] for name in names]
            if len(texts) == 2 and is_number(texts[1]) and not is_missing(texts[1]):  # an answer such as 42
                texts[1] = str(texts[1])
        elif not isinstance(record, str):
            reading.on_no_text(record)
        if odd := [text for text in texts if not isinstance(text, str)]:
            raise ValueError(f"{place} holds {odd[0]!r:.40} where text should be; give every record a string")
        *prompts, answer = texts
        if mark := end_mark(answer, spelt_marks):
            answer = without_end_mark(answer, mark)
            reading.traits.add("end marks")
        if not any(text.strip() for text in texts):
            yield None
        elif not prompts:
            yield Passage(answer)
        else:
            yield Passage(prompts[0] + answer, prompt=len(prompts[0]))


def _text_names(record: Mapping[Any, Any], column: str | None, reading: Reading) -> list[Any]:
    """Find a record's text. In a table that joins two kinds of record, the usual field may be empty."""
    names = text_columns(record, column)
    if names and isinstance(first := record[names[0]], str) and first and isinstance(record[names[-1]], str):
        return names
    others = text_columns(filled(record), column)
    if not others or not isinstance(record[others[0]], str):
        reading.on_no_text(record)
    elif others != names and len(names) == 1:
        reading.traits.add("mixed records")
        return others
    return others if others and record[names[0]] is None else names


def _count_the_rest(record: Mapping[Any, Any], names: list[Any], reading: Reading) -> bool:
    """Count the fields beside the text, and tell whether one marks a bad example. A text's `label` is its class."""
    is_bad = False
    for name, value in record.items():
        if name in names or is_missing(value):
            continue
        label = as_bool(value) if plain_name(name) in LABELS else None
        if label is not None and (plain_name(name) != "label" or "prompt" in by_plain_name(record)):
            is_bad = is_bad or not label
        else:
            reading.unused_fields[name] += 1
    return is_bad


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
