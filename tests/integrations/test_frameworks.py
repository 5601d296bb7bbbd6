"""A FastFeed under Trainer, accelerate and Lightning, in one process."""

import functools
from types import SimpleNamespace

import pytest

from fastfeed import FastFeed
from fastfeed.notices import notice
from tests.support import framework_runs
from tests.support.lightning_runs import LIGHTNINGS_ADVICE, cpu_trainer, recording_module
from tests.support.oracles import no_waits, numbered

pytestmark = [pytest.mark.model, LIGHTNINGS_ADVICE]


@pytest.mark.slow
@pytest.mark.parametrize("check", framework_runs.CHECKS)
def test_it_reshuffles_and_resumes_with_exactly_the_uninterrupted_batches(check, tmp_path):
    pytest.importorskip(framework_runs.CHECKS[check])
    check(str(tmp_path))


def test_the_adapter_adds_no_synchronization(gpu):
    adapter = pytest.importorskip("fastfeed.integrations.accelerate")
    batches = adapter.loader(FastFeed(numbered(9), 2, device=gpu))
    with no_waits():
        assert len(list(batches)) == 5


@pytest.mark.slow
@pytest.mark.filterwarnings("error:.*shuffl")
def test_lightning_overfits_and_predicts_in_the_order_of_the_data():
    package = pytest.importorskip("lightning.pytorch")
    feed = FastFeed(numbered(9), 2, device="cpu")
    cpu_trainer(package, max_epochs=2, overfit_batches=1).fit(module := recording_module(package), feed)
    cpu_trainer(package).predict(module, feed)
    assert module.seen == [0, 1, 0, 1, *range(9)]


@pytest.mark.parametrize(
    ("names", "stated", "count"),
    [(("dp", "tp"), {}, 1), (("dp", "tp"), {"rank": 0, "world_size": 2}, 0), (("dp",), {}, 0)],
)
def test_a_lightning_mesh_that_may_split_a_batch_is_warned_of_once(names, stated, count, monkeypatch, recwarn):
    package = pytest.importorskip("lightning.pytorch")
    monkeypatch.setattr("fastfeed.launcher.rank_and_world_size", lambda: (0, 2))
    monkeypatch.setattr("fastfeed.feed.ranks._notice_once", functools.cache(notice))
    trainer = cpu_trainer(package, max_epochs=1)
    trainer.strategy.device_mesh = SimpleNamespace(mesh_dim_names=names)
    trainer.fit(module := recording_module(package), FastFeed(numbered(4), 1, shuffle=False, device="cpu", **stated))
    assert module.seen == [0, 2]
    assert sum("rank and world_size" in str(warning.message) for warning in recwarn) == count
