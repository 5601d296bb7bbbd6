import contextlib
import gzip
import itertools
import json
import pickle
import struct
import tracemalloc

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fastfeed import FastFeed, notices
from tests.support import writers
from tests.support.documents import served
from tests.support.oracles import column, numbered, tiny_gpt2

EOS = 50256
DOCUMENTS = [[464, 3290, 318, EOS], [40_000, EOS], [1212, 11, 257, 13, EOS]]


@pytest.mark.parametrize("write", writers.ALL)
def test_every_format_gives_its_documents_alone_as_shards_and_as_a_folder(tmp_path, write):
    parts = {10: DOCUMENTS[::-1], 2: DOCUMENTS}
    paths = [write(tmp_path / f"shard{number}", documents) for number, documents in parts.items()]
    assert served(str(paths[1]), eos_id=EOS) == DOCUMENTS
    assert served(paths, eos_id=EOS) == DOCUMENTS[::-1] + DOCUMENTS
    assert served(tmp_path, eos_id=EOS) == DOCUMENTS + DOCUMENTS[::-1]  # 2 comes before 10


@pytest.mark.parametrize("write", writers.SINGLE_FILES)
@pytest.mark.parametrize("name", ["data", "data.bin", "data.safetensors"])
def test_a_format_is_told_by_its_content(tmp_path, write, name):
    path = write(tmp_path / "file", DOCUMENTS).rename(tmp_path / name)
    options = {"token_dtype": "uint16"} if (write, name) == (writers.nanogpt, "data.safetensors") else {}
    assert served(path, eos_id=EOS, **options) == DOCUMENTS


def test_shards_of_different_formats_mix(tmp_path):
    paths = [write(tmp_path / write.__name__, DOCUMENTS) for write in writers.ALL]
    assert served(paths, eos_id=EOS) == DOCUMENTS * len(paths)


def test_a_document_may_cross_two_shards_of_a_stream(tmp_path):
    paths = [writers.llmc(tmp_path / "a", [[5, 6]]), writers.npy(tmp_path / "b", [[7, EOS, 8]])]
    assert served(paths, eos_id=EOS) == [[5, 6, 7, EOS], [8]]


def test_megatron_opens_by_index_or_prefix(tmp_path):
    writers.megatron(tmp_path / "corpus", DOCUMENTS)
    assert served(tmp_path / "corpus.idx") == served(tmp_path / "corpus") == DOCUMENTS


def test_datatroves_loss_file_is_a_mask(tmp_path):
    path = writers.datatrove(tmp_path / "a", DOCUMENTS, 2)
    (writers.flat(DOCUMENTS, "i4") != EOS).tofile(f"{path}.loss")
    assert served(path) == [document[:-1] for document in DOCUMENTS]


def test_rows_and_masks_come_from_tensor_files(tmp_path):
    rows = numbered(3) + 1
    table = {"input_ids": rows, "attention_mask": rows < 6, "labels": rows.masked_fill(rows < 2, -100)}
    torch.save(table, tmp_path / "a.pt")
    safetensors.torch.save_file(table, tmp_path / "a.safetensors")
    np.save(tmp_path / "a.npy", np.asfortranarray(rows.numpy()))
    assert served(tmp_path / "a.pt") == served(tmp_path / "a.safetensors") == [[2, 3, 4], [2, 3, 4, 5], [3, 4, 5]]
    assert served([tmp_path / "a.npy"] * 2) == rows.tolist() * 2


def test_a_dataset_is_read_as_selected():
    datasets = pytest.importorskip("datasets")
    table = datasets.Dataset.from_dict({"input_ids": DOCUMENTS, "text": list("abc")})
    with pytest.warns(UserWarning, match="leave out.*text"):
        assert served(table.select([2, 0, 1]).filter(lambda row: row["text"] != "a")) == DOCUMENTS[:0:-1]
    assert served(table["input_ids"]) == served(table.with_format("torch", ["input_ids"])) == DOCUMENTS
    with pytest.raises(TypeError, match="choose one of its splits"):
        FastFeed(datasets.DatasetDict(train=table), 2)


def test_a_folder_keeps_validation_data_out_of_training(tmp_path):
    writers.nanogpt(tmp_path / "train", DOCUMENTS), writers.nanogpt(tmp_path / "val", [[9000, EOS]])
    for name in ("input.txt", "meta.pkl", "config.yaml", "README.md", ".DS_Store"):
        (tmp_path / name).write_text("other")
    with pytest.warns(UserWarning, match="val.bin"):
        assert served(tmp_path, eos_id=EOS) == DOCUMENTS


@pytest.mark.parametrize("dtype", ["<u4", "<i8"])
def test_a_width_in_doubt_is_asked_for(tmp_path, dtype):
    path = writers.nanogpt(tmp_path / "a", DOCUMENTS, dtype)
    with pytest.raises(ValueError, match=f"in doubt.*token_dtype='{np.dtype(dtype).name}'"):
        served(path, eos_id=EOS)
    for stated in (dtype, np.dtype(dtype).type, getattr(torch, np.dtype(dtype).name)):
        assert served(path, eos_id=EOS, token_dtype=stated) == DOCUMENTS


@pytest.mark.parametrize(("dtype", "low", "high"), [("<u4", 0, 128_256), ("<u2", 0, 65), ("<u2", 32, 127)])
def test_a_width_beyond_doubt_needs_no_help(tmp_path, dtype, low, high):
    ids = np.random.default_rng(0).integers(low, high, 1001)
    ids.astype(dtype).tofile(tmp_path / "olmo.npy")
    assert column(FastFeed(tmp_path / "olmo.npy", 1, seq_len=1000)) == [ids[:-1].tolist()]


def test_ids_that_look_like_floats_are_read_once_their_width_is_stated(tmp_path):
    path = writers.nanogpt(tmp_path / "a", [range(16_000, 16_100)])
    with pytest.raises(ValueError, match="token_dtype='uint16'"):
        FastFeed(path, 1, seq_len=99)
    assert column(FastFeed(path, 1, seq_len=99, token_dtype="uint16")) == [list(range(16_000, 16_099))]


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("write", writers.ALL)
@pytest.mark.parametrize("keep", [0, 9, -3])
def test_a_truncated_file_is_refused_and_left_as_it_is(tmp_path, write, keep):
    write(tmp_path / "a", DOCUMENTS)
    for path, whole in snapshot(tmp_path).items():
        if path.suffix in (".metadata", ".json"):
            continue
        path.write_bytes(whole[: keep if len(whole) % 8 or keep >= 0 or path.suffix != ".arrow" else -40])
        before = snapshot(tmp_path)
        with pytest.raises(ValueError, match=r"empty|truncated|damaged|not valid JSON"):
            served(tmp_path, eos_id=EOS)
        assert snapshot(tmp_path) == before
        path.write_bytes(whole)


def _claims(path, at, value):
    data = bytearray(path.read_bytes())
    data[at : at + len(value)] = value
    path.write_bytes(data)
    return path


def _saved(path, value, save=torch.save):
    save(value, path)
    return path


def _bytes(path, data):
    path.write_bytes(data)
    return path


class Runs:
    def __reduce__(self):
        return pytest.fail, ("the file ran code",)


BAD = {
    "llm.c count": (lambda p: _claims(writers.llmc(p, DOCUMENTS), 8, struct.pack("<i", 2**31 - 1)), "claims"),
    "llm.c version": (lambda p: writers.llmc(p, DOCUMENTS, version=9), "version 9"),
    "llm.c model": (lambda p: writers.llmc(p, DOCUMENTS, magic=20240326), "checkpoint"),
    "Megatron count": (lambda p: _claims(writers.megatron(p, DOCUMENTS).with_suffix(".idx"), 24, b"\x7f"), "claims"),
    "Megatron fraction": (lambda p: writers.megatron_floats(p, [[1, 2.5]]), "2.5 at document 0, position 1"),
    "safetensors header": (lambda p: _claims(writers.safe(p, DOCUMENTS), 0, struct.pack("<Q", 2**60)), "damaged"),
    "negative, no header": (lambda p: writers.nanogpt(p, [[*range(900, 999), -1]], "<i4"), "in doubt.*int32"),
    "fields": (lambda p: _bytes(p, b'{"input_ids": [1]}\n{"input_ids": [1], "labels": [1]}'), "row 0 of column"),
    "negative": (lambda p: writers.npy(p, [[1, -2]]), "negative"),
    "vocabulary": (lambda p: writers.nanogpt(p, [[1000, 60_000]]), "outside the vocabulary"),
    "state dict": (lambda p: _saved(p, tiny_gpt2().state_dict()), "checkpoint"),
    "training state": (lambda p: _saved(p, {"model": {}, "step": 3}), "checkpoint"),
    "model folder": (lambda p: tiny_gpt2().save_pretrained(p) or p, "checkpoint"),
    "model file": (lambda p: tiny_gpt2().save_pretrained(p) or p / "model.safetensors", "checkpoint"),
    "code": (lambda p: _saved(p, Runs()), "could run code"),
    "pickle": (lambda p: _bytes(p, pickle.dumps([1, 2, 3])), "could run code"),
    "gzip": (lambda p: _bytes(p, gzip.compress(b"text")), "decompress"),
    "text": (lambda p: _bytes(p.with_suffix(".bin"), b"plain words"), "tokenizer"),
    "missing": (lambda p: p, "does not exist"),
    "empty folder": (lambda p: p.mkdir() or p, "empty"),
    "floats, no header": (lambda p: writers.nanogpt(p, DOCUMENTS, "<f4"), "float32 values"),
    "doubles, no header": (lambda p: writers.nanogpt(p, [np.random.default_rng(0).normal(size=99)], "<f8"), "float64"),
    "two arrays": (lambda p: _bytes(p, writers.npy(p, DOCUMENTS).read_bytes() * 2), "bytes after the array"),
    "long .loss": (
        lambda p: _bytes(p.with_suffix(".ds.loss"), b"\1" * 12) and writers.datatrove(p, DOCUMENTS),
        "12 bytes",
    ),
    "null": (lambda p: writers.parquet(p, [[1, None]]), "missing values"),
}


@pytest.mark.parametrize("name", BAD)
def test_bad_files_are_named_with_their_cause(tmp_path, name):
    make, message = BAD[name]
    with pytest.raises((ValueError, OSError), match=message):
        served(make(tmp_path / "a"), eos_id=EOS, vocab_size=50257)


@pytest.mark.slow
@pytest.mark.parametrize("write", writers.ALL)
def test_a_damaged_file_is_served_or_refused_and_never_allocates_much(tmp_path, write):
    served(write(tmp_path / "a", DOCUMENTS), eos_id=EOS)  # so that imports are not counted
    files = sorted(snapshot(tmp_path).items())

    @settings(max_examples=60)
    @given(
        st.sampled_from(files),
        st.lists(st.tuples(st.integers(0, 2000), st.binary(min_size=1, max_size=8)), max_size=3),
        st.integers(0, 2),
    )
    def damage(file, edits, reach):
        path, whole = file
        for at, value in edits:
            _claims(path, at % (40, len(whole), len(whole))[reach], value)
        tracemalloc.start()
        try:
            with contextlib.suppress(ValueError, TypeError, OSError), notices.collected():
                for batch in itertools.islice(FastFeed(tmp_path, 2, seq_len=8, eos_id=EOS, device="cpu"), 3):
                    assert batch["input_ids"].min() >= 0
            assert tracemalloc.get_traced_memory()[1] < 64e6
        finally:
            tracemalloc.stop()
            path.write_bytes(whole)

    damage()


def test_a_version_1_prepared_file_still_opens(tmp_path):
    header = {
        "__metadata__": {"format": "fastfeed", "version": "1", "seq_len": "3", "tokenizer": "t", "tokenizer_hash": "0"},
        "offsets": {"dtype": "I64", "shape": [3], "data_offsets": [0, 24]},
        "tokens": {"dtype": "U16", "shape": [5], "data_offsets": [24, 34]},
        "loss_mask": {"dtype": "U8", "shape": [1], "data_offsets": [34, 35]},
    }

    def file():
        text = json.dumps(header).encode()
        body = struct.pack("<3q5HB", 0, 3, 5, 7, 8, 9, 65535, 1, 0b11110)
        return _bytes(tmp_path / "a.safetensors", struct.pack("<Q", len(text)) + text + body)

    assert served(file()) == [[8, 9], [65535, 1]]
    header["__metadata__"]["version"] = "3"
    with pytest.raises(ValueError, match="upgrade"):
        served(file())
