"""Tell paths from text, and list the files (shards) that a path stands for."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fastfeed.atomic import PARTIAL
from fastfeed.notices import notice
from fastfeed.source.files import binary
from fastfeed.source.options import Reading, ReadOptions

HEADERLESS = (".bin", ".ds", ".npy")  # OLMo's .npy files have no header
WITH_A_HEADER = (".pt", ".pth", ".npz", ".parquet", ".safetensors", ".arrow", ".idx")
TOKENS = HEADERLESS + WITH_A_HEADER
JSON = (".json", ".jsonl", ".ndjson")
TEXT = (".txt", ".md", ".csv", ".tsv", *JSON)
COMPRESSED = (".gz", ".zst", ".zstd", ".bz2", ".xz")

NOT_A_SHARD = re.compile(r"^[._]|^(readme|licen[sc]e)\b|\.(index|loss|metadata|pkl|py|lock|log)$", re.IGNORECASE)
HELD_OUT = re.compile(r"(?<![a-z])(?:val|valid|validation|dev|test|(eval|evaluation|held_?out|holdout))(?![a-z])", re.I)
# These are never data, so no warning names them.
LITTER = re.compile(rf"\.DS_Store|\.git\w*|__pycache__|dataset_dict\.json|{re.escape(PARTIAL)}.*")
LOOKED_AT = 64  # strings that are examined to tell paths from text
LONGEST_NAME = 255  # bytes in the name of a file or a folder
LARGEST_BLANK = 64  # bytes; a larger file is not opened to see whether it is blank
BLANK = re.compile(rb"(\xef\xbb\xbf|\xff\xfe|\xfe\xff)?\s*")  # a byte-order mark and white space
NAMED = 30  # files that one warning lists


def are_paths(data: Any) -> bool:
    """Tell whether strings are paths rather than text. A missing path counts too, so that a typo is an error."""
    items = data if isinstance(data, list | tuple) else [data]
    if not all(isinstance(item, str) for item in items):
        return all(isinstance(item, str | os.PathLike) for item in items)
    if any("\n" in item or "\0" in item or len(item) > 1024 or not item.strip() for item in items):
        return False
    if items is data and not all(any(map(str.isalnum, item)) for item in items):  # "." and "/" are sentences too
        return False
    present = [os.path.exists(os.path.expanduser(item)) for item in items[:LOOKED_AT]]
    named = [item.lower().endswith(TOKENS + TEXT + COMPRESSED) for item in items[:LOOKED_AT]]
    if all(exists or has_suffix for exists, has_suffix in zip(present, named, strict=True)):
        return True
    if any(" " in item for item in items):
        return False
    some_are_files = any(exists and has_suffix for exists, has_suffix in zip(present, named, strict=True))
    return len(items) == 1 or some_are_files or all(os.sep in item for item in items)


def shards(paths: Sequence[str | os.PathLike[str]], options: ReadOptions, reading: Reading) -> list[Path]:
    """List the files to read, in order. One warning names whatever else the folders hold."""
    found = []
    skipped: list[Path] = []
    for path in paths:
        if path == "":
            raise ValueError("the path is empty; pass a file or a folder, or text with a tokenizer")
        if isinstance(path, str) and max(len(os.fsencode(name)) for name in path.split(os.sep)) > LONGEST_NAME:
            raise FileNotFoundError(f"{path[:40]!r}... is too long for a path; if it is text, pass tokenizer=")
        try:
            expanded = _expand(Path(path).expanduser(), skipped, ())
        except FileNotFoundError as error:
            if options.tokenizer is None or not isinstance(path, str):
                raise
            raise FileNotFoundError(f"{error}. If it is text, pass it as a column: {{'text': [...]}}") from None
        found += _once_each(expanded, skipped, reading)
    if any(named[1] for path in skipped if (named := HELD_OUT.search(path.name))):
        reading.traits.add("held-out files")
    if skipped:
        more = f" and {len(skipped) - NAMED:,} more" if len(skipped) > NAMED else ""
        notice(
            f"{len(skipped):,} file(s) or folder(s) are not read as training data: "
            f"{[str(path) for path in skipped[:NAMED]]}{more}. To read one, pass its own path too"
        )
    found = _without_empty(found)
    listed = set(found)
    return [path for path in found if not (path.suffix == ".idx" and path.with_suffix(".bin") in listed)]


def _without_empty(found: list[Path]) -> list[Path]:
    """Skip empty text files, unless there are no others. An empty token file is damaged, so its reader refuses it."""
    empty = dict.fromkeys(path for path in found if _is_empty_text(path))
    if not empty or len(empty) == len(set(found)):
        return found
    notice(f"{len(empty):,} file(s) are empty, and are skipped: {[str(path) for path in empty][:NAMED]}")
    return [path for path in found if path not in empty]


def _is_empty_text(path: Path) -> bool:
    if path.suffix.lower() in TOKENS + COMPRESSED or not path.is_file():
        return False
    return path.stat().st_size <= LARGEST_BLANK and BLANK.fullmatch(path.read_bytes()) is not None


def _once_each(found: list[Path], skipped: list[Path], reading: Reading) -> list[Path]:
    """Keep one path to a file that links make reachable twice: the one with no link, or else the first."""
    if len(found) == 1:
        return found
    top = Path(os.path.commonpath(found))
    kept: dict[Path, Path] = {}
    for path in found:
        real = path.resolve()
        if real not in kept or top.resolve() / path.relative_to(top) == real:
            kept[real] = path
    unique = set(kept.values())
    if len(unique) < len(found):
        reading.traits.add("linked files")
        skipped += [path for path in found if path not in unique]
    return [path for path in found if path in unique]


def _expand(path: Path, skipped: list[Path], parents: tuple[Path, ...]) -> list[Path]:
    """List the shards at or below `path`, and append what is left out to `skipped`."""
    if not path.exists():
        if binary.beside(path, ".idx").exists():  # Megatron names a pair by its prefix
            return [binary.beside(path, ".idx")]
        raise FileNotFoundError(f"{path} does not exist; check the path")
    if not path.is_dir() or (path / "state.json").exists():
        return [path]
    if path.resolve() in parents:  # a link to a folder above
        skipped.append(path)
        return []
    if (path / "config.json").exists() and any(path.glob("*model*")):
        raise ValueError(f"{path} is a model checkpoint, not tokens; pass the training data")
    entries = sorted((entry for entry in path.iterdir() if not LITTER.fullmatch(entry.name)), key=_natural_order)
    kept = _training_data(entries)
    if not kept:
        rest = f", and holds only {[entry.name for entry in entries[:NAMED]]}; pass those by name" if entries else ""
        raise ValueError(f"{path} is empty of data files{rest or '; check the path'}")
    used = set(kept)
    for shard in filter(binary.is_datatrove, kept):
        used |= {binary.beside(shard, suffix) for suffix in binary.DATATROVE_SIDE_FILES}
    skipped += [entry for entry in entries if entry not in used]
    return [shard for entry in kept for shard in _expand(entry, skipped, (*parents, path.resolve()))]


def _training_data(entries: list[Path]) -> list[Path]:
    """Choose among a folder's entries. Token files win over text, and `train` wins over `val` and `test`."""
    kept = [entry for entry in entries if not NOT_A_SHARD.search(entry.name)]
    if any(entry.suffix in TOKENS for entry in kept):
        kept = [entry for entry in kept if entry.suffix in TOKENS or entry.is_dir()]
    training = {entry for entry in kept if "train" in entry.name.lower()}
    return [entry for entry in kept if not training or entry in training or not HELD_OUT.search(entry.name)]


def _natural_order(path: Path) -> list[int | str]:
    """Sort numbers by value, so that shard 2 comes before shard 10."""
    return [int(part) if part.isdecimal() else part for part in re.split(r"(\d+)", path.name)]
