"""Where a batch's hint cannot be read, a model and the loss take the general path."""

import copy

import pytest
import torch
from torch._subclasses import FakeTensorMode

from fastfeed import FastFeed, fuse, hints
from fastfeed.loss import chunks
from fastfeed.models.packing import probe
from tests.support import toys
from tests.support.census import DOCUMENTS, one_by_one, packed
from tests.support.loss_checks import fused, problem
from tests.support.model_calls import copied
from tests.support.oracles import error, tiny_gpt2, tiny_llama

pytestmark = pytest.mark.model


def test_a_view_across_rows_and_a_tensor_inside_vmap_have_no_hint():
    ids, found = packed()["input_ids"], []
    assert hints.served(ids.view(-1)[10:30][None]) is None
    torch.vmap(lambda rows: found.append(hints.served(rows)) or rows)(ids[None])
    assert found == [None]


def test_the_loss_traces_on_tensors_with_no_values():
    inputs = problem()
    with FakeTensorMode() as mode:
        assert fused(**{name: mode.from_tensor(tensor) for name, tensor in inputs.items()}, max_targets=5).shape == ()


def test_the_lower_of_a_hint_and_max_targets_bounds_the_work(gpu, monkeypatch):
    sizes, run = [], chunks.run
    monkeypatch.setattr(chunks, "run", lambda *args: sizes.append(args[2]) or run(*args))
    [batch] = FastFeed([[3, 4, 5]] * 2, 2, seq_len=64, device=gpu)
    hidden, weight = torch.randn(2, 64, 8, device=gpu), torch.randn(9, 8, device=gpu)
    assert fused(hidden, weight, batch["shift_labels"], max_targets=100).isfinite() and sizes == [16]
    assert fused(hidden, weight, batch["shift_labels"], max_targets=3).isnan()


def test_a_cpu_finds_a_long_document_in_a_copy():
    with pytest.raises(ValueError, match="document of 40 tokens"):
        fuse(tiny_gpt2())(**copied(packed("cpu", [[3] * 40], 40)))


def test_a_model_that_mixes_documents_takes_packed_rows_that_each_hold_one():
    stock = toys.toy("BloomForCausalLM")
    loss = fuse(copy.deepcopy(stock))(**packed("cpu", DOCUMENTS[:1], 12)).loss
    assert error(loss, one_by_one(stock, DOCUMENTS[:1])) < 1e-5


def test_a_model_on_the_meta_device_is_not_probed():
    model = fuse(tiny_llama()).to("meta")
    batch = {name: value.to("meta") if torch.is_tensor(value) else value for name, value in packed().items()}
    assert model(**batch).loss.is_meta


def test_the_probe_asks_for_named_outputs_and_refuses_a_model_that_adds_rows():
    model, cpu = tiny_gpt2(), torch.device("cpu")
    assert probe.fault(model, lambda **_: torch.zeros(2, 20, 5), cpu) == probe.MISPLACES
    model.config.return_dict = False
    assert probe.arguments(type(model).forward, model.config, {})["return_dict"] is True
