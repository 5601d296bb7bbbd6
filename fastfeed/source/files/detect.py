"""Tell a file's format by its content, and read it."""

import functools
import itertools
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from fastfeed.source.files import binary, containers
from fastfeed.source.files.paths import COMPRESSED, HEADERLESS, JSON, TEXT, WITH_A_HEADER
from fastfeed.source.options import Reading, ReadOptions
from fastfeed.source.text import csv_records, decoding, json_records
from fastfeed.source.text.decoding import TextFile
from fastfeed.source.text.passages import passages_in_file, passages_of, text_columns
from fastfeed.source.text.tokenizing import limited, tokenize

NPY_MAGIC = b"\x93NUMPY"
READERS: dict[bytes | tuple[bytes, ...], Callable[[Path], Any]] = {  # by the bytes that the file begins with
    NPY_MAGIC: containers.npy,
    b"PK\x03\x04": containers.zipped,
    b"\x80\x02\x8a\x0a": containers.pt,
    b"PAR1\x15": containers.parquet,
    (b"\xff\xff\xff\xff", b"ARROW1\0\0"): containers.arrow,
    binary.MEGATRON_MAGIC: binary.megatron,
    binary.LLMC_MAGICS: binary.llmc,
}
NOT_DATA = {
    (b"\x80\x04\x95", b"\x80\x05\x95"): "a pickle, which could run code; save it with numpy or torch",
    (b"GGUF", b"\x89HDF"): "a model checkpoint or an HDF5 file, not tokens",
    (b"\x89PNG", b"\xff\xd8\xff", b"%PDF-", b"\x7fELF", b"\xd0\xcf\x11\xe0"): "neither tokens nor plain text",
    (b"version https://git-lfs",): "a Git LFS pointer; fetch the real file with `git lfs pull`",
}
BEGINS_AS_JSON_LINES = re.compile(r'\s*\{\s*"[^"\n]*"\s*:.*(\}[ \t]*(\n|$)|.{4000})')


def load(path: Path, options: ReadOptions, reading: Reading) -> Any:
    """Read one shard, as tokens or as something that `read.convert` takes."""
    shard = open_shard(path, options, reading)
    return _read_text(shard, options, reading) if isinstance(shard, TextFile) else shard


def open_shard(path: Path, options: ReadOptions, reading: Reading) -> Any:
    """Read a binary shard as `load` does, but return text unread, as a `TextFile`."""
    if path.is_dir():
        return containers.saved_dataset(path)
    if not path.is_file():
        raise ValueError("it is a pipe or a device, which cannot be read twice; save the data to a file")
    file = TextFile(path)
    head = file.head
    if not head:
        raise ValueError("the file is empty; write or copy it again")
    if path.suffix == ".bin" and path.with_suffix(".idx").exists():
        return binary.megatron(path.with_suffix(".idx"))
    if binary.is_datatrove(path):
        return binary.datatrove(path)
    for magic, reader in READERS.items():
        if head.startswith(magic):
            return reader(path)
    # safetensors has no magic bytes. It begins with the length of its header, and then that header as JSON.
    if head[8:9] == b"{" and (head[4:8] == bytes(4) or path.suffix == ".safetensors") and head[9:10] in b'"} ':
        return containers.safetensors_file(path)
    codec = decoding.codec_of(head)
    if options.token_dtype is not None and file.suffix not in TEXT and not (codec and file.suffix in COMPRESSED):
        reading.used_options.add("token_dtype")
        return binary.headerless(path, options.token_dtype)
    if codec:
        return _compressed_text(path, codec, options)
    for magics, problem in NOT_DATA.items():
        if head.startswith(magics):
            raise ValueError(f"it is {problem}")
    if file.encoding and not (path.suffix in HEADERLESS and _may_be_ids(file)):
        return file
    if file.suffix in WITH_A_HEADER + TEXT or NPY_MAGIC.startswith(head):
        raise ValueError(f"it does not begin as a {path.suffix} file does; it is damaged, or needs a token_dtype")
    return binary.headerless(path, None)


def holds_records(file: TextFile) -> bool:
    """Tell whether a file is records rather than one text.

    CSV is told by its name, since prose has commas too. JSON under another name must begin as JSON Lines do, since
    any other may be text that is to be learnt.
    """
    return file.suffix in (*csv_records.DELIMITERS, *JSON) or bool(BEGINS_AS_JSON_LINES.match(file.start))


def _compressed_text(path: Path, codec: str, options: ReadOptions) -> TextFile:
    file = TextFile(path, functools.partial(decoding.decompressing, path, codec))
    if file.suffix in COMPRESSED:
        file.suffix = Path(path.stem).suffix.lower()
    if not file.encoding or file.suffix in (*HEADERLESS, *WITH_A_HEADER, ".tar"):
        raise ValueError("it is compressed, and only text can be read so; decompress it first")
    if options.tokenizer is None and file.suffix not in JSON:
        raise ValueError("it is compressed text, not tokens; pass tokenizer=, or decompress it if it holds ids")
    return file


def _may_be_ids(file: TextFile) -> bool:
    """Byte-level ids of 16 bits are valid UTF-16, and a handful of any ids can pass for Windows-1252."""
    return file.encoding in ("utf-16-le", "utf-16-be") or "\ufffd" in file.start[:-1]


def _read_text(file: TextFile, options: ReadOptions, reading: Reading) -> Any:
    """Tokenize a text file. If it is JSON that holds ids, return its columns instead."""
    if not holds_records(file):
        return limited(tokenize(passages_in_file(file), options, reading))
    if file.suffix in csv_records.DELIMITERS:
        records = csv_records.text_records(file, options.column, reading)
    else:
        is_record = functools.partial(_has_text, column=options.column)
        records = json_records.records(file, is_record, has_text=options.tokenizer is not None)
        first = list(itertools.islice(records, 1))
        records = itertools.chain(first, records)
        if first and _is_row_of_ids(first[0][1], options.column):
            rows = [record if isinstance(record, dict) else {} for _, record in records]
            names = dict.fromkeys(itertools.chain.from_iterable(rows))
            return {name: [row.get(name) for row in rows] for name in names}
    return tokenize(passages_of(records, options, reading), options, reading)


def _has_text(value: Any, column: str | None) -> bool:
    return isinstance(value, dict) and bool(text_columns(value, None) or text_columns(value, column))


def _is_row_of_ids(record: Any, column: str | None) -> bool:
    if not isinstance(record, dict):
        return False
    has_numbers = any(map(json_records.lists_numbers, record.values()))
    return "input_ids" in record or (has_numbers and not text_columns(record, column))
