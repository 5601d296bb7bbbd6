"""A fused model's LoRA layers give what peft's own code gives."""

import contextlib
import copy

import pytest
import torch
import torch.nn.functional as F
from peft import LoraConfig, get_peft_model

from fastfeed import fuse, unfuse
from fastfeed.models.layers import linear
from fastfeed.models.linear import adapters
from tests.support import graph_runs, toys
from tests.support.layer_checks import check_dropouts
from tests.support.model_calls import IDS
from tests.support.oracles import error, gap, gradients, no_warnings, swapped_layers_on_the_cpu, tiny_gpt2, tiny_llama

pytestmark = [pytest.mark.model, pytest.mark.filterwarnings("ignore:.*(fan_in_fan_out|tie_word_embeddings|tied)")]


@pytest.fixture
def references():
    with swapped_layers_on_the_cpu():
        yield


def adapted(base, **options):
    torch.manual_seed(1)
    usual = {"r": 4, "lora_alpha": 12, "target_modules": "all-linear", "init_lora_weights": False}
    return get_peft_model(base, LoraConfig(**usual | options)).train()


def pair(base, **options):
    return fuse(adapted(copy.deepcopy(base), **options)), adapted(base, **options)


def step(model, dtype=None):
    model.zero_grad()
    ids = IDS.to(model.device)
    with torch.autocast(model.device.type, dtype, enabled=dtype is not None):
        loss = model(input_ids=ids, labels=ids).loss
    if loss.requires_grad:
        loss.backward()
    return [loss, *(weight.grad for weight in model.parameters() if weight.grad is not None)]


def fast_layers(model):
    words = repr(model).split(" LoRA layers")
    return int(words[0].split()[-1]) if len(words) > 1 else 0


def layer(model, name="q_proj"):
    return next(module for path, module in model.named_modules() if path.endswith(name))


CONFIGS = {
    "all linear": ({}, 14),
    "two of a group": ({"target_modules": ["q_proj", "v_proj"]}, 4),
    "ranks and scalings": ({"rank_pattern": {"k_proj": 2, "up_proj": 7}, "alpha_pattern": {"k_proj": 6}}, 14),
    "rank-stabilised": ({"use_rslora": True}, 14),
    "trained biases": ({"bias": "all"}, 14),
    "one layer": ({"layers_to_transform": [1], "target_modules": ["o_proj"]}, 1),
    "DoRA": ({"use_dora": True}, 0),
    "a bias on B": ({"lora_bias": True}, 0),
}


@pytest.mark.parametrize("name", CONFIGS)
def test_any_targets_ranks_and_scalings_give_pefts_gradients(references, name):
    options, count = CONFIGS[name]
    model, original = pair(tiny_llama(attention_bias=True, mlp_bias=True), **options)
    exact = step(copy.deepcopy(original).double())
    ours, theirs = (gap(step(each), exact) for each in (model, original))
    assert ours < max(1e-4, 2 * theirs) < 1e-3 and fast_layers(model) == count


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["GPT2LMHeadModel", "Qwen3ForCausalLM", "Phi3ForCausalLM", "Gemma2ForCausalLM", "OlmoForCausalLM"]
)
def test_other_families_take_the_fast_path_in_every_layer(references, name):
    options = {"clip_qkv": 0.5} if "Olmo" in name else {}  # which edits the projections in place
    model, original = pair(toys.toy(name, **options))
    assert gap(step(model.eval()), step(original.eval())) < 1e-4
    assert fast_layers(model) == sum(hasattr(module, "lora_A") for module in original.modules())


@pytest.mark.slow_when_simulated
@pytest.mark.parametrize(
    ("build", "weights", "autocast"),
    [
        (tiny_llama, torch.bfloat16, torch.bfloat16),
        (tiny_llama, torch.bfloat16, None),
        (tiny_gpt2, torch.bfloat16, None),
        (tiny_gpt2, torch.float32, torch.float16),
    ],
)
def test_in_16_bits_it_is_as_near_to_fp32_as_peft_is(gpu, build, weights, autocast):
    model, original = pair(build().to(weights), bias="all")
    exact = copy.deepcopy(original).float()
    step(exact)
    for each in (model, original):
        step(each.to(gpu), autocast)
    ours, theirs = (error(gradients(each), gradients(exact)) for each in (model, original))
    assert ours < 1.5 * theirs and fast_layers(model) > 0
    assert all(weight.grad.dtype == weight.dtype for weight in model.parameters() if weight.requires_grad)


def test_fp16_without_autocast_does_not_lose_the_small_gradients_of_a_young_adapter(references):
    model, original = pair(tiny_llama().half())
    for each in (model, original):
        for name, weight in each.named_parameters():
            weight.data.mul_(1e-6 if "lora_B" in name else 1)
        step(each)
    assert error(*(layer(each).lora_A["default"].weight.grad for each in (model, original))) < 0.02


def switch(model):
    torch.manual_seed(2)
    model.add_adapter("other", LoraConfig(r=2, target_modules=["q_proj", "up_proj"], init_lora_weights=False))
    model.set_adapter("other")


def use_both(model):
    switch(model)
    model.base_model.set_adapter(["default", "other"])


EDITS = {
    "switch": switch,
    "two at once": use_both,
    "disable": lambda model: model.base_model.disable_adapter_layers(),
    "merge": lambda model: model.merge_adapter(),
    "scale": lambda model: layer(model).set_scale("default", 3),
    "a scale that is a tensor": lambda model: layer(model).scaling.update(default=torch.tensor(2.0)),
    "edit": lambda model: layer(model).lora_B["default"].weight.data.mul_(3),
    "freeze A": lambda model: [each.requires_grad_(False) for name, each in model.named_parameters() if "_A" in name],
    "train the base": lambda model: layer(model).base_layer.requires_grad_(),
    "hook the layer": lambda model: layer(model).register_forward_hook(lambda *call: call[-1] * 2),
    "hook A": lambda model: layer(model).lora_A["default"].register_forward_hook(lambda *call: call[-1] * 2),
    "hook the base": lambda model: layer(model).base_layer.register_forward_hook(lambda *call: call[-1] * 2),
    "replace the dropout": lambda model: layer(model).lora_dropout.update({"default": torch.nn.Tanh()}),
    "parametrize the base": lambda model: torch.nn.utils.parametrizations.weight_norm(layer(model).base_layer),
    "double precision": lambda model: model.double(),
}


@pytest.mark.parametrize("edit", EDITS)
def test_a_change_between_steps_takes_effect(references, edit):
    model, original = pair(tiny_llama(num_hidden_layers=1))
    step(model)
    for each in (model, original):
        EDITS[edit](each)
    assert gap(step(model), step(original)) < 1e-4


def test_offloaded_checkpoints_allow_a_forward_without_the_adapter_before_backward(references):
    """As in DPO, whose reference model is the policy with its adapter disabled."""
    model, original = pair(tiny_llama(num_hidden_layers=1))
    model.gradient_checkpointing_enable({"use_reentrant": True})
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda x: x):
        loss = model(input_ids=IDS, labels=IDS).loss
    with torch.no_grad(), model.disable_adapter():
        model(input_ids=IDS, labels=IDS)
    loss.backward()
    step(original)
    assert error(gradients(model), gradients(original)) < 1e-4


def test_an_empty_input_is_left_to_peft(references):
    model, _ = pair(tiny_llama(num_hidden_layers=1))
    assert linear.project(layer(model), torch.ones(0, 16)).shape == (0, 16)


def test_an_input_on_another_device_is_pefts_to_refuse(references):
    model, _ = pair(tiny_llama(num_hidden_layers=1))
    layer(model).lora_B.to("meta")
    with pytest.raises(RuntimeError, match="meta"):
        step(model)


@pytest.mark.slow_when_simulated
@pytest.mark.parametrize("checkpoints", [False, True])
def test_dropout_gives_pefts_gradients_under_the_same_masks(gpu, monkeypatch, checkpoints):
    model, original = pair(tiny_llama(num_hidden_layers=1), lora_dropout=0.3)
    if checkpoints:
        model.gradient_checkpointing_enable()
    drawn, real = {}, adapters.DROPOUT.run

    def noted(backend, device, source, branch, copies, total):
        drawn.setdefault(int(branch.seed), (branch._replace(seed=branch.seed.cpu()), copies))
        return real(backend, device, source, branch, copies, total)

    monkeypatch.setattr(adapters.DROPOUT, "run", noted)
    actual = step(model.to(gpu))
    masks = [(branch, copies, at) for branch, copies in drawn.values() for at in range(copies)]

    def masked(x, *_):
        branch, copies, at = masks.pop(0)
        return x * adapters.dropouts(torch.ones_like(x).flatten(0, 1), 0.3, branch.seed, copies)[at].view_as(x)

    assert [copies for _, copies in drawn.values()] == [3, 1, 2, 1]
    monkeypatch.undo()
    monkeypatch.setattr(F, "dropout", masked)
    assert gap(actual, step(original)) < 1e-4 and masks == []


def test_each_copy_drops_its_own_share_and_the_sum_is_the_gradient(gpu):
    check_dropouts(gpu)


@pytest.mark.parametrize("rate", [0.0, 1e-9])
def test_a_second_derivative_is_pefts(references, rate):
    def penalty(model):
        trained = [weight for weight in model.parameters() if weight.requires_grad]
        logits = model(input_ids=IDS, **{"skip_logits": False} if model is fast else {}).logits
        first = torch.autograd.grad(logits.sin().sum(), trained, create_graph=True)
        return torch.autograd.grad(sum(each.square().sum() for each in first), trained)

    fast, original = pair(tiny_llama("eager", num_hidden_layers=1), lora_dropout=rate)
    assert gap(penalty(fast), penalty(original)) < 1e-3 and fast_layers(fast) == 7


def four_bit(folder, dtype, nested):
    from transformers import AutoModelForCausalLM, BitsAndBytesConfig

    pytest.importorskip("bitsandbytes")
    torch.manual_seed(0)
    tiny_llama(hidden_size=64, intermediate_size=128, attention_bias=True, num_hidden_layers=1).save_pretrained(folder)
    nf4 = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_compute_dtype": dtype, "bnb_4bit_use_double_quant": nested}
    config = BitsAndBytesConfig(load_in_4bit=True, **nf4)
    return [
        adapted(AutoModelForCausalLM.from_pretrained(folder, quantization_config=config, dtype=dtype, device_map="cpu"))
        for _ in range(2)
    ]


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "nested", "limit"), [(torch.float32, False, 1e-4), (torch.bfloat16, True, 0.2)])
def test_a_4_bit_base_gives_pefts_gradients_and_is_never_kept_whole(references, tmp_path, dtype, nested, limit):
    model, original = four_bit(tmp_path, dtype, nested)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda each: saved.append(each.shape) or each, lambda each: each):
        step(fuse(model))
    step(original)
    assert error(gradients(model), gradients(original)) < limit and fast_layers(model) == 7
    assert (128 * 64 // 2, 1) in saved and not {(128, 64), (64, 128)} & set(saved)


@pytest.mark.slow_when_simulated
def test_graphs_replay_the_fast_path(gpu):
    def loop(model):
        return graph_runs.train(adapted(model, lora_dropout=0.1), graph_runs.packed(gpu), torch.bfloat16)

    run = graph_runs.same_as_eager(graph_runs.llama().bfloat16(), gpu, loop, 2e-2)
    assert (run.replays, run.said, fast_layers(run.model)) == (3, [], 7)


@pytest.mark.slow
def test_a_4_bit_weight_is_dequantised_straight_into_the_dtype_of_the_matmul(references, tmp_path):
    model, original = four_bit(tmp_path, torch.float32, False)
    for module in model.modules():
        if state := getattr(getattr(module, "weight", None), "quant_state", None):
            state.dtype = torch.bfloat16  # as in a model that was loaded so, and then prepared for training
    assert gap(step(fuse(model)), step(original)) < 1e-4


def test_a_4_bit_layer_that_is_not_quantized_yet_runs_its_own_code(references, monkeypatch):
    layer = pytest.importorskip("bitsandbytes").nn.Linear4bit(64, 64)
    monkeypatch.setattr(torch.nn.Module, "_call_impl", lambda self, x: "its own")
    assert linear.project(layer, torch.ones(2, 64)) == "its own"


@pytest.mark.slow
def test_graphs_replay_a_4_bit_base(gpu, tmp_path):
    models = [fuse(each.to(gpu), graphs=bool(at)) for at, each in enumerate(four_bit(tmp_path, torch.bfloat16, True))]
    eager, graphed = (graph_runs.train(each, graph_runs.packed(gpu), torch.bfloat16)[0] for each in models)
    assert error(graphed, eager) < 1e-2 and graph_runs.replays(models[1]) == 3


HEADS = {
    "saved": {"modules_to_save": ["lm_head"]},
    "saved with the embedding": {"modules_to_save": ["lm_head", "embed_tokens"]},
    "tied rows": {"trainable_token_indices": [int(IDS[0, 1]), 3]},
    "rows of the head": {"trainable_token_indices": {"lm_head": [int(IDS[0, 1]), 3]}},
}


@pytest.mark.parametrize("name", HEADS)
@pytest.mark.parametrize("is_disabled", [False, True])
def test_a_head_that_peft_trains_keeps_the_fused_loss(name, is_disabled):
    base = tiny_llama(tie_word_embeddings=name == "tied rows")
    model, original = pair(base, target_modules=["q_proj"], **HEADS[name])
    results = []
    for each in (model, original):
        for weight in (weight for weight in each.parameters() if weight.requires_grad):
            weight.data.mul_(1.5)
        with each.disable_adapter() if is_disabled else contextlib.nullcontext(), no_warnings():
            results.append(step(each))
    assert gap(*results) < 1e-4 and "one op with lm_head" in repr(model)


def test_a_hook_inside_pefts_head_takes_effect():
    model, original = pair(tiny_llama(), target_modules=["q_proj"], modules_to_save=["lm_head"])
    for each in (model, original):
        each.lm_head.modules_to_save["default"].register_forward_hook(lambda *call: call[-1] * 2)
    with pytest.warns(UserWarning, match="adapted, quantised or hooked"):
        assert gap(step(model), step(original)) < 1e-4


def test_the_files_and_the_unfused_model_are_pefts(references, tmp_path):
    model, original = pair(tiny_llama())
    step(model)
    for name, each in (("ours", model), ("theirs", original)):
        each.save_pretrained(tmp_path / name)
    saved = [(tmp_path / name / "adapter_model.safetensors").read_bytes() for name in ("ours", "theirs")]
    assert saved[0] == saved[1] and gap(step(unfuse(model)), step(original)) == 0
