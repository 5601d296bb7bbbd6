import gc
import itertools
import os
import re
import sys
import threading
from pathlib import Path

import numpy as np
import pyarrow
import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st

from fastfeed import FastFeed, as_columns
from fastfeed.feed import residency
from fastfeed.source import disk, slices
from fastfeed.source.files.binary import Stored
from tests.support import writers
from tests.support.documents import distinct, message_lengths
from tests.support.oracles import no_waits, numbered, plain


def workers():
    return [thread for thread in threading.enumerate() if thread.name.startswith("fastfeed")]


@pytest.fixture
def path(tmp_path):
    np.save(tmp_path / "rows.npy", numbered(5000).numpy())
    return tmp_path / "rows.npy"


@pytest.mark.parametrize("kind", ["ram", "map", "stream", "documents", "packs"])
def test_batches_equal_the_resident_feeds(device, tmp_path, kind):
    documents = distinct(message_lengths(25))
    trove = writers.datatrove(tmp_path / "a", [[70_000 + token for token in document] for document in documents])
    (writers.flat(documents, "i4") % 3 > 0).tofile(f"{trove}.loss")
    stream = writers.npy(tmp_path / "b", documents)
    data = {"ram": documents, "map": np.load(stream, mmap_mode="r"), "stream": [stream, stream]}.get(kind, trove)
    options = {"seq_len": 16, "pack": kind == "packs", "rank": 6, "world_size": 7, "batch_size": 2, "overflow": "split"}
    host, resident = FastFeed(data, device=device, residency="host", **options), FastFeed(data, device="cpu", **options)
    for _ in range(2):
        batches = list(host)
        assert plain(batches) == plain(resident) and batches[0]["labels"].device == device
    assert host.state_dict() == resident.state_dict()


def test_staging_never_synchronizes(gpu, path):
    feed = FastFeed(path, 64, device=gpu, residency="host")
    with no_waits():
        total = sum(batch["input_ids"][:, 0].sum() for batch in feed)
    assert total == 4999 * 2500 and feed.nbytes == 0


def test_auto_keeps_what_would_crowd_out_the_model_on_the_host_and_says_so_once(device, path, monkeypatch, recwarn):
    assert "host" not in repr(FastFeed(path, 500, device=device))
    monkeypatch.setattr(residency, "free_bytes", lambda device: 60_000)
    feed = FastFeed(path, 500, device=device)
    assert len(list(feed)) == len(list(feed)) == 10 and "from the host" in repr(feed)
    assert ["crowd out" in str(warning.message) for warning in recwarn].count(True) == 1


@pytest.mark.parametrize("position", [640, 700, 703, 704])  # the ends of a row, and its inside
def test_a_bad_id_is_refused_with_its_place_before_it_is_served(tmp_path, position):
    ids = np.ones(100_000, np.uint16)
    ids[position] = 60_000  # between two probes
    np.save(tmp_path / "a.npy", ids)
    feed = FastFeed(tmp_path / "a.npy", 4, seq_len=64, vocab_size=50257, residency="host")
    with pytest.raises(ValueError, match=f"token 60000 at position {position} "):
        for batch in feed:
            assert batch["input_ids"].max() == 1


def test_a_read_error_reaches_the_caller_and_ends_the_thread(device, path):
    batches = iter(FastFeed(path, 2, device=device, residency="host"))
    next(batches)
    os.truncate(path, 1000)
    with pytest.raises(OSError, match="truncated or replaced"):
        list(batches)
    assert not workers()


@pytest.mark.parametrize("change", ["rewritten", "cut"])
@pytest.mark.parametrize("kind", ["file", "map", "Arrow", "mapped column", "safetensors columns"])
def test_a_file_that_changes_in_mid_pass_is_an_error_and_not_other_ids(path, monkeypatch, kind, change):
    monkeypatch.setattr("fastfeed.feed.prefetch._in_background", lambda make, blocks: (make(b) for b in blocks))
    if kind == "Arrow":
        table = pyarrow.table({"input_ids": numbered(5000).tolist()})
        with pyarrow.ipc.new_file(path, table.schema) as file:
            file.write(table)
    if kind == "safetensors columns":
        safetensors.torch.save_file({"x": numbered(5000), "y": numbered(5000)}, path)
    os.utime(path, (0, 0))  # or a coarse clock could give both writes one time
    mapped = np.load(path, mmap_mode="r") if "map" in kind else path
    batches = iter(FastFeed({"x": mapped} if kind == "mapped column" else mapped, 2, residency="host"))
    next(batches)
    with path.open("rb+") as file:
        file.seek(1000)
        file.write(bytes(1000)) if change == "rewritten" else file.truncate()
    with pytest.raises(OSError, match="rewritten, truncated or replaced"):
        list(batches)


def test_a_mapped_column_that_is_served_in_another_dtype_keeps_its_values(path):
    np.save(path, np.array([3, -1, 0, 70_000], np.int32))
    table = {"input_ids": numbered(4), "label": np.load(path, mmap_mode="r")}
    (batch,) = FastFeed(as_columns(table), 4, residency="host", shuffle=False, device="cpu")
    assert batch["labels"].tolist() == [3, -1, 0, 70_000] and batch["labels"].dtype == torch.int64


def test_a_map_outlives_a_file_that_is_replaced_or_deleted(path):
    feed = FastFeed(np.load(path, mmap_mode="r"), 5000, residency="host", shuffle=False)
    np.save(path.with_name("new.npy"), np.zeros(3))
    for change in (lambda: path.with_name("new.npy").replace(path), path.unlink):
        change()
        assert next(iter(feed))["input_ids"].tolist() == numbered(5000).tolist()


def test_no_thread_outlives_its_pass(path):
    feed = FastFeed(path, 2, residency="host")
    batches = iter(feed)
    assert not workers()
    next(batches)
    assert len(workers()) == 1
    del batches, feed
    gc.collect()
    assert not workers()


def test_blocks_are_read_off_the_training_thread(path, monkeypatch):
    feed, threads, read = FastFeed(path, 64, residency="host"), set(), disk._read_whole
    monkeypatch.setattr(disk, "_read_whole", lambda *a: threads.add(threading.current_thread()) or read(*a))
    assert torch.cat([batch["labels"] for batch in feed]).shape == (5000, 4)
    assert threads and threading.current_thread() not in threads


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs sparse files and /proc")
def test_a_20_gb_file_feeds_in_under_200_mb(tmp_path):
    with (tmp_path / "big.bin").open("wb") as file:
        file.write(np.arange(1000, 3000, dtype="<u2").tobytes())
        file.truncate(20 * 10**9)

    def private():
        return int(re.search(r"RssAnon:\s+(\d+)", Path("/proc/self/status").read_text())[1]) << 10

    before = private()
    feed = FastFeed(tmp_path / "big.bin", 16, seq_len=1024, device="cpu", residency="host")
    assert len(feed) == 610_352 and max(private() for _ in itertools.islice(feed, 500)) - before < 200e6


@pytest.mark.parametrize("has_pread", [True, False])
@given(spans=st.lists(st.tuples(st.integers(0, 39), st.integers(1, 30)), min_size=1, max_size=9))
def test_pieces_are_read_across_shards_and_across_what_a_split_left_out(tmp_path, monkeypatch, has_pread, spans):
    values = np.arange(90, dtype=">u2")
    values.tofile(tmp_path / "a.bin")
    shards = [
        Stored(tmp_path / "a.bin", ">u2", count, 2 * start) for start, count in ((0, 7), (7, 0), (7, 43), (50, 40))
    ]
    kept = slices.selected(slices.joined(shards), np.array([2, 30, 45]), np.array([25, 40, 90]))
    expected = np.r_[2:25, 30:40, 45:90]
    if not has_pread:
        monkeypatch.delattr(os, "pread", raising=False)
    actual = slices.read_many(kept, *map(np.array, zip(*spans, strict=True)))
    assert actual.tolist() == [value for start, count in spans for value in expected[start : start + count]]


def test_a_read_that_fails_is_an_error_though_the_file_looks_the_same(path, monkeypatch):
    feed = FastFeed(path, 2, residency="host", device="cpu")
    unreadable = lambda name, *_, **__: open(os.open(name, os.O_WRONLY), "rb")  # noqa: E731, SIM115
    monkeypatch.setattr("fastfeed.source.files.binary.open", unreadable, raising=False)
    with pytest.raises(OSError, match="Bad file descriptor"):
        next(iter(feed))
