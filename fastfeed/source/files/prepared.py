"""Write and read the safetensors file of `fastfeed prepare`. docs/formats.md describes the format."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
import safetensors

from fastfeed import atomic
from fastfeed.source.files.binary import checked_offsets
from fastfeed.source.slices import Bits, chunks, offsets_of
from fastfeed.source.table import Column
from fastfeed.source.tokens import Numbering, Tokens

FORMAT = "fastfeed"
VERSION = "2"  # version 1 lacks NUMBERING, and is still written where that is not needed
NUMBERING = ("numbers", "units")


class Prompting(NamedTuple):
    """How prepared chats prompt the model, so that a run on them can prompt it in the same way."""

    system: str | None
    reasoning: bool | None
    template: str | dict[str, str] | None  # the tokenizer's `chat_template`


def write(path: Path, tokens: Tokens, largest_id: int, prompting: Prompting | None = None) -> None:
    """Stream the tokens to `path`. safetensors' own writer would need every tensor in memory."""
    dtype = np.dtype("<u2" if largest_id < 1 << 16 else "<u4")
    indices = {"offsets": tokens.boundaries()}
    if prompting and tokens.numbering:  # so that the parts of a long conversation are held out together
        indices |= {name: getattr(tokens.numbering, name) for name in NUMBERING}
    tensors = [(name, "I64", len(values), 8) for name, values in indices.items()]
    tensors.append(("tokens", f"U{8 * dtype.itemsize}", len(tokens.ids), dtype.itemsize))
    if tokens.loss_mask is not None:
        tensors.append(("loss_mask", "U8", -(-len(tokens.ids) // 8), 1))
    metadata = {
        "format": FORMAT,
        "version": VERSION if "numbers" in indices else "1",
        "seq_len": str(tokens.row_length()),
    }
    if tokens.tokenizer:
        metadata |= {"tokenizer": tokens.tokenizer["name"], "tokenizer_hash": tokens.tokenizer["hash"]}
    if prompting:
        metadata |= {"reasoning": json.dumps(prompting.reasoning), "chat_template": json.dumps(prompting.template)}
        metadata |= {} if prompting.system is None else {"system": prompting.system}
    edges = offsets_of([count * size for _, _, count, size in tensors]).tolist()
    entries = {
        name: {"dtype": kind, "shape": [count], "data_offsets": edges[at : at + 2]}
        for at, (name, kind, count, _) in enumerate(tensors)
    }
    header = json.dumps({"__metadata__": metadata, **entries}).encode()
    header += b" " * (-len(header) % 8)
    with atomic.replacing(path) as partial, partial.open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.writelines(values.astype("<i8", copy=False).data for values in indices.values())
        for _, ids in chunks(tokens.ids):
            file.write(ids.astype(dtype).data)
        for _, learnt in chunks(tokens.loss_mask) if tokens.loss_mask is not None else ():
            file.write(np.packbits(learnt != 0, bitorder="little").data)


def read(tensors: Mapping[str, Column], metadata: Mapping[str, str]) -> Tokens:
    if metadata.get("version") not in ("1", VERSION):
        raise ValueError(f"it has format version {metadata.get('version')}, and not {VERSION}; upgrade fastfeed")
    numbering = [tensors[name].values[:] for name in NUMBERING if name in tensors]
    known = tensors.keys() - {"loss_mask"} == {"offsets", "tokens", *(NUMBERING if numbering else ())}
    known = known and (not numbering or len(numbering[0]) == len(tensors["offsets"].values) - 1)
    has_floats = any(tensor.dtype.is_floating_point for tensor in tensors.values())
    if not known or has_floats or not metadata.get("seq_len", "").isdigit():
        raise ValueError("its header is not one that `fastfeed prepare` writes; it is damaged")
    ids = tensors["tokens"].values
    if "loss_mask" in tensors and len(tensors["loss_mask"].values) != -(-len(ids) // 8):
        raise ValueError("its loss mask has another length than its tokens; it is damaged")
    tokenizer = {"name": metadata.get("tokenizer", ""), "hash": metadata.get("tokenizer_hash", "")}
    return Tokens(
        ids,
        offsets=checked_offsets(tensors["offsets"].values[:], len(ids), "document offsets"),
        loss_mask=Bits(tensors["loss_mask"].values, len(ids)) if "loss_mask" in tensors else None,
        seq_len=int(metadata["seq_len"]),
        on_disk=True,
        tokenizer=tokenizer if tokenizer["hash"] else None,
        numbering=Numbering(numbering[0], numbering[1]) if numbering else None,
    )


def prompting_of(path: Path) -> Prompting | None:
    """Return how the chats in a prepared file prompt the model, or None for any other file."""
    if not path.is_file():  # a pipe can be opened only once
        return None
    try:
        with safetensors.safe_open(path, "numpy") as file:  # it may have any name
            metadata = file.metadata() or {}
    except safetensors.SafetensorError:
        return None
    if metadata.get("format") != FORMAT or "reasoning" not in metadata:
        return None
    reasoning, template = (json.loads(metadata.get(name, "null")) for name in ("reasoning", "chat_template"))
    return Prompting(metadata.get("system"), reasoning, template)
