"""Trainer's quick walks over a fused model's modules do what torch's own do."""

import pytest
import torch
import transformers

from fastfeed import fuse
from fastfeed.integrations.trainer import Trainer, walks
from tests.support import trainers
from tests.support.oracles import error, weights

pytestmark = pytest.mark.model


class Frozen(torch.nn.Identity):
    def train(self, mode=True):
        return super().train(False)


def test_a_run_with_evaluations_has_transformers_own_weights_and_flops_and_leaves_nothing_on_the_model(tmp_path):
    def run(kind, model):
        modes = []
        model.transformer.h[0].register_forward_pre_hook(lambda layer, _: modes.append(layer.training))
        settings = {"eval_strategy": "steps", "eval_steps": 2} | trainers.IN_ORDER
        data = trainers.RECORDS, trainers.RECORDS[:2]
        trainer = trainers.build(tmp_path, model, *data, kind, settings, data_collator=trainers.padding())
        trainer.train()
        assert not {"train", "zero_grad"} & vars(model).keys()
        return weights(model), trainer.state.total_flos, modes

    ours, stock = run(Trainer, fuse(trainers.gpt2())), run(transformers.Trainer, trainers.gpt2())
    assert error(ours[0], stock[0]) < 1e-5 and ours[1:] == stock[1:] and ours[1] > 0


def test_a_module_in_another_mode_or_with_its_own_train_is_reached():
    model = torch.nn.Sequential(torch.nn.Sequential(torch.nn.Identity().eval()))
    assert walks.train(model)[0][0].training
    assert not walks.train(model.append(Frozen()))[1].training


def test_gradients_are_zeroed_in_place_if_that_is_asked_for():
    layer = torch.nn.Linear(1, 1, bias=False)
    layer(torch.ones(1)).backward()
    walks.zero_grad(layer, set_to_none=False)
    assert layer.weight.grad == 0
    walks.zero_grad(layer)
    assert layer.weight.grad is None
