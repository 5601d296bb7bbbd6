"""Files of tensors: .npy, .npz, .pt and safetensors. None of them can run code."""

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

from fastfeed.source.files.formats import prepared
from fastfeed.source.files.formats.stored import Stored
from fastfeed.source.memory.arrays import of_integers
from fastfeed.source.options import ReadOptions
from fastfeed.source.tables.columns import Column, torch_dtype
from fastfeed.source.values.flat import Tokens

SAFETENSORS_KINDS = {"U": "u", "I": "i", "F": "f"}
CHECKPOINT_KEYS = ("model", "state_dict", "model_state_dict", "optimizer", "optimizer_state_dict", "param_groups")


@contextlib.contextmanager
def parsing(kind: str) -> Iterator[None]:
    """A damaged file can make another library's parser raise anything."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    except Exception as error:
        reason = next(iter(str(error).strip().splitlines()), type(error).__name__)[:120]
        if "Weights only" in str(error):
            reason = "it holds more than tensors, and unpickling that could run code"
        raise ValueError(f"it cannot be read as {kind} ({reason}); it is truncated, damaged or not data") from error


def npy(path: Path, options: ReadOptions) -> Any:
    with parsing("a .npy file of numbers"):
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
    with parsing("a .pt or .npz file"), zipfile.ZipFile(path) as archive:
        names = archive.namelist()
    if path.suffix.lower() == ".zip" and not any(name.endswith((".pkl", ".npy")) for name in names):
        raise ValueError(
            "it is a zip archive. If it holds a WhatsApp or Telegram export, read it with chats(); else unpack it"
        )
    if not all(name.endswith(".npy") for name in names):
        return pt(path, mmap=True)
    with parsing("an .npz file"), np.load(path, allow_pickle=False) as arrays:
        named = dict(arrays)
    return _unwrapped(named)


def pt(path: Path, mmap: bool = False) -> Any:
    by_name = mmap and path.suffix != ".safetensors"  # torch would go by that name
    with parsing("a .pt file"):
        file = path if by_name else io.BytesIO(path.read_bytes())  # from a real file, it allocates what lengths claim
        loaded = torch.load(file, map_location="cpu", weights_only=True, mmap=by_name)
    if isinstance(loaded, str) or (isinstance(loaded, list) and loaded and isinstance(loaded[0], str)):
        raise ValueError("it holds text, not tokens; pass the strings with a tokenizer")
    return _unwrapped(loaded) if isinstance(loaded, Mapping) else loaded


def safe(path: Path) -> Any:
    with parsing("safetensors"), safetensors.safe_open(path, "np") as file:  # checks the header against the file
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
    """A file's only tensor is the tokens, whatever its name."""
    _refuse_checkpoint(named)
    return next(iter(named.values())) if len(named) == 1 and not isinstance(next(iter(named.values())), str) else named


def _refuse_checkpoint(named: Mapping[Any, Any]) -> None:
    for name in map(str, named):
        if name in CHECKPOINT_KEYS or name.endswith((".weight", ".bias")) or set(named) <= {"weight", "bias"}:
            raise ValueError(f"it is a model checkpoint (it holds {name!r}), not tokens; pass the training data")
