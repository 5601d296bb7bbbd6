"""Write documents in each token format. Each writer returns the path to open."""

import json
import struct

import numpy as np
import pytest
import safetensors.torch
import torch


def flat(documents, dtype):
    return np.array([token for document in documents for token in document], dtype)


def nanogpt(path, documents, dtype="<u2"):
    flat(documents, dtype).tofile(path := path.with_suffix(".bin"))
    return path


def llmc(path, documents, magic=20240520, version=1, dtype="<u2"):
    ids = flat(documents, dtype)
    (path := path.with_suffix(".bin")).write_bytes(struct.pack("<3i1012x", magic, version, len(ids)) + ids.tobytes())
    return path


def llmc_wide(path, documents):
    return llmc(path, documents, 20240801, 7, "<u4")


def megatron(path, documents, code=8, dtype="<u2"):
    """Each document is two sequences."""
    lengths = np.array([size for document in documents for size in (1, len(document) - 1)], "<i4")
    pointers = (np.cumsum(lengths, dtype="<i8") - lengths) * np.dtype(dtype).itemsize
    header = struct.pack("<9sQBQQ", b"MMIDIDX", 1, code, len(lengths), len(documents) + 1)
    boundaries = np.arange(0, len(lengths) + 1, 2, dtype="<i8")
    path.with_suffix(".idx").write_bytes(header + lengths.tobytes() + pointers.tobytes() + boundaries.tobytes())
    return nanogpt(path, documents, dtype)


def megatron_floats(path, documents):
    return megatron(path, documents, 7, "<f4")


def datatrove(path, documents, width=4):
    flat(documents, f"<u{width}").tofile(path := path.with_suffix(".ds"))
    np.cumsum([len(document) for document in documents], dtype="<u8").tofile(f"{path}.index")
    path.with_suffix(".ds.metadata").write_text(f"gpt2|{width}\n")
    return path


def npy(path, documents):
    np.save(path, flat(documents, "<i4"))
    return path.with_suffix(".npy")


def npz(path, documents):
    np.savez_compressed(path, flat(documents, "<i4"))
    return path.with_suffix(".npz")


def pt(path, documents):
    torch.save([torch.tensor(document) for document in documents], path := path.with_suffix(".pt"))
    return path


def pt_legacy(path, documents):
    torch.save({"input_ids": documents}, path := path.with_suffix(".pt"), _use_new_zipfile_serialization=False)
    return path


def safe(path, documents):
    safetensors.torch.save_file({"ids": torch.tensor(flat(documents, "<i8"))}, path := path.with_suffix(".safetensors"))
    return path


def parquet(path, documents):
    import pyarrow.parquet

    pyarrow.parquet.write_table(pyarrow.table({"input_ids": documents}), path := path.with_suffix(".parquet"), 2)
    return path


def saved_dataset(path, documents):
    datasets = pytest.importorskip("datasets")
    datasets.Dataset.from_dict({"input_ids": documents}).save_to_disk(path, num_shards=2)
    return path


def jsonl(path, documents):
    (path := path.with_suffix(".jsonl")).write_text("".join(json.dumps({"input_ids": d}) + "\n" for d in documents))
    return path


def prepared(path, documents):
    from fastfeed.source import ReadOptions, read
    from fastfeed.source.files.prepared import write

    write(path := path.with_suffix(".safetensors"), read(documents, ReadOptions()), 65535)
    return path


SINGLE_FILES = [nanogpt, llmc, llmc_wide, npy, npz, pt, pt_legacy, safe, parquet, jsonl, prepared]
ALL = [*SINGLE_FILES, megatron, megatron_floats, datatrove, saved_dataset]
