"""pytorch-forecasting's Temporal Fusion Transformer under Lightning, from its own dataset and collator."""

import lightning.pytorch as lightning
import numpy as np
import pandas as pd
from pytorch_forecasting import QuantileLoss, TemporalFusionTransformer, TimeSeriesDataSet

from fastfeed import FastFeed

# Three waves stand in for the daily sales of three shops.
periods = {"north": 2, "south": 3, "west": 5}
rows = [(shop, day, 2 + np.sin(day / period)) for shop, period in periods.items() for day in range(44)]
sales = pd.DataFrame(rows, columns=["shop", "day", "sales"])
dataset = TimeSeriesDataSet(
    sales[sales.day < 40],
    time_idx="day",
    target="sales",
    group_ids=["shop"],
    min_encoder_length=6,
    max_encoder_length=12,
    min_prediction_length=1,
    max_prediction_length=4,
    static_categoricals=["shop"],
    time_varying_unknown_reals=["sales"],
    add_relative_time_idx=True,
)
last_days = TimeSeriesDataSet.from_dataset(dataset, sales, predict=True)

# The feed takes the DataLoader's sampler and collator. The collator runs now, and not during training.
loader = dataset.to_dataloader(batch_size=3, batch_sampler="synchronized")
train = FastFeed(dataset, batch_sampler=loader.batch_sampler, collate_fn=loader.collate_fn)
held_out = FastFeed(last_days, 32, shuffle=False, collate_fn=loader.collate_fn)


class Losses(lightning.Callback):
    def __init__(self):
        self.seen = []

    def on_train_batch_end(self, trainer, module, outputs, batch, step):
        self.seen.append(outputs["loss"])


model = TemporalFusionTransformer.from_dataset(dataset, hidden_size=8, learning_rate=0.03, loss=QuantileLoss())
losses = Losses()
trainer = lightning.Trainer(
    max_epochs=2, devices=1, logger=False, callbacks=[losses], default_root_dir="runs/forecaster"
)
trainer.fit(model, train, held_out)
print(f"loss {losses.seen[0]:.3f} -> {losses.seen[-1]:.3f}")
