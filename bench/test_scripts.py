"""Two ordinary scripts on padded batches, before and after their changed lines. Each is timed past its captures."""

import itertools
import time

import numpy as np
import pytest
import torch
import transformers

from bench import machine, models, step, training
from bench.machine import ON_GPU, sized
from bench.targets import BERT_SCRIPT, OURS, TRL_SCRIPT
from fastfeed import FastFeed, fuse
from fastfeed.integrations.trainer import Trainer
from fastfeed.models.fusion import graphs_in
from tests.support.trainers import words

STOCK = "stock"
WARM_UP, STEPS = sized((100, 100), (1, 1))
QUIET = {"max_steps": WARM_UP + STEPS, "save_strategy": "no", "report_to": [], "disable_tqdm": True}

pytestmark = [pytest.mark.card_only, pytest.mark.parametrize("name", [OURS, STOCK])]


class Clock(transformers.TrainerCallback):
    def __init__(self):
        self.times = [time.perf_counter()]

    def on_step_end(self, args, state, control, **_):
        if state.global_step in (WARM_UP, WARM_UP + STEPS):
            machine.synchronize()
            self.times.append(time.perf_counter())


@pytest.fixture
def timed(collect, name):
    def run(group, trainer):
        def record():
            trainer.remove_callback(transformers.PrinterCallback)
            trainer.add_callback(clock := Clock())
            trainer.train()
            first, later = (end - start for start, end in itertools.pairwise(clock.times))
            notes = [
                f"the first {WARM_UP} steps took {first:.1f} s",
                *(each.describe() for each in graphs_in(trainer.model)),
            ]
            figures = {"seconds": later / STEPS, "peak_bytes": torch.cuda.max_memory_reserved() if ON_GPU else None}
            return [{"group": group, "name": name, "unit": "step", "note": "; ".join(notes), **figures}]

        collect(group, [name], record)

    step.free_the_device()
    return run


def test_bert_under_trainer(timed, name, tmp_path):
    """BERT base classifies texts of 30 to 80 tokens, 8 at a time, at Trainer's defaults."""
    rng = np.random.default_rng(0)
    lengths = rng.integers(30, 80, 8 * (WARM_UP + STEPS)).tolist()
    rows = [{"input_ids": rng.integers(1, 1000, length).tolist(), "label": length % 2} for length in lengths]
    toy = {"num_hidden_layers": 1, "hidden_size": 24, "intermediate_size": 24, "vocab_size": 1000}
    model = transformers.BertForSequenceClassification(transformers.BertConfig(**sized({}, toy)))
    collator = transformers.DataCollatorWithPadding(words())
    kind = transformers.Trainer
    if name == OURS:
        kind, model, rows = Trainer, fuse(model), FastFeed(rows, 8, collate_fn=collator)
    args = transformers.TrainingArguments(tmp_path, **QUIET, dataloader_pin_memory=ON_GPU)
    timed(BERT_SCRIPT, kind(model, args, train_dataset=rows, data_collator=collator))


def test_trl_by_one_import(timed, name, tmp_path, monkeypatch):
    """LoRA on Qwen3-0.6B, with 16 records of Alpaca's lengths a step. TRL pads them, and checkpoints the layers."""
    trl = pytest.importorskip("trl")
    peft = pytest.importorskip("peft")
    from fastfeed.integrations.trl import SFTTrainer
    from tests.support.trl_runs import dataset, text, tokenizer

    rng = np.random.default_rng(0)
    answers = rng.lognormal(3.6, 0.9, 16 * (WARM_UP + STEPS)).clip(1, sized(600, 8)).astype(int)
    rows = [
        {
            "prompt": text(rng.integers(1, 98, rng.integers(*sized((30, 60), (2, 4))))),
            "completion": text(rng.integers(1, 98, length)),
        }
        for length in answers
    ]
    monkeypatch.setenv("CI", "1")  # or TRL would report the run to the hub
    args = trl.SFTConfig(str(tmp_path), per_device_train_batch_size=16, bf16=ON_GPU, **QUIET)
    options = {"processing_class": tokenizer(), "peft_config": peft.LoraConfig(r=16, target_modules="all-linear")}
    kind = SFTTrainer if name == OURS else trl.SFTTrainer
    model = training.model(models.QWEN3).to(machine.PRECISION)
    timed(TRL_SCRIPT, kind(model, args, train_dataset=dataset(rows), **options))
