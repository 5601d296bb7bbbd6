"""`fuse(model, fp8=True)`, against the unmodified model with each frozen matmul's operands rounded to fp8."""

import copy
import pickle

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model

from fastfeed import fuse, unfuse
from fastfeed.backends import Backend
from fastfeed.models.linear import fp8
from tests.support import graph_runs
from tests.support.layer_checks import check_fp8
from tests.support.model_calls import IDS
from tests.support.oracles import error, gradients, no_waits, tiny_gpt2, tiny_llama

pytestmark = [pytest.mark.model, pytest.mark.filterwarnings("ignore:.*fan_in_fan_out")]


@pytest.fixture
def gpu(gpu, monkeypatch):
    """Layers of any size take fp8."""
    if not fp8.suits(gpu):
        pytest.skip("this GPU has no fp8")
    monkeypatch.setattr(fp8, "LEAST_RATIO", 0)
    return gpu


def base(**sizes):
    torch.manual_seed(0)
    return tiny_llama(**{"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1} | sizes).bfloat16()


def adapted(model, **options):
    torch.manual_seed(1)
    return get_peft_model(model, LoraConfig(**{"target_modules": "all-linear", "init_lora_weights": False} | options))


def step(model):
    model.zero_grad()
    ids = IDS.to(model.device)
    loss = model(input_ids=ids, labels=ids).loss
    loss.backward()
    return loss.detach()


@pytest.mark.parametrize("width", [48, 1040, pytest.param(32768 + 48, marks=pytest.mark.slow)])
def test_a_matmul_is_that_of_the_rounded_rows(gpu, width):
    check_fp8(gpu, width)


@pytest.mark.parametrize("bad", [torch.inf, torch.nan])
def test_a_value_that_is_not_finite_is_not_hidden(gpu, bad):
    rows = torch.ones(2, 48).bfloat16()
    rows[1, 5] = bad
    out = fp8.MATMUL.run(Backend.AUTO, gpu, rows.to(gpu), *fp8.quantized(torch.ones(16, 48).to(gpu)), None, True).cpu()
    assert out[0].isfinite().all() and not out[1].isfinite().any()


@pytest.mark.slow_when_simulated
@pytest.mark.parametrize(
    ("build", "options"),
    [
        (base, {}),
        (lambda: base(attention_bias=True), {"target_modules": ["q_proj", "v_proj"], "bias": "all"}),
        (lambda: tiny_gpt2(n_layer=1).bfloat16(), {}),
    ],
)
def test_every_frozen_matmul_runs_in_fp8_near_bf16_and_with_no_sync(gpu, build, options):
    plain = adapted(build(), **options).to(gpu)
    model = fuse(copy.deepcopy(plain), graphs=False, fp8=True)
    losses = step(model), step(fuse(plain, graphs=False))
    assert error(*losses) < 1e-2 and 1e-2 < error(gradients(model), gradients(plain)) < 0.2
    assert "4 fp8 matmuls" in repr(model) and "fp8" not in repr(plain)
    ids = IDS.to(gpu)
    with no_waits():
        model(input_ids=ids, labels=ids).loss.backward()


def test_small_and_trained_and_hooked_layers_stay_in_bf16(gpu, monkeypatch):
    model = fuse(adapted(base()).to(gpu), fp8=True)
    layer = model.model.model.layers[0]
    monkeypatch.setattr(fp8, "LEAST_RATIO", 17)  # which the 32 x 32 output projection misses
    layer.mlp.down_proj.base_layer.requires_grad_()
    layer.self_attn.k_proj.register_forward_hook(lambda *_: None)
    step(model)
    assert "1 fp8 matmuls" in repr(model) and layer.mlp.down_proj.base_layer.weight.grad.any()


def load_other_weights(model):
    model.load_state_dict({name: -each if "base_layer" in name else each for name, each in model.state_dict().items()})
    return model


CHANGES = {
    "load": load_other_weights,
    "merge, and adapt again": lambda model: adapted(model.merge_and_unload()),
    "merge an adapter that no step saw": lambda model: adapted(adapted(model.unload()).merge_and_unload()),
    "move away and back": lambda model: model.cpu(),
    "pickle": lambda model: pickle.loads(pickle.dumps(model)),
}


@pytest.mark.slow_when_simulated
@pytest.mark.filterwarnings("ignore:Already found a `peft_config`")
@pytest.mark.parametrize("change", CHANGES)
def test_weights_that_change_are_quantized_again(gpu, change):
    models = [fuse(adapted(base()).to(gpu), graphs=False, fp8=True) for _ in range(2)]
    step(models[0])
    used, fresh = (CHANGES[change](model).to(gpu) for model in models)
    assert torch.equal(step(used), step(fresh)) and "4 fp8 matmuls" in repr(used)


@pytest.mark.slow_when_simulated
def test_graphs_replay_it_under_gradient_checkpointing(gpu):
    plain = adapted(graph_runs.llama().bfloat16())
    models = [fuse(copy.deepcopy(plain).to(gpu), graphs=each, fp8=True) for each in (False, True)]
    models[1].gradient_checkpointing_enable()
    eager, graphed = (graph_runs.train(each, graph_runs.packed(gpu), torch.bfloat16)[0] for each in models)
    assert error(graphed, eager) < 1e-2 and graph_runs.replays(models[1]) == 3 and "fp8 matmuls" in repr(models[1])


def test_the_saved_adapters_and_the_unfused_model_are_ordinary_ones(gpu, tmp_path):
    model = fuse(adapted(base()).to(gpu), fp8=True)
    step(model)
    model.save_pretrained(tmp_path)
    loaded = PeftModel.from_pretrained(base(), tmp_path, is_trainable=True, torch_device="cpu").to(gpu)
    assert torch.equal(step(unfuse(model)), step(loaded))
    assert not any("fp8" in name for module in model.modules() for name in vars(module))


@pytest.mark.kernels
def test_an_older_gpu_is_refused_before_the_model_changes():
    from tests.gpusim.cuda import Card

    with Card(capability=(8, 6)):
        model = adapted(base()).to("cuda")
        with pytest.raises(ValueError, match=r"compute capability 8\.9 or more .* is on Simulated card 0"):
            fuse(model, fp8=True)
        assert "fastfeed" not in repr(model)


def test_a_cpu_is_refused_at_the_first_step_but_can_evaluate():
    model = fuse(adapted(base()), fp8=True)
    with pytest.raises(ValueError, match="the model is on cpu; pass fp8=False"):
        step(model)
    with torch.no_grad():
        assert model.eval()(input_ids=IDS).logits.isfinite().all()
    with pytest.raises(TypeError, match="fp8='yes'"):
        fuse(model, fp8="yes")


def shard(model):
    layer = model.model.model.layers[0].mlp.up_proj.base_layer
    layer.weight = type("Shard", (torch.nn.Parameter,), {})(layer.weight.detach(), False)
    return model


REFUSED = {
    "call get_peft_model": base,
    "computes in bf16": lambda: adapted(base().float()),
    "neither quantized nor sharded": lambda: shard(adapted(base())),
}


@pytest.mark.parametrize("cure", REFUSED)
def test_a_model_that_cannot_take_it_is_told_why(gpu, cure):
    with pytest.raises(ValueError, match=cure):
        step(fuse(REFUSED[cure]().to(gpu), fp8=True))


@pytest.mark.slow
def test_a_compiled_model_is_told_that_it_stays_in_bf16():
    with pytest.warns(UserWarning, match="fp8=True has no effect under"):
        step(torch.compile(fuse(adapted(base()), fp8=True), backend="eager", fullgraph=True))
