"""A Lightning forecaster on sliding windows over several series."""

import lightning
import torch

from fastfeed import FastFeed, windows

PAST, FUTURE = 48, 12
series = [torch.sin(torch.arange(length) / period)[:, None] for length, period in ((900, 5), (400, 7), (650, 3))]


class Forecaster(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.linear, self.losses = torch.nn.Linear(PAST, FUTURE), []

    def train_dataloader(self):
        return FastFeed(windows(series, PAST, FUTURE), 64, device=self.device)

    def training_step(self, batch):
        past, future = batch
        loss = torch.nn.functional.mse_loss(self.linear(past.mT).mT, future)
        self.losses.append(loss.detach())
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 1e-2)


module = Forecaster()
lightning.Trainer(max_epochs=2, logger=False, default_root_dir="runs/forecaster").fit(module)
print(f"loss {module.losses[0]:.3f} -> {module.losses[-1]:.3f}")
