"""A loop whose steps are replayed gives the eager result."""

import copy
import functools
import gc
import pickle
import weakref

import pytest
import torch
import torch.nn.functional as F
from peft import LoraConfig, get_peft_model

from fastfeed import FastFeed, fuse, unfuse
from tests.support import toys
from tests.support.graph_runs import DROPOUT, gpt2, held, llama, packed, replays, rows, same_as_eager, train
from tests.support.oracles import gap, gradients, no_waits, weights

pytestmark = pytest.mark.model
slow = pytest.mark.slow_when_simulated


def test_packed_chats_train_as_on_the_unmodified_model_with_no_sync(gpu):
    stock = llama()
    model = fuse(copy.deepcopy(stock).to(gpu), graphs=True)
    for step, batch in enumerate(packed(gpu)):
        model.zero_grad()
        with no_waits(gpu if step > 2 else torch.device("cpu")):
            loss = model(**batch).loss
            loss.backward()
    expected = stock(**{name: value.cpu() if torch.is_tensor(value) else value for name, value in batch.items()}).loss
    expected.backward()
    assert gap([loss, gradients(model)], [expected, gradients(stock)]) < 1e-4
    assert "fastfeed graphs: 1 held, 3 of 5 training steps replayed (60%)" in repr(model)
    assert "1 rotary embeddings" in repr(model)


@slow
@pytest.mark.parametrize(
    ("name", "is_masked"), [("LlamaModel", False), ("DistilBertModel", False), ("MistralModel", True)]
)
def test_a_capture_builds_a_mask_only_where_eager_mode_does(gpu, monkeypatch, name, is_masked):
    masked, attend = set(), F.scaled_dot_product_attention

    def watched(*operands, attn_mask, **options):
        masked.add(attn_mask is not None)
        return attend(*operands, attn_mask=attn_mask, **options)

    monkeypatch.setattr(F, "scaled_dot_product_attention", watched)
    model = fuse(toys.toy(name, depth=1).to(gpu), graphs=True)
    for _ in range(3):
        model(rows(gpu)["input_ids"], use_cache=False)[0].sum().backward()
    assert replays(model) == 1 and masked == {is_masked}


@slow
def test_one_graph_serves_any_number_of_documents_up_to_its_bound_and_then_grows(gpu):
    few, more, most = ([[1 + at] * length for at in range(100)] for length in (500, 200, 32))

    def loop(model):
        feeds = (FastFeed(data, 1, seq_len=1024, pack=True, device=gpu) for data in (few, few, few, more, most, few))
        return train(model, (next(iter(feed)) for feed in feeds), torch.bfloat16)

    run = same_as_eager(llama(hidden_size=32), gpu, loop, 2e-2)
    assert (run.replays, held(run.model), run.said) == (4, 1, [])
    assert "variable-length" in repr(run.model)


@slow
@pytest.mark.parametrize("set_to_none", [True, False])
def test_accumulation_a_scaler_clipping_and_a_schedule_take_effect(gpu, set_to_none):
    def loop(model):
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        scaler = torch.amp.GradScaler("cuda", 64, growth_interval=1)
        start = weights(model)
        for step, batch in enumerate(packed(gpu, 8)):
            with torch.autocast("cuda", torch.float16):
                scaler.scale(model(**batch, num_items_in_batch=10 + step).loss / 2).backward()
            if step % 2:
                scaler.unscale_(optimizer)
                torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
                scaler.step(optimizer)
                scaler.update()
                schedule.step()
                optimizer.zero_grad(set_to_none)
        return [weights(model) - start]

    with torch.cuda.device(gpu):
        assert same_as_eager(llama(), gpu, loop, 5e-3).replays == 6


@slow
@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("checkpointing", [None, {"use_reentrant": False}, {"use_reentrant": True}], ids=str)
def test_each_replay_draws_fresh_masks_and_backward_uses_the_same(gpu, checkpointing):
    def loop(model):
        if checkpointing:
            model.gradient_checkpointing_enable(checkpointing)
        losses, grads = [], []
        for _ in range(5):
            losses.append(model(**rows(gpu)).loss)
            torch.rand(3, device=gpu)
            losses[-1].backward()
            grads.append(gradients(model))
        assert len({loss.item() for loss in losses}) == 5
        return losses + grads

    assert same_as_eager(gpt2(**DROPOUT), gpu, loop).replays == 3


@slow
@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("checkpoints", [False, True])
def test_lora_trains_and_follows_its_adapters_switches(gpu, checkpoints):
    def loop(model):
        config = LoraConfig(r=2, target_modules="all-linear", lora_dropout=0.1, init_lora_weights=False)
        wrapped = get_peft_model(model, config)
        if checkpoints:
            model.gradient_checkpointing_enable()
            model.enable_input_require_grads()
        layer = model.model.layers[0].mlp.up_proj
        return train(wrapped.train(), packed(gpu, 8), before=lambda step: step == 4 and layer.set_scale("default", 3))

    run = same_as_eager(llama(), gpu, loop)
    assert (run.replays, run.said) == (4, [])


@slow
def test_nothing_that_the_user_holds_changes_at_a_later_replay(gpu):
    model, kept, copies, hidden = fuse(llama().to(gpu), graphs=True), [], [], []
    model.model.register_forward_hook(lambda *call: hidden.append(call[-1].last_hidden_state))
    for batch in packed(gpu):
        model.zero_grad()
        output = model(**batch, skip_logits=False)
        output.loss.backward()
        fresh = [output.loss, output.logits, hidden.pop(), *(weight.grad for weight in model.parameters())]
        kept += fresh
        copies += [each.detach().clone() for each in fresh]
    assert replays(model) == 3 and all(map(torch.equal, kept, copies))


@slow
@pytest.mark.parametrize("name", ["BertForMaskedLM", "RobertaForSequenceClassification", "T5ForConditionalGeneration"])
def test_encoders_classifiers_and_decoders_replay_padded_batches(gpu, name):
    start = toys.toy(name, depth=1)

    def loop(model):
        model.config.problem_type = "single_label_classification"  # or the first step would set it
        batch = toys.inputs(model, padded=True, device=gpu)
        if "Classification" in name:
            batch["labels"] = batch["labels"][:, 0] % 2
        changes = [{"attention_mask": batch["attention_mask"].roll(step, 0)} for step in range(4)]
        return train(model, [batch | each for each in changes])

    run = same_as_eager(start, gpu, loop, 1e-3)
    assert (run.replays, run.said) == (4 if "T5" in name else 2, [])


@slow
def test_a_weight_that_is_never_used_gets_no_gradient_and_a_tuple_stays_one(gpu):
    model = fuse(llama().model.to(gpu), graphs=True)
    model.spare = torch.nn.Linear(2, 2).to(gpu)
    model.spare.weight.register_hook(lambda gradient: gradient * 2)
    for _ in range(4):
        [hidden] = model(rows(gpu)["input_ids"], use_cache=False, return_dict=False)
        hidden.square().sum().backward()
    assert replays(model) == 2 and model.spare.weight.grad is None


@slow
def test_embeddings_that_are_passed_in_get_their_gradient(gpu):
    def loop(model):
        prompts = [torch.randn(2, 8, 16, device=gpu).requires_grad_() for _ in range(4)]
        train(model, [{"inputs_embeds": each, "labels": rows(gpu)["labels"]} for each in prompts])
        return [each.grad for each in prompts]

    assert same_as_eager(llama(), gpu, loop).replays == 2


@slow
def test_hooks_on_weights_run_once_a_step(gpu):
    model, seen = fuse(llama().to(gpu), graphs=True), []
    model.model.norm.weight.register_hook(lambda gradient: seen.append("gradient") or gradient * 0)
    model.model.norm.weight.register_post_accumulate_grad_hook(lambda _: seen.append("accumulated"))
    train(model, packed(gpu, 4))
    assert seen == ["gradient", "accumulated"] * 4 and replays(model) == 2 and (model.model.norm.weight == 1).all()


@slow
def test_a_loop_may_move_to_another_stream(gpu):
    def loop(model):
        batches, side = [rows(gpu, seed=seed) for seed in range(5)], torch.cuda.Stream(gpu)
        first = train(model, batches[:3])
        side.wait_stream(torch.cuda.current_stream(gpu))
        with torch.cuda.stream(side):
            second = [each.detach().cpu() for each in train(model, batches[3:])]
            side.synchronize()
        return first + second

    assert same_as_eager(llama(), gpu, loop).replays == 3


@slow
def test_copies_and_pickles_capture_their_own_graphs(gpu):
    model = fuse(llama().to(gpu), graphs=True)
    train(model, packed(gpu, 3))
    copies = [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    assert [held(each) for each in (model, *copies)] == [1, 0, 0]
    expected = train(model, packed(gpu, 3))
    for each in copies:
        assert gap(train(each, packed(gpu, 3)), expected) < 1e-4 and replays(each) == 1


@slow
@pytest.mark.parametrize("end", ["unfuse", "fuse", "move", "delete"])
def test_the_graphs_are_freed_while_the_last_loss_is_still_held(gpu, monkeypatch, end):
    made, real = [], torch.cuda.CUDAGraph
    monkeypatch.setattr(torch.cuda, "CUDAGraph", lambda: (graph := real(), made.append(weakref.ref(graph)))[0])
    models = [fuse(llama().to(gpu), graphs=True)]
    losses, _ = train(models[0], [rows(gpu)] * 3)
    gc.collect()
    gc.disable()
    try:
        assert [each() is not None for each in made] == [True, True]
        switch_off = functools.partial(fuse, graphs=False)
        {"unfuse": unfuse, "fuse": switch_off, "move": torch.nn.Module.half, "delete": models.remove}[end](models[0])
        assert [each() for each in made] == [None, None] and losses.grad_fn is not None
    finally:
        gc.enable()
        monkeypatch.undo()
    assert ("graphs" in repr(models)) == (end == "move")


@slow
def test_a_model_with_layer_norms_is_replayed_in_bf16(gpu):
    batches = packed(gpu)
    run = same_as_eager(gpt2().bfloat16(), gpu, lambda model: train(model, batches), 2e-2)
    assert (run.replays, run.said) == (3, [])
