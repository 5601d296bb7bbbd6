"""The smallest run under Lightning. `package` is `lightning.pytorch` or `pytorch_lightning`."""

import pytest
import torch

from tests.support.oracles import numbers

LIGHTNINGS_ADVICE = pytest.mark.filterwarnings(
    "ignore:.*LeafSpec",
    "ignore:You defined a `validation_step`",
    "ignore:You requested to overfit",
    "ignore:Checkpoint directory .* is not empty",
    "ignore:The dirpath has changed",
    "ignore:Attribute .* is already saved",
)


def cpu_trainer(package, **options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_checkpointing": False}
    return package.Trainer(accelerator="cpu", **quiet, **options)


def recording_module(package, counts_steps=False):
    """`seen` has the first token of each row that it was given."""

    class Module(package.LightningModule):
        def __init__(self):
            super().__init__()
            self.seen = []

        def configure_model(self):
            self.weight = torch.nn.Parameter(torch.zeros(1))

        def training_step(self, batch):
            self.seen += numbers([batch])
            return self.weight.sum()

        validation_step = test_step = predict_step = training_step

        def configure_optimizers(self):
            if counts_steps:  # which sets the loaders up before the checkpoint's states are read
                self.steps = self.trainer.estimated_stepping_batches
            return torch.optim.SGD(self.parameters(), 0.1)

    return Module()
