import random

import numpy as np
import pytest
import torch

from fastfeed import FastFeed
from fastfeed.feed import residency
from tests.support.oracles import IGNORE, column, numbered, numbers, plain, shuffled


@pytest.mark.parametrize("width", [1, 7, 16, 1100])
@pytest.mark.parametrize("top", [65_536, 128_001, 2**32])
def test_rows_are_served_with_unshifted_labels_and_next_tokens(device, backend, width, top):
    rows = torch.randint(0, top, (7, width))
    rows[0, 0] = top - 1
    feed = FastFeed(rows, 3, device=device, backend=backend)
    batches, expected = list(feed), [rows[shuffled(p, 7, 0, 0)].tolist() for p in range(7)]
    assert len(feed) == 3 and [len(batch["labels"]) for batch in batches] == [3, 3, 1]
    assert column(batches) == column(batches, "labels") == expected
    assert column(batches, "shift_labels") == [[*row[1:], IGNORE] for row in expected]
    assert feed.nbytes == rows.numel() * (2 if top == 65_536 else 4)
    for batch in batches:
        assert isinstance(batch, dict) and list(batch) == ["input_ids", "labels", "shift_labels"]
        assert all(t.dtype == torch.int64 and t.is_contiguous() and t.device == device for t in batch.values())


@pytest.mark.parametrize(("size", "windows"), [(17, 1), (32, 1), (33, 2), (100, 6)])
def test_a_stream_is_cut_into_windows_with_targets_one_further(device, backend, size, windows):
    feed = FastFeed(torch.arange(size), 9, seq_len=16, shuffle=False, output="pair", device=device, backend=backend)
    [(inputs, targets)] = feed
    assert inputs.tolist() == torch.arange(16 * windows).view(-1, 16).tolist()
    assert targets.tolist() == (inputs + 1).tolist()


def test_a_stream_defaults_to_1024_tokens_a_sample():
    assert next(iter(FastFeed(torch.arange(3000), 2)))["input_ids"].shape == (2, 1024)


def test_every_container_gives_the_same_batches(tmp_path, monkeypatch):
    monkeypatch.setattr("fastfeed.source.slices.CHUNK", 8)  # so that chunks end inside rows
    rows = torch.randint(0, 120, (9, 5))
    np.save(tmp_path / "rows.npy", rows.numpy().astype(">u2"))
    strided = rows.repeat_interleave(2, 1)[:, ::2]
    forms = [rows.tolist(), list(rows), list(rows.numpy()), np.load(tmp_path / "rows.npy", mmap_mode="r"), strided]
    forms += [rows.to(dtype) for dtype in (torch.int8, torch.uint8, torch.uint16, torch.int32, torch.uint64)]
    forms += [np.asfortranarray(rows.numpy()), rows.numpy()[::-1].copy()[::-1]]
    for form in forms:
        assert column(FastFeed(form, 4, shuffle=False)) == rows.tolist()
    assert column(FastFeed(list(range(11)), 4, seq_len=5, shuffle=False)) == [[0, 1, 2, 3, 4], [5, 6, 7, 8, 9]]


def test_a_wide_id_late_in_the_data_is_kept(monkeypatch):
    monkeypatch.setattr("fastfeed.source.slices.CHUNK", 8)
    rows = numbered(10)
    rows[9, 3] = 128_000
    assert column(FastFeed(rows, 4, shuffle=False)) == rows.tolist()


def test_tokens_may_already_be_on_the_device(device):
    assert numbers(FastFeed(numbered(5).to(device), 2, shuffle=False, device=device)) == list(range(5))


def test_drop_last_drops_the_short_batch():
    feed = FastFeed(numbered(10), 4, drop_last=True)
    assert len(feed) == 2 and len(set(numbers(feed))) == 8


def test_a_batch_is_the_callers(device, backend):
    rows = numbered(400)
    feed = FastFeed(rows, 2, shuffle=False, device=device, backend=backend)
    batches = list(feed)
    edited = batches[1].pop("labels").fill_(-1)
    assert edited._version == 1 and {t._version for batch in batches for t in batch.values()} == {0}
    assert column(batches) == rows.tolist() == numbered(400).tolist()
    rows.zero_()
    assert column(feed, "labels") == numbered(400).tolist()


def test_batches_after_one_drawn_in_inference_mode_can_be_trained_on(backend):
    with torch.inference_mode():
        batches = iter(FastFeed(numbered(8), 2, backend=backend))
        next(batches)
    assert not next(batches)["input_ids"].is_inference()


def test_the_default_device_changes_nothing(backend):
    expected = plain(FastFeed(numbered(9).tolist(), 2, device="cpu"))
    rows = numbered(9).tolist()
    with torch.device("meta"):
        assert plain(FastFeed(rows, 2, device="cpu", backend=backend)) == expected


def test_global_random_state_is_neither_read_nor_changed():
    def states():
        return torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()

    before, first = states(), numbers(FastFeed(numbered(50), 8))
    assert states() == before
    torch.manual_seed(5)
    assert numbers(FastFeed(numbered(50), 8)) == first


def test_the_meta_device_serves_shapes():
    assert [batch["labels"].shape for batch in FastFeed(numbered(300), 200, device="meta")] == [(200, 4), (100, 4)]


def test_dataloader_arguments_are_accepted():
    rows = numbered(4)
    feed = FastFeed(rows, 2, num_workers=4, pin_memory=True, persistent_workers=True, prefetch_factor=2, sampler=None)
    assert plain(feed) == plain(FastFeed(rows, 2)) and not isinstance(feed, torch.utils.data.DataLoader)


@pytest.mark.parametrize(
    ("tokens", "options", "message"),
    [
        (numbered(4), {"vocab_size": 6}, r"token 6 at row 3, column 3 is outside the vocabulary \(size 6\)"),
        ([[1, 2], [3, -100]], {}, "token -100 at document 1, position 1 is negative"),
        (np.array([1, 2, 2**40]), {"seq_len": 1}, "at position 2 does not fit in 32 bits"),
        (torch.tensor([[1.0, 2.5]]), {}, "2.5 at row 0, column 1"),
        ([[1, 2], [3, 4.5]], {}, "document 1 holds 4.5"),
        ([[1, 2**70]], {}, f"holds {2**70}"),
        (numbered(4), {"device": "xla"}, "not available"),
        ([[1, 2], 3], {}, "document 1 is 3"),
        ([[[1, 2]], [[3, 4]]], {}, "not a flat sequence"),
        (torch.ones(2, 2, dtype=torch.bool), {}, "dtype bool"),
        (torch.zeros(2, 2, 2).long(), {}, r"shape \(2, 2, 2\)"),
        (torch.zeros(0, 4).long(), {}, "empty"),
        (torch.zeros(2, 4, device="meta").long(), {}, "meta"),
        ([], {}, "empty"),
        ([[], []], {}, "no token"),
        (None, {}, "NoneType"),
        (torch.arange(10), {}, "10 tokens.*lower seq_len"),
        (numbered(1), {"drop_last": True}, "no batch"),
        (numbered(4), {"batch_size": 0}, "batch_size=0"),
        (numbered(4), {"batch_size": 2.0}, "not an integer"),
        (numbered(4), {"seq_len": 2**40}, "too large"),
        (numbered(4), {"output": "list"}, "'dict' or 'pair'"),
        (numbered(4), {"backend": "cuda"}, "unknown"),
        (numbered(4), {"backend": "numba", "device": "meta"}, "runs on the CPU"),
        (numbered(4), {"device": "gpu"}, "not a device"),
        (numbered(4), {"device": "cuda:99"}, "CUDA devices"),
        (numbered(4), {"batchsize": 2}, "unexpected keyword"),
    ],
)
def test_bad_input_is_refused_at_construction(tokens, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        FastFeed(tokens, **{"batch_size": 2} | options)


def test_data_that_does_not_fit_gives_the_bytes_needed_and_free(monkeypatch):
    monkeypatch.setattr(residency, "free_bytes", lambda device: 1000)
    with pytest.raises(ValueError, match=r"needs 8,000 bytes on cpu and 1,000 are free"):
        FastFeed(numbered(1000), 2, device="cpu")
