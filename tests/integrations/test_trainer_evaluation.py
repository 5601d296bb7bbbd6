"""Evaluation of a feed under Trainer: the loss and what metrics are given."""

import pytest
import torch
import transformers

pytest.importorskip("accelerate")

from fastfeed import fuse
from fastfeed.integrations.trainer import Trainer
from tests.support.trainers import (
    DOCUMENTS,
    IN_ORDER,
    RECORDS,
    ROWS,
    bert,
    build,
    feed,
    gpt2,
    mean_over_targets,
    notices,
    padding,
    trained,
    words,
)

pytestmark = pytest.mark.model


@pytest.mark.parametrize("layout", [{}, {"pack": True, "seq_len": 12}, {"pack": True, "seq_len": 30}])
@pytest.mark.parametrize("batch_size", [1, 5])
def test_eval_loss_is_the_mean_over_targets(layout, batch_size, tmp_path):
    documents = [[7], *DOCUMENTS]  # the first has no target
    expected = pytest.approx(mean_over_targets(gpt2(), documents), rel=1e-5)
    for model in (gpt2(), fuse(gpt2())):
        held_out = feed(documents, batch_size, **layout)
        trainer = build(tmp_path, model, held_out=held_out)
        assert trainer.evaluate()["eval_loss"] == expected == trainer.predict(held_out).metrics["test_loss"]


def test_eval_loss_of_several_sets_under_label_smoothing(tmp_path):
    sets = {"a": feed(DOCUMENTS[:5], 2), "b": feed(DOCUMENTS[5:], 3)}
    with notices() as said:
        scores = build(tmp_path, gpt2(), None, sets, Trainer, {"label_smoothing_factor": 0.2}).evaluate()
    expected = [mean_over_targets(gpt2(), part, label_smoothing=0.2) for part in (DOCUMENTS[:5], DOCUMENTS[5:])]
    assert said == [] and [scores["eval_a_loss"], scores["eval_b_loss"]] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("head", ["BertForTokenClassification", "BertForSequenceClassification"])
def test_eval_loss_of_columns_is_the_reference_loss_of_one_whole_batch(head, tmp_path):
    by_token = "Token" in head
    labels = [[token % 2 for token in ids] if by_token else ids[0] % 2 for ids in DOCUMENTS]
    records = [{"input_ids": ids, "labels": label} for ids, label in zip(DOCUMENTS, labels, strict=True)]
    collator = padding() if by_token else transformers.DataCollatorWithPadding(words())
    model = bert(getattr(transformers, head))
    reference = build(
        tmp_path, model, None, records, settings={"per_device_eval_batch_size": 13}, data_collator=collator
    )
    expected = reference.evaluate()["eval_loss"]
    assert build(tmp_path, model, None, feed(records, 3)).evaluate()["eval_loss"] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    "settings",
    [
        {"include_for_metrics": ["inputs", "loss"], "eval_accumulation_steps": 2},
        {"include_for_metrics": ["loss"], "batch_eval_metrics": True},
        {"eval_do_concat_batches": False},
        {"dataloader_drop_last": True},
        {"eval_use_gather_object": True},
    ],
    ids=" ".join,
)
def test_metrics_are_given_what_transformers_trainer_gives_them(settings, tmp_path):
    def given(data):
        calls = []

        def metrics(predicted, compute_result=True):
            calls.append((compute_result, tuple(predicted)))
            return {}

        build(tmp_path, gpt2(), None, data, settings=IN_ORDER | settings, compute_metrics=metrics).evaluate()
        return calls

    expected = given([{"input_ids": row, "labels": row} for row in ROWS])
    assert expected
    torch.testing.assert_close(given(feed(ROWS)), expected)


def test_a_dataset_beside_a_feed_is_evaluated_as_transformers_trainer_does(tmp_path):
    options = {"settings": IN_ORDER | {"eval_strategy": "epoch"}, "data_collator": padding()}
    reference = trained(tmp_path, gpt2(), RECORDS, RECORDS, **options)
    actual = trained(tmp_path, gpt2(), feed(), RECORDS, **options)
    assert actual.state.log_history[0]["eval_loss"] == pytest.approx(reference.state.log_history[0]["eval_loss"])
