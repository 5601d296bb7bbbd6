"""A StreamFeed under Trainer, accelerate and Lightning."""

import itertools

import pytest
import torch
from accelerate import Accelerator, skip_first_batches

from fastfeed import fuse
from fastfeed.integrations.accelerate import loader
from fastfeed.integrations.trainer import Trainer
from tests.support import trainers
from tests.support.lightning_runs import LIGHTNINGS_ADVICE, cpu_trainer, recording_module
from tests.support.oracles import error, numbered, numbers, plain, weights
from tests.support.streams import stream, workers

pytestmark = LIGHTNINGS_ADVICE

ROWS = list(numbered(14))


def rows():
    """Five batches an epoch, from three windows."""
    return stream(ROWS, window=20)


class Records(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(trainers.RECORDS)


@pytest.mark.parametrize(("accumulation", "is_fused"), [(1, False), (2, True)])
def test_trainer_learns_what_transformers_own_learns_from_the_same_stream(tmp_path, accumulation, is_fused):
    settings = trainers.IN_ORDER | {"max_steps": 6, "gradient_accumulation_steps": accumulation}
    reference = trainers.trained(
        tmp_path, trainers.gpt2(), Records(), settings=settings, data_collator=trainers.padding()
    )
    model = fuse(trainers.gpt2()) if is_fused else trainers.gpt2()
    feed = stream(Records(), 4, seq_len=16, window=20)
    ours = trainers.trained(tmp_path, model, feed, kind=Trainer, settings=settings, data_collator=trainers.padding())
    assert ours.seen == reference.seen
    assert error(weights(ours.model), weights(reference.model)) < 1e-4
    assert not workers()


@pytest.mark.slow
def test_trainer_resumes_exactly_in_any_epoch(tmp_path):
    accumulation = 2

    def run(checkpoint=None, **more):
        settings = {"max_steps": 8, "save_strategy": "steps", "save_steps": 1, "seed": 7} | more
        settings["gradient_accumulation_steps"] = accumulation
        feed = stream(list(numbered(11)), window=20)  # four batches an epoch
        model = trainers.gpt2(resid_pdrop=0.1)
        return trainers.trained(tmp_path, model, feed, kind=Trainer, settings=settings, resume=checkpoint)

    whole = run()
    assert len({str(whole.seen[low : low + 4]) for low in (0, 4)}) == 2
    for step in (3, 4):
        again = run(str(tmp_path / f"checkpoint-{step}"), save_strategy="no")
        assert again.seen == whole.seen[step * accumulation :]
        assert error(weights(again.model), weights(whole.model)) < 1e-6
        assert not again.args.ignore_data_skip
    run(str(tmp_path / "checkpoint-7"))
    assert not torch.load(tmp_path / "checkpoint-8/training_args.bin", weights_only=False).ignore_data_skip
    assert run(str(tmp_path / "checkpoint-7"), ignore_data_skip=True).seen == whole.seen[:accumulation]


def test_trainer_refuses_a_checkpoint_with_no_place_in_the_stream(tmp_path):
    settings = {"max_steps": 1, "save_strategy": "steps", "save_steps": 1}
    trainers.trained(tmp_path, trainers.gpt2(), trainers.feed(), settings=settings)
    with pytest.raises(ValueError, match="pass ignore_data_skip=True"):
        trainers.trained(tmp_path, trainers.gpt2(), rows(), kind=Trainer, settings=settings, resume=True)


def test_trainer_evaluates_a_packed_stream_as_the_mean_over_targets(tmp_path):
    model = trainers.gpt2().eval()
    trainer = trainers.build(
        tmp_path, model, None, stream(trainers.DOCUMENTS, seq_len=16, window=30, pack=True), Trainer
    )
    assert trainer.evaluate()["eval_loss"] == pytest.approx(trainers.mean_over_targets(model, trainers.DOCUMENTS), 1e-5)


def test_accelerate_sees_the_streams_end_and_the_state_is_that_of_the_last_batch():
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=3)
    model = accelerator.prepare(torch.nn.Linear(1, 1))
    batches, syncs = accelerator.prepare(loader(rows())), []
    whole = plain(itertools.islice(rows().repeat(), 6))
    for step, batch in enumerate(batches):
        with accelerator.accumulate(model):
            syncs.append(accelerator.sync_gradients)
        again = rows()
        again.load_state_dict(batches.state_dict())
        assert plain([batch, next(iter(again))]) == whole[step : step + 2]
    assert syncs == [False, False, True, False, True]
    assert plain(skip_first_batches(loader(rows()), 2)) == whole[2:5]
    with pytest.raises(TypeError, match="has no length"):
        len(batches)


def test_accelerate_gets_every_ready_batch_before_a_sources_error():
    def source():
        yield from ROWS[:12]
        raise ConnectionError

    Accelerator(cpu=True)
    batches, served = loader(stream(source, window=20)), []
    with pytest.raises(ConnectionError):
        served.extend(batches)
    again = rows()
    again.load_state_dict(batches.state_dict())
    assert len(served) == 3
    assert plain([*served, *again]) == plain(rows())


@pytest.mark.parametrize(
    ("options", "counts_steps"),
    [({}, False), ({}, True), ({"limit_train_batches": 3}, False), ({"reload_dataloaders_every_n_epochs": 1}, False)],
)
def test_lightning_serves_each_epoch_and_resumes_with_the_batch_that_it_had_drawn_ahead(
    tmp_path, options, counts_steps
):
    package = pytest.importorskip("lightning.pytorch")
    saved = {}

    class Save(package.Callback):
        def on_train_batch_end(self, trainer, module, *_):
            if trainer.current_epoch < 2:
                saved[path := tmp_path / f"{len(saved)}.ckpt"] = len(module.seen)
                trainer.save_checkpoint(path)

        on_train_epoch_end = on_train_batch_end

    def fit(checkpoint=None, callbacks=()):
        module = recording_module(package, counts_steps)
        module.train_dataloader = rows
        cpu_trainer(package, max_epochs=3, callbacks=list(callbacks), **options).fit(module, ckpt_path=checkpoint)
        return module.seen

    feed, expected = rows(), []
    for epoch in range(3):
        feed.set_epoch(epoch)
        expected += numbers(itertools.islice(feed, options.get("limit_train_batches")))
    assert fit(callbacks=[Save()]) == expected
    assert {path.name: fit(path) for path in saved} == {path.name: expected[seen:] for path, seen in saved.items()}
    assert not workers()


def test_lightning_saves_the_place_of_the_last_step_after_a_run_and_validates_on_a_stream(tmp_path):
    package = pytest.importorskip("lightning.pytorch")
    trainer, module, feed, again = cpu_trainer(package, max_steps=2), recording_module(package), rows(), rows()
    trainer.fit(module, feed)
    again.load_state_dict(feed.state_dict())
    assert module.seen + numbers(again) == numbers(rows())
    assert not workers()
    module.seen = []
    held_out = stream(ROWS, window=20, shuffle=False)
    next(iter(held_out))  # as Lightning's sanity check does
    trainer.validate(module, held_out, verbose=False)
    assert module.seen == list(range(14))


@pytest.mark.slow
@pytest.mark.parametrize("when", [{"every_n_epochs": 1}, {"every_n_train_steps": 5}, {"every_n_train_steps": 4}])
@pytest.mark.parametrize("validates", [False, True])
def test_lightning_resumes_from_its_own_checkpoints(tmp_path, when, validates):
    package = pytest.importorskip("lightning.pytorch")

    def fit(folder, checkpoint=None):
        module = recording_module(package)
        module.validation_step = lambda batch: None
        saver = package.callbacks.ModelCheckpoint(folder, save_top_k=-1, **when)
        quiet = {"logger": False, "enable_progress_bar": False, "accelerator": "cpu"}
        trainer = package.Trainer(max_epochs=3, callbacks=[saver], **quiet)
        trainer.fit(module, rows(), rows() if validates else None, ckpt_path=checkpoint)
        return module.seen

    whole = fit(tmp_path)
    batches = list(itertools.islice(rows().repeat(), 15))
    assert whole == numbers(batches)
    for path in sorted(tmp_path.glob("*.ckpt"))[:2]:
        assert fit(tmp_path / "again", path) == numbers(batches[int(path.stem.rpartition("=")[2]) :])


def test_trainer_tries_an_unknown_collator_on_the_streams_first_batch(tmp_path):
    def doubling(records):
        return {name: 2 * torch.tensor([record[name] for record in records]) for name in ("input_ids", "labels")}

    with pytest.raises((TypeError, ValueError), match="collator"):
        trainers.trained(
            tmp_path, trainers.gpt2(), rows(), kind=Trainer, settings={"max_steps": 1}, data_collator=doubling
        )
    assert not workers()
