"""Copies and pickles of feeds. tests/released/test_pickles.py opens those of earlier releases."""

import copy
import pickle

import numpy as np
import pytest

from fastfeed import FastFeed, StreamFeed, mix
from tests.support import writers
from tests.support.oracles import numbered, plain

ROWS = numbered(6)


class Preset(FastFeed):
    def __init__(self):
        super().__init__(ROWS, 2, device="cpu")
        self.note = ["mine", self]


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda feed: pickle.loads(pickle.dumps(feed))])
def test_a_subclass_keeps_its_class_and_its_own_attributes(clone):
    other = clone(feed := Preset())
    assert type(other) is Preset and other.note == ["mine", other] and plain(other) == plain(feed)


def test_a_shallow_copy_shares_the_data_and_has_its_own_position():
    feed = FastFeed(ROWS, 2, device="cpu")
    other = copy.copy(feed)
    next(iter(other))
    assert other._supply is feed._supply
    assert (feed.state_dict()["position"], other.state_dict()["position"]) == (0, 2)


def test_a_pickle_names_a_file_and_notices_only_when_it_reads_that_the_file_has_changed(tmp_path):
    ids = np.arange(100_000, dtype=np.uint16)
    np.save(path := tmp_path / "ids.npy", ids)
    masked = writers.prepared(tmp_path / "masked", {"input_ids": [[1, 2, 3]] * 2, "loss_mask": [[0, 1, 1]] * 2})
    feed = FastFeed(mix([path, masked], [1, 1]), 2, seq_len=5000, device="cpu", residency="host")
    pickled = pickle.dumps(feed)
    assert len(pickled) < 5000 and plain(pickle.loads(pickled)) == plain(feed)
    np.save(path, np.append(ids, ids))
    with pytest.raises(OSError, match=r"ids\.npy was rewritten"):
        list(pickle.loads(pickled))
    path.unlink()
    assert pickle.loads(pickled).state_dict()["position"] == 0


@pytest.mark.parametrize("feed", [FastFeed, StreamFeed])
def test_a_pickle_from_a_later_release_is_refused(monkeypatch, feed):
    with monkeypatch.context() as later:
        later.setattr("fastfeed.migrations.pickles.FEED_RECORD", 99)
        pickled = pickle.dumps(feed(ROWS.tolist(), 2, seq_len=4, device="cpu"))
    with pytest.raises(ValueError, match=r"version 99.*upgrade fastfeed"):
        pickle.loads(pickled)
