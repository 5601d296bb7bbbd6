"""Read the formats that other libraries parse: .npy, .npz, .pt, safetensors, Parquet and Arrow. None can run code."""

import contextlib
import io
import json
import math
import warnings
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import torch

from fastfeed.source.disk import Stamp
from fastfeed.source.files import prepared
from fastfeed.source.files.binary import Stored
from fastfeed.source.options import Empty
from fastfeed.source.table import Column, Columns, torch_dtype
from fastfeed.source.tokens import Tokens, of_integers

SAFETENSORS_KINDS = {"U": "u", "I": "i", "F": "f"}
CHECKPOINT_KEYS = ("model", "state_dict", "model_state_dict", "optimizer", "optimizer_state_dict", "param_groups")


@contextlib.contextmanager
def _parsing(kind: str) -> Iterator[None]:
    """Turn whatever a library's parser raises for a damaged file into a ValueError that names the format."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    except Exception as error:
        reason = next(iter(str(error).strip().splitlines()), type(error).__name__)[:120]
        if "Weights only" in str(error):
            reason = "it holds more than tensors, and unpickling that could run code"
        raise ValueError(f"it cannot be read as {kind} ({reason}); it is truncated, damaged or not data") from error


def npy(path: Path) -> Any:
    with _parsing("a .npy file of numbers"):
        array = np.load(path, mmap_mode="r", allow_pickle=False)
    if extra := path.stat().st_size - array.offset - array.nbytes:
        raise ValueError(
            f"it has {extra:,} bytes after the array that its header claims; if several arrays were saved into it, "
            "save each as a file of its own, and pass their folder"
        )
    if array.ndim not in (1, 2) or not array.size or not array.flags.c_contiguous:
        return array
    ids = Stored(path, array.dtype, array.size, array.offset)
    return of_integers(Tokens(ids, array.shape[1] if array.ndim == 2 else None, on_disk=True))


def zipped(path: Path) -> Any:
    """Read an .npz or a .pt file, which are both zip archives."""
    with _parsing("a .pt or .npz file"), zipfile.ZipFile(path) as archive:
        names = archive.namelist()
    if path.suffix.lower() == ".zip" and not any(name.endswith((".pkl", ".npy")) for name in names):
        raise ValueError(
            "it is a zip archive. If it holds a WhatsApp or Telegram export, read it with chats(); else unpack it"
        )
    if not all(name.endswith(".npy") for name in names):
        return pt(path, mmap=True)
    with _parsing("an .npz file"), np.load(path, allow_pickle=False) as arrays:
        named = dict(arrays)
    return _unwrapped(named)


def pt(path: Path, mmap: bool = False) -> Any:
    by_name = mmap and path.suffix != ".safetensors"  # given that name, torch would parse it as safetensors
    with _parsing("a .pt file"):
        # From memory, a damaged length fails at once. From an open file, torch would first allocate that much.
        file = path if by_name else io.BytesIO(path.read_bytes())
        loaded = torch.load(file, map_location="cpu", weights_only=True, mmap=by_name)
    if isinstance(loaded, str) or (isinstance(loaded, list) and loaded and isinstance(loaded[0], str)):
        raise ValueError("it holds text, not tokens; pass the strings with a tokenizer")
    return _unwrapped(loaded) if isinstance(loaded, Mapping) else loaded


def safetensors_file(path: Path) -> Any:
    """Read a prepared file, one tensor of ids, or a table. The values stay on disk."""
    with _parsing("safetensors"), safetensors.safe_open(path, "np") as file:  # checks the header against the file
        metadata = file.metadata() or {}
    with path.open("rb") as raw:
        size = int.from_bytes(raw.read(8), "little")
        header = json.loads(raw.read(size))
    header.pop("__metadata__", None)
    _refuse_checkpoint(header)
    columns = {}
    for name, entry in header.items():
        kind = entry["dtype"]
        shape = entry["shape"]
        if not shape or not (kind == "BOOL" or (kind[0] in SAFETENSORS_KINDS and kind[1:].isdigit() and kind != "F4")):
            raise ValueError(f"its tensor {name!r} is {kind} {shape}, which is not served; is it a model checkpoint?")
        dtype = np.dtype("?" if kind == "BOOL" else f"<{SAFETENSORS_KINDS[kind[0]]}{int(kind[1:]) // 8}")
        values = Stored(path, dtype, math.prod(shape), 8 + size + entry["data_offsets"][0])
        columns[name] = Column(
            values, torch_dtype(dtype), shape[0], tuple(shape[1:]), on_disk=True, maps=(values.stamp,)
        )
    if metadata.get("format") == prepared.FORMAT:
        return prepared.read(columns, metadata)
    only = _unwrapped(columns)
    if not isinstance(only, Column) or len(only.shape) > 1 or not len(only.values):
        return columns
    return of_integers(only.as_tokens())


def _unwrapped(named: Mapping[Any, Any]) -> Any:
    """Return a file's only tensor, whatever its name, or else all of them by name."""
    _refuse_checkpoint(named)
    return next(iter(named.values())) if len(named) == 1 and not isinstance(next(iter(named.values())), str) else named


def _refuse_checkpoint(named: Mapping[Any, Any]) -> None:
    for name in map(str, named):
        if name in CHECKPOINT_KEYS or name.endswith((".weight", ".bias")) or set(named) <= {"weight", "bias"}:
            raise ValueError(f"it is a model checkpoint (it holds {name!r}), not tokens; pass the training data")


def parquet(path: Path) -> Columns:
    import pyarrow.parquet

    from fastfeed.source.arrow import from_table

    with _parsing("Parquet"), pyarrow.parquet.ParquetFile(path, page_checksum_verification=True) as file:
        table = file.read()
        table.validate(full=True)
    return from_table(table)


def arrow(*paths: Path) -> Columns:
    """Read an Arrow file, or the shards of one table."""
    import pyarrow

    from fastfeed.source.arrow import from_table

    shards = []
    with _parsing("Arrow"):
        for path in paths:
            mapped = pyarrow.memory_map(str(path))
            is_file = mapped.read_at(6, 0) == b"ARROW1"
            mapped.seek(0)
            shards.append((pyarrow.ipc.open_file if is_file else pyarrow.ipc.open_stream)(mapped).read_all())
        table = pyarrow.concat_tables(shards)
        table.validate(full=True)
    return from_table(table, on_disk=True, maps=tuple(map(Stamp, paths)))


def saved_dataset(folder: Path) -> Columns:
    """Read the folder that `Dataset.save_to_disk` writes, with the columns that its format selects."""
    with _parsing("a saved dataset"):
        state = json.loads((folder / "state.json").read_text(encoding="utf-8"))
        shards = [folder / Path(shard["filename"]).name for shard in state["_data_files"]]
    if not shards:
        raise Empty("the dataset is empty; there is nothing to serve")
    table = arrow(*shards)
    shown = None if state.get("_output_all_columns") else state.get("_format_columns")
    return {name: column for name, column in table.items() if not shown or name in shown}
