"""Feeds that a release pickled, under the module paths that it had."""

import pickle

import pytest

from tests.released import pickles
from tests.support.releases import RELEASES

PINNED = [
    pytest.param(release, *entry, id=f"{release.name}-{name}")
    for release in RELEASES[1:]  # the first did not offer to pickle feeds
    for name, entry in pickles.pinned(release).items()
]


@pytest.mark.filterwarnings("ignore:.*(by_length has no effect|are split at seq_len)")
@pytest.mark.parametrize(("release", "pickled", "batches"), PINNED)
def test_a_released_feed_serves_the_released_batches_also_when_it_is_pickled_again(release, pickled, batches):
    feed = pickles.loads(pickled, release)
    again = pickle.loads(pickle.dumps(feed))
    assert pickles.batches(feed) == pickles.batches(again) == batches


def test_no_released_run_checkpoint_or_prepared_file_names_a_module():
    """So modules may move without regard to them. torch does not compress its archives."""
    patterns = "run*/*", "trainer*/*/*", "prepared.safetensors"
    stored = [path for release in RELEASES for pattern in patterns for path in release.glob(pattern)]
    assert stored and [path for path in stored if b"fastfeed." in path.read_bytes()] == []
