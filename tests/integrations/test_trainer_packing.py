"""Trainer keeps packed documents apart, or refuses them."""

import contextlib
import copy

import pytest
import torch

from fastfeed import FastFeed, fuse
from tests.support import toys, trainers
from tests.support.census import DOCUMENTS, one_by_one
from tests.support.flash_package import with_flash
from tests.support.model_calls import LOOSE_CALLS, without
from tests.support.oracles import tiny_gpt2, tiny_llama
from tests.support.trainers import evaluated

pytestmark = pytest.mark.model


@pytest.mark.parametrize("prepare", [fuse, lambda model: model], ids=["fused", "unmodified"])
def test_trainer_tells_flash_attention_of_documents_and_refuses_a_model_that_mixes_them(prepare, tmp_path, monkeypatch):
    reference = tiny_llama()
    flash = prepare(with_flash(copy.deepcopy(reference), monkeypatch))
    assert evaluated(flash, tmp_path) == pytest.approx(one_by_one(reference).item(), rel=1e-5)
    with pytest.raises(ValueError, match=r"MambaForCausalLM lets packed documents see each other.*pack=False"):
        evaluated(prepare(toys.toy("MambaForCausalLM")), tmp_path)


def test_trainer_says_when_it_cannot_probe_a_model(tmp_path):
    class OnlyLoss(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = tiny_gpt2()

        def forward(self, input_ids, labels, position_ids, use_cache):
            return {"loss": self.inner(input_ids, labels=labels, position_ids=position_ids, use_cache=use_cache).loss}

    with pytest.warns(UserWarning, match="could not check that this OnlyLoss"):
        evaluated(OnlyLoss(), tmp_path)


def test_trainer_refuses_a_model_that_takes_no_positions(tmp_path):
    class Plain(torch.nn.Embedding):
        def forward(self, input_ids, labels): ...

    with pytest.raises(ValueError, match=r"Plain takes no position_ids.*pack=False"):
        evaluated(Plain(2, 2), tmp_path)


@pytest.mark.parametrize(
    ("keys", "cure"),
    [(("position_ids", "use_cache"), "position_ids"), (("cu_seq_lens_q",), "pass the whole batch"), ((), None)],
)
def test_a_trainer_subclass_that_drops_the_boundaries_is_refused(keys, cure, tmp_path, monkeypatch):
    class Own(trainers.ours.Trainer):
        def compute_loss(self, model, inputs, **_):
            return model(**without(inputs, *keys)).loss

    feed = FastFeed(DOCUMENTS, 2, seq_len=16, pack=True, device="cpu")
    with pytest.raises(ValueError, match=cure) if cure else contextlib.nullcontext():
        assert trainers.trained(tmp_path, with_flash(tiny_llama(), monkeypatch), feed, kind=Own).state.global_step == 2


@pytest.mark.parametrize(("call", "cure"), [("a mask of ones", "leave the mask out"), ("a cache", "use_cache=False")])
def test_a_trainer_subclass_that_adds_a_mask_or_a_cache_needs_a_fused_model(call, cure, tmp_path):
    class Own(trainers.ours.Trainer):
        def compute_loss(self, model, inputs, **_):
            return model(**LOOSE_CALLS[call](inputs)).loss

    feed = FastFeed(DOCUMENTS, 2, seq_len=16, pack=True, device="cpu")
    with pytest.raises(ValueError, match=cure):
        trainers.trained(tmp_path, tiny_llama(), feed, kind=Own)
    assert trainers.trained(tmp_path, fuse(tiny_llama()), feed, kind=Own).state.global_step == 2


def test_a_last_step_with_repeated_rows_keeps_flash_attentions_offsets_whole(tmp_path, monkeypatch):
    reference = tiny_llama()
    flash = with_flash(copy.deepcopy(reference), monkeypatch)
    first_rank = FastFeed(DOCUMENTS, 5, seq_len=16, pack=True, device="cpu", rank=0, world_size=2)  # it has every row
    loss = trainers.build(tmp_path, flash, None, first_rank).evaluate()["eval_loss"]
    assert loss == pytest.approx(one_by_one(reference).item(), rel=1e-5)
