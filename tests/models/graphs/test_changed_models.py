"""A graph is dropped when the model changes, and captured again if that pays."""

import pytest
import torch
from transformers.models.llama import modeling_llama

from fastfeed.models.graphs import cache
from tests.support.graph_runs import llama, packed, rows, same_as_eager, train

pytestmark = pytest.mark.model
slow = pytest.mark.slow_when_simulated


def mlp(model):
    return model.model.layers[0].mlp


def new_parameter(model):
    mlp(model).up_proj.weight = torch.nn.Parameter(mlp(model).up_proj.weight.detach() * 2)


def new_memory(model):
    mlp(model).up_proj.weight.data = mlp(model).up_proj.weight.data * 2


def frozen_weight(model):
    mlp(model).up_proj.requires_grad_(False)


def new_setting(model):
    model.model.norm.variance_epsilon = 0.5


def new_config(model):
    model.config.num_hidden_layers = 0


def new_layer(model):
    mlp(model).act_fn = torch.nn.Tanh()


def new_buffer(model):
    model.model.rotary_emb.inv_freq = model.model.rotary_emb.inv_freq * 3


def layer_in_eval_mode(model):
    model.model.layers[0].eval()


@slow
@pytest.mark.parametrize(
    "change",
    [new_parameter, new_memory, frozen_weight, new_setting, new_config, new_layer, new_buffer, layer_in_eval_mode],
)
def test_a_changed_model_is_captured_again(gpu, change):
    def loop(model):
        return train(model, [rows(gpu)] * 6, before=lambda step: step == 3 and change(model))

    run = same_as_eager(llama(attention_dropout=0.2), gpu, loop)
    assert (run.replays, run.said) == (2, [])


@slow
def test_weights_that_are_loaded_in_place_need_no_new_capture(gpu):
    other = llama().state_dict()

    def loop(model):
        return train(model, packed(gpu), before=lambda step: step == 3 and model.load_state_dict(other))

    assert same_as_eager(llama(), gpu, loop).replays == 3


@slow
def test_another_precision_is_another_graph(gpu):
    def loop(model):
        return [each for dtype in (None, torch.bfloat16, None) for each in train(model, packed(gpu, 3), dtype)]

    run = same_as_eager(llama(), gpu, loop, 1e-2)
    assert run.replays == 5


@slow
def test_a_model_that_changes_in_every_step_is_examined_again_only_after_a_while(gpu, monkeypatch):
    monkeypatch.setattr(cache, "FREE_ATTEMPTS", 3)
    monkeypatch.setattr(cache, "STEPS_AN_ATTEMPT", 5)

    def loop(model):
        def anneal(step):
            model.model.norm.variance_epsilon = 0.1 * min(step, 4)

        return train(model, [rows(gpu)] * 10, before=anneal)

    run = same_as_eager(llama(), gpu, loop)
    assert run.replays == 1 and len(run.said) == 1 and "keep changing" in run.said[0]


@slow
def test_a_layer_of_transformers_that_counts_its_calls_is_never_captured(gpu):
    def forward(self, x):
        self.calls += 1
        return x * self.calls

    members = {"forward": type(forward)(forward.__code__, vars(modeling_llama)), "__module__": modeling_llama.__name__}
    start = llama()
    start.model.layers[0].mlp = type("Counting", (torch.nn.Module,), members | {"calls": 0})()
    run = same_as_eager(start, gpu, lambda model: train(model, [rows(gpu)] * (cache.FREE_ATTEMPTS + 1)))
    assert run.replays == 0 and len(run.said) == 1 and "keep changing" in run.said[0]
