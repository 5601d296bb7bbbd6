"""Each test fails when TRL moves a name that fastfeed/upstream/trl.py uses."""

import inspect
import re

import pytest

pytest.importorskip("trl")

import trl
from trl.trainer.utils import add_fused_lm_head

from fastfeed.integrations.trl import SFTTrainer, loss
from fastfeed.upstream import trl as names
from tests.support import trl_runs as runs
from tests.support.overrides import SFT_TRAINER_METHODS
from tests.support.processes import ROOT


def test_the_forward_below_one_head_or_several_is_found():
    model = runs.llama()
    stock = model.forward
    assert names.below_head(model) is None and not names.is_head(stock.__func__)
    for _ in range(2):
        add_fused_lm_head(model)
        assert names.is_head(model.forward.__func__) and names.below_head(model).cell_contents == stock


def test_the_head_adds_the_router_loss_that_we_look_for():
    assert f"aux_loss = {loss.ROUTER_LOSS}(" in inspect.getsource(add_fused_lm_head)


def test_sft_trainer_calls_each_private_method_that_ours_overrides():
    overridden = {name for name in vars(SFTTrainer) if name[0] == "_" != name[1] and name in vars(trl.SFTTrainer)}
    assert overridden == {*SFT_TRAINER_METHODS}
    assert all(f"self.{name}(" in inspect.getsource(trl.SFTTrainer) for name in overridden)


def test_sft_trainer_logs_the_batches_that_we_record(tmp_path):
    trainer = runs.build(trl.SFTTrainer, runs.llama().train(), runs.config(tmp_path), runs.dataset())
    for entropy in (1.0, 2.0):
        names.record_batch(trainer, "train", {"entropy": entropy}, 7)
    trainer.log({})
    assert trainer.state.log_history[-1].items() >= {"entropy": 1.5, "num_tokens": 14}.items()


def test_the_manual_names_the_version_that_is_tested():
    tested = re.search(r"tested with TRL (\d+\.\d+)", (ROOT / "docs/frameworks.md").read_text("utf-8"))[1]
    assert f'"trl>={tested}"' in (ROOT / "pyproject.toml").read_text("utf-8")
