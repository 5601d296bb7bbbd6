"""base.json: a checksum of the model on which a run's adapters were trained, since they are saved without it."""

import json
import zlib
from pathlib import Path

from safetensors import safe_open
from transformers.utils import cached_file

from fastfeed.cli.run.formats import DamagedError

RECORD = "base.json"
VERSION = 1


def local_folder(name: str) -> Path | None:
    """Where a model's files lie, if they are on this machine."""
    try:
        config = cached_file(name, "config.json", local_files_only=True)
    except (OSError, ValueError):
        return None
    return Path(config).parent if config else None


def checksum(name: str) -> int | None:
    """Of the middle row of each stored tensor, however they are sharded. None unless they are safetensors."""
    folder = local_folder(name)
    rows = {}
    for path in _weight_files(folder) if folder else ():
        with safe_open(path, "pt") as file:
            for key in file.keys():  # noqa: SIM118, since it is no dict
                tensor = file.get_slice(key)
                if shape := tensor.get_shape():
                    middle = shape[0] // 2
                    rows[key] = zlib.crc32(tensor[middle : middle + 1].float().numpy().tobytes())
    return zlib.crc32(json.dumps(rows, sort_keys=True).encode()) if rows else None


def _weight_files(folder: Path) -> list[Path]:
    """Those that `from_pretrained` reads."""
    whole, index = folder / "model.safetensors", folder / "model.safetensors.index.json"
    if whole.exists():
        return [whole]
    shards = json.loads(index.read_bytes())["weight_map"].values() if index.exists() else ()
    return [folder / shard for shard in set(shards)]


def write_checksum(run: Path, value: int) -> None:
    (run / RECORD).write_text(json.dumps({"version": VERSION, "checksum": value}), encoding="utf-8")


def read_checksum(run: Path) -> int | None:
    """None for a run that has no record."""
    path = run / RECORD
    if not path.exists():
        return None
    try:
        saved = json.loads(path.read_bytes())
        if saved["version"] <= VERSION:
            return int(saved["checksum"])
    except (ValueError, KeyError, TypeError) as error:
        raise DamagedError(f"its {RECORD} holds no checksum") from error
    raise ValueError(f"{path} has format version {saved['version']}, and this is {VERSION}; upgrade fastfeed")
