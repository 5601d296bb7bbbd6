"""pytorch-forecasting's own dataset, collator and Temporal Fusion Transformer, against its own DataLoader."""

import copy

import numpy as np
import pytest
import torch

from fastfeed import FastFeed
from tests.support.collation import assert_serves_what_it_collates, samples_of, seeded
from tests.support.lightning_runs import LIGHTNINGS_ADVICE

pytestmark = [pytest.mark.slow, LIGHTNINGS_ADVICE, pytest.mark.filterwarnings("ignore:The given NumPy array")]


@pytest.fixture(scope="module")
def forecasting():
    return pytest.importorskip("pytorch_forecasting")


def sales(forecasting, **options):
    import pandas

    days = {"a": 15, "b": 7, "c": 10}
    rows = [(shop, day, 2 + np.sin(day / last), day % 3 + 1.0) for shop, last in days.items() for day in range(last)]
    usual = {
        "time_idx": "day",
        "target": "sales",
        "group_ids": ["shop"],
        "min_encoder_length": 3,
        "max_encoder_length": 8,
        "min_prediction_length": 1,
        "max_prediction_length": 4,
        "static_categoricals": ["shop"],
        "time_varying_unknown_reals": ["sales"],
        "add_relative_time_idx": True,
    }
    frame = pandas.DataFrame(rows, columns=["shop", "day", "sales", "price"])
    return forecasting.TimeSeriesDataSet(frame, **usual | options)


def feed_of(dataset, batch_size, **options):
    return FastFeed(dataset, batch_size, collate_fn=dataset.to_dataloader().collate_fn, device="cpu", **options)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"min_encoder_length": 0, "min_prediction_length": 4, "static_categoricals": []},
        {"target": ["sales", "price"], "weight": "price"},
    ],
    ids=["varying decoders", "empty encoders and no categories", "two targets and weights"],
)
def test_batches_are_its_collators(forecasting, options):
    dataset = sales(forecasting, **options)
    assert_serves_what_it_collates(feed_of(dataset, 3), dataset, dataset.to_dataloader().collate_fn)


@pytest.mark.parametrize("randomize_length", [False, True])
def test_synchronized_batches_and_random_lengths_are_those_of_its_dataloader(forecasting, randomize_length):
    dataset = sales(forecasting, randomize_length=randomize_length)
    loader = dataset.to_dataloader(batch_size=1, batch_sampler="synchronized")
    feed = FastFeed(dataset, batch_sampler=loader.batch_sampler, collate_fn=loader.collate_fn, device="cpu")
    assert seeded(lambda: repr([*feed, *feed])) == seeded(lambda: repr([*loader, *loader]))
    assert ("DataLoader" in repr(feed)) == randomize_length


def test_without_its_collator_the_error_asks_for_it(forecasting):
    with pytest.raises(ValueError, match="pass your DataLoader's collate_fn"):
        FastFeed(sales(forecasting), 8)


def test_the_transformer_has_the_losses_of_its_own_dataloader(forecasting, tmp_path):
    import lightning.pytorch as lightning

    class Losses(lightning.Callback):
        def on_train_batch_end(self, trainer, module, outputs, batch, step):
            losses.append(float(outputs["loss"]))

        def on_validation_end(self, trainer, module):
            if not trainer.sanity_checking:
                losses.append(float(trainer.callback_metrics["val_loss"]))

    dataset = sales(forecasting)
    model = forecasting.TemporalFusionTransformer.from_dataset(dataset, hidden_size=4, dropout=0, learning_rate=0.03)
    feed = feed_of(dataset, 12)
    in_feeds_order = torch.utils.data.Subset(dataset, [sample for step in samples_of(feed) for sample in step])
    own = torch.utils.data.DataLoader(in_feeds_order, 12, collate_fn=dataset.to_dataloader().collate_fn)
    runs = []
    for loaders in ((own, dataset.to_dataloader(False, 32)), (feed, feed_of(dataset, 32, shuffle=False))):
        runs.append(losses := [])
        quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        trainer = lightning.Trainer(
            max_epochs=1, accelerator="cpu", callbacks=[Losses()], default_root_dir=tmp_path, **quiet
        )
        trainer.fit(copy.deepcopy(model), *loaders)
    assert runs[1] == runs[0] and len(runs[0]) == len(feed) + 1
