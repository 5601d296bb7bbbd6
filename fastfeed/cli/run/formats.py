"""The stored forms of run.json and checkpoint.pt. docs/formats.md describes both."""

import json
import reprlib
import zipfile
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any, get_type_hints

import torch

from fastfeed import migrations
from fastfeed.cli.train.settings import History, Settings

PARTS = ("model", "optimizer", "scaler", "feed")
LEAST = {
    "batch_size": 1,
    "seq_len": 1,
    "steps": 1,
    "epochs": 1,
    "accumulate": 1,
    "lr": 0,
    "eval_every": 1,
    "patience": 0,
    "held_out_count": 1,
    "most_held_out": 1,
    "lora": 1,
}


class DamagedError(ValueError):
    """Says what is wrong with a file. The caller knows the cure."""


@dataclass(frozen=True)
class Checkpoint:
    history: History
    states: dict[str, Any]  # the state_dict of each of PARTS
    data_checksum: int | None  # version 1 has none


def write_settings(path: Path, settings: Settings) -> None:
    text = json.dumps({"version": migrations.RUN_SETTINGS, "settings": asdict(settings)}, indent=2)
    path.write_text(text, encoding="utf-8")


def read_settings(path: Path) -> Settings:
    return read_run(path)[0]


def read_run(path: Path) -> tuple[Settings, frozenset[str]]:
    """Returns the settings, and the traits of data that the release which began the run misread."""
    try:
        saved = json.loads(path.read_text(encoding="utf-8-sig"))
    except (ValueError, RecursionError) as error:
        raise DamagedError(str(error)) from error
    version = _version(saved, path, migrations.RUN_SETTINGS)
    try:
        values, misread = migrations.run_settings(version, saved["settings"])
    except (KeyError, TypeError, ValueError) as error:
        raise DamagedError(f"its settings are incomplete: {error}") from error
    _check_settings(values)
    return Settings(**values), misread


def write_checkpoint(path: Path, checkpoint: Checkpoint) -> None:
    header = {
        "version": migrations.RUN_CHECKPOINT,
        "history": asdict(checkpoint.history),
        "data_checksum": checkpoint.data_checksum,
    }
    with path.open("wb") as file:
        torch.save(header | checkpoint.states, file)


def check_checkpoint(path: Path) -> None:
    """torch.save gives each record of its zip file a CRC, which torch.load does not check."""
    with path.open("rb") as file:
        try:
            failed = zipfile.ZipFile(file).testzip()
        except Exception as error:  # which one depends on the bytes that were hit
            raise DamagedError("it is not a whole zip file") from error
    if failed is not None:
        raise DamagedError(f"its record {failed} fails its checksum")


def read_checkpoint(path: Path) -> Checkpoint:
    with path.open("rb") as file:
        try:
            saved = torch.load(file, map_location="cpu", weights_only=True)
        except Exception as error:
            raise DamagedError("torch cannot load it") from error
    _version(saved, path, migrations.RUN_CHECKPOINT)
    saved = migrations.run_checkpoint(saved)
    try:
        checksum = saved["data_checksum"]
        return Checkpoint(History(**saved["history"]), {name: saved[name] for name in PARTS}, checksum)
    except (KeyError, TypeError) as error:
        raise DamagedError(f"it lacks a part: {error}") from error


def _version(saved: Any, path: Path, newest: int) -> int:
    version = saved.get("version") if isinstance(saved, dict) else None
    if type(version) is not int or version < 1:
        raise DamagedError("it states no format version")
    if version > newest:
        raise ValueError(f"{path} has format version {version}, and this is {newest}; upgrade fastfeed")
    return version


def _check_settings(values: dict[str, Any]) -> None:
    names = {field.name for field in fields(Settings)}
    for fault, faulty in (("unknown", values.keys() - names), ("missing", names - values.keys())):
        if faulty:
            raise DamagedError(
                f"{fault} settings {reprlib.repr(sorted(faulty))}; if a newer fastfeed wrote it, upgrade"
            )
    for name, kind in get_type_hints(Settings).items():
        value = values[name]
        if not (_is_a(kind, value) and _is_in_range(name, value)):
            raise DamagedError(f"its {name!r} is {reprlib.repr(value)}")


def _is_a(kind: Any, value: Any) -> bool:
    if kind == list[str]:
        return isinstance(value, list) and all(isinstance(item, str) for item in value)
    if isinstance(value, bool):  # which Python counts as an int
        return kind in (bool, bool | None)
    return isinstance(value, int | float if kind is float else kind)


def _is_in_range(name: str, value: Any) -> bool:
    if value is None or name not in LEAST:
        return True
    too_large = isinstance(value, int) and value >= 2**63
    return not (too_large or value < LEAST[name])
