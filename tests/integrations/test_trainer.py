"""TrainingArguments with a feed, against transformers' Trainer with a dataset."""

import copy
import json
from types import SimpleNamespace

import pytest
import torch
import transformers

pytest.importorskip("accelerate")

import fastfeed
from fastfeed import FastFeed, by_length, fuse, masked, mix
from fastfeed.integrations.trainer import Seq2SeqTrainer, Trainer
from tests.support.oracles import IGNORE, error, mixed, no_waits, numbered, shuffled, weights
from tests.support.trainers import (
    DOCUMENTS,
    IN_ORDER,
    RECORDS,
    ROWS,
    bert,
    build,
    feed,
    gpt2,
    notices,
    padding,
    trained,
    words,
)

pytestmark = pytest.mark.model


def order(seed, epoch=0, count=14):
    rows = [shuffled(position, 14, seed, epoch) for position in range(count)]
    return [rows[start : start + 4] for start in range(0, count, 4)]


def own_loss(outputs, labels, num_items_in_batch):
    losses = torch.nn.functional.cross_entropy(outputs.logits[:, :-1].mT, labels[:, 1:], reduction="none")
    return losses.square().sum() / num_items_in_batch / 10


SETTINGS = {
    "none": {},
    "accumulation": {"gradient_accumulation_steps": 3},
    "dataloader_drop_last": {"dataloader_drop_last": True},
    "label_smoothing_factor": {"label_smoothing_factor": 0.2, "gradient_accumulation_steps": 2},
    "label_names": {"label_names": ["labels"]},
    "remove_unused_columns": {"remove_unused_columns": False},
    "tokens seen": {"include_num_input_tokens_seen": "non_padding"},
    "average_tokens_across_devices": {"average_tokens_across_devices": False},
    "max_steps": {"max_steps": 6},
    "accelerator_config": {"accelerator_config": {"split_batches": True, "dispatch_batches": True}},
    "workers": {"dataloader_pin_memory": False, "dataloader_in_order": False, "sortish_sampler": True},
    "compute_loss_func": {"gradient_accumulation_steps": 2},
}


@pytest.mark.parametrize("name", SETTINGS)
@pytest.mark.slow
def test_a_setting_trains_as_on_transformers_trainer(name, tmp_path):
    options = {"settings": IN_ORDER | SETTINGS[name], "data_collator": padding()}
    options["compute_loss_func"] = own_loss if name == "compute_loss_func" else None
    reference = trained(tmp_path, gpt2(), RECORDS, **options)
    with notices() as said:
        actual = trained(tmp_path, fuse(gpt2()), feed(), **options)
    has_own_loss = name in ("label_smoothing_factor", "compute_loss_func")
    assert ["fused loss is not in use" in text for text in said] == [
        True
    ] * has_own_loss and actual.seen == reference.seen
    assert actual.state.num_input_tokens_seen == reference.state.num_input_tokens_seen
    assert (
        error(weights(actual.model), weights(reference.model)) < 1e-6 < error(weights(reference.model), weights(gpt2()))
    )


@pytest.mark.parametrize(("counted", "tokens"), [("non_padding", sum(map(len, DOCUMENTS))), ("all", 8 * 12)])
def test_tokens_seen_in_packed_rows(counted, tokens, tmp_path):
    settings = {"include_num_input_tokens_seen": counted}
    trainer = trained(tmp_path, gpt2(), feed(pack=True, seq_len=12), settings=settings)
    assert sum(map(len, trainer.seen)) == 8 and trainer.state.num_input_tokens_seen == tokens


@pytest.mark.filterwarnings("ignore:.*fused loss is not in use")
def test_label_smoothing_learns_the_target_in_the_next_row(tmp_path):
    stream = torch.arange(17) * 5
    settings = {"label_smoothing_factor": 0.2, "logging_steps": 1}
    trainer = trained(tmp_path, fuse(gpt2()), feed(stream, seq_len=4), settings=settings)
    logits = gpt2()(stream[:-1].view(4, 4)).logits.flatten(0, 1)
    expected = torch.nn.functional.cross_entropy(logits, stream[1:], label_smoothing=0.2).item()
    assert trainer.state.log_history[0]["loss"] == pytest.approx(expected, rel=1e-4)


def test_a_loss_function_is_given_the_count_of_the_targets_that_it_sees(tmp_path):
    stream = torch.arange(17) * 5
    records = [{"input_ids": row, "labels": row} for row in stream[:-1].view(4, 4)]
    reference = trained(tmp_path, gpt2(), records, compute_loss_func=own_loss)
    actual = trained(tmp_path, gpt2(), feed(stream, seq_len=4), compute_loss_func=own_loss)
    assert error(weights(actual.model), weights(reference.model)) < 1e-6


@pytest.mark.parametrize("prepare", [fuse, copy.copy])
@pytest.mark.parametrize("smoothing", [0, 0.1])
@pytest.mark.filterwarnings("ignore:.*fused loss is not in use")
def test_a_step_with_no_target_changes_nothing(prepare, smoothing, tmp_path):
    table = {"input_ids": [[1, 2, 3], [4, 5, 6]], "labels": [[IGNORE] * 3, [4, 5, 6]]}
    settings = {"max_steps": 1, "logging_steps": 1, "logging_nan_inf_filter": False}
    settings["label_smoothing_factor"] = smoothing
    trainer = trained(tmp_path, prepare(gpt2()), feed(table, 1, shuffle=False), settings=settings)
    assert trainer.state.log_history[0]["loss"] == 0 and torch.equal(weights(trainer.model), weights(gpt2()))


@pytest.mark.parametrize(
    ("own", "settings", "seed"),
    [
        (0, {}, 0),
        (3, {}, 3),
        (0, {"seed": 5}, 5),
        (0, {"seed": 0}, 42),
        (0, {"seed": 5, "data_seed": 6}, 6),
        (6, {"seed": 5, "data_seed": 6}, 6),
    ],
)
def test_seed_and_data_seed_order_the_data(own, settings, seed, tmp_path):
    given = feed(ROWS, seed=own)
    with notices() as said:
        assert trained(tmp_path, gpt2(), given, settings=settings).seen == order(seed)
    assert said == [] and given.state_dict()["seed"] == own


def test_full_determinism_changes_no_batch(tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.trainer, "enable_full_determinism", transformers.set_seed)  # it never undoes it
    assert trained(tmp_path, gpt2(), feed(ROWS), settings={"full_determinism": True, "seed": 5}).seen == order(5)


def test_a_seed_also_makes_the_packs(tmp_path):
    expected = [batch["input_ids"][:, 0].tolist() for batch in feed(pack=True, seq_len=12, seed=5)]
    assert trained(tmp_path, gpt2(), feed(pack=True, seq_len=12), settings={"seed": 5}).seen == expected


@pytest.mark.parametrize(
    ("settings", "wrong", "cured", "message"),
    [
        ({"data_seed": 5}, {"seed": 3}, {}, "seed=3 orders the data, and data_seed=5"),
        ({"per_device_train_batch_size": 2}, {}, {"batch_size": 2}, "batch_size=4 replaces per_device_train"),
        ({"per_device_eval_batch_size": 2}, {}, {"batch_size": 2}, "batch_size=4 replaces per_device_eval"),
        ({"train_sampling_strategy": "group_by_length"}, {}, {"pack": True}, "pack=True"),
    ],
)
@pytest.mark.slow
def test_a_setting_that_the_feed_overrules_gets_one_warning(settings, wrong, cured, message, tmp_path):
    settings = settings | {"num_train_epochs": 2, "eval_strategy": "epoch"}
    with notices() as said:
        trained(tmp_path, gpt2(), feed(**wrong), feed(**wrong), settings=settings)
        trained(tmp_path, gpt2(), feed(**cured), feed(**cured), settings=settings)
    assert len(said) == 1 and message in said[0]


@pytest.mark.slow
def test_grouping_columns_by_length_names_its_builder(tmp_path):
    table = {"input_ids": DOCUMENTS, "label": [0] * 13}
    with notices() as said:
        for data, strategy in ((table, "group_by_length"), (table, "batch_rebalance"), (by_length(table), None)):
            settings = {"train_sampling_strategy": strategy or "group_by_length"}
            trained(tmp_path, bert(transformers.BertForSequenceClassification), feed(data), settings=settings)
    assert ["by_length(data)" in text for text in said] == [True, True]


def small_gpu(module, args):
    if len(args[0]) > 4:
        raise RuntimeError("CUDA out of memory.")


@pytest.mark.slow
def test_auto_find_batch_size_shrinks_the_batches_and_resumes_at_that_size(tmp_path):
    def run(**options):
        model = gpt2()
        model.transformer.wte.register_forward_pre_hook(small_gpu)
        settings = {"auto_find_batch_size": True, "save_strategy": "steps", "save_steps": 2}
        return trained(tmp_path, model, feed(ROWS, 6), settings=settings, **options).seen

    assert run() == order(0)
    assert run(resume=str(tmp_path / "checkpoint-2")) == order(0)[2:]


SAVING = {"save_strategy": "steps", "save_steps": 1, "num_train_epochs": 2}


@pytest.mark.slow
@pytest.mark.parametrize("more", [{}, {"ignore_data_skip": True}, {"restore_callback_states_from_checkpoint": True}])
def test_a_run_resumes_in_the_order_of_its_seed(more, tmp_path):
    settings = SAVING | {"seed": 5, "dataloader_drop_last": True} | more
    assert trained(tmp_path, gpt2(), feed(ROWS), settings=settings).seen == order(5, 0, 12) + order(5, 1, 12)
    with notices() as said:
        seen = trained(tmp_path, gpt2(), feed(ROWS), settings=settings, resume=str(tmp_path / "checkpoint-4")).seen
    assert said == [] and seen == (order(5, 1, 12)[:2] if "ignore_data_skip" in more else order(5, 1, 12)[1:])


@pytest.mark.slow
def test_a_mixture_resumes_under_new_weights_where_it_was(tmp_path):
    def run(weights, steps, **options):
        data = mix([numbered(9), numbered(11) + 50], weights)
        settings = SAVING | {"max_steps": steps, "seed": 5}
        seen = trained(tmp_path, gpt2(), feed(data), settings=settings, **options).seen
        return [divmod(row, 50) for rows in seen for row in rows]

    seen = run([3, 1], 2) + run([1, 3], 7, resume=True) + run([1, 1], 12, resume=True)
    assert seen == mixed([9, 11], {0: [3, 1], 8: [1, 3], 28: [1, 1]}, 5, 48)


@pytest.mark.slow
def test_a_checkpoint_that_records_no_order_goes_on_in_the_feeds_own(tmp_path):
    trained(tmp_path, gpt2(), feed(ROWS), settings=SAVING | {"max_steps": 2})
    path = tmp_path / "checkpoint-2/trainer_state.json"
    state = json.loads(path.read_text())
    del state["stateful_callbacks"]["fastfeed"]
    path.write_text(json.dumps(state))
    settings = SAVING | {"seed": 5, "dataloader_drop_last": True}
    for checkpoint, step in ((True, 2), (str(tmp_path / "checkpoint-5"), 5)):
        with notices() as said:
            seen = trained(tmp_path, gpt2(), feed(ROWS), settings=settings, resume=checkpoint).seen
        assert seen == (order(0) + order(0, 1))[step:]
        assert len(said) == 1 and "seed=0, drop_last=False" in said[0]


@pytest.mark.slow
def test_a_record_of_a_later_version_is_refused(tmp_path):
    (tmp_path / "trainer_state.json").write_text('{"stateful_callbacks": {"fastfeed": {"version": 99}}}')
    trainer = Trainer(gpt2(), transformers.TrainingArguments(tmp_path), train_dataset=FastFeed([[1, 2]], 1))
    with pytest.raises(ValueError, match="upgrade fastfeed"):
        trainer.train(str(tmp_path))


def test_resuming_with_another_step_size_is_warned_of(tmp_path):
    trained(tmp_path, gpt2(), feed(ROWS), settings=SAVING | {"max_steps": 1})
    with notices() as said:
        trained(tmp_path, gpt2(), feed(ROWS, 2), resume=True)
        seen = trained(tmp_path, gpt2(), feed(ROWS, 2), settings={"gradient_accumulation_steps": 2}, resume=True).seen
    assert len(said) == 1 and "took 4 rows" in said[0]
    assert [row for rows in seen for row in rows] == [row for rows in order(0)[1:] for row in rows]


class Regression(torch.nn.Linear):
    def forward(self, x, labels):
        return {"loss": (super().forward(x)[:, 0] - labels).square().mean()}


def test_unused_columns_are_removed_and_label_ids_are_labels(tmp_path):
    records = [{"x": torch.tensor([n, 1.0]) / 9, "label_ids": torch.tensor(n / 4), "number": n} for n in range(9)]
    start = Regression(2, 1)
    models = [copy.deepcopy(start), copy.deepcopy(start)]
    for model, data in zip(models, (records, feed(records)), strict=True):
        build(tmp_path, model, data, settings=IN_ORDER).train()
    assert error(*map(weights, models)) < 1e-6 < error(weights(models[0]), weights(start))
    with pytest.raises(TypeError, match="number"):
        build(tmp_path, start, feed(records), settings={"remove_unused_columns": False}).train()


@pytest.mark.slow
@pytest.mark.parametrize("prepare", [fuse, lambda model: model], ids=["fused", "unmodified"])
def test_prompt_tuning_trains_as_on_transformers_trainer(prepare, tmp_path):
    peft = pytest.importorskip("peft")

    def tuned(model):
        return peft.get_peft_model(model, peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3))

    reference = trained(tmp_path, tuned(gpt2()), RECORDS, settings=IN_ORDER, data_collator=padding())
    actual = trained(tmp_path, tuned(prepare(gpt2())), feed(), settings=IN_ORDER)
    prompts = [run.model.prompt_encoder["default"].embedding.weight for run in (actual, reference)]
    assert error(*prompts) < 1e-6 < error(prompts[1], tuned(gpt2()).prompt_encoder["default"].embedding.weight)


def test_a_feed_taken_for_a_dataset_names_the_cure(tmp_path):
    with pytest.raises(TypeError, match=r"fastfeed\.integrations\.trainer"):
        trained(tmp_path, gpt2(), feed(), kind=transformers.Trainer)
    with pytest.raises(TypeError, match="in place of the DataLoader"):
        list(torch.utils.data.DataLoader(feed()))


@pytest.mark.parametrize("head", ["BertForMaskedLM", "BertForSequenceClassification", "BertForTokenClassification"])
def test_causal_batches_for_another_head_are_refused_before_the_first_step(head, tmp_path):
    model = bert(getattr(transformers, head))
    trainer = build(tmp_path, model, feed(masked(DOCUMENTS, words())), feed({"input_ids": DOCUMENTS}))
    with pytest.raises(ValueError, match=rf"{head}; build it on as_columns\(data\)"):
        trainer.train()
    assert trainer.state.global_step == 0


def test_as_columns_predicts_an_unlabelled_set_as_transformers_trainer_does(tmp_path):
    records = [{"input_ids": ids, "token_type_ids": [token % 2 for token in ids]} for ids in DOCUMENTS]
    model = bert(transformers.BertForSequenceClassification)
    expected = build(tmp_path, model, processing_class=words()).predict(records).predictions
    actual = build(tmp_path, model, kind=Trainer).predict(feed(fastfeed.as_columns(records))).predictions
    torch.testing.assert_close(actual, expected)


def test_another_ignore_index_is_refused(tmp_path):
    with pytest.raises(ValueError, match=r"ignore_index=-1.*leave out ignore_index"):
        trained(tmp_path, gpt2(), feed(ignore_index=-1))


def test_data_parallel_is_left_for_one_gpu(tmp_path):
    trainer = build(tmp_path, fuse(gpt2()), feed(), settings=IN_ORDER)
    trainer.args._n_gpu = 2
    with pytest.warns(UserWarning, match="only 1 of the 2 GPUs.*torchrun"):
        trainer.train()
    reference = trained(tmp_path, gpt2(), RECORDS, settings=IN_ORDER, data_collator=padding())
    assert error(weights(trainer.model), weights(reference.model)) < 1e-6
    mixed = build(tmp_path, gpt2(), RECORDS, feed())
    mixed.args._n_gpu = 2
    with pytest.raises(ValueError, match="DataParallel"):
        mixed.train()


@pytest.mark.parametrize("name", ["cp_size", "sp_size"])
def test_splitting_rows_among_ranks_is_refused(name, tmp_path, monkeypatch):
    trainer = build(tmp_path, gpt2(), feed())
    monkeypatch.setattr(trainer.accelerator.state, "parallelism_config", SimpleNamespace(tp_size=1, **{name: 2}))
    with pytest.raises(ValueError, match=f"leave out {name}"):
        trainer.train()


def test_generation_needs_seq2seq_trainer_and_a_mask(tmp_path):
    settings = {"predict_with_generate": True}
    with pytest.warns(UserWarning, match="import Seq2SeqTrainer"):
        build(tmp_path, gpt2(), None, feed(), Trainer, settings).evaluate()
    with pytest.raises(ValueError, match=r"as_columns\(data\)"):
        build(tmp_path, gpt2(), None, feed(), Seq2SeqTrainer, settings).evaluate()


def test_prompts_padded_on_the_left_generate_as_on_transformers_trainer(tmp_path):
    table = dict(words(padding_side="left").pad({"input_ids": DOCUMENTS[:4]}))
    records = [dict(zip(table, row, strict=True)) for row in zip(*table.values(), strict=True)]
    settings = {"predict_with_generate": True, "generation_max_length": 20}
    model = gpt2(pad_token_id=0)
    expected = build(tmp_path, model, kind=transformers.Seq2SeqTrainer, settings=settings).predict(records)
    actual = build(tmp_path, model, kind=Seq2SeqTrainer, settings=settings).predict(feed(fastfeed.as_columns(table)))
    assert actual.predictions.tolist() == expected.predictions.tolist()


def test_trainers_edits_add_no_synchronization(gpu, tmp_path):
    collator = transformers.DataCollatorForLanguageModeling(words(pad_id=100), mlm=False)
    options = {"data_collator": collator, "compute_loss_func": own_loss}
    batches = build(tmp_path, gpt2(), FastFeed(DOCUMENTS, 4, device=gpu), **options).get_train_dataloader()
    with no_waits():
        assert len(list(batches)) == 4
