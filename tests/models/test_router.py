"""Padding reaches no router's loss."""

import copy

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

from fastfeed import FastFeed, fuse
from tests.support import census, toys
from tests.support.census import DOCUMENTS
from tests.support.model_calls import copied, without
from tests.support.oracles import IGNORE, error, gap, no_waits, weights
from tests.support.trainers import IN_ORDER, feed, trained

pytestmark = [pytest.mark.model, pytest.mark.filterwarnings("ignore::FutureWarning")]

IDS = pad_sequence([torch.tensor(each) for each in DOCUMENTS], batch_first=True)
WITH_MASK = {"input_ids": IDS, "labels": IDS.masked_fill(IDS == 0, IGNORE), "attention_mask": (IDS != 0).long()}


def mixture(name="Qwen3MoeForCausalLM", **settings):
    return toys.toy(name, router_aux_loss_coef=1.0, **settings)


@pytest.mark.parametrize("pack", [False, True])
def test_a_fused_mixture_has_the_step_of_the_unmodified_one_with_a_mask(pack):
    stock = mixture()
    model, expected = fuse(copy.deepcopy(stock)), census.step(stock, WITH_MASK)
    [batch] = FastFeed(DOCUMENTS, 8, seq_len=20, pack=pack, device="cpu")
    for given in (batch, copied(batch), without(batch, "shift_labels")):
        assert gap(census.step(model, given), expected) < 1e-5


@pytest.mark.slow
def test_a_compiled_mixture_does_too():
    stock = mixture(experts_implementation="batched_mm")
    model = torch.compile(fuse(copy.deepcopy(stock)), fullgraph=True, backend="aot_eager")
    assert gap(census.step(model, census.packed(seq_len=20)), census.step(stock, WITH_MASK)) < 1e-5


@pytest.mark.slow_when_simulated
def test_the_mask_is_made_with_no_sync(device):
    stock = mixture(experts_implementation="batched_mm")
    model, batch = fuse(copy.deepcopy(stock)).to(device), census.packed(device, seq_len=20)
    with no_waits(device):
        loss = model(**batch).aux_loss
    assert error(loss, stock(**WITH_MASK).aux_loss) < 1e-5


def test_a_full_row_that_ends_in_a_prompt_is_not_taken_for_padding():
    stock, labels = mixture(), WITH_MASK["labels"].clone()
    labels[:, 8:] = IGNORE
    loss = fuse(copy.deepcopy(stock))(IDS, labels=labels).aux_loss
    assert error(loss, stock(**WITH_MASK).aux_loss) < 1e-5


def test_a_batch_of_only_filler_teaches_the_router_nothing():
    [batch] = FastFeed(DOCUMENTS[:1], 1, rank=1, world_size=2, device="cpu")
    loss, gradient = census.step(fuse(mixture()), batch)
    assert loss == 0 and not gradient.any()


@pytest.mark.parametrize("pack", [False, True])
def test_trainer_keeps_padding_from_the_router_of_an_unmodified_model(pack, tmp_path):
    pytest.importorskip("accelerate")
    stock = mixture()
    model = trained(tmp_path, copy.deepcopy(stock), feed(DOCUMENTS, 8, seq_len=20, pack=pack), settings=IN_ORDER).model
    stock.train()(**WITH_MASK).loss.backward()
    torch.optim.SGD(stock.parameters(), 0.1).step()
    assert error(weights(model), weights(stock)) < 1e-6 and not model._forward_pre_hooks
