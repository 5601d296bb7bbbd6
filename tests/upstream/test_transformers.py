"""Each test fails when transformers moves a name that fastfeed/upstream/transformers.py uses."""

import inspect

import pytest
import torch
import transformers

from fastfeed.upstream import transformers as names
from tests.support import toys
from tests.support.oracles import tiny_llama
from tests.support.overrides import TRAINER_METHODS

pytestmark = pytest.mark.model


def test_a_config_names_its_attention_and_the_interfaces_read_that_name():
    assert [names.implementation_of(tiny_llama(name).config) for name in ("sdpa", "eager")] == ["sdpa", "eager"]
    attention = type(tiny_llama().model.layers[0].self_attn)
    assert f"config.{names.IMPLEMENTATION}" in inspect.getsource(attention)
    assert f"[config.{names.IMPLEMENTATION}]" in inspect.getsource(transformers.masking_utils)


def test_experts_read_their_implementations_name_and_have_a_default_gate():
    plain, own = (toys.toy(f"{name}ForCausalLM").model.layers[0].mlp.experts for name in ("Qwen3Moe", "GptOss"))
    assert names.has_default_gate(plain) and not names.has_default_gate(own)
    assert names.EXPERTS_IMPLEMENTATION in type(plain).forward.__code__.co_names


def test_an_assigned_loss_is_noticed():
    model = tiny_llama()
    assert not names.has_assigned_loss(model)
    model.loss_function = print
    assert names.has_assigned_loss(model)


@pytest.mark.skipif(transformers.__version__.startswith("5.17."), reason="it keeps no function for each layer")
def test_a_function_from_the_hub_is_noticed():
    repository = pytest.importorskip("kernels.layer.layer")
    layer = tiny_llama().model.layers[0].self_attn
    (rotation,) = names.hub_functions(layer)
    assert not names.has_hub_function(layer)
    rotation.forward = print
    assert names.has_hub_function(layer) and names.HUB_REPOSITORY in inspect.getsource(repository)


def test_a_device_map_keeps_the_forward_in_its_slot():
    hooks = pytest.importorskip("accelerate.hooks")
    layer = torch.nn.Identity()
    assert names.forward_slot(layer) == "forward"
    hooks.add_hook_to_module(layer, hooks.ModelHook())
    setattr(layer, names.forward_slot(layer), lambda: 7)
    assert layer() == 7 and names.forward_slot(layer) != "forward" and layer.forward.args == (layer,)


def test_trainer_has_each_private_method_that_ours_overrides_or_looks_for():
    pytest.importorskip("accelerate")
    from fastfeed.integrations.trainer import Trainer

    own = {name for kind in Trainer.__mro__ if kind.__module__.startswith("fastfeed.") for name in vars(kind)}
    overridden = {name for name in own if name[0] == "_" != name[1] and hasattr(transformers.Trainer, name)}
    assert overridden <= {*TRAINER_METHODS}
    assert [name for name in TRAINER_METHODS if f"self.{name}" not in inspect.getsource(transformers.Trainer)] == []


def test_trainer_reads_its_batch_size_and_its_gpus_from_these(tmp_path):
    pytest.importorskip("accelerate")
    arguments = transformers.TrainingArguments(tmp_path, per_device_train_batch_size=3, use_cpu=True, report_to=[])
    trainer = transformers.Trainer(tiny_llama(), arguments, train_dataset=[{"input_ids": [1]}] * 9)
    assert (names.train_batch_size(trainer), arguments.n_gpu) == (3, 0)
    names.set_train_batch_size(trainer, 9)
    names.use_one_gpu(arguments)
    assert (len(trainer.get_train_dataloader()), arguments.n_gpu) == (1, 1)
