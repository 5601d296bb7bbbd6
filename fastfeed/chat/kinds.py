"""Tell from the first record or file whether data that comes with a tokenizer holds chats."""

import contextlib
import itertools
from collections.abc import Mapping
from enum import Enum
from pathlib import Path
from typing import Any

from fastfeed.chat import records, roles, turns
from fastfeed.chat.exports import files as export_files
from fastfeed.notices import tentatively
from fastfeed.source.files import detect, paths
from fastfeed.source.options import Reading, ReadOptions
from fastfeed.source.text.decoding import TextFile
from fastfeed.source.text.passages import text_columns
from fastfeed.source.text.values import filled, is_list, plain_name

LOOKED_AT = 8  # files of a folder that are examined for an export


class Kind(Enum):
    """What data looks like, as a warning words it. Only `CHATS` and some exports cannot be read as plain text."""

    EXPORT = "a chat export"
    CHATS = "conversations"
    PROMPTS = "prompts and completions"
    TEXT_AND_CHATS = "conversations beside their text"
    TURNS = "the turns of conversations"


def kind_of(data: Any, options: ReadOptions) -> Kind | None:
    """Return None for data that holds no chats. That includes faulty data, whose reader will name the fault."""
    faults = (ValueError, TypeError, OSError, LookupError, StopIteration, RecursionError)
    with contextlib.suppress(*faults), tentatively(silent=True):
        if given := records.as_paths(data):
            return _kind_of_path(given[0], options) if paths.are_paths(data) else None
        # A dataset of the user's own is left alone, since its items may be costly or random.
        is_table = isinstance(data, Mapping) or hasattr(data, "column_names") or hasattr(data, "iloc")
        if is_table or isinstance(data, list):
            return _kind_of_record(next(records.in_memory(data))[1])
    return None


def is_text_export(data: Any, options: ReadOptions) -> bool:
    """Tell whether an export can be read as plain text. WhatsApp's text can; a zip, a picture and JSON cannot."""
    with contextlib.suppress(ValueError), tentatively(silent=True):
        for path in paths.shards(records.as_paths(data) or [], options, Reading()):
            if path.suffix.lower() == ".json":
                return False
            detect.open_shard(path, options, Reading())
        return True
    return False


def _kind_of_path(path: Path, options: ReadOptions) -> Kind | None:
    entries = (entry for entry in sorted(path.glob("*")) if entry.suffix.lower() in (".txt", ".json", ".zip"))
    if any(export_files.is_export(each) for each in [path, *itertools.islice(entries, LOOKED_AT)]):
        return Kind.EXPORT
    path = paths.shards([path], options, Reading())[0]
    if path.suffix == ".parquet":  # opening it as a shard would decode all of it
        import pyarrow.parquet

        return kind_of(next(pyarrow.parquet.ParquetFile(path).iter_batches(1)), options)
    if path.suffix in paths.TOKENS and path.suffix not in records.TABLES:
        return None
    shard = detect.open_shard(path, options, Reading())
    found = records.in_shard(shard, {}, Reading())
    place, record = next(found)
    kind = _kind_of_record(record, is_table=not isinstance(shard, TextFile))
    if kind is not Kind.CHATS or not isinstance(shard, TextFile):
        return kind
    # The plain reader takes JSON in a .txt file for one text, and a .json file's one list of turns for a list of texts.
    is_one_list = shard.suffix == ".json" and is_list(record) and place.startswith("line") and not next(found, None)
    return Kind.TURNS if (is_one_list and _text_fields(record[0])) or not detect.holds_records(shard) else kind


def is_chat(record: Any) -> bool:
    """Tell whether a record's fields that are not empty can be read only as a conversation."""
    return _kind_of_record(filled(record) if isinstance(record, Mapping) else record) is Kind.CHATS


def _kind_of_record(record: Any, is_table: bool = True) -> Kind | None:
    if is_list(record):
        return Kind.CHATS if turns.holds_turns(record) else None
    if not isinstance(record, Mapping) or "input_ids" in record:
        return None
    if _text_fields(present := filled(record)) and not _text_fields(record):  # a table of two kinds of record
        record = present
    values = list(record.values())
    if len(values) == 1 and isinstance(values[0], str) and not values[0].lstrip().startswith("["):
        return None  # a record's only field is its text, whatever its name, unless it is turns as JSON
    texts = _text_fields(record)
    if len(texts) == 2:
        return _kind_of_prompt(record, *(record[name] for name in texts))
    worded = {name: value for name, value in record.items() if not _holds_numbers(value)}
    # Two names are common outside chats: `contents` for a text, and `input` for a table's text beside its class.
    names = [name for name in record if plain_name(name) != "contents" or is_list(record[name])]
    if is_table and len(worded) < 2:
        names = [name for name in names if plain_name(name) != "input"]
    if roles.is_layout(names):
        return Kind.TEXT_AND_CHATS if texts else Kind.CHATS
    # `chats` refuses these, with advice on how to read them.
    needs_fields = roles.preference_pair(worded) or any(map(turns.are_turns, values))
    return Kind.CHATS if needs_fields and not texts else None


def _text_fields(record: Mapping[Any, Any]) -> list[Any]:
    """Return the names of the fields that the plain reader would read, if it can read them."""
    names = text_columns(record, None)
    return names if all(isinstance(record[name], str) for name in names) else []


def _kind_of_prompt(record: Mapping[Any, Any], prompt: str, answer: str) -> Kind:
    """As plain text, half of a preference pair would be learnt, or the JSON that spells turns."""
    prompt_spells_turns = turns.spelt_by(prompt)
    if roles.preference_pair(record) or (prompt_spells_turns and turns.spelt_by(answer)):
        return Kind.CHATS
    return Kind.TURNS if prompt_spells_turns else Kind.PROMPTS


def _holds_numbers(value: Any) -> bool:
    while isinstance(value, list | tuple) and value:
        value = value[0]
    is_array = hasattr(value, "dtype") and getattr(value.dtype, "kind", "f") not in "OUS"
    return is_array or isinstance(value, int | float | list | tuple)
