"""Find the shards that a path stands for, and tell each one's format by its content."""

import operator
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from fastfeed.notices import notice
from fastfeed.source.formats import binary, encodings, tables, tensors, text
from fastfeed.source.options import ReadOptions

HEAD = 1 << 14
READERS: dict[bytes | tuple[bytes, ...], Callable[[Path], Any]] = {
    b"\x93NUMPY": tensors.npy,
    b"PK\x03\x04": tensors.zipped,
    b"\x80\x02\x8a\x0a": tensors.pt,
    b"PAR1\x15": tables.parquet,
    (b"\xff\xff\xff\xff", b"ARROW1\0\0"): tables.arrow,
    binary.MEGATRON_MAGIC: binary.megatron,
    binary.LLMC_MAGICS: binary.llmc,
}
NOT_DATA = {
    (b"\x1f\x8b\x08", b"\x28\xb5\x2f\xfd", b"BZh9", b"\xfd7zXZ"): "compressed; decompress it first",
    (b"\x80\x04\x95", b"\x80\x05\x95"): "a pickle, which could run code; save it with numpy or torch",
    (b"GGUF", b"\x89HDF"): "a model checkpoint or an HDF5 file, not tokens",
    (b"\x89PNG", b"\xff\xd8\xff", b"%PDF-", b"\x7fELF", b"\xd0\xcf\x11\xe0"): "neither tokens nor plain text",
    (b"version https://git-lfs",): "a Git LFS pointer; fetch the real file with `git lfs pull`",
}
HEADERLESS = (".bin", ".ds", ".npy")  # OLMo's .npy files have no header
WITH_A_HEADER = (".pt", ".pth", ".npz", ".parquet", ".safetensors", ".arrow", ".idx")
TEXT = (".txt", ".md", ".csv", ".tsv", ".json", ".jsonl", ".ndjson")
NO_SHARD = re.compile(r"^[._]|^(readme|licen[sc]e)\b|\.(index|loss|metadata|pkl|py|lock|log)$", re.IGNORECASE)
HELD_OUT = re.compile(r"(?<![a-z])(val|valid|validation|dev|test)(?![a-z])", re.IGNORECASE)


def are_paths(items: Sequence[Any]) -> bool:
    """With a tokenizer, strings may be text. Those that look like paths are not, so that a typo is an error."""
    if not all(isinstance(item, str) for item in items):
        return all(isinstance(item, str | os.PathLike) for item in items)
    if any("\n" in item or len(item) > 1024 for item in items):
        return False
    present = [os.path.exists(os.path.expanduser(item)) for item in items[:64]]
    named = [item.lower().endswith(HEADERLESS + WITH_A_HEADER + TEXT) for item in items[:64]]
    if all(map(operator.or_, present, named)):
        return True
    wordless = not any(" " in item for item in items)
    return wordless and (len(items) == 1 or any(map(operator.and_, present, named)) or all(os.sep in i for i in items))


def shards(paths: Sequence[str | os.PathLike[str]]) -> list[Path]:
    found = [shard for path in paths for shard in _expand(Path(path).expanduser())]
    listed = set(found)
    return [path for path in found if not (path.suffix == ".idx" and path.with_suffix(".bin") in listed)]


def _expand(path: Path) -> list[Path]:
    if not path.exists():
        if binary.beside(path, ".idx").exists():  # Megatron names a pair by its prefix
            return [binary.beside(path, ".idx")]
        raise FileNotFoundError(f"{path} does not exist; check the path")
    if not path.is_dir() or (path / "state.json").exists():
        return [path]
    if (path / "config.json").exists() and any(path.glob("*model*")):
        raise ValueError(f"{path} is a model checkpoint, not tokens; pass the training data")
    entries = [e for e in path.iterdir() if not NO_SHARD.search(e.name) and e.name != "dataset_dict.json"]
    entries.sort(key=lambda entry: [int(s) if s.isdecimal() else s for s in re.split(r"(\d+)", entry.name)])
    kept = entries
    if any(entry.suffix in HEADERLESS + WITH_A_HEADER for entry in kept):  # the rest is their source, or notes
        kept = [entry for entry in kept if entry.suffix in HEADERLESS + WITH_A_HEADER or entry.is_dir()]
    if any("train" in entry.name.lower() for entry in kept):
        kept = [entry for entry in kept if not HELD_OUT.search(entry.name) or "train" in entry.name.lower()]
    if not kept:
        raise ValueError(f"{path} is empty of data files; check the path")
    if kept != entries:
        notice(f"in {path}, these are not read as training data: {[e.name for e in entries if e not in kept]!r:.200}")
    return [shard for entry in kept for shard in _expand(entry)]


def load(path: Path, options: ReadOptions) -> Any:
    """What one shard holds: tokens, or something that `source.read` takes."""
    if path.is_dir():
        return tables.saved_dataset(path)
    if not path.is_file():
        raise ValueError("it is a pipe or a device, which cannot be read twice; save the data to a file")
    with path.open("rb") as file:
        head = file.read(HEAD)
    if not head:
        raise ValueError("the file is empty; write or copy it again")
    if path.suffix == ".bin" and path.with_suffix(".idx").exists():
        return binary.megatron(path.with_suffix(".idx"))
    if binary.beside(path, ".index").exists():
        return binary.datatrove(path)
    for magic, reader in READERS.items():
        if head.startswith(magic):
            return reader(path)
    if head[8:9] == b"{" and (head[4:8] == bytes(4) or path.suffix == ".safetensors") and head[9:10] in b'"} ':
        return tensors.safe(path)
    if options.token_dtype is not None and path.suffix.lower() not in TEXT:
        return binary.headerless(path, options.token_dtype)
    for magics, problem in NOT_DATA.items():
        if head.startswith(magics):
            raise ValueError(f"it is {problem}")
    encoding = encodings.sniff(head)
    if encoding and not (path.suffix in HEADERLESS and _may_be_tokens(head, encoding)):
        with encodings.open_text(path, encoding) as file:
            return text.read(path, file, options)
    if path.suffix.lower() in WITH_A_HEADER + TEXT or b"\x93NUMPY".startswith(head):
        raise ValueError(f"it does not begin as a {path.suffix} file does; it is damaged, or needs a token_dtype")
    return binary.headerless(path, None)


def _may_be_tokens(head: bytes, encoding: str) -> bool:
    """Byte-level ids at 16 bits are UTF-16 to the letter, and a handful of any ids can pass for 8-bit text."""
    return encoding in ("utf-16-le", "utf-16-be") or "\ufffd" in head.decode(encoding, "replace")[:-1]
