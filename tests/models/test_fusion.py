import copy
import inspect
import json
import pickle

import pytest
import torch
import transformers

from fastfeed import FastFeed, fuse, unfuse
from tests.support.loss_checks import gpt2s_head
from tests.support.model_calls import CALLS, IDS, RIGHT, call
from tests.support.oracles import IGNORE, error, gradients, tiny_gpt2, tiny_llama

pytestmark = [pytest.mark.model, pytest.mark.filterwarnings("ignore:.*(not in use|gained nothing)")]


def assert_same_step(model, stock, arguments, stock_arguments=None):
    losses = []
    for each, given in ((model, arguments), (stock, stock_arguments or arguments)):
        each.zero_grad()
        losses.append(each(**given).loss)
        losses[-1].backward()
    assert error(*losses) < 1e-5 and error(gradients(model), gradients(stock)) < 2e-5


@pytest.fixture(params=[tiny_gpt2, tiny_llama])
def build(request):
    return request.param


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize(("attention", "checkpointing"), [("sdpa", False), ("sdpa", True), ("eager", False)])
def test_loss_and_gradients_match_the_unmodified_model(build, name, attention, checkpointing):
    stock = build(attention)
    if checkpointing:
        stock.gradient_checkpointing_enable()
    assert_same_step(fuse(copy.deepcopy(stock)), stock, call(name))


@pytest.mark.parametrize("items", [None, 0, torch.tensor(0), torch.tensor(0.0)])
@pytest.mark.parametrize("skip_logits", [True, False])
def test_a_step_with_no_target_has_a_loss_and_gradients_of_zero(items, skip_logits):
    model = fuse(tiny_gpt2())
    loss = model(IDS, labels=torch.full_like(IDS, IGNORE), num_items_in_batch=items, skip_logits=skip_logits).loss
    loss.backward()
    assert loss == 0 and not gradients(model).any()


def test_a_count_below_one_is_kept_and_one_in_16_bits_is_warned_of():
    stock = tiny_gpt2()
    model = fuse(copy.deepcopy(stock))
    assert_same_step(model, stock, call("labels") | {"num_items_in_batch": torch.tensor(0.5)})
    with pytest.warns(UserWarning, match="pass an integer tensor"):
        model(IDS, labels=IDS, num_items_in_batch=torch.tensor(33, dtype=torch.bfloat16))


def test_a_float_count_passes_the_cast_that_fsdp_applies_to_inputs():
    """As `fully_shard` does, this gives the model a subclass, and a first hook that casts float inputs."""

    def cast(module, args, kwargs):
        floats = {name: value for name, value in kwargs.items() if torch.is_tensor(value) and value.is_floating_point()}
        return args, kwargs | {name: value.bfloat16() for name, value in floats.items()}

    stock = tiny_gpt2()
    model = fuse(copy.deepcopy(stock))
    model.__class__ = type("Sharded", (type("FSDPModule", (), {}), type(model)), {})
    model.register_forward_pre_hook(cast, with_kwargs=True)
    assert_same_step(model, stock, call("labels") | {"num_items_in_batch": torch.tensor(1001.0)})


@pytest.mark.slow
def test_a_50_step_loss_curve_matches_the_unmodified_model(device):
    stock, curves = tiny_gpt2(), []
    for model, where in ((fuse(copy.deepcopy(stock)).to(device), device), (stock, "cpu")):
        optimizer, losses = torch.optim.AdamW(model.parameters(), 3e-3, foreach=False), []
        for batch in FastFeed(torch.arange(801) ** 2 % 37, 2, seq_len=8, device=where):
            losses.append(model(**batch).loss)
            losses[-1].backward()
            optimizer.step()
            optimizer.zero_grad()
        curves.append(torch.stack(losses).detach().cpu())
    assert len(curves[0]) == 50 and curves[0][-1] < 0.8 * curves[0][0]
    torch.testing.assert_close(*curves, rtol=1e-4, atol=0)


def test_unequal_micro_batches_equal_one_large_batch():
    stock, labels = tiny_gpt2(), CALLS["right padding"]["labels"]
    model = fuse(copy.deepcopy(stock))
    for rows in (slice(0, 1), slice(1, 3)):
        model(IDS[rows], labels=labels[rows], num_items_in_batch=19).loss.backward()
    stock(IDS, labels=labels).loss.backward()
    assert error(gradients(model), gradients(stock)) < 2e-5


def test_logits_come_back_only_where_they_can_be_wanted(build):
    stock = build().eval()
    model, expected = fuse(copy.deepcopy(stock)), stock(IDS, labels=IDS)
    assert list(model(IDS, labels=IDS)) == ["loss"]  # no logits, and no cache
    assert error(model(IDS).logits, expected.logits) < 1e-5
    with torch.no_grad():
        output = model(IDS, labels=IDS)
        assert error(output.logits, expected.logits) < 1e-5 and error(output.loss, expected.loss) < 1e-5
        assert model(IDS, labels=IDS, skip_logits=True).logits is None
        assert model.train()(IDS, labels=IDS).logits is None
    assert model(IDS, shift_labels=IDS).logits is not None  # Trainer takes `labels` away to compute its own loss
    assert model(IDS, labels=IDS, skip_logits=False).logits.shape == (3, 12, 101)


def test_evaluation_can_carry_its_cache_to_the_next_call(build):
    stock = build().eval()
    with torch.no_grad():
        losses = [
            each(IDS, labels=IDS, past_key_values=each(IDS, labels=IDS).past_key_values).loss
            for each in (fuse(copy.deepcopy(stock)), stock)
        ]
    assert error(*losses) < 1e-5


def test_other_outputs_and_inputs_still_work(build):
    stock = build("eager")
    model, embeds = fuse(copy.deepcopy(stock)), stock.get_input_embeddings()(IDS).detach()
    arguments = {"inputs_embeds": embeds, "labels": IDS, "output_hidden_states": True, "output_attentions": True}
    actual, expected = model(**arguments, use_cache=True), stock(**arguments)
    assert type(actual) is type(expected) and set(actual) == set(expected) - {"logits"}
    assert error(actual.hidden_states[-1], expected.hidden_states[-1]) < 1e-5
    assert error(actual.attentions[0], expected.attentions[0]) < 1e-5
    assert type(model(IDS, labels=IDS, return_dict=False)) is tuple
    with pytest.raises(TypeError, match="multiple values"):
        model(IDS, input_ids=IDS)
    with pytest.raises(ValueError, match="cut it as you cut"):
        model(IDS, shift_labels=IDS[:, 1:])


def test_unmasked_rows_keep_the_causal_fast_path_and_a_one_op_gelu():
    model = fuse(tiny_gpt2())
    with torch.profiler.profile(record_shapes=True) as profile:
        model(IDS, labels=IDS)
    masks = [event.input_shapes[3] for event in profile.events() if event.name == "aten::scaled_dot_product_attention"]
    names = [event.name for event in profile.events()]
    assert masks == [[], []] and names.count("aten::gelu") == 2 and "aten::tanh" not in names


def test_generate_save_and_signature_are_unchanged(build, tmp_path):
    stock = build().eval()
    model = fuse(copy.deepcopy(stock))
    for use_cache in (True, False):
        options = {"attention_mask": RIGHT.flip(1).long(), "max_new_tokens": 6, "use_cache": use_cache}
        assert torch.equal(model.generate(IDS, **options), stock.generate(IDS, **options))
    assert list(model.state_dict()) == list(stock.state_dict())
    assert inspect.signature(model.forward) == inspect.signature(stock.forward)
    model.save_pretrained(tmp_path)
    assert json.loads((tmp_path / "config.json").read_text())["architectures"] == [type(stock).__name__]
    assert torch.equal(type(stock).from_pretrained(tmp_path)(IDS).logits, stock(IDS).logits)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_is_fused_and_uses_its_own_weights(build, clone):
    stock = build()
    original = fuse(copy.deepcopy(stock))
    model = clone(original)
    for parameter in unfuse(original).parameters():
        parameter.detach().zero_()
    assert model(IDS, labels=IDS).logits is None and stock(IDS, labels=IDS).logits is not None
    assert_same_step(model, stock, call("labels"))


def test_unfuse_restores_the_unmodified_model(build):
    stock = build()
    model = unfuse(unfuse(fuse(fuse(copy.deepcopy(stock)))))
    assert type(model) is type(stock) and repr(model) == repr(stock)
    assert not any(module._forward_pre_hooks for module in model.modules())
    assert torch.equal(model(IDS, labels=IDS).logits, stock(IDS).logits)


def _hook(model):
    model.lm_head.register_forward_hook(lambda module, args, logits: logits / 3)


def _wrap(model):
    model.lm_head = torch.nn.Sequential(model.lm_head, torch.nn.Tanh())


def _own_loss(model):
    model.loss_function = lambda logits, labels, **_: logits.square().mean()


def _other_loss(model):
    model.loss_type = "ForMaskedLM"


def _bias(model):
    model.lm_head.bias = torch.nn.Parameter(torch.linspace(-2, 2, 101))


@pytest.mark.parametrize("change", [_hook, _wrap, _own_loss, _other_loss, _bias])
def test_a_head_changed_after_fusing_stays_exact(build, change):
    stock = build()
    model = fuse(copy.deepcopy(stock))
    change(model), change(stock)
    assert_same_step(model, stock, call("labels"))


@pytest.mark.pretrained
def test_real_gpt2_under_bf16_has_a_third_of_the_unmodified_gradient_error(hardware):
    from fastfeed import linear_cross_entropy

    hidden, weight, targets = gpt2s_head().values()
    targets = targets.to(hardware)

    def stock(hidden, weight, targets):
        return torch.nn.functional.cross_entropy(hidden @ weight.T, targets)

    def run(loss_of, dtype):
        leaves = [t.detach().to(hardware, dtype).requires_grad_() for t in (hidden, weight)]
        with torch.autocast(hardware.type, torch.bfloat16):  # it leaves float64 alone
            loss = loss_of(*leaves, targets)
        return torch.autograd.grad(loss, leaves)

    results = run(linear_cross_entropy, torch.float32), run(stock, torch.float32), run(stock, torch.float64)
    for ours, theirs, exact in zip(*results, strict=True):
        print(f"gradient error: fastfeed {error(ours, exact):.2%}, stock {error(theirs, exact):.2%}")
        assert error(ours, exact) < min(0.01, error(theirs, exact) / 3)


def test_rows_longer_than_the_context_are_refused():
    with pytest.raises(ValueError, match="36 tokens are longer than the model's context"):
        fuse(tiny_gpt2())(IDS.repeat(1, 3))
    with pytest.raises(ValueError, match="longer than the model's context"):
        fuse(tiny_gpt2())(**next(iter(FastFeed([[3] * 40], 1, pack=True, device="cpu"))))
    assert fuse(tiny_gpt2())(**next(iter(FastFeed([[3] * 20] * 2, 1, seq_len=40, pack=True, device="cpu")))).loss > 0


@pytest.mark.parametrize("fuse_first", [True, False])
@pytest.mark.parametrize(
    "adapter", [{}, {"target_modules": ["lm_head"]}, {"modules_to_save": ["lm_head"]}], ids=["body", "head", "saved"]
)
def test_lora_matches_the_unmodified_model_and_a_frozen_head_costs_no_matmul(build, fuse_first, adapter):
    peft = pytest.importorskip("peft")

    def adapted(model):
        torch.manual_seed(1)
        return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, **adapter))

    base = build()
    stock, model = adapted(copy.deepcopy(base)), adapted(fuse(base)) if fuse_first else fuse(adapted(base))
    assert_same_step(model, stock, call("documents"))
    with torch.profiler.profile(record_shapes=True) as profile:
        assert model(**call("labels")).logits is None
    with_the_head = [e for e in profile.events() if e.name == "aten::mm" and 128 in sum(e.input_shapes, [])]  # noqa: RUF017
    assert len(with_the_head) == (0 if "target_modules" in adapter else 2)  # the logits and dH, at the padded width
    assert unfuse(model)(**call("labels")).logits is not None


def test_resized_embeddings_match_the_unmodified_model(build):
    stock = build()
    model = fuse(copy.deepcopy(stock))
    for each in (stock, model):
        torch.manual_seed(1)
        each.resize_token_embeddings(140, mean_resizing=False)
    assert_same_step(model, stock, {"input_ids": IDS + 39, "labels": IDS + 39})


def test_a_quantised_head_is_exact():
    stock = tiny_llama().eval()
    model = fuse(copy.deepcopy(stock))
    for each in (stock, model):
        torch.ao.quantization.quantize_dynamic(each, {"lm_head"}, inplace=True)
    with torch.no_grad():
        assert error(model(IDS, labels=IDS, skip_logits=True).loss, stock(IDS, labels=IDS).loss) < 1e-4


@pytest.mark.pretrained
def test_real_smollm2_matches_the_unmodified_model_packed_and_not():
    name, texts = "HuggingFaceTB/SmolLM2-135M-Instruct", ["The cat sat on the mat.", "Paris is in France.", "Hi"]
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    results = []
    for prepare, pack in ((unfuse, False), (fuse, False), (fuse, True)):
        [batch] = FastFeed(texts, 3, seq_len=20, tokenizer=name, pack=pack, device="cpu")
        loss = prepare(model)(**batch).loss
        results.append(
            [loss, *torch.autograd.grad(loss, [model.lm_head.weight, model.model.layers[0].mlp.up_proj.weight])]
        )
    assert all(error(*pair) < 1e-4 for result in results[1:] for pair in zip(result, results[0], strict=True))
