"""Classifiers, bare backbones and users' subclasses gain what hangs on the backbone."""

import copy
import pickle

import pytest
import torch
import transformers

from fastfeed import fuse, unfuse
from tests.support import census, toys
from tests.support.census import DOCUMENTS, one_by_one, packed
from tests.support.model_calls import IDS, RIGHT, copied
from tests.support.oracles import error, gap, no_waits, no_warnings, tiny_gpt2, tiny_llama

pytestmark = [pytest.mark.model, pytest.mark.filterwarnings("ignore::FutureWarning")]

KINDS = {
    "a classifier": (transformers.AutoModelForSequenceClassification, torch.tensor([0, 1, 1])),
    "a tagger": (transformers.AutoModelForTokenClassification, IDS % 2),
    "a backbone": (transformers.AutoModel, None),
}


def built(kind, family=tiny_llama):
    config = family().config
    config.update({"pad_token_id": 0, "classifier_dropout": 0.0, "intermediate_size": config.vocab_size})
    return KINDS[kind][0].from_config(config)


def step(model, kind, device="cpu"):
    labels = KINDS[kind][1]
    arguments = {"input_ids": IDS, "attention_mask": RIGHT} | ({} if labels is None else {"labels": labels})
    arguments = {name: value.to(device) for name, value in arguments.items()}
    with no_waits(torch.device(device)):
        output = model(**arguments)
        return output[0], *torch.autograd.grad(output[0].sin().sum(), list(model.parameters()))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("family", [tiny_gpt2, tiny_llama])
def test_a_model_with_no_language_head_runs_the_kernels_with_no_sync_and_matches_the_unmodified_model(
    device, kind, family
):
    stock = built(kind, family)
    model = fuse(copy.deepcopy(stock)).to(device)
    with no_warnings():
        assert gap(step(model, kind, device), step(stock, kind)) < 2e-5
    assert ("residual adds" in repr(model)) == (device.type == "cuda")
    assert repr(model).count("fastfeed layers") == 1 and "no language-model head" in repr(model)


@pytest.mark.parametrize("kind", KINDS)
def test_it_copies_saves_and_unfuses(kind, tmp_path):
    stock = built(kind)
    model = pickle.loads(pickle.dumps(fuse(copy.deepcopy(stock))))
    assert gap(step(model, kind), step(stock, kind)) < 1e-5 and "with no sync" in repr(model)
    model.save_pretrained(tmp_path / "fused"), stock.save_pretrained(tmp_path / "stock")
    assert len({(tmp_path / name / "config.json").read_text() for name in ("fused", "stock")}) == 1
    assert repr(unfuse(model)) == repr(stock) and b"fastfeed" not in pickle.dumps(model)


def hidden_one_by_one(stock):
    return sorted(stock(torch.tensor([each])).last_hidden_state[0].sum(1).sin().sum().item() for each in DOCUMENTS)


@pytest.mark.parametrize("inside", ["nothing", "a classifier", "a language model", "a model that is gone"])
def test_a_backbone_that_is_called_by_itself_keeps_a_copys_documents_apart(inside):
    whole = built("a classifier") if inside == "a classifier" else tiny_llama()
    stock = copy.deepcopy(whole.model)
    backbone = fuse(whole.model) if inside == "nothing" else fuse(whole).model
    if inside == "a model that is gone":
        del whole
    batch = copied(packed())
    with torch.no_grad():
        hidden = backbone(batch["input_ids"], position_ids=batch["position_ids"]).last_hidden_state
    is_real = batch["input_ids"] != 0
    documents = (batch["position_ids"][is_real] == 0).cumsum(0) - 1
    sums = torch.zeros(len(DOCUMENTS)).index_add(0, documents, hidden[is_real].sum(1).sin())
    assert sorted(sums.tolist()) == pytest.approx(hidden_one_by_one(stock), abs=1e-4)


def test_an_encoder_takes_any_positions_and_a_bare_model_that_mixes_documents_refuses_them():
    batch = copied(packed())
    arguments = {"input_ids": batch["input_ids"], "position_ids": batch["position_ids"]}
    stock = toys.toy("BertForMaskedLM").bert
    assert error(fuse(copy.deepcopy(stock))(**arguments)[0], stock(**arguments)[0]) < 1e-5
    with pytest.raises(ValueError, match=r"MambaModel.*pack=False"):
        fuse(toys.toy("MambaForCausalLM").backbone)(**arguments)


def test_a_backbone_belongs_to_the_model_that_was_fused_last():
    model = tiny_llama()
    fuse(model.model), fuse(model), unfuse(model.model)
    assert model(IDS, labels=IDS).logits is None and repr(model).count("fastfeed layers") == 1
    assert "with no sync" in repr(model) and b"fastfeed" not in pickle.dumps(unfuse(model))


class Scaled(transformers.LlamaForCausalLM):
    read = staticmethod(lambda output: 0)

    def forward(self, input_ids, scale=1.0, **kwargs):
        output = super().forward(input_ids, **kwargs)
        output.loss = None if output.loss is None else scale * output["loss"] + 0 * output[0] + self.read(output)
        return output


class Squares(torch.autograd.Function):
    """It would take a stand-in for a constant, and give it no gradient."""

    @staticmethod
    def forward(ctx, logits):
        ctx.save_for_backward(logits)
        return logits.square().mean()

    @staticmethod
    def backward(ctx, upstream):
        return upstream * 2 * ctx.saved_tensors[0] / ctx.saved_tensors[0].numel()


def ops_of(model, arguments):
    with torch.profiler.profile() as profile:
        output = model(**arguments)
    return output, {event.name for event in profile.events()}


def test_a_subclass_that_calls_the_unmodified_forward_gets_the_fused_loss_and_keeps_documents_apart():
    stock = Scaled(tiny_llama().config)
    model = pickle.loads(pickle.dumps(fuse(copy.deepcopy(stock))))
    with no_warnings():
        model(**packed())
    output, ops = ops_of(model, copied(packed()) | {"scale": 3.0})
    assert "fastfeed::linear_cross_entropy" in ops and output.logits is None
    assert type(output) is transformers.modeling_outputs.CausalLMOutputWithPast and list(output) == ["loss"]
    assert error(output.loss, 3 * one_by_one(stock)) < 1e-5
    assert model(IDS, labels=IDS, skip_logits=False).logits.shape == (3, 12, 101)
    assert torch.equal(*(each.generate(IDS, max_new_tokens=3) for each in (model, stock)))
    assert type(unfuse(model)) is Scaled


READS = {
    "an attribute": lambda output: output.logits,
    "a key": lambda output: output["logits"],
    "an index": lambda output: output[1],
    "a slice": lambda output: output[1:][0],
    "get": lambda output: output.get("logits"),
    "items": lambda output: dict(output.items())["logits"],
    "values": lambda output: list(output.values())[1],
    "unpacked": lambda output: {**output}["logits"],
    "a tuple": lambda output: output.to_tuple()[1],
}


@pytest.mark.parametrize("way", READS)
def test_a_subclass_that_reads_the_logits_gets_real_ones(way, monkeypatch):
    monkeypatch.setattr(Scaled, "read", staticmethod(lambda output: Squares.apply(READS[way](output))))
    stock = Scaled(tiny_llama().config)
    model, arguments = fuse(copy.deepcopy(stock)), toys.inputs(stock)
    assert gap(census.step(model, arguments), census.step(stock, arguments)) < 1e-5
    assert error(model(**arguments).logits, stock(**arguments).logits) < 1e-5


class Masking(transformers.GPT2LMHeadModel):
    def forward(self, input_ids, labels=None, **kwargs):
        kwargs.pop("return_dict", None)
        labels = None if labels is None else labels.masked_fill(labels % 2 == 0, -100)
        loss, logits, *_ = super().forward(input_ids, labels=labels, return_dict=False, **kwargs)
        return {"loss": loss + Squares.apply(logits)}


def test_a_subclass_may_edit_the_labels_and_take_a_tuple():
    stock = Masking(tiny_gpt2().config)
    shifted = torch.nn.functional.pad(IDS[:, 1:], (0, 1), value=-100)
    loss = fuse(copy.deepcopy(stock))(IDS, labels=IDS, shift_labels=shifted)["loss"]
    assert error(loss, stock(IDS, labels=IDS)["loss"]) < 1e-5


@pytest.mark.slow
def test_a_subclass_compiles_whole():
    torch.compiler.reset()
    stock = Scaled(tiny_llama(num_hidden_layers=1).config)
    compiled = torch.compile(fuse(copy.deepcopy(stock)), fullgraph=True, backend="aot_eager")
    assert gap(census.step(compiled, packed()), census.step(stock, packed())) < 1e-5


class Distilling(transformers.LlamaForCausalLM):
    def forward(self, **kwargs):
        with torch.no_grad():
            self.lm_head.weight *= 2
            teacher = super().forward(**kwargs)
            self.lm_head.weight /= 2
        output = super().forward(**kwargs)
        output.loss = output.loss * teacher.logits.square().mean()
        return output


class Checkpointed(transformers.LlamaForCausalLM):
    def forward(self, **kwargs):
        output = torch.utils.checkpoint.checkpoint(super().forward, use_reentrant=False, **kwargs)
        output.loss = 2 * output.loss
        return output


@pytest.mark.parametrize("kind", [Distilling, Checkpointed])
def test_a_subclass_that_needs_labels_may_swap_weights_or_checkpoint_and_take_packed_rows(kind):
    stock = kind(tiny_llama().config)
    with no_warnings():
        assert gap(census.step(fuse(copy.deepcopy(stock)), packed()), census.step(stock, packed())) < 1e-5


class Normalised(transformers.LlamaModel):
    def forward(self, *args, **kwargs):
        return (super().forward(*args, **kwargs).last_hidden_state.tanh(),)


def test_a_subclass_of_a_backbone_builds_its_masks_with_no_sync(device):
    stock = Normalised(tiny_llama().config)
    model, batch = fuse(copy.deepcopy(stock)).to(device), packed(device)
    arguments = {name: batch[name] for name in ("input_ids", "position_ids")}
    with no_waits(device):
        (actual,) = model(**arguments)
    assert error(actual, stock(**{name: each.cpu() for name, each in arguments.items()}, use_cache=False)[0]) < 1e-5
