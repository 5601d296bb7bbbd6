"""Batches of any shape are replayed with filler, and give what the unmodified model gives without it."""

import copy

import numpy as np
import pytest
import torch
import transformers
from transformers.models.llama import modeling_llama

from fastfeed import FastFeed, fuse
from fastfeed.backends.devices import is_capturing
from fastfeed.models.graphs import cache, sizes
from fastfeed.models.graphs.sizes import Ladder, Size
from tests.support import toys
from tests.support.graph_runs import DROPOUT, gpt2, held, llama, padded, replays, rows, same_as_eager, train, whisper
from tests.support.oracles import gap, gradients, no_waits

pytestmark = pytest.mark.model
slow = pytest.mark.slow_when_simulated

SHAPES = [(3, 12), (3, 11), (3, 13), (3, 9), (2, 13), (3, 15), (1, 4)]


def like_stock(stock, device, batches, tolerance=1e-4):
    """Compares each step's loss and gradients with the unmodified model's, and returns the fused model."""
    model = fuse(copy.deepcopy(stock).to(device)).train()
    for batch in batches:
        results = []
        for each in (model, stock.train()):
            each.zero_grad()
            loss = each(**{name: value.to(each.device) for name, value in batch.items()}).loss
            loss.backward()
            results.append([loss, torch.cat([w.grad.flatten() for w in each.parameters() if w.grad is not None])])
        assert gap(*results) < tolerance
    return model


@slow
@pytest.mark.parametrize(
    ("build", "side"),
    [(llama, "right"), (gpt2, "left"), (lambda: llama(attention="eager"), "left"), (llama, None)],
    ids=["right", "left", "left, eager attention", "no mask"],
)
def test_padded_batches_of_any_length_and_any_number_of_rows_are_replayed(gpu, build, side):
    model = like_stock(build(), gpu, [padded(*shape, side) for shape in SHAPES])
    assert replays(model) == len(SHAPES) - 2


@slow
@pytest.mark.parametrize(
    ("name", "side"),
    [
        ("Qwen3_5ForCausalLM", "left"),
        ("Gemma4ForConditionalGeneration", "left"),
        ("Gemma4ForConditionalGeneration", None),
    ],
)
def test_a_hybrid_and_a_backbone_whose_positions_are_made_up_for_it_are_replayed(gpu, name, side):
    batches = [padded(2, length, side) for length in ((24, 23, 22, 21) if side else [24] * 4)]
    assert replays(like_stock(toys.toy(name), gpu, batches, 1e-3)) == 2


@slow
def test_a_step_with_filler_does_not_synchronize(gpu):
    model = fuse(llama().to(gpu))
    batches = [padded(*shape, "right", gpu) for shape in SHAPES[:5]]
    train(model, batches[:3])
    with no_waits(gpu):
        for batch in batches[3:]:
            model(**batch).loss.backward()
            model.zero_grad()
    assert (replays(model), held(model)) == (3, 1)


@slow
@pytest.mark.parametrize("name", ["BertForSequenceClassification", "RobertaForSequenceClassification"])
def test_a_classifier_is_replayed_up_to_the_end_of_its_positions(gpu, name):
    longest = 64 if "Bert" in name else 62
    stock = toys.toy(name, depth=1, problem_type="single_label_classification")
    batches = [padded(2, length, "right") | {"labels": torch.tensor([0, 1])} for length in (50, 41, 61, 55, longest)]
    assert replays(like_stock(stock, gpu, batches, 1e-3)) == 3


@slow
def test_an_encoder_and_a_decoder_each_take_filler(gpu):
    lengths = [(12, 7), (11, 9), (13, 11), (10, 10), (12, 6)]
    batches = [
        padded(2, source, "right") | {"labels": padded(2, target, "right")["labels"]} for source, target in lengths
    ]
    assert replays(like_stock(toys.toy("T5ForConditionalGeneration", depth=1), gpu, batches, 1e-3)) == 2 * 3


@slow
def test_whisper_is_replayed_and_draws_on_the_host_what_an_eager_run_does(gpu):
    def loop(model):
        audio = [torch.randn(count, 8, 20).to(gpu) for count, _ in SHAPES[:5]]
        labels = [padded(*shape, "right", gpu)["labels"] for shape in SHAPES[:5]]
        return train(model, [{"input_features": each, "labels": its} for each, its in zip(audio, labels, strict=True)])

    run = same_as_eager(whisper(), gpu, loop, 1e-3)
    assert (run.replays, run.said) == (2 * 3, [])


@slow
def test_the_hidden_states_that_a_pooler_reads_get_its_gradient_and_their_hooks_run(gpu):
    def loop(model):
        results = []
        for shape in SHAPES[:4]:
            batch = padded(*shape, "right", gpu)
            hidden, pooled = model(batch["input_ids"], batch["attention_mask"], return_dict=False)
            hidden.register_hook(lambda gradient: gradient * 3)
            pooled.register_hook(torch.neg)
            results += torch.autograd.grad(loss := pooled.sin().sum(), [hidden, pooled], retain_graph=True)
            loss.backward()
        return [*results, gradients(model)]

    run = same_as_eager(toys.toy("BertModel", depth=1), gpu, loop, 1e-3)
    assert (run.replays, run.said) == (2, [])


@slow
def test_a_pooled_output_that_is_more_than_the_poolers_runs_eagerly(gpu):
    stock = toys.toy("AlbertForSequenceClassification", depth=1, problem_type="single_label_classification")
    model = like_stock(stock, gpu, [padded(2, 8, "right") | {"labels": torch.tensor([0, 1])}] * 3, 1e-3)
    assert replays(model) == 0 and "returns more than" in repr(model)


@slow
@pytest.mark.parametrize("name", ["ConvBertForMaskedLM", "FNetForMaskedLM", "DebertaV2ForMaskedLM"])
def test_a_model_that_filler_would_change_is_replayed_only_at_shapes_that_repeat(gpu, name):
    stock = toys.toy(name, **({"depth": 1, "conv_kernel_size": 3} if "Conv" in name else {}))
    batches = [padded(2, length, "right") for length in (9, 10, 11, 12, 13, 13, 13, 12)]
    if "FNet" in name:
        batches = [{"input_ids": each["input_ids"], "labels": each["labels"]} for each in batches]
    model = like_stock(stock, gpu, batches, 1e-3)
    assert replays(model) == 1 and "padding them could change" in repr(model)


@slow
def test_a_router_with_a_capacity_gets_no_filler(gpu):
    from transformers.models.switch_transformers.modeling_switch_transformers import SwitchTransformersTop1Router

    model = fuse(llama().to(gpu))
    model.model.spare = SwitchTransformersTop1Router(transformers.SwitchTransformersConfig(d_model=2)).to(gpu)
    train(model, [rows(gpu, width) for width in (9, 9, 9, 8)])
    assert replays(model) == 1


@slow
def test_a_deterministic_run_gets_no_filler_and_so_an_eager_runs_dropout(gpu, monkeypatch):
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
    batches = [padded(2, length, "right", gpu) for length in (9, 9, 9, 8)]
    assert same_as_eager(gpt2(**DROPOUT), gpu, lambda model: train(model, batches)).replays == 1


@slow
def test_a_second_backward_has_the_first_ones_filler_and_dropout(gpu):
    model = fuse(gpt2(**DROPOUT).transformer.to(gpu)).train()
    for length in (9, 8, 10, 7):
        batch = padded(2, length, "right", gpu)
        loss = model(batch["input_ids"], attention_mask=batch["attention_mask"], use_cache=False)[0].sin().sum()
        first, second = (torch.autograd.grad(loss, list(model.parameters()), retain_graph=True) for _ in range(2))
    assert replays(model) == 2 and gap(first, second) < 1e-3


@slow
def test_a_short_batch_of_packed_rows_is_replayed_with_room_for_its_fillers_documents(gpu):
    def loop(model):
        batch = next(iter(FastFeed([[1 + at] * 100 for at in range(9)], 3, seq_len=300, pack=True, device=gpu)))
        short = {name: value[:2] if torch.is_tensor(value) else value for name, value in batch.items()}
        return train(model, [batch, batch, batch, short], torch.bfloat16)

    run = same_as_eager(llama(hidden_size=32), gpu, loop, 2e-2)
    assert (run.replays, held(run.model)) == (2, 1) and "variable-length" in repr(run.model)


@slow
def test_a_size_that_cannot_be_captured_unprepared_gets_an_eager_run_first(gpu, monkeypatch):
    known, embed = set(), torch.nn.functional.embedding

    def embed_known_shapes(ids, *args, **options):
        if is_capturing(ids.device) and ids.shape not in known:
            raise RuntimeError("cuDNN cannot search for an algorithm during a capture")
        known.add(ids.shape)
        return embed(ids, *args, **options)

    monkeypatch.setattr(torch.nn.functional, "embedding", embed_known_shapes)
    run = same_as_eager(
        llama(), gpu, lambda model: known.clear() or train(model, [rows(gpu, n) for n in (4, 4, 4, 14)])
    )
    assert (run.replays, run.said, run.model.model._fusion.graphs.tally.attempts) == (2, [], 3)


@slow
def test_a_model_that_takes_only_some_lengths_gets_no_filler(gpu, monkeypatch):
    embed = torch.nn.functional.embedding

    def embed_pairs(ids, *args, **options):
        return embed(ids.unflatten(1, (-1, 2)), *args, **options).flatten(1, 2)

    monkeypatch.setattr(torch.nn.functional, "embedding", embed_pairs)
    run = same_as_eager(llama(), gpu, lambda model: train(model, [rows(gpu, width) for width in (8, 8, 8, 6)]))
    assert run.replays == 1


@slow
def test_a_layerdrop_of_zero_that_draws_all_the_same_is_replayed_with_its_draws(gpu):
    """As Whisper's does in transformers 5.17."""

    def forward(self, x):
        return x if torch.rand([]) < 0.0 else x.sin()

    members = {"forward": type(forward)(forward.__code__, vars(modeling_llama)), "__module__": modeling_llama.__name__}
    start = llama()
    start.model.layers[0].mlp = type("Dropping", (torch.nn.Module,), members)()
    assert same_as_eager(start, gpu, lambda model: train(model, [rows(gpu)] * 4)).replays == 2


@slow
def test_a_size_that_would_not_fit_runs_eagerly_and_leaves_the_smaller_graphs(gpu, monkeypatch):
    def loop(model):
        def shrink(step):
            monkeypatch.setattr(cache, "POOL_GROWTH", 1 << 40 if step > 2 else 1)

        return train(model, [rows(gpu, width) for width in (4, 4, 4, 14, 15, 4)], before=shrink)

    run = same_as_eager(llama(), gpu, loop, graphs=None)
    assert (run.replays, held(run.model)) == (2, 1) and "no longer fit" in repr(run.model)


@slow
def test_arguments_that_keep_changing_are_remembered_only_so_far(gpu, monkeypatch):
    monkeypatch.setattr(cache, "MOST_GRAPHS", 1)
    batches = [rows(gpu) | {"anything": step // 3} for step in range(6)]
    run = same_as_eager(llama(), gpu, lambda model: train(model, batches))
    assert run.replays == 1 and "keep changing" in run.said[0]


def test_filler_never_takes_a_row_past_a_length_that_the_config_names():
    rope = {"rope_type": "default", "rope_theta": 1e4, "original_max_position_embeddings": 1000}
    ladder = Ladder(transformers.LlamaConfig(rope_parameters=rope))
    assert [ladder.rung(Size(2, length, 0), []).length for length in (995, 1000, 1001)] == [1000, 1000, 1024]
    assert [ladder.reaches(Size(2, length, 0), Size(2, 1024, 0)) for length in (995, 1000, 1001)] == [
        False,
        False,
        True,
    ]


def test_a_call_with_a_tensor_of_unknown_meaning_or_a_mask_of_its_own_keeps_its_length():
    ids, size = torch.zeros(2, 5), Size(2, 5, 0)
    assert sizes.axes_of({"input_ids": ids, "cu_seq_lens_q": torch.zeros(2)}, size) == {}
    for other in ({"attention_mask": torch.zeros(2, 5, 5)}, {"position_ids": ids}):
        assert set(sizes.axes_of({"input_ids": ids} | other, size).values()) == {(sizes.ROWS,)}


def test_a_rung_adds_at_most_an_eighth():
    ladder = Ladder(transformers.PreTrainedConfig())
    lengths = np.arange(1, 5000)
    rungs = np.array([ladder.rung(Size(1, int(length), 0), []).length for length in lengths])
    assert (lengths <= rungs).all() and (rungs <= 1.125 * lengths).all() and len(set(rungs)) < 130
