"""A first look at data, to tell whether it is chats."""

import contextlib
import functools
import itertools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fastfeed.chat import cells, exports, preferences, records, roles, turns
from fastfeed.chat.records import Kind
from fastfeed.notices import tentatively
from fastfeed.source.files import detect, paths
from fastfeed.source.files.formats import text
from fastfeed.source.options import Reading, ReadOptions
from fastfeed.source.text.passages import by_plain_name, text_columns

LOOKED_AT = 8  # files of a folder, before all are searched for exports
UNREADABLE = (ValueError, TypeError, OSError, LookupError, StopIteration, RecursionError)


def kind_of(data: Any, options: ReadOptions) -> Kind | None:
    """Judge by the first record or file. Whatever is wrong with the data is for its reader to say."""
    given = records.as_paths(data)
    with contextlib.suppress(*UNREADABLE), tentatively(silent=True):
        if given and not paths.are_paths(data):
            return None
        if given and _is_export(given[0], options):
            return Kind.EXPORT
        path = paths.shards(given[:1], options, Reading())[0] if given else None
        record = _first_record(path or data, options, functools.partial(records.in_text, {}))
        is_table = path is None or path.is_dir() or path.suffix in records.TABLES
        kind = _kind_of_record(record, is_table)
        is_prompt = isinstance(record, Mapping) and len(text_columns(record, None)) == 2
        may_be_text = kind is Kind.CHATS and not (is_table or is_prompt)
        return Kind.TURNS if may_be_text and is_plain_text(path, options) else kind
    return None


def is_plain_text(data: Any, options: ReadOptions) -> bool:
    """Whether each file begins as text or ids do, as WhatsApp's text does, and no zip, picture or Telegram JSON."""
    with contextlib.suppress(ValueError), tentatively(silent=True):
        for path in paths.shards(records.as_paths(data) or [], options, Reading()):
            if path.suffix not in paths.TOKENS:
                detect.load(path, options, Reading(), text.check_start)
        return True
    return False


def _is_export(path: Path, options: ReadOptions) -> bool:
    if not path.is_dir():
        return exports.is_export(path, options)
    named = (each for each in sorted(path.iterdir()) if each.suffix.lower() in (".txt", ".json", ".zip"))
    return any(exports.is_export(each, options) for each in itertools.islice(named, LOOKED_AT))


def _first_record(data: Any, options: ReadOptions, finder: records.Finder) -> Any:
    with contextlib.suppress(*UNREADABLE):
        if not isinstance(data, Path):
            return next(records.in_memory(data))[1] if _may_hold_records(data) else None
        if data.suffix == ".parquet":
            import pyarrow.parquet

            return next(pyarrow.parquet.ParquetFile(data).iter_batches(1)).to_pylist()[0]
        if data.suffix not in paths.TOKENS or data.suffix in records.TABLES:
            return records.in_file(data, ReadOptions(tokenizer=options.tokenizer), Reading(), finder, 1).records[0][1]
    return None


def _may_hold_records(data: Any) -> bool:
    """Not a dataset of the user's own, whose items may cost much, or be random."""
    is_table = any(hasattr(data, name) for name in ("column_names", "iloc"))
    return is_table or isinstance(data, Mapping) or (isinstance(data, list) and isinstance(data[0], Mapping | list))


def _kind_of_record(record: Any, is_table: bool) -> Kind | None:
    if cells.is_list(record):
        return Kind.CHATS if turns.are_turns(record) else None
    if not isinstance(record, Mapping) or "input_ids" in record:
        return None
    [first, *others] = record.values() or [None]
    if not others and isinstance(first, str) and first.lstrip().startswith("[") and _is_conversation(record):
        return Kind.CHATS  # turns as JSON, in a table's only column
    # A record's only field is its text, whatever its name. So is a table's only column that holds no numbers.
    worded = {name: value for name, value in record.items() if not _holds_numbers(value)}
    if not worded or ([type(value) for value in (worded if is_table else record).values()] == [str]):
        return None
    texts = text_columns(record, None)
    is_text = bool(texts) and all(isinstance(record[name], str) for name in texts)
    if not _is_conversation(record):
        return Kind.CHATS if preferences.pair_in(worded) and not is_text else None
    if not is_text:
        return Kind.CHATS
    return _kind_of_prompt(record) if len(texts) == 2 else Kind.TEXT_AND_CHATS


def _kind_of_prompt(record: Mapping[Any, Any]) -> Kind:
    """As plain text, half of a preference pair would be learnt, or the source text of turns."""
    asked, said = (turns.spelt_by(record[name]) for name in text_columns(record, None))
    if preferences.pair_in(record) or (asked and said):
        return Kind.CHATS
    return Kind.TURNS if asked else Kind.PROMPTS


def _is_conversation(record: Mapping[Any, Any]) -> bool:
    """`contents` is also a common name for the text of a document."""
    contents = by_plain_name(record).get("contents")
    return roles.is_layout(key for key in record if key != contents or cells.is_list(record[key]))


def _holds_numbers(value: Any) -> bool:
    while isinstance(value, list | tuple) and value:
        value = value[0]
    is_array = hasattr(value, "dtype") and getattr(value.dtype, "kind", "f") not in "OUS"
    return is_array or isinstance(value, int | float | list | tuple)
