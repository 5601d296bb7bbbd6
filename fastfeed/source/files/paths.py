"""Tell paths from text, and find the shards that a path stands for."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fastfeed.atomic import PARTIAL
from fastfeed.notices import notice
from fastfeed.source.files.formats import binary
from fastfeed.source.options import Reading, ReadOptions

HEADERLESS = (".bin", ".ds", ".npy")  # OLMo's .npy files have no header
WITH_A_HEADER = (".pt", ".pth", ".npz", ".parquet", ".safetensors", ".arrow", ".idx")
TOKENS = HEADERLESS + WITH_A_HEADER
TEXT = (".txt", ".md", ".csv", ".tsv", ".json", ".jsonl", ".ndjson")
COMPRESSED = (".gz", ".zst", ".zstd", ".bz2", ".xz")

NO_SHARD = re.compile(r"^[._]|^(readme|licen[sc]e)\b|\.(index|loss|metadata|pkl|py|lock|log)$", re.IGNORECASE)
HELD_OUT = re.compile(r"(?<![a-z])(val|valid|validation|dev|test)(?![a-z])", re.IGNORECASE)
MAYBE_HELD_OUT = re.compile(r"(?<![a-z])(eval|evaluation|held_?out|holdout)(?![a-z])", re.IGNORECASE)
LITTER = re.compile(rf"\.DS_Store|\.git\w*|__pycache__|dataset_dict\.json|{re.escape(PARTIAL)}.*")  # never data
SIDE_FILES = (".index", ".loss", ".metadata")  # datatrove's, which are read with the shard that they are named for
LOOKED_AT = 64  # strings, to tell paths from text
LONGEST_NAME = 255  # bytes, of a file or a folder
TINY = 64  # bytes, up to which a file is opened to see whether it is blank
BLANK = re.compile(rb"(\xef\xbb\xbf|\xff\xfe|\xfe\xff)?\s*")  # a byte-order mark and white space
NAMED = 30  # files in one warning

AS_TEXT = "If it is text, pass it as a column: {'text': [...]}"


def are_paths(data: Any) -> bool:
    """With a tokenizer, strings may be text. Those that look like paths are not, so that a typo is an error."""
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
    """The files to read, in order. What a folder holds beside them is named in one warning."""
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
            raise FileNotFoundError(f"{error}. {AS_TEXT}") from None
        found += _once_each(expanded, skipped, reading)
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
    """An empty text file among others holds nothing to lose. An empty token file is damaged, and is refused later."""
    empty = dict.fromkeys(path for path in found if _is_empty_text(path))
    if not empty or len(empty) == len(set(found)):
        return found
    notice(f"{len(empty):,} file(s) are empty, and are skipped: {[str(path) for path in empty][:NAMED]}")
    return [path for path in found if path not in empty]


def _is_empty_text(path: Path) -> bool:
    is_tiny = path.suffix.lower() not in TOKENS + COMPRESSED and path.is_file() and path.stat().st_size <= TINY
    return is_tiny and BLANK.fullmatch(path.read_bytes()) is not None


def _once_each(found: list[Path], skipped: list[Path], reading: Reading) -> list[Path]:
    """Where links lead to one file twice, the way with no link is kept, or else the first."""
    if len(found) == 1:
        return found
    top = Path(os.path.commonpath(found))
    kept: dict[Path, Path] = {}
    for path in found:
        real = path.resolve()
        if real not in kept or top.resolve() / path.relative_to(top) == real:
            kept[real] = path
    ways = set(kept.values())
    if len(ways) < len(found):
        reading.traits.add("linked files")
        skipped += [path for path in found if path not in ways]
    return [path for path in found if path in ways]


def _expand(path: Path, skipped: list[Path], above: tuple[Path, ...]) -> list[Path]:
    if not path.exists():
        if binary.beside(path, ".idx").exists():  # Megatron names a pair by its prefix
            return [binary.beside(path, ".idx")]
        raise FileNotFoundError(f"{path} does not exist; check the path")
    if not path.is_dir() or (path / "state.json").exists():
        return [path]
    if path.resolve() in above:  # a link back up
        skipped.append(path)
        return []
    if (path / "config.json").exists() and any(path.glob("*model*")):
        raise ValueError(f"{path} is a model checkpoint, not tokens; pass the training data")
    entries = sorted((entry for entry in path.iterdir() if not LITTER.fullmatch(entry.name)), key=_natural_order)
    kept = [entry for entry in entries if not NO_SHARD.search(entry.name)]
    if any(entry.suffix in TOKENS for entry in kept):  # the rest is their source, or notes
        kept = [entry for entry in kept if entry.suffix in TOKENS or entry.is_dir()]
    if any("train" in entry.name.lower() for entry in kept):
        others = [entry for entry in kept if "train" not in entry.name.lower()]
        held_out = {entry for entry in others if HELD_OUT.search(entry.name)}
        kept = [entry for entry in kept if entry not in held_out]
        for entry in others:
            if entry not in held_out and MAYBE_HELD_OUT.search(entry.name):
                notice(f"{entry} is read as training data; if it is held out, pass the training files alone")
    if not kept:
        rest = f", and holds only {[entry.name for entry in entries[:NAMED]]}; pass those by name" if entries else ""
        raise ValueError(f"{path} is empty of data files{rest or '; check the path'}")
    used = set(kept)
    used |= {binary.beside(entry, side) for entry in kept if binary.is_datatrove(entry) for side in SIDE_FILES}
    skipped += [entry for entry in entries if entry not in used]
    return [shard for entry in kept for shard in _expand(entry, skipped, (*above, path.resolve()))]


def _natural_order(path: Path) -> list[int | str]:
    """So that shard 2 comes before shard 10."""
    return [int(part) if part.isdecimal() else part for part in re.split(r"(\d+)", path.name)]
