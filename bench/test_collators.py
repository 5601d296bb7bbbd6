"""One epoch of pytorch-forecasting's TimeSeriesDataSet, against its own DataLoader."""

import numpy as np
import pytest
from torch import Tensor
from torch.utils._pytree import tree_map_only

from bench.epochs import WORKERS, drain
from bench.machine import DEVICE, ON_GPU, sized
from fastfeed import FastFeed

GROUP = "time series dataset"
BATCH, SHOPS, DAYS = 64, sized(16, 2), sized(120, 40)


@pytest.fixture(scope="module")
def dataset():
    forecasting = pytest.importorskip("pytorch_forecasting")
    pandas = pytest.importorskip("pandas")
    rows = [(str(shop), day, *np.random.rand(2)) for shop in range(SHOPS) for day in range(DAYS)]
    return forecasting.TimeSeriesDataSet(
        pandas.DataFrame(rows, columns=["shop", "day", "sales", "price"]),
        time_idx="day",
        target="sales",
        group_ids=["shop"],
        min_encoder_length=12,
        max_encoder_length=24,
        min_prediction_length=1,
        max_prediction_length=6,
        static_categoricals=["shop"],
        time_varying_known_reals=["price"],
        time_varying_unknown_reals=["sales"],
        add_relative_time_idx=True,
    )


def test_fastfeed(measure, dataset):
    feed = FastFeed(dataset, BATCH, drop_last=True, collate_fn=dataset.to_dataloader().collate_fn)
    measure(
        GROUP, "fastfeed", lambda: drain(feed), count=len(feed), unit="batch", rounds=9, shape=f"batches of {BATCH}"
    )


@pytest.mark.parametrize("workers", sorted({0, WORKERS[-1]}))
def test_dataloader(measure, dataset, workers):
    options = {"num_workers": workers, "persistent_workers": workers > 0, "pin_memory": ON_GPU}
    loader = dataset.to_dataloader(batch_size=BATCH, **options)

    def upload(batch):
        return tree_map_only(Tensor, lambda tensor: tensor.to(DEVICE, non_blocking=True), batch)

    def epoch():
        drain(loader if DEVICE.type == "cpu" else map(upload, loader))

    measure(GROUP, f"DataLoader, {workers} workers", epoch, count=len(loader), unit="batch", rounds=3)
