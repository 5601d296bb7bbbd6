"""fastfeed's SFTTrainer on two ranks, against TRL's on the same ranks. rank_scripts.py runs this."""

import pytest
import torch
import trl

from fastfeed.integrations.trl import SFTTrainer
from tests.support.trainers import feed
from tests.support.trl_runs import ANSWERS, assert_same, build, config, dataset, llama, run


def check(folder):
    settings = {"per_device_train_batch_size": 2, "per_device_eval_batch_size": 2, "gradient_accumulation_steps": 2}
    expected = run(build(trl.SFTTrainer, llama(), config(folder, **settings), dataset(ANSWERS[:12])))
    trainer = build(SFTTrainer, llama(), config(folder, **settings), feed(ANSWERS[:12], 2))
    assert_same(run(trainer), expected)

    # The first rank has the only row, and the step is filled with repeats of it.
    metrics = trainer.evaluate(feed(ANSWERS[2:3], 2))
    with torch.no_grad():
        row = {name: torch.tensor([values]) for name, values in ANSWERS[2].items()}
        alone = trainer.model(**row, fused_lm_head=True)
    assert metrics["eval_entropy"] == pytest.approx((alone.entropy.sum() / alone.label_mask.sum()).item(), rel=1e-4)
    assert metrics["eval_loss"] == pytest.approx(alone.loss.item(), rel=1e-4)
