"""A StreamFeed on real ranks, by itself and under accelerate and Trainer. rank_scripts.py runs this."""

import pytest
import torch
from accelerate import Accelerator

from fastfeed.integrations.accelerate import loader
from fastfeed.integrations.trainer import Trainer
from tests.support import trainers
from tests.support.oracles import numbered
from tests.support.streams import DOCUMENTS, pairs, stream, targets


def check(folder):
    accelerator = Accelerator(cpu=True)
    shares = [None] * accelerator.num_processes
    torch.distributed.all_gather_object(shares, targets(loader(stream(pack=True), accelerator=accelerator)))
    assert sorted(pair for share in shares for pair in share) == pairs(DOCUMENTS)

    held_out = loader(stream(list(numbered(13)), window=20), evaluation=True)
    firsts = [accelerator.gather_for_metrics(batch["input_ids"][:, 0]) for batch in held_out]
    assert torch.cat(firsts).tolist() == list(range(13))

    with pytest.raises(ValueError, match="the ranks disagree on data"):
        list(stream(DOCUMENTS[accelerator.process_index :]))

    model = trainers.gpt2()
    feeds = [stream(trainers.DOCUMENTS, seq_len=16, window=30) for _ in range(2)]
    trainer = trainers.build(folder, model, *feeds, Trainer, {"max_steps": 4})
    trainer.train()
    expected = trainers.mean_over_targets(model.eval(), trainers.DOCUMENTS)
    assert trainer.evaluate()["eval_loss"] == pytest.approx(expected, 1e-5)
