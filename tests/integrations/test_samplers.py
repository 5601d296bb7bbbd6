"""A feed with a sampler under Trainer, accelerate and Lightning, against a DataLoader with that sampler."""

import random

import pytest
import torch
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, RandomSampler, WeightedRandomSampler

pytest.importorskip("accelerate")

import accelerate
import transformers

from fastfeed import FastFeed
from fastfeed.integrations.accelerate import loader
from fastfeed.integrations.trainer import Trainer
from tests.support.lightning_runs import LIGHTNINGS_ADVICE, cpu_trainer, recording_module
from tests.support.oracles import error, numbered, numbers, weights
from tests.support.trainers import DOCUMENTS, IN_ORDER, RECORDS, build, feed, gpt2, mean_over_targets, padding, trained

pytestmark = [pytest.mark.model, LIGHTNINGS_ADVICE]

ROWS = [{"input_ids": row} for row in numbered(12)]


def weighted(count=12, **options):
    return WeightedRandomSampler(torch.arange(count) + 1.0, 10, **options)


def test_accelerates_loader_marks_the_last_batch_and_sets_the_samplers_epoch():
    class Unsized:
        def set_epoch(self, epoch):
            self.epoch = epoch

        def __iter__(self):
            return iter([[self.epoch], [5, 6], [7]])

    accelerator = accelerate.Accelerator(cpu=True)
    batches = loader(FastFeed(ROWS, batch_sampler=Unsized(), device="cpu"))
    for epoch in range(2):
        seen = [
            (numbers([batch]), accelerator.gradient_state.end_of_dataloader, batches.state_dict()["position"])
            for batch in batches
        ]
        assert seen == [([epoch], False, 1), ([5, 6], False, 2), ([7], True, 3)]


def test_an_evaluation_keeps_the_sampler_and_pads_its_last_step():
    def share(rank):
        sampled = FastFeed(ROWS, 2, sampler=[9, 8, 7, 6, 5], rank=rank, world_size=2, device="cpu")
        return [numbers([batch]) for batch in loader(sampled, evaluation=True)]

    accelerate.Accelerator(cpu=True)
    assert [share(0), share(1)] == [[[9, 8], [5, 5]], [[7, 6], [5, 5]]]


def test_a_subclasss_sampler_takes_effect_as_under_transformers_trainer(tmp_path):
    class Weighted:
        def _get_train_sampler(self, dataset=None):
            lengths = [float(len(row["input_ids"])) for row in self.train_dataset]
            return WeightedRandomSampler(lengths, 10, generator=torch.Generator().manual_seed(0))

    options = {"settings": IN_ORDER, "data_collator": padding()}
    reference = trained(tmp_path, gpt2(), RECORDS, kind=type("Stock", (Weighted, transformers.Trainer), {}), **options)
    actual = trained(tmp_path, gpt2(), feed(RECORDS), kind=(ours := type("Ours", (Weighted, Trainer), {})), **options)
    assert actual.seen == reference.seen and error(weights(actual.model), weights(reference.model)) < 1e-6
    with pytest.raises(ValueError, match="_get_train_sampler cannot choose one"):
        trained(tmp_path, gpt2(), feed(RECORDS, sampler=[0]), kind=ours)


@pytest.mark.parametrize("data_seed", [None, 7])
def test_a_subclasss_random_sampler_is_seeded_as_under_transformers_trainer(data_seed, tmp_path):
    class Shuffled:
        def _get_train_sampler(self, dataset=None):
            return RandomSampler(self.train_dataset, num_samples=8)

    def seen(base, data, resume=None):
        settings = {"data_seed": data_seed, "num_train_epochs": 2, "save_strategy": "steps", "save_steps": 3}
        settings["per_device_train_batch_size"] = 4
        kind = type("Own", (Shuffled, base), {})
        return trained(
            tmp_path, gpt2(), data, kind=kind, settings=settings, data_collator=padding(), resume=resume
        ).seen

    expected = seen(transformers.Trainer, RECORDS)
    assert seen(Trainer, feed(RECORDS)) == expected
    assert seen(Trainer, feed(RECORDS), str(tmp_path / "checkpoint-3")) == expected[3:]


@pytest.mark.slow
@pytest.mark.parametrize("batched", [False, True])
def test_trainer_resumes_a_samplers_epochs_exactly(batched, tmp_path):
    def run(resume=None):
        sampler = weighted(13, generator=torch.Generator().manual_seed(1) if batched else None)
        order = {"batch_sampler": BatchSampler(sampler, 4, False)} if batched else {"sampler": sampler, "batch_size": 4}
        settings = {"save_strategy": "steps", "save_steps": 1, "num_train_epochs": 3}
        return trained(tmp_path, gpt2(), FastFeed(DOCUMENTS, **order, device="cpu"), settings=settings, resume=resume)

    whole = run()
    assert [len(rows) for rows in whole.seen] == [4, 4, 2] * 3
    for step in (3, 4):
        assert run(str(tmp_path / f"checkpoint-{step}")).seen == whole.seen[step:]


def test_trainer_evaluates_the_batches_of_a_batch_sampler(tmp_path):
    held_out = FastFeed(DOCUMENTS, batch_sampler=[[3], [0, 1, 9]], device="cpu")
    expected = mean_over_targets(gpt2(), [DOCUMENTS[at] for at in (3, 0, 1, 9)])
    assert build(tmp_path, gpt2(), None, held_out).evaluate()["eval_loss"] == pytest.approx(expected, rel=1e-5)
    with pytest.raises(ValueError, match="dataloader_drop_last=True cannot change the batches"):
        build(tmp_path, gpt2(), None, held_out, settings={"dataloader_drop_last": True}).evaluate()


SAMPLERS = {
    "weighted": lambda: {"batch_size": 4, "sampler": weighted()},
    "distributed": lambda: {"batch_size": 2, "sampler": DistributedSampler(ROWS, 2, 1)},
    "batches": lambda: {"batch_sampler": BatchSampler(DistributedSampler(ROWS, 2, 0), 2, False)},
}


@pytest.mark.slow
@pytest.mark.parametrize("name", SAMPLERS)
def test_lightning_gets_dataloaders_batches_and_resumes_them(name, tmp_path):
    package = pytest.importorskip("lightning.pytorch")

    def run(make, checkpoint=None, **options):
        torch.manual_seed(0)
        saver = package.callbacks.ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=1, save_top_k=-1)
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        trainer = package.Trainer(accelerator="cpu", max_epochs=3, callbacks=[saver], **quiet)
        trainer.fit(
            module := recording_module(package), make(ROWS, **SAMPLERS[name](), **options), ckpt_path=checkpoint
        )
        return module.seen

    whole = run(FastFeed, device="cpu")
    torch.manual_seed(0)
    cpu_trainer(package, max_epochs=3).fit(stock := recording_module(package), DataLoader(ROWS, **SAMPLERS[name]()))
    assert whole == stock.seen
    if name == "weighted":  # Lightning saves no random state, so later epochs are drawn anew
        assert run(FastFeed, tmp_path / "step=4.ckpt", device="cpu")[:6] == whole[14:20]
    else:
        for step in (3, 4):
            assert run(FastFeed, tmp_path / f"step={step}.ckpt", device="cpu") == whole[2 * step :]


class Unrepeatable:
    def __len__(self):
        return 12

    def __iter__(self):
        return iter(random.SystemRandom().sample(range(12), 12))


@pytest.mark.slow
def test_a_checkpoint_still_resumes_if_its_sampler_cannot_be_drawn_again(tmp_path):
    def unrepeatable():
        return FastFeed(ROWS, 8, sampler=Unrepeatable(), device="cpu")

    settings = {"save_strategy": "steps", "save_steps": 1}
    trained(tmp_path, gpt2(), unrepeatable(), settings=settings)
    with pytest.warns(UserWarning, match="goes on in a new order"):
        resumed = trained(tmp_path, gpt2(), unrepeatable(), settings=settings, resume=str(tmp_path / "checkpoint-1"))
    assert list(map(len, resumed.seen)) == [4]

    package = pytest.importorskip("lightning.pytorch")
    (trainer := cpu_trainer(package, max_steps=1)).fit(recording_module(package), unrepeatable())
    trainer.save_checkpoint(path := tmp_path / "first.ckpt")
    with pytest.warns(UserWarning, match="the saved epoch starts again"):
        cpu_trainer(package, max_steps=2).fit(module := recording_module(package), unrepeatable(), ckpt_path=path)
    assert len(module.seen) == 8
