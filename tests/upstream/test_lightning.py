"""Each test fails when Lightning moves something that fastfeed/upstream/lightning.py relies on."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from fastfeed.upstream.lightning import PACKAGES, calling_trainer, load_pending_loader_states, running_trainer
from tests.support.lightning_runs import LIGHTNINGS_ADVICE, cpu_trainer, recording_module

pytestmark = LIGHTNINGS_ADVICE


@pytest.fixture(params=PACKAGES)
def package(request):
    return pytest.importorskip(request.param)


class Batches:
    """A loader that notes what `look` returns in each pass, and the states that it is given."""

    def __init__(self, look=lambda: None):
        self.look = look
        self.found = []
        self.loaded = []

    def __len__(self):
        return 2

    def __iter__(self):
        self.found.append(self.look())
        yield from [{"input_ids": torch.zeros(1, 1, dtype=torch.int64)}] * 2

    def state_dict(self):
        return {"place": 7}

    def load_state_dict(self, state):
        self.loaded.append(state)


@pytest.mark.parametrize("entry", ["fit", "validate", "test", "predict"])
def test_a_loader_finds_the_trainer_that_draws_from_it_and_none_afterwards(package, entry):
    trainer = cpu_trainer(package, max_epochs=1)
    batches = Batches(calling_trainer)
    getattr(trainer, entry)(recording_module(package), batches)
    assert set(batches.found) == {trainer}
    assert running_trainer() is None


def test_another_thread_finds_a_trainer_that_runs_but_did_not_call_it(package):
    trainer = cpu_trainer(package, max_epochs=1)
    with ThreadPoolExecutor(1) as pool:
        batches = Batches(lambda: (pool.submit(running_trainer).result(), pool.submit(calling_trainer).result()))
        trainer.fit(recording_module(package), batches)
    assert set(batches.found) == {(trainer, None)}


@pytest.mark.parametrize("counts_steps", [False, True])
def test_a_loader_gets_its_state_once_whenever_it_was_set_up(package, counts_steps, tmp_path):
    class LoadStates(package.Callback):
        def on_train_batch_start(self, trainer, *_):
            load_pending_loader_states(trainer)

    class Save(package.Callback):
        def on_train_batch_end(self, trainer, *_):
            trainer.save_checkpoint(tmp_path / "a.ckpt")

    cpu_trainer(package, max_steps=1, callbacks=[Save()]).fit(recording_module(package), Batches())
    batches = Batches()
    second = cpu_trainer(package, max_epochs=2, callbacks=[LoadStates()])
    second.fit(recording_module(package, counts_steps), batches, ckpt_path=tmp_path / "a.ckpt")
    assert batches.loaded == [{"place": 7}]
