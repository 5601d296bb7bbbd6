"""Packed documents stay apart, or there is an error that names the cure."""

import contextlib
import copy

import pytest
import torch
import transformers

from fastfeed import FastFeed, fuse, hints
from tests.support import census, toys
from tests.support.census import DOCUMENTS, one_by_one, packed
from tests.support.flash_package import with_flash
from tests.support.model_calls import LOOSE_CALLS, copied, without
from tests.support.oracles import IGNORE, error, gradients, no_waits, no_warnings, tiny_gpt2, tiny_llama
from tests.support.trainers import evaluated

pytestmark = [pytest.mark.model, pytest.mark.filterwarnings("ignore::FutureWarning")]


def assert_one_by_one(model, stock, batch):
    losses = model(**batch).loss, one_by_one(stock)
    sum(loss.cpu() for loss in losses).backward()
    assert error(*losses) < 1e-5 and error(gradients(model), gradients(stock)) < 2e-5


@pytest.mark.parametrize("residency", ["device", "host"])
def test_a_hint_gives_the_documents_that_the_positions_show(device, residency):
    options = {"seq_len": 10, "pack": True, "device": device, "residency": residency, "rank": 1, "world_size": 2}
    for batch in FastFeed(DOCUMENTS * 3, 3, **options):
        for positions in (batch["position_ids"], batch["position_ids"][-1:]):
            with no_waits(device):
                runs = hints.served(positions).documents().runs
            starts = (positions.cpu().flatten() == 0).nonzero()[:, 0]
            assert sorted(runs) == sorted(starts.diff(append=torch.tensor([positions.numel()])).tolist())
        assert {name: hints.served(batch[name]).key for name in without(batch, "use_cache")}.items() <= {
            name: name for name in batch
        }.items()
    batch["labels"][0, 0] = 1
    assert hints.served(batch["labels"]).is_edited and hints.served(batch["input_ids"]).is_intact
    assert [hints.served(other) for other in (positions.clone(), batch["labels"][:, ::2], positions[:0])] == [None] * 3


@pytest.mark.parametrize("attention", ["sdpa", "eager", "flash_attention_2"])
@pytest.mark.parametrize("name", ["GPTNeoXForCausalLM", "MistralForCausalLM", "Qwen3ForCausalLM"])
@pytest.mark.parametrize("has_hint", [True, False])
def test_the_packed_loss_is_that_of_the_documents_one_by_one(name, attention, has_hint, monkeypatch):
    stock = toys.toy(name, attention.replace("flash_attention_2", "sdpa"))
    model = fuse(copy.deepcopy(stock))
    if "flash" in attention:
        with_flash(model, monkeypatch)
    assert_one_by_one(model, stock, without(packed(), "use_cache") if has_hint else copied(packed()))


def test_unmodified_flash_attention_does_leak_over_these_stand_ins(monkeypatch):
    stock = tiny_llama()
    assert error(with_flash(copy.deepcopy(stock), monkeypatch)(**packed()).loss, one_by_one(stock)) > 1e-3


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("name", ["Gemma3ForCausalLM", "Llama4ForCausalLM"], ids=["windows", "chunks"])
@pytest.mark.slow_when_simulated
def test_a_layers_own_pattern_holds_within_each_document(device, name, attention):
    stock = toys.toy(name, attention, output_router_logits=False, no_rope_layers=[1, 0])
    model, batch = fuse(copy.deepcopy(stock)).to(device), packed(device)
    with no_waits(device):
        model(**batch)
    assert_one_by_one(model, stock, batch)


@pytest.fixture(params=[False, pytest.param(True, marks=pytest.mark.slow)], ids=["eager", "compiled"])
def run(request):
    torch.compiler.reset()
    return lambda model: torch.compile(model, fullgraph=True, backend="aot_eager") if request.param else model


def test_a_packed_batch_without_its_positions_is_refused(run):
    model, batch = run(fuse(tiny_gpt2(n_layer=1))), packed()
    with pytest.raises(ValueError, match=r"without its position_ids.*model\(\*\*batch\)"):
        model(input_ids=batch["input_ids"], labels=batch["labels"])
    [alone] = FastFeed([[3] * 16, [4] * 15], 2, pack=True, device="cpu")
    assert model(input_ids=alone["input_ids"], labels=alone["labels"]).loss > 0


def test_each_other_way_to_lose_the_boundaries_is_refused_with_no_sync(device):
    model, batch = fuse(tiny_gpt2()).to(device), packed(device)
    ids = batch["input_ids"]
    with no_waits(device):
        for arguments, cure in (
            ({"input_ids": ids[:, :-1], "skip_logits": False}, "position_ids"),
            ({"inputs_embeds": model.transformer.wte(ids.clone()), "labels": batch["labels"]}, "position_ids"),
        ):
            with pytest.raises(ValueError, match=cure):
                model(**arguments)
        assert model(ids[:, :1], skip_logits=False).logits.shape[1] == 1  # no second document is in reach


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("name", ["GPT2LMHeadModel", "Gemma3ForCausalLM", "Llama4ForCausalLM"])
@pytest.mark.slow_when_simulated
def test_a_mask_or_a_cache_parts_the_documents_of_a_batch_and_of_its_copy_with_no_sync(device, name, attention):
    stock = toys.toy(name, attention, output_router_logits=False, no_rope_layers=[1, 0])
    model, expected = fuse(copy.deepcopy(stock)).to(device), one_by_one(stock)
    for call, loosen in LOOSE_CALLS.items():
        batch = loosen(packed(device))
        may_sync = call == "a cache" and "GPT2" not in name  # transformers uploads the size of a cache's window
        with contextlib.nullcontext() if may_sync else no_waits(device), torch.no_grad():
            losses = [model(**each).loss for each in (batch, copied(batch))]
        assert max(error(loss, expected) for loss in losses) < 1e-5
    on_cpu = LOOSE_CALLS["a mask of ones"](packed())
    assert error(stock(**on_cpu).loss, expected) > 1e-4


@pytest.mark.parametrize("extra", [(), ("attention_mask",), ("position_ids",), ("attention_mask", "position_ids")])
@pytest.mark.slow_when_simulated
def test_a_decoder_that_was_made_bidirectional_stays_so_and_refuses_packing(device, extra):
    stock = tiny_llama()
    model, ids = fuse(copy.deepcopy(stock)).to(device), torch.tensor(DOCUMENTS[:1])
    causal = model(**packed(device)).loss
    for layer in (*stock.model.layers, *model.model.layers):
        layer.self_attn.is_causal = False
    others = {"attention_mask": torch.ones_like(ids), "position_ids": torch.arange(9)[None]}
    arguments = {"input_ids": ids, "labels": ids} | {name: others[name] for name in extra}
    actual = model(**{name: each.to(device) for name, each in arguments.items()}, use_cache=False).loss
    assert error(actual, stock(**arguments).loss) < 1e-5 < error(causal, one_by_one(stock))
    with pytest.raises(ValueError, match=r"looks at later tokens.*pack=False"):
        model(**packed(device))


def test_a_bidirectional_decoder_is_noticed_inside_a_model_that_makes_positions_for_it():
    class Numbering(transformers.LlamaForCausalLM):
        def forward(self, input_ids, position_ids=None, **kwargs):
            positions = torch.arange(input_ids.shape[1])[None] if position_ids is None else position_ids
            return super().forward(input_ids, position_ids=positions, **kwargs)

    model = Numbering(tiny_llama().config)
    model.model.layers[1].self_attn.is_causal = False
    with pytest.raises(ValueError, match="looks at later tokens"):
        fuse(model)(**packed())


def test_left_padding_before_packed_documents_leaves_each_its_own_chunks():
    stock = toys.toy("Llama4ForCausalLM", output_router_logits=False, no_rope_layers=[1, 0])
    padded = {
        name: torch.nn.functional.pad(value, (3, 0), value=IGNORE if "labels" in name else 0)
        for name, value in without(packed(), "use_cache").items()
    }
    loss = fuse(copy.deepcopy(stock))(**padded, attention_mask=padded["input_ids"] != 0).loss
    assert error(loss, one_by_one(stock)) < 1e-5


@pytest.mark.parametrize(("call", "cure"), [("a mask of ones", "leave the mask out"), ("a cache", "use_cache=False")])
def test_a_model_that_makes_its_own_masks_refuses_a_copy_that_it_would_mix(call, cure, monkeypatch):
    model, stock = fuse(tiny_llama()), tiny_llama()
    monkeypatch.setattr("fastfeed.models.backbone._plan", lambda *_: None)
    for batch in (packed(), copied(packed())):
        with pytest.raises(ValueError, match=cure):
            model(**LOOSE_CALLS[call](batch))
    stock.load_state_dict(model.state_dict())
    assert error(model(**without(copied(packed()), "use_cache")).loss, one_by_one(stock)) < 1e-5


def test_flash_attention_refuses_a_mask_over_packed_rows_and_takes_one_over_padding(monkeypatch):
    stock = tiny_llama()
    model = with_flash(fuse(copy.deepcopy(stock)), monkeypatch)
    with pytest.raises(ValueError, match="leave the mask out"):
        model(**LOOSE_CALLS["a mask of ones"](copied(packed())))
    ids = torch.tensor(DOCUMENTS[:1])
    arguments = {"labels": ids, "attention_mask": torch.ones_like(ids), "position_ids": torch.arange(9)[None]}
    assert error(model(ids, **arguments).loss, stock(ids, **arguments).loss) < 1e-5


def test_a_document_longer_than_the_context_is_noticed_with_no_sync(device):
    too_long, fits = packed(device, [[3] * 40, [4] * 5], 80), packed(device, [[3] * 20, [4] * 5], 80)
    stock = tiny_gpt2()
    learnt, rotary = fuse(copy.deepcopy(stock)).to(device), fuse(tiny_llama(max_position_embeddings=32)).to(device)
    with no_waits(device):
        with pytest.raises(ValueError, match=r"document of 40 tokens.*seq_len=32"):
            learnt(**too_long)
        with pytest.warns(UserWarning, match="document of 40 tokens"):
            rotary(**too_long)
        loss = learnt(**fits).loss  # its padding is longer than the context
    assert error(loss, one_by_one(stock, [[3] * 20, [4] * 5])) < 1e-5


@pytest.mark.slow
def test_a_compiled_model_checks_every_batch_against_its_context():
    torch.compiler.reset()
    model = torch.compile(fuse(tiny_gpt2(n_layer=1)), fullgraph=True, backend="aot_eager")
    assert model(**packed("cpu", [[3] * 30] * 2, 70)).loss > 0
    for documents, cause in (([[3] * 40], "document of 40"), ([[3] * 5], "padding")):
        with pytest.raises(ValueError, match=f"{cause}.*seq_len=32"):
            model(**packed("cpu", documents, 70))


@pytest.mark.parametrize(
    ("run", "in_place"),
    [(False, True), (False, False), pytest.param(True, True, marks=pytest.mark.slow)],
    indirect=["run"],
)
def test_edited_labels_take_effect(run, in_place):
    stock = tiny_gpt2(n_layer=1)
    model = run(fuse(copy.deepcopy(stock)))
    first, second, *_ = FastFeed(torch.arange(90), 2, seq_len=8, device="cpu")
    with no_warnings():
        for labels in (first["labels"], first["labels"].clone(), first["input_ids"]):
            assert error(model(**first | {"labels": labels}).loss, stock(**first).loss) < 1e-6
    second["labels"] = second["labels"] if in_place else second["labels"].clone()
    second["labels"][:, :4] = IGNORE
    assert error(model(**second).loss, stock(**without(second, "shift_labels")).loss) < 1e-6
    second["shift_labels"][:, :6] = IGNORE
    assert error(model(**second).loss, stock(**second).loss) < 1e-6 and (second["labels"][:, 1:7] == IGNORE).all()


def test_an_edit_of_both_the_ids_and_the_labels_of_a_feeds_batch_takes_effect(run):
    stock, [batch] = tiny_gpt2(n_layer=1), FastFeed(DOCUMENTS, 8, device="cpu")
    model = run(fuse(copy.deepcopy(stock)))
    for edit in (lambda rows: rows.flip(0), lambda rows: rows.clamp(max=50), lambda rows: rows.roll(1, 1)):
        edited = {name: edit(batch[name]) for name in ("input_ids", "labels")}
        for given in (batch | edited, copied(batch) | edited):
            assert error(model(**given).loss, stock(**edited).loss) < 1e-6
    ids = batch["input_ids"].flip(0)
    assert error(model(**dict(batch, input_ids=ids, labels=ids)).loss, stock(ids, labels=ids).loss) < 1e-6


def test_edited_labels_are_followed_with_no_sync(gpu):
    stock = tiny_gpt2()
    model, batch = fuse(copy.deepcopy(stock)).to(gpu), next(iter(FastFeed(torch.arange(90), 2, seq_len=8, device=gpu)))
    edited = batch["labels"].masked_fill(batch["labels"] % 2 == 0, IGNORE)
    with no_waits():
        losses = [model(**batch | {"labels": labels}).loss for labels in (edited, batch["labels"].clone())]
    on_cpu = {name: value.cpu() for name, value in batch.items()}
    assert error(losses[0], stock(on_cpu["input_ids"], labels=edited.cpu()).loss) < 1e-5
    assert error(losses[1], stock(**on_cpu).loss) < 1e-5


ADAPTERS = {
    "LoraConfig": {"init_lora_weights": False},
    "IA3Config": {"init_ia3_weights": False},
    "PromptTuningConfig": {"num_virtual_tokens": 3},
    "PrefixTuningConfig": {"num_virtual_tokens": 3},
    "PromptEncoderConfig": {"num_virtual_tokens": 3, "encoder_hidden_size": 8},
}


@pytest.mark.parametrize("method", ADAPTERS)
@pytest.mark.parametrize("where", ["a loop", "a loop without shift_labels", "Trainer"])
def test_every_peft_method_is_exact_or_refused(method, where, tmp_path):
    peft = pytest.importorskip("peft")
    base = tiny_llama() if where == "Trainer" else fuse(tiny_llama())
    model = peft.get_peft_model(base, getattr(peft, method)(task_type="CAUSAL_LM", **ADAPTERS[method]))

    def loss():
        if where == "Trainer":
            return evaluated(model, tmp_path)
        return model(**without(packed(), *where.split()[3:])).loss.item()

    if "num_virtual_tokens" in ADAPTERS[method]:
        with pytest.raises(ValueError, match="pack=False"):
            loss()
    else:
        assert loss() == pytest.approx(one_by_one(model).item(), rel=1e-5)


def test_activated_lora_is_refused():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(task_type="CAUSAL_LM", alora_invocation_tokens=DOCUMENTS[0][1:3])
    with pytest.raises(ValueError, match=r"activated LoRA.*pack=False"):
        fuse(peft.get_peft_model(tiny_llama(), config))(**packed())


def test_labels_made_from_the_ids_cross_documents_only_without_shift_labels_and_with_a_warning(run):
    stock, batch = tiny_gpt2(n_layer=1), packed()
    model = run(fuse(copy.deepcopy(stock)))
    batch["labels"] = batch["input_ids"].masked_fill(batch["input_ids"] == 0, IGNORE)
    starts_masked = {"labels": batch["labels"].masked_fill(batch["position_ids"] == 0, IGNORE)}
    with no_warnings():
        for given in (without(batch, "shift_labels") | starts_masked, without(packed(), "shift_labels")):
            assert error(model(**given).loss, one_by_one(stock)) < 1e-5
    for given in (batch, copied(batch)):
        assert error(model(**given).loss, one_by_one(stock)) < 1e-5
    with pytest.warns(UserWarning, match="start is learnt from the one before"):
        assert error(model(**without(batch, "shift_labels")).loss, stock(**without(batch, "shift_labels")).loss) < 1e-5
    with pytest.raises(ValueError, match=r"labels=input_ids.*own `labels`"):
        model(**without(batch, "shift_labels") | {"labels": batch["input_ids"]})


def test_rows_that_reach_llama_4s_attention_scaling_are_refused(tmp_path):
    model = toys.toy("Llama4ForCausalLM", floor_scale=16)
    with pytest.raises(ValueError, match="under seq_len=16"):
        evaluated(model, tmp_path)
    with pytest.raises(ValueError, match="under seq_len=16"):
        fuse(model)(**packed())


def test_rows_that_pass_phi_3s_original_context_are_refused_and_the_cure_works():
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 16}
    factors = {"short_factor": [1.0] * 2, "long_factor": [9.0] * 2, "factor": 4.0}
    stock = tiny_llama(head_dim=4, max_position_embeddings=64, rope_parameters=rope | factors)
    model = fuse(copy.deepcopy(stock))
    assert error(stock(**packed(seq_len=64)).loss, one_by_one(stock)) > 1e-5
    with pytest.raises(ValueError, match=r"rotary embeddings.*seq_len=16"):
        model(**packed(seq_len=64))
    assert error(model(**packed(seq_len=16)).loss, one_by_one(stock)) < 1e-5


def test_a_caller_that_runs_the_backbone_is_told_once_and_still_cannot_mix_documents():
    arguments = without(copied(packed()), "labels", "shift_labels")
    model, stray = fuse(tiny_llama()), copy.deepcopy(fuse(tiny_llama()).model)
    with pytest.warns(UserWarning, match="fused loss is not in use.*backbone") as caught:
        model.model(**arguments), model.model(**arguments), stray(**arguments)
    assert len(caught) == 1 and "not in use" in repr(model)
    bloom = fuse(toys.toy("BloomForCausalLM"))
    with pytest.warns(UserWarning, match="not in use"), pytest.raises(ValueError, match="pack=False"):
        bloom.transformer(**arguments)


def test_a_caller_who_passes_boundaries_or_positions_of_its_own_is_left_to_it():
    batch = packed()
    own_mask = {"attention_mask": torch.ones(len(batch["labels"]), 1, 16, 16).tril().bool()}
    three_axes = {"position_ids": batch["position_ids"].expand(3, -1, -1)}
    for stock, own in ((tiny_llama(), own_mask), (toys.toy("Qwen3_5ForCausalLM"), three_axes)):
        assert error(fuse(copy.deepcopy(stock))(**batch | own).loss, stock(**batch | own).loss) < 1e-5


def test_packed_ids_that_were_embedded_earlier_refuse_no_other_batch():
    model, ids = fuse(tiny_gpt2()), torch.tensor(DOCUMENTS[:1])
    model.get_input_embeddings()(packed()["input_ids"])
    assert model(ids, labels=ids).loss > 0


@pytest.mark.parametrize("name", ["GPT2LMHeadModel", "MistralForCausalLM"])  # the second has a sliding window
def test_long_rows_on_a_cpu_attend_document_by_document(name):
    documents = [[3 + (7 * length + 11 * at) % 90 for at in range(length)] for length in [*range(2, 24), 60, 9, 9]]
    stock = toys.toy(name)
    model = fuse(copy.deepcopy(stock))
    with torch.profiler.profile(record_shapes=True) as profile:
        actual = census.step(model, census.packed(documents=documents, seq_len=128))
    loss = census.one_by_one(stock, documents)
    gradient = torch.cat([each.flatten() for each in torch.autograd.grad(loss, list(stock.parameters()))])
    assert error(actual[0], loss) < 1e-5 and error(actual[1], gradient) < 1e-5
    lengths = {
        event.input_shapes[0][2] for event in profile.events() if event.name == "aten::scaled_dot_product_attention"
    }
    assert 60 in lengths and 128 not in lengths
