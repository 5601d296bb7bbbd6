"""Reads and writes run.json, checkpoint.pt and base.json. docs/formats.md describes them."""

import json
import reprlib
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import pydantic
import torch
from safetensors import safe_open
from transformers.utils import cached_file

from fastfeed.cli.settings import History, Settings
from fastfeed.migrations import runs

SETTINGS = "run.json"
CHECKPOINT = "checkpoint.pt"
SHARDED_TENSORS = "checkpoint.shards"  # a folder
BASE = "base.json"  # adapters are saved without their base model, so this holds its checksum
BASE_VERSION = 1
PARTS = ("model", "optimizer", "scaler", "feed")


class DamagedError(ValueError):
    """Says what is wrong with a stored file. The caller adds the cure."""


@dataclass(frozen=True)
class Checkpoint:
    history: History
    states: dict[str, Any]  # the state_dict of each of PARTS
    data_checksum: int | None  # None if the run recorded none
    shards_checksum: int | None = None  # None unless the tensors are in SHARDED_TENSORS


def write_json(path: Path, version: int, **content: Any) -> None:
    path.write_text(json.dumps({"version": version, **content}, indent=2), encoding="utf-8")


def read_json(path: Path, newest: int) -> dict[str, Any]:
    """Reads what `write_json` wrote, in any version up to `newest`."""
    try:
        saved = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise DamagedError(f"{path.name} is no JSON: {error}") from error
    return _versioned(saved, path, newest)


def _versioned(saved: Any, path: Path, newest: int) -> dict[str, Any]:
    version = saved.get("version") if isinstance(saved, dict) else None
    if type(version) is not int or version < 1:
        raise DamagedError(f"{path.name} states no format version")
    if version > newest:
        raise ValueError(f"{path} has format version {version}, and this is {newest}; upgrade fastfeed")
    return saved


def validated(kind: Any, value: Any, name: str) -> Any:
    """Returns `value` if it is exactly of the type `kind`. `name` is what an error calls it."""
    try:
        return pydantic.TypeAdapter(kind).validate_python(value, strict=True)
    except pydantic.ValidationError as error:
        fault = error.errors()[0]
        place = ".".join(map(str, [name, *fault["loc"]]))
        raise DamagedError(f"{place} is {reprlib.repr(fault['input'])}: {fault['msg']}") from error


def write_settings(folder: Path, settings: Settings) -> None:
    write_json(folder / SETTINGS, runs.RUN_SETTINGS, settings=asdict(settings))


def read_settings(folder: Path) -> tuple[Settings, frozenset[str]]:
    """Returns a run's settings, and the traits of data that were misread when it began."""
    saved = read_json(folder / SETTINGS, runs.RUN_SETTINGS)
    try:
        values, misread = runs.run_settings(saved["version"], saved["settings"])
    except (KeyError, TypeError, ValueError) as error:
        raise DamagedError(f"its settings are incomplete: {error}") from error
    if odd := values.keys() ^ asdict(Settings()).keys():
        raise DamagedError(f"the settings {reprlib.repr(sorted(odd))} are missing or unknown")
    return validated(Settings, Settings(**values), "settings"), misread


def write_checkpoint(folder: Path, checkpoint: Checkpoint) -> None:
    header = {
        "version": runs.RUN_CHECKPOINT,
        "history": asdict(checkpoint.history),
        "data_checksum": checkpoint.data_checksum,
        "shards_checksum": checkpoint.shards_checksum,
    }
    with (folder / CHECKPOINT).open("wb") as file:
        torch.save(header | checkpoint.states, file)


def verify_checkpoint(folder: Path) -> None:
    """Checks the CRC that torch.save gives each record of its zip file, since torch.load does not."""
    with (folder / CHECKPOINT).open("rb") as file:
        try:
            failed = zipfile.ZipFile(file).testzip()
        except Exception as error:  # its type depends on which bytes are damaged
            raise DamagedError("it is not a whole zip file") from error
    if failed is not None:
        raise DamagedError(f"its record {failed} fails its checksum")


def read_checkpoint(folder: Path) -> Checkpoint:
    with (folder / CHECKPOINT).open("rb") as file:
        try:
            saved = torch.load(file, map_location="cpu", weights_only=True)
        except Exception as error:
            raise DamagedError("torch cannot load it") from error
    saved = runs.run_checkpoint(_versioned(saved, folder / CHECKPOINT, runs.RUN_CHECKPOINT))
    try:
        states = {name: saved[name] for name in PARTS}
        return Checkpoint(History(**saved["history"]), states, saved["data_checksum"], saved["shards_checksum"])
    except (KeyError, TypeError) as error:
        raise DamagedError(f"it lacks a part: {error}") from error


def write_base_checksum(folder: Path, checksum: int) -> None:
    write_json(folder / BASE, BASE_VERSION, checksum=checksum)


def read_base_checksum(folder: Path) -> int | None:
    if not (folder / BASE).exists():
        return None
    return validated(int, read_json(folder / BASE, BASE_VERSION).get("checksum"), f"the checksum in {BASE}")


def base_checksum(name: str) -> int | None:
    """Hashes the middle row of each of a model's tensors, however they are stored. None if it finds no weights."""
    rows = {}
    for path in _weight_files(name):
        for key, tensor, shape in _tensors_in(path):
            if shape:
                middle = shape[0] // 2
                rows[key] = zlib.crc32(tensor[middle : middle + 1].detach().float().numpy().tobytes())
    return zlib.crc32(json.dumps(rows, sort_keys=True).encode()) if rows else None


def _weight_files(name: str) -> set[Path]:
    """Returns the files that `from_pretrained` reads a model's weights from."""
    if (folder := local_folder(name)) is None:
        return set()
    for whole in ("model.safetensors", "pytorch_model.bin"):
        if (folder / whole).exists():
            return {folder / whole}
        if (index := folder / f"{whole}.index.json").exists():
            return {folder / shard for shard in json.loads(index.read_bytes())["weight_map"].values()}
    return set()


def _tensors_in(path: Path) -> Iterator[tuple[str, Any, Sequence[int]]]:
    """Yields each tensor's name, something that reads only the slice that it is asked for, and its shape."""
    if path.suffix == ".bin":
        tensors = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
        yield from ((key, tensor, tensor.shape) for key, tensor in tensors.items())
        return
    with safe_open(path, "pt") as file:
        for key in file.keys():  # noqa: SIM118, since it is no dict
            yield key, file.get_slice(key), file.get_slice(key).get_shape()


def local_folder(name: str) -> Path | None:
    """Returns the folder that holds a model's files, if they are on this machine."""
    try:
        config = cached_file(name, "config.json", local_files_only=True)
    except (OSError, ValueError):
        return None
    return Path(config).parent if config else None
