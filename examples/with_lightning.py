"""Lightning takes a feed as it is: it reshuffles it each epoch, and saves its place in each checkpoint."""

import lightning
import torch
from transformers import GPT2Config, GPT2LMHeadModel

from fastfeed import AdamW, FastFeed, fuse


class LanguageModel(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model, self.losses = fuse(GPT2LMHeadModel(GPT2Config(vocab_size=64, n_layer=1, n_embd=24))), []

    def train_dataloader(self):
        return FastFeed(torch.arange(2000) % 61, 4, seq_len=32, device=self.device)

    def training_step(self, batch):
        targets = self.trainer.strategy.reduce((batch["shift_labels"] != -100).sum(), reduce_op="sum").clamp(min=1)
        # The ranks' gradients are averaged, so multiply by their number.
        loss = self.model(**batch, num_items_in_batch=targets).loss * self.trainer.world_size
        self.losses.append(loss.detach())
        return loss

    def configure_optimizers(self):
        return AdamW(self.parameters(), 1e-2)


module = LanguageModel()
lightning.Trainer(max_epochs=2, logger=False, default_root_dir="runs/lightning").fit(module)
print(f"loss {module.losses[0]:.3f} -> {module.losses[-1]:.3f}")
