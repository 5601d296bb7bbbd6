"""Feeds that a release pickled, under the module paths that it had."""

import collections
import gc
import io
import pickle

import pytest

from fastfeed.backends import operands
from tests.released import cases, pickles
from tests.support.oracles import no_warnings
from tests.support.releases import RELEASES

pytestmark = pytest.mark.filterwarnings("ignore:this feed was pickled by a release")

PINNED = [
    pytest.param(release, *entry, id=f"{release.name}-{name}")
    for release in RELEASES[1:]  # the first did not offer to pickle feeds
    for name, entry in pickles.pinned(release).items()
]


class Names(pickle.Unpickler):
    """Lists what a pickle names of fastfeed's."""

    def __init__(self, pickled):
        super().__init__(io.BytesIO(pickled))
        self.names = []

    def find_class(self, module, name):
        self.names += [name] * module.startswith("fastfeed")
        return super().find_class(module, name)


@pytest.mark.parametrize(("release", "pickled", "batches"), PINNED)
def test_a_released_feed_serves_the_released_batches_also_when_it_is_pickled_again(release, pickled, batches):
    feed = pickles.loads(pickled, release)
    again = Names(pickle.dumps(feed))
    assert pickles.batches(again.load()) == pickles.batches(feed) == batches
    assert again.names == [type(feed).__name__] and vars(feed) == {}


def test_a_released_pickle_uses_no_class_of_today_and_leaves_them_all_in_place(monkeypatch):
    monkeypatch.setattr(operands, "Outputs", changed := collections.namedtuple("Outputs", "other"), raising=False)
    pickled, batches = pickles.pinned(RELEASES[1])["feed: packs"]
    assert pickles.batches(pickles.loads(pickled, RELEASES[1])) == batches
    with pytest.raises(pickle.UnpicklingError, match="truncated"):
        pickles.loads(pickled[:-50], RELEASES[1])
    gc.collect()
    assert operands.Outputs is changed


def test_no_released_run_checkpoint_or_prepared_file_names_a_module():
    """So modules may move without regard to them. torch does not compress its archives."""
    patterns = "run*/*", "trainer*/*/*", "prepared.safetensors"
    stored = [path for release in RELEASES for pattern in patterns for path in release.glob(pattern)]
    assert stored and [path for path in stored if b"fastfeed." in path.read_bytes()] == []


def test_chats_from_before_masks_were_checked_say_so_and_give_their_place_to_a_new_feed():
    def opened(release):
        return pickles.loads(pickles.pinned(release)["feed: chats"][0], release)

    with pytest.warns(UserWarning, match="masks were wrong for some chats"):
        state = opened(RELEASES[1]).state_dict()
    new = cases.feeds(RELEASES[1])["chats"](device="cpu")
    with no_warnings():
        opened(RELEASES[2])
        new.load_state_dict(state)
    assert new.state_dict()["position"] == state["position"] > 0
