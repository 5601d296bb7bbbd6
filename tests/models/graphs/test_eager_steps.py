"""Whatever cannot be replayed runs eagerly and is right. With `graphs=True`, each cause gets one warning."""

import contextlib
from unittest import mock

import pytest
import torch
import transformers
from peft import LoKrConfig, inject_adapter_in_model
from transformers.models.llama import modeling_llama

from fastfeed import fuse
from fastfeed.models.graphs import cache, obstacles, pool
from tests.support import toys
from tests.support.graph_runs import DROPOUT, gpt2, held, llama, packed, replays, rows, same_as_eager, train
from tests.support.oracles import gradients

pytestmark = pytest.mark.model
slow = pytest.mark.slow_when_simulated


def mlp(model):
    return model.model.layers[0].mlp


class Counting(torch.nn.Module):
    calls = 0

    def forward(self, x):
        Counting.calls += 1
        return x * Counting.calls


def test_a_cpu_trains_eagerly_and_says_so_once():
    run = same_as_eager(llama(), "cpu", lambda model: train(model, packed("cpu")))
    assert len(run.said) == 1 and "the batch is on cpu" in run.said[0]
    assert "0 held, 0 of 5 training steps replayed (0%)" in repr(run.model)


def test_a_model_with_no_backbone_of_transformers_says_so():
    class Own(transformers.PreTrainedModel):
        def forward(self, input_ids):
            return input_ids

    with pytest.warns(UserWarning, match="CUDA graphs are not used, since this Own has no backbone"):
        fuse(Own(transformers.PreTrainedConfig()), graphs=True)


@pytest.mark.slow
def test_a_compiled_model_still_makes_one_graph_and_says_so():
    torch.compiler.reset()
    model = torch.compile(fuse(llama(), graphs=True), backend="eager", fullgraph=True)
    with pytest.warns(UserWarning, match="the model is compiled"):
        model(**rows("cpu")).loss.backward()


def hook(model, undo):
    mlp(model).register_forward_hook(lambda *call: call[-1] * 2)


def global_hook(model, undo):
    doubled = lambda module, _, output: output * 2 if isinstance(module, modeling_llama.LlamaMLP) else None  # noqa: E731
    undo.enter_context(torch.nn.modules.module.register_module_forward_hook(doubled))


def patched_layer(model, undo):
    mlp(model).forward = torch.sin


def patched_function(model, undo):
    undo.callback(setattr, modeling_llama, "apply_rotary_pos_emb", modeling_llama.apply_rotary_pos_emb)
    modeling_llama.apply_rotary_pos_emb = lambda query, key, cos, sin: (query, key)


def own_layer(model, undo):
    Counting.calls = 0
    mlp(model).act_fn = Counting()


def host_tensor(model, undo):
    mlp(model).factor = torch.ones(())


def computed_weight(model, undo):
    mlp(model).kept = mlp(model).up_proj.weight * 2


def offloading(model, undo):
    undo.enter_context(torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, torch.Tensor.detach))


def anomaly_detection(model, undo):
    undo.enter_context(torch.autograd.set_detect_anomaly(True, check_nan=False))


def function_mode(model, undo):
    class Doubling(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            return 2 * result if function is torch.nn.functional.embedding else result

    undo.enter_context(Doubling())


CAUSES = {
    function_mode: "a Doubling is looking at each op",
    hook: "`layers.0.mlp` has a hook",
    global_hook: "has a hook",
    patched_layer: "`layers.0.mlp` is patched",
    patched_function: "a function that the layers call has been patched",
    own_layer: "`layers.0.mlp.act_fn` is patched, compiled or your own",
    host_tensor: "not all plain ones on cuda",
    computed_weight: "not all plain ones",
    offloading: "activations are offloaded",
    anomaly_detection: "anomaly detection",
}


@slow
@pytest.mark.parametrize("change", CAUSES, ids=lambda change: change.__name__)
def test_what_a_replay_would_skip_takes_effect_from_the_step_that_it_comes_in(gpu, change):
    def loop(model):
        with contextlib.ExitStack() as undo:
            return train(model, [rows(gpu)] * 6, before=lambda step: step == 3 and change(model, undo))

    run = same_as_eager(llama(), gpu, loop)
    assert run.replays == 1 and len(run.said) == 1 and CAUSES[change] in run.said[0]


@slow
@pytest.mark.parametrize("order", [(0, 1), (1, 0), "together"], ids=str)
def test_a_second_forward_before_the_first_backward_runs_eagerly(gpu, order):
    def loop(model):
        results = []
        for step in range(3):
            losses = [model(**rows(gpu, seed=2 * step + at)).loss for at in range(2)]
            for loss in [sum(losses)] if order == "together" else [losses[at] for at in order]:
                loss.backward()
            results += [*losses, gradients(model)]
        return results

    run = same_as_eager(gpt2(**DROPOUT), gpu, loop)
    assert run.replays == 2 and len(run.said) == 1 and "a forward came before the backward" in run.said[0]


@slow
def test_a_forward_that_is_dropped_frees_the_graph_for_the_next(gpu):
    def loop(model):
        return [model(**batch).loss.detach() for batch in packed(gpu)] + train(model, packed(gpu, 1))

    run = same_as_eager(llama(), gpu, loop)
    assert (run.replays, run.said) == (4, [])


@slow
def test_a_loss_that_is_kept_holds_the_graph_until_its_late_backward(gpu):
    def loop(model):
        for seed in range(6):
            loss = model(**rows(gpu, seed=seed)).loss
            if seed == 2:
                kept = loss
            else:
                (loss + kept if seed == 4 else loss).backward()
        return [gradients(model)]

    run = same_as_eager(gpt2(**DROPOUT), gpu, loop)
    assert run.replays == 2 and len(run.said) == 1 and "a forward came before the backward" in run.said[0]


@slow
def test_hidden_states_stay_on_the_way_from_the_loss_to_the_layers_below(gpu):
    def loop(model):
        results = []
        for batch in packed(gpu, 4):
            output = model(**batch, output_hidden_states=True)
            output.hidden_states[1].register_hook(lambda gradient: gradient / 10)
            results += torch.autograd.grad(output.loss, output.hidden_states[0], retain_graph=True)
            output.loss.backward()
        return [*results, gradients(model)]

    run = same_as_eager(llama(num_hidden_layers=2), gpu, loop)
    assert len(run.said) == 1 and "more than its last hidden state" in run.said[0]


@slow
@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore:fastfeed's fused loss is not in use")
def test_calls_that_are_no_plain_training_step_say_why(gpu):
    model = fuse(llama().to(gpu), graphs=True)
    with pytest.warns(UserWarning, match="brings a key-value cache"):
        model(**rows(gpu), past_key_values=transformers.DynamicCache())
    with pytest.warns(UserWarning, match="neither input_ids nor inputs_embeds"), pytest.raises(ValueError, match="one"):
        model.model()
    with pytest.warns(UserWarning, match="under torch.func"), mock.patch.object(obstacles, "is_eager", bool):
        model(**rows(gpu))


@slow
def test_a_retained_graph_gives_its_gradients_again_after_other_replays(gpu):
    def loop(model):
        batch = {"input_ids": rows(gpu, seed=1)["input_ids"], "use_cache": False, "skip_logits": False}
        results = []
        for _ in range(3):
            loss = model(**batch).logits.square().mean()
            loss.backward(retain_graph=True)
            model(**batch | {"input_ids": rows(gpu)["input_ids"]}).logits.sum().backward()
            loss.backward()
            results.append(gradients(model))
        with pytest.raises(RuntimeError, match="backward through the graph a second time"):
            loss.backward()
        return results

    assert same_as_eager(gpt2(**DROPOUT), gpu, loop).replays == 4


@slow
def test_a_second_derivative_is_right(gpu):
    def loop(model):
        for seed in range(4):
            hidden = model(rows(gpu, seed=seed)["input_ids"], use_cache=False).last_hidden_state
            first = torch.autograd.grad(hidden.sin().sum(), list(model.parameters()), create_graph=True)
            sum(each.square().sum() for each in first).backward()
        return [gradients(model)]

    assert same_as_eager(llama(attention="eager").model, gpu, loop, 1e-3).replays == 2


@slow
def test_weights_that_are_stepped_or_moved_between_forward_and_backward_are_noticed(gpu):
    def loop(model):
        train(model, packed(gpu, 2))
        loss = model(**packed(gpu)[0]).loss
        for weight in model.model.parameters():
            old, weight.data = weight.data, weight.data.clone()
            if "graphs" in repr(model):
                old.fill_(torch.nan)  # as when FSDP frees it
        loss.backward()
        return [gradients(model)]

    model = same_as_eager(llama(), gpu, loop).model
    train(model, packed(gpu, 2))
    loss = model(**packed(gpu)[0]).loss
    model.model.norm.weight.detach().add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    assert replays(model) == 2


@slow
@pytest.mark.parametrize("has_room", [True, False])
def test_a_loop_with_an_eager_call_in_every_step_keeps_its_graphs_if_both_fit(gpu, monkeypatch, has_room):
    monkeypatch.setattr(pool, "free_bytes", lambda device: 1 << 40 if has_room else -1)
    monkeypatch.setattr(cache, "FREE_ATTEMPTS", 3)  # a snapshot and two captures

    def loop(model):
        score = torch.no_grad()(lambda step: model(**rows(gpu)))
        return train(model, [rows(gpu)] * 7, before=score)

    run = same_as_eager(llama(), gpu, loop)
    assert (run.replays, held(run.model)) == ((5, 1) if has_room else (2, 0))
    assert ["keep changing" in each for each in run.said] == [True] * (not has_room)


def synchronizing_layer():
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    return llama(rope_parameters=rope), {}


def layer_drop():
    return toys.toy("OPTForCausalLM", depth=1, layerdrop=0.3), {}


def running_statistics():
    model = llama()
    mlp(model).act_fn = torch.nn.BatchNorm1d(8)
    return model, {}


def synchronizing_and_drawing():
    model = llama(rope_parameters={"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4})
    config = LoKrConfig(target_modules=["up_proj"], r=2, rank_dropout=0.3, init_weights=False)
    return inject_adapter_in_model(config, model), {}


def frozen_backbone():
    model = llama()
    model.model.requires_grad_(False)
    return model, {}


REFUSALS = {
    synchronizing_layer: "a layer synchronizes",
    synchronizing_and_drawing: "draws random numbers",
    layer_drop: "random numbers on the host",
    running_statistics: "changes its buffers",
    frozen_backbone: "nothing in the backbone is trained",
    lambda: (llama(), {"use_cache": True}): "pass use_cache=False",
    lambda: (llama(), {"anything": [1]}): "`anything` is neither",
}


@slow
@pytest.mark.parametrize("case", REFUSALS, ids=REFUSALS.values())
def test_a_forward_that_no_graph_can_hold_is_found_before_any_capture(gpu, case):
    start, arguments = case()

    def loop(model):
        return [
            *train(model, [rows(gpu, seed=seed) | arguments for seed in range(4)]),
            *map(torch.Tensor.float, model.buffers()),
        ]

    run = same_as_eager(start, gpu, loop)
    assert run.replays == 0 and len(run.said) == 1 and REFUSALS[case] in run.said[0]
