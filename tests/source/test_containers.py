"""The same data gives the same batches, whatever holds it. The oracle is plain Python."""

import copy
import json
import pickle
import tempfile
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fastfeed import FastFeed, by_length
from tests.support import writers
from tests.support.oracles import IGNORE, numbered, plain, shuffled

PAD = 0
EOS = 9


def saved(path, write):
    write(path)
    return path


def tables(columns, folder):
    """`columns` maps names to lists of rows."""
    datasets = pytest.importorskip("datasets")
    records = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    backwards = datasets.Dataset.from_list(records[::-1] + records[:1])
    lines = "".join(json.dumps(record) + "\n" for record in records)
    return {
        "dict": columns,
        "dict of tensors": {name: list(map(torch.tensor, rows)) for name, rows in columns.items()},
        "records": records,
        "Dataset": datasets.Dataset.from_dict(columns),
        "selected Dataset": backwards.select(range(len(records) - 1, -1, -1)),
        "Parquet": saved(folder / "a.parquet", lambda path: pyarrow.parquet.write_table(pyarrow.table(columns), path)),
        "JSON Lines": saved(folder / "a.jsonl", lambda path: path.write_text(lines)),
        ".pt table": saved(folder / "b.pt", lambda path: torch.save(columns, path)),
    }


def containers(rows, folder):
    found = tables({"input_ids": rows}, folder) | {
        "lists": rows,
        "arrays": [np.array(row, np.int32) for row in rows],
        "Megatron": writers.megatron(folder / "c", rows),
        ".pt list": writers.pt(folder / "d", rows),
    }
    if len(set(map(len, rows))) == 1:
        npy = saved(folder / "e.npy", lambda path: np.save(path, np.array(rows)))
        found |= {"tensor": torch.tensor(rows), "array": np.array(rows, np.uint16), ".npy": npy}
        found |= {"dict of a tensor": {"input_ids": torch.tensor(rows)}, "memory map": np.load(npy, mmap_mode="r")}
    return found


def expected_batch(documents, width, pad, prompts=None):
    order = [shuffled(position, len(documents), 0, 0) for position in range(len(documents))]
    labels = [
        [IGNORE] * (prompts[at] if prompts else 0) + documents[at][prompts[at] if prompts else 0 :] for at in order
    ]
    return {
        "input_ids": [documents[at] + [pad] * (width - len(documents[at])) for at in order],
        "labels": [row + [IGNORE] * (width - len(row)) for row in labels],
        "shift_labels": [row[1:] + [IGNORE] * (width - len(row) + 1) for row in labels],
    }


DOCUMENTS = st.lists(
    st.lists(st.integers(1, 8), min_size=1, max_size=5).map(lambda ids: [*ids, EOS]), min_size=1, max_size=5
)
PADDINGS = {  # what pads the rows, and how the feed is told
    "none": (None, {"pad_id": PAD}),
    "pad_id": (PAD, {"pad_id": PAD}),
    "end-of-text as pad_id": (EOS, {"pad_id": EOS, "eos_id": EOS}),
    "only eos_id": (EOS, {"eos_id": EOS}),
}


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("padding", PADDINGS)
@settings(max_examples=8)
@given(documents=DOCUMENTS, left=st.booleans())
def test_every_container_gives_the_same_batches(padding, documents, left):
    pad, options = PADDINGS[padding]
    fill = [[] if pad is None else [pad] * (8 - len(document)) for document in documents]
    rows = [extra + document if left else document + extra for document, extra in zip(documents, fill, strict=True)]
    expected = expected_batch(documents, max(map(len, rows)), pad or PAD)
    packed = plain(FastFeed(documents, 2, seq_len=9, pack=True, **options))
    with tempfile.TemporaryDirectory() as folder:
        for name, data in containers(rows, Path(folder)).items():
            assert plain(FastFeed(data, 5, **options)) == [expected], name
            assert plain(FastFeed(data, 2, seq_len=9, pack=True, **options)) == packed, name


@settings(max_examples=8)
@given(documents=DOCUMENTS)
def test_every_table_gives_the_same_loss_masks_and_the_same_columns(documents):
    prompts = [len(document) // 2 for document in documents]
    labels = [[IGNORE] * prompt + document[prompt:] for document, prompt in zip(documents, prompts, strict=True)]
    expected = expected_batch(documents, max(map(len, documents)), PAD, prompts)
    classes = {"input_ids": documents, "label": list(range(len(documents)))}
    with tempfile.TemporaryDirectory() as folder:
        for name, data in tables({"input_ids": documents, "labels": labels}, Path(folder)).items():
            assert plain(FastFeed(data, 5)) == [expected], name
        for name, data in tables(classes, Path(folder)).items():
            [batch] = plain(FastFeed(data, 5))
            assert batch["input_ids"] == expected["input_ids"], name
            assert batch["labels"] == [shuffled(at, len(documents), 0, 0) for at in range(len(documents))], name


def test_a_shuffled_dataset_of_many_arrow_chunks_is_read_as_its_rows(monkeypatch, tokenizer):
    datasets = pytest.importorskip("datasets")
    monkeypatch.setattr("fastfeed.source.slices.CHUNK", 16)  # so that slices end inside rows
    columns = {"ids": [list(range(n, n + n % 7)) for n in range(12)], "x": np.random.rand(12, 3, 2).tolist()}
    part = datasets.Dataset.from_dict(columns | {"flag": [[True, False]] * 12, "text": list("abcdefghijkl")})
    for table in datasets.concatenate_datasets([part] * 5).train_test_split(0.3, seed=0).values():
        numbers = table.remove_columns("text")
        assert plain(FastFeed(numbers, 4)) == plain(FastFeed(numbers.to_dict(), 4))
        text = table.select_columns("text")
        assert plain(FastFeed(text, 4, tokenizer=tokenizer)) == plain(FastFeed(text["text"], 4, tokenizer=tokenizer))
    with_a_hole = datasets.Dataset.from_dict({"input_ids": [[1, 2], None, [3]]}).select([2, 0])
    assert plain(FastFeed(with_a_hole, 2)) == plain(FastFeed([[3], [1, 2]], 2))


@pytest.mark.parametrize("kind", [list, np.array, torch.tensor])
def test_rows_of_a_column_are_read_across_chunks(kind, monkeypatch):
    monkeypatch.setattr("fastfeed.source.slices.CHUNK", 8)
    rows = [[n + k / 2 for k in range(n * 5 % 21)] for n in range(1, 12)]
    [batch] = FastFeed({"x": list(map(kind, rows))}, 11, shuffle=False)
    assert batch["x"].tolist() == [row + [0] * (20 - len(row)) for row in rows]


@pytest.mark.parametrize("shape", [(), (2,), (2, 2)])
@pytest.mark.parametrize("first", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("second", [torch.float16, torch.bfloat16, torch.float32])
def test_a_list_of_float_tensors_is_served_as_torch_stacks_it(shape, first, second):
    rows = [torch.full(shape, 1.001, dtype=dtype) for dtype in (first, second)]
    [batch] = FastFeed({"x": rows}, 2, shuffle=False, device="cpu")
    torch.testing.assert_close(batch["x"], torch.stack(rows), rtol=0, atol=0)


def test_rows_far_longer_than_a_chunk_are_stripped(monkeypatch):
    monkeypatch.setattr("fastfeed.source.slices.CHUNK", 8)
    rows = torch.tensor([[*range(1, 28), 0, 0, 0], [*range(1, 11), *[0] * 20]]).T.contiguous().T
    assert plain(FastFeed(rows, 2, pad_id=0)) == [expected_batch([list(range(1, 28)), list(range(1, 11))], 30, 0)]


CLONES = pytest.mark.parametrize(
    "clone", [copy.deepcopy, lambda feed: pickle.loads(pickle.dumps(feed))], ids=["copy", "pickle"]
)


@CLONES
@pytest.mark.parametrize("residency", ["device", "host"])
@pytest.mark.parametrize("kind", ["shards", "text", "padded table", "prepared", "columns"])
def test_a_copy_or_a_pickle_goes_on_from_the_same_place(hardware, tokenizer, tmp_path, clone, residency, kind):
    documents = (numbered(6) + 1).tolist()
    table = {"input_ids": [[*row, 0] for row in documents], "loss_mask": [[0, 1, 1, 1, 0]] * 6}
    if kind == "padded table":
        pytest.importorskip("datasets").Dataset.from_dict(table).save_to_disk(tmp_path / "table")
    data, options = {
        "shards": lambda: ([writers.npy(tmp_path / "a", documents), writers.megatron(tmp_path / "b", documents)], {}),
        "text": lambda: ({"prompt": list("abcde"), "answer": list("vwxyz")}, {"tokenizer": tokenizer, "pack": True}),
        "padded table": lambda: (tmp_path / "table", {"pad_id": 0}),
        "prepared": lambda: (writers.prepared(tmp_path / "c", table), {}),
        "columns": lambda: (by_length([row[: 1 + row[0] % 3] for row in documents]), {}),
    }[kind]()
    feed = FastFeed(data, 2, device=hardware, residency=residency, **options)
    next(iter(feed))
    other = clone(feed)
    assert other.state_dict() == feed.state_dict() and plain(other) == plain(feed)


@CLONES
def test_a_copy_of_a_feed_on_a_card_has_a_stream_of_its_own(gpu, clone):
    feed = FastFeed(numbered(6), 2, device=gpu)
    other = clone(feed)
    assert plain(other) == plain(feed) and other._supply.prefetch._stream is not feed._supply.prefetch._stream
    assert next(iter(other))["labels"].device == gpu
