"""Heads beyond GPT-2's: what the stand-in for logits follows, and what `fuse` says when it cannot."""

import contextlib
import copy
import gc
import pickle
import weakref

import pytest
import torch
import torch.nn.functional as F
import transformers

from fastfeed import FastFeed, fuse, unfuse
from fastfeed.models.head.logits import Trace
from tests.support import census, toys
from tests.support.oracles import error, gap, no_waits, no_warnings, numbered, tiny_gpt2

pytestmark = [pytest.mark.model, pytest.mark.filterwarnings("ignore::FutureWarning")]

FAMILIES = {
    "Gemma2ForCausalLM": {"final_logit_softcapping": 2.0},
    "CohereForCausalLM": {},
    "MixtralForCausalLM": {"router_aux_loss_coef": 0.5},
    "BertForMaskedLM": {},
    "BartForConditionalGeneration": {},
    "T5ForConditionalGeneration": {},
}


@pytest.fixture(params=FAMILIES)
def stock(request):
    return toys.toy(request.param, **FAMILIES[request.param])


def assert_same_step(model, stock, arguments, stock_arguments=None):
    results = census.step(model, arguments), census.step(stock, stock_arguments or arguments)
    assert gap(*results) < 1e-5


def takes_the_fused_op(model, arguments):
    with torch.profiler.profile() as profile:
        assert model(**arguments).logits is None
    return "fastfeed::linear_cross_entropy" in {event.name for event in profile.events()}


def _edited_in_place(logits):
    halved = logits / 2
    logits[..., 3] = -5.0  # `halved` came first, and must not see this
    return logits + halved


def _read_without_grad(logits):
    with torch.no_grad():
        logits.argmax(-1)
    return logits


OFFSET = torch.linspace(-1, 1, 9)
FOLLOWED = {
    "casts": lambda x: x.float().to(torch.float32).to(device=x.device).contiguous(),
    "softcap": lambda x: 3 * torch.tanh(x * 0.7 / 3),
    "bias after a scale": lambda x: (OFFSET + x / 4 + OFFSET[None, None]).tanh(),
    "rows": lambda x: x[:, 1:][..., :-1, :].reshape(2, -1, x.size(-1))[torch.tensor([[True, False]] * 2)],
    "vocabulary": lambda x: x[..., :7],
    "a row to a line": lambda x: x.view(8, -1),
}
COMPUTED = {
    "bias after tanh": lambda x: x.tanh() + OFFSET,
    "tanh twice": lambda x: x.tanh().tanh(),
    "a negative scale": lambda x: x * -2,
    "a scale for each id": lambda x: x * OFFSET,
    "a bias for each row": lambda x: x + torch.arange(36.0).view(4, 9).sin(),
    "divided into": lambda x: 2 / (x.exp() + 1) - (1 - x),
    "folded": lambda x: x.view(-1, 18),
    "a column": lambda x: x[None][0, :, :, torch.arange(8)],
    "in a list": lambda x: torch.cat([x, x], 1),
    "a property": lambda x: x.mT,
    "scaled in place": lambda x: x.mul_(2),
    "edited in place": _edited_in_place,
    "read without grad": _read_without_grad,
}


@pytest.mark.parametrize("name", FOLLOWED | COMPUTED)
@pytest.mark.parametrize("is_deferred", [True, False])
def test_a_stand_in_gives_the_loss_of_real_logits(name, is_deferred):
    leaves = [torch.randn(shape, requires_grad=True) for shape in ((2, 4, 5), (9, 5), (9,))]
    trace = Trace(None, None, [])
    results = []
    for logits in (trace.of_head(*leaves) if is_deferred else trace.of_tensor(F.linear(*leaves)), F.linear(*leaves)):
        logits = (FOLLOWED | COMPUTED)[name](logits)
        logits = logits.reshape(-1, logits.shape[-1])
        loss = torch.nn.CrossEntropyLoss(label_smoothing=0.1)(logits, torch.arange(logits.shape[0]) % 4)
        results.append([loss, *torch.autograd.grad(loss, leaves)])
    assert gap(*results) < 1e-5
    assert (trace.unknown_use is None) == (name in FOLLOWED)


def test_class_weights_and_soft_targets_get_real_logits():
    hidden, weight = torch.randn(4, 5), torch.randn(9, 5)
    for options in ({"target": torch.arange(4), "weight": OFFSET.abs()}, {"target": torch.rand(4, 9)}):
        actual = F.cross_entropy(Trace(None, None, []).of_head(hidden, weight, None), **options)
        assert error(actual, F.cross_entropy(hidden @ weight.T, **options)) < 1e-6


@pytest.mark.parametrize("checkpointing", [False, True])
def test_a_family_takes_the_fused_op_and_matches_the_unmodified_model_in_silence(stock, checkpointing):
    if checkpointing:
        stock.gradient_checkpointing_enable()
    model, arguments = fuse(copy.deepcopy(stock)), toys.inputs(stock, padded=True)
    with no_warnings():
        assert_same_step(model, stock, arguments)
    assert takes_the_fused_op(model, arguments)


def test_logits_and_tuples_are_real_and_match_the_unmodified_model(stock):
    model, arguments = fuse(copy.deepcopy(stock)).eval(), toys.inputs(stock)
    with torch.no_grad():
        actual, expected = model(**arguments), stock.eval()(**arguments)
    assert type(actual.logits) is torch.Tensor and error(actual.logits, expected.logits) < 1e-6
    assert error(actual.loss, expected.loss) < 1e-6
    leaves = torch.utils._pytree.tree_leaves(model(**arguments, return_dict=False))
    assert {type(leaf) for leaf in leaves} == {torch.Tensor}


@pytest.mark.slow
def test_copies_saving_generation_and_unfuse_work_in_every_family(stock, tmp_path):
    model, arguments = fuse(copy.deepcopy(stock)), toys.inputs(stock)
    model.save_pretrained(tmp_path)
    for other in (pickle.loads(pickle.dumps(model)), type(model).from_pretrained(tmp_path).train()):
        assert takes_the_fused_op(other, arguments)
        assert_same_step(other, stock, arguments)
    if isinstance(stock, transformers.GenerationMixin):
        stock.config.output_router_logits = model.config.output_router_logits = False
        ids = [each.eval().generate(arguments["input_ids"], max_new_tokens=4) for each in (model, stock)]
        assert torch.equal(*ids)
    assert type(unfuse(model)) is type(stock) and repr(model) == repr(stock)
    assert b"fastfeed" not in pickle.dumps(model)


@pytest.mark.slow
def test_lora_works_in_every_family(stock):
    peft = pytest.importorskip("peft")
    stock = peft.get_peft_model(stock, peft.LoraConfig(target_modules="all-linear", init_lora_weights=False))
    model = fuse(copy.deepcopy(stock))
    assert_same_step(model, stock, toys.inputs(stock))
    assert takes_the_fused_op(model, toys.inputs(stock))


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in FAMILIES if name != "MixtralForCausalLM"])
def test_a_family_compiles_whole_with_the_fused_op(name):
    torch.compiler.reset()
    stock = toys.toy(name, depth=1, **FAMILIES[name]).eval()  # older torch cannot trace Bart's LayerDrop
    compiled = torch.compile(fuse(copy.deepcopy(stock)), fullgraph=True, backend="aot_eager")
    assert_same_step(compiled, stock, toys.inputs(stock, padded=True))
    assert takes_the_fused_op(compiled, toys.inputs(stock, padded=True))


@pytest.mark.slow
@pytest.mark.parametrize(("attention", "padded"), [("sdpa", False), ("sdpa", True), ("eager", True)])
@pytest.mark.parametrize(
    "name",
    [
        *(f"{family}ForCausalLM" for family in ("Gemma3", "Mistral", "Qwen3", "Phi", "GPTNeoX", "Qwen3Moe")),
        *("BertForMaskedLM", "T5ForConditionalGeneration", "BartForConditionalGeneration"),
    ],
)
def test_a_family_never_synchronizes_and_matches_the_cpu(gpu, name, attention, padded):
    stock = toys.toy(name, attention, output_router_logits=False)
    model, arguments = fuse(copy.deepcopy(stock)).to(gpu), toys.inputs(stock, padded, gpu)
    with contextlib.nullcontext() if "Moe" in name else no_waits():  # in fp32, torch's grouped matmul synchronizes
        actual = census.step(model, arguments)
    expected = census.step(stock, toys.inputs(stock, padded))
    assert max(error(*pair) for pair in zip(actual, expected, strict=True)) < 2e-5


@pytest.mark.slow
@pytest.mark.kernels
@pytest.mark.parametrize(
    ("capability", "dtype", "syncs"),
    [
        ((9, 0), torch.bfloat16, set()),
        ((9, 0), torch.float32, {"_grouped_mm"}),
        ((8, 0), torch.bfloat16, {"_grouped_mm"}),
    ],
)
def test_a_mixture_of_experts_synchronizes_only_where_torchs_grouped_matmul_does(capability, dtype, syncs):
    from tests.gpusim.cuda import Card

    stock = toys.toy("Qwen3MoeForCausalLM", output_router_logits=False, experts_implementation="grouped_mm")
    with Card(capability) as card:
        model, arguments = fuse(stock).to("cuda", dtype), toys.inputs(stock, device="cuda")
        card.past_first_use()
        census.step(model, arguments)
    assert set(card.waits) == syncs


@pytest.mark.parametrize("name", ["BartForCausalLM", "XGLMForCausalLM", "XLMWithLMHeadModel", "MambaForCausalLM"])
def test_a_feeds_targets_and_count_take_effect_in_heads_that_do_not_shift_or_drop_them(name):
    stock = toys.toy(name)
    batch = next(iter(FastFeed(torch.arange(3, 90), 2, seq_len=8, device="cpu")))
    logits = stock(input_ids=batch["input_ids"]).logits
    expected = F.cross_entropy(logits.flatten(0, 1), batch["shift_labels"].flatten(), reduction="sum") / 50
    assert error(fuse(stock)(**batch, num_items_in_batch=torch.tensor(50)).loss, expected) < 1e-6


def test_arguments_that_a_head_ignores_are_named():
    stock = toys.toy("BertForMaskedLM")
    arguments = toys.inputs(stock)
    with pytest.warns(UserWarning, match="ignores num_items_in_batch"):
        assert_same_step(fuse(copy.deepcopy(stock)), stock, arguments | {"num_items_in_batch": 7})
    with pytest.warns(UserWarning, match=r"masked\(data"):
        fuse(stock)(**arguments, shift_labels=arguments["labels"])


class Doubled(transformers.GPT2LMHeadModel):
    def forward(self, *args, **kwargs):
        output = transformers.GPT2LMHeadModel.forward(self, *args, **kwargs)
        output.loss = 2 * output.loss + output.logits.mean()
        return output


class OwnLoss(transformers.GPT2LMHeadModel):
    loss_function = staticmethod(lambda logits, *_, **__: logits.sin().sum())


def _hooked_around_the_head():
    model = toys.toy("BertForMaskedLM")
    model.cls.register_forward_hook(lambda module, args, logits: logits * isinstance(logits, torch.Tensor))
    return model


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (lambda: Doubled(tiny_gpt2().config), "does not hand `labels` to transformers' own"),
        (lambda: OwnLoss(tiny_gpt2().config), "loss_function of its own"),
        (_hooked_around_the_head, "`cls`, around its output layer"),
        (lambda: toys.toy("MobileBertForMaskedLM"), "does not come from its output layer"),
    ],
)
def test_a_model_that_gains_nothing_is_exact_and_says_so_once(build, reason):
    stock = build()
    model = fuse(copy.deepcopy(stock))
    with pytest.warns(UserWarning, match=f"gained nothing.*{reason}") as caught:
        for _ in range(2):
            assert_same_step(model, stock, toys.inputs(stock))
    assert len(caught) == 1 and caught[0].filename == census.__file__ and reason in repr(model)


def test_a_replaced_cross_entropy_never_meets_a_stand_in(monkeypatch):
    seen = []
    monkeypatch.setattr(F, "cross_entropy", lambda logits, *_, **__: seen.append(type(logits)) or logits.sum())
    with pytest.warns(UserWarning, match="cross_entropy has been replaced"):
        fuse(tiny_gpt2())(numbered(2), labels=numbered(2))
    assert seen == [torch.Tensor]


def test_what_is_no_transformers_model_or_has_a_wrapped_forward_is_refused_by_name():
    wrapped = tiny_gpt2()
    wrapped.forward = torch.autocast("cpu")(wrapped.forward)
    for model in (torch.nn.Linear(2, 2), wrapped):
        with pytest.raises((TypeError, ValueError), match=type(model).__name__):
            fuse(model)


def test_printing_a_model_shows_what_was_fused():
    model = fuse(toys.toy("Gemma2ForCausalLM"))
    assert "first call" in repr(model) and "2 rotary embeddings, 2 activations, 9 RMS norms" in repr(model)
    model(**toys.inputs(model))
    assert "loss: one op with lm_head\n" in repr(model) and "with no sync" in repr(model)
    assert "2 gelu_new" in repr(fuse(tiny_gpt2())) and "layers: left alone" in repr(fuse(toys.toy("BloomForCausalLM")))


def test_a_caller_with_its_own_loss_is_told_once_and_only_in_training():
    model, ids = fuse(tiny_gpt2()), numbered(2)
    with no_warnings():
        model(ids, skip_logits=False)
        model.eval()(ids)
        model.train().generate(ids, max_new_tokens=1)
    with pytest.warns(UserWarning, match="fused loss is not in use") as caught:
        model(ids), model(ids)
    assert len(caught) == 1


def test_a_step_keeps_no_tensor_alive_until_a_garbage_collection():
    model, kept = fuse(tiny_gpt2()).eval(), []
    model.transformer.ln_f.register_forward_hook(lambda module, args, hidden: kept.append(weakref.ref(hidden)))
    gc.disable()
    try:
        model(numbered(2), labels=numbered(2)).loss.backward()
        with torch.no_grad():
            kept.append(weakref.ref(model(numbered(2), labels=numbered(2)).logits))
        assert [tensor() for tensor in kept] == [None] * 3
    finally:
        gc.enable()


@pytest.mark.parametrize("fuse_first", [False, True])
def test_a_device_map_with_an_offloaded_head_reaches_the_fused_op(tmp_path, fuse_first):
    accelerate = pytest.importorskip("accelerate")
    stock = toys.toy("Qwen2ForCausalLM")
    stock.lm_head.requires_grad_(False)
    model = fuse(copy.deepcopy(stock)) if fuse_first else copy.deepcopy(stock)
    accelerate.dispatch_model(model, {"model": "cpu", "lm_head": "disk"}, offload_dir=tmp_path)
    assert_same_step(fuse(model), stock, toys.inputs(stock))
    assert takes_the_fused_op(model, toys.inputs(stock)) and model.lm_head.weight.is_meta
    assert error(unfuse(model)(**toys.inputs(stock)).logits, stock(**toys.inputs(stock)).logits) < 1e-6


def test_a_model_stays_fused_through_accelerates_unwrapping():
    accelerate = pytest.importorskip("accelerate")
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    try:
        accelerator = accelerate.Accelerator(cpu=True, mixed_precision="bf16")
        model = accelerator.prepare(fuse(tiny_gpt2()))
        arguments = toys.inputs(model)
        assert takes_the_fused_op(model, arguments)
        assert takes_the_fused_op(accelerator.unwrap_model(model, keep_fp32_wrapper=False), arguments)
        assert takes_the_fused_op(fuse(unfuse(model)), arguments)
    finally:
        accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


@pytest.mark.pretrained
@pytest.mark.parametrize(
    ("name", "kind"),
    [("google-bert/bert-base-uncased", "AutoModelForMaskedLM"), ("openai/whisper-tiny", "AutoModelForSpeechSeq2Seq")],
)
def test_real_weights_match_the_unmodified_model(name, kind):
    stock = getattr(transformers, kind).from_pretrained(name, dtype=torch.float32)
    arguments = toys.inputs(stock, padded=True)
    expected = census.step(stock, arguments)
    actual = census.step(fuse(stock), arguments)
    assert max(error(*pair) for pair in zip(actual, expected, strict=True)) < 1e-4
    assert takes_the_fused_op(stock, arguments)
