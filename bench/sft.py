"""Count the call that TRL's SFTTrainer makes for one batch: its own `compute_loss`, backward, and the update."""

import os
import tempfile
import warnings
from typing import Any
from unittest import mock

import torch

from bench import models, training, variants
from fastfeed import FastFeed, fuse
from fastfeed.upstream.transformers import use_one_gpu
from tests.gpusim.ledger import Counts, Ledger
from tests.support.oracles import IGNORE

TRL = "TRL"
FUSED = "TRL, fused"
ON_A_FEED = "fastfeed's SFTTrainer on a feed"
VARIANTS = (TRL, FUSED, ON_A_FEED)
ROWS, SEQ_LEN = 16, 512
LENGTHS = (96, 112, 144, 160)  # of the documents that fill each row


def step(variant: str, weights: str, with_optimizer: bool = False, **changes: int) -> Counts:
    from tests.support.trl_runs import fresh_accelerate

    with Ledger() as card, fresh_accelerate(), tempfile.TemporaryDirectory() as folder:
        model, _ = variants.without_values(models.SMOLLM2, variants.STOCK, weights, "cuda", **changes)
        trainer = _trainer(variant, model, folder)
        with warnings.catch_warnings(action="ignore", category=FutureWarning):  # transformers 5.17 has no other name
            model.gradient_checkpointing_enable()  # as `train` does
        batch = next(iter(trainer.get_train_dataloader()))
        items = (batch["labels"] != IGNORE).sum()
        assert batch["input_ids"].shape == (ROWS, SEQ_LEN)
        update = training.warm_updater(model, is_ours=variant == ON_A_FEED) if with_optimizer else model.zero_grad
        with card.counting() as counts:
            with torch.autocast("cuda", torch.bfloat16):
                loss = trainer.compute_loss(model, batch, num_items_in_batch=items)
            loss.backward()
            update()
    return counts


def _trainer(variant: str, model: Any, folder: str) -> Any:
    import trl

    from fastfeed.integrations.trl import SFTTrainer
    from tests.support.trl_runs import dataset, tokenizer

    documents = [
        {"input_ids": [1] * length, "labels": [IGNORE] * (length // 2) + [1] * (length // 2)} for length in LENGTHS
    ]
    settings = {"packing": True, "max_length": SEQ_LEN, "per_device_train_batch_size": ROWS}
    args = trl.SFTConfig(folder, **settings, dataloader_pin_memory=False, report_to=[])
    use_one_gpu(args)
    if variant == ON_A_FEED:
        kind, data = SFTTrainer, FastFeed(documents * ROWS, ROWS, seq_len=SEQ_LEN, pack=True)
    else:
        kind, data = trl.SFTTrainer, dataset(documents * ROWS)
    with mock.patch.dict(os.environ, CI="1"):  # or TRL would report the run to the hub
        return kind(fuse(model) if variant == FUSED else model, args, train_dataset=data, processing_class=tokenizer())
