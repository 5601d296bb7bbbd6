"""A data_collator beside a feed, and Whisper under Seq2SeqTrainer."""

import copy
import dataclasses
import types

import numpy as np
import pytest
import torch
import transformers

pytest.importorskip("accelerate")

from fastfeed import FastFeed, as_columns, by_length, masked, mix, split
from fastfeed.integrations.trainer import Seq2SeqTrainer
from tests.support.oracles import IGNORE, column, error, plain, weights
from tests.support.trainers import DOCUMENTS, RECORDS, bert, build, gpt2, notices, trained, words

pytestmark = [pytest.mark.model, pytest.mark.filterwarnings("ignore:.*batches leave out the columns")]

IN_ORDER = {"train_sampling_strategy": "sequential", "per_device_train_batch_size": 4, "per_device_eval_batch_size": 4}


def feed(data, **options):
    return FastFeed(data, 4, device="cpu", **options)


def warnings_of_a_run_that_matches_transformers(folder, model, records, collator, settings=None):
    runs = [build(folder, copy.deepcopy(model), records, settings=IN_ORDER | (settings or {}), data_collator=collator)]
    runs[0].train()
    with notices() as said:
        runs.append(build(folder, copy.deepcopy(model), feed(records), settings=IN_ORDER | (settings or {})))
        runs[1].data_collator = collator
        runs[1].train()
    reference, actual = (weights(run.model) for run in runs)
    assert error(actual, reference) < 1e-6 < error(reference, weights(model))
    return said


@pytest.mark.parametrize("padded", [False, True])
def test_the_causal_collator_keeps_padding_out_of_the_loss(padded, tmp_path):
    records = [{"input_ids": ids + [0] * (12 - len(ids)) * padded} for ids in DOCUMENTS]
    collator = transformers.DataCollatorForLanguageModeling(words(), mlm=False)
    assert warnings_of_a_run_that_matches_transformers(tmp_path, gpt2(), records, collator) == []


def test_the_causal_collator_leaves_the_end_of_a_text_that_is_padded_with_it(tmp_path):
    collator = transformers.DataCollatorForLanguageModeling(words(pad_id=100), mlm=False)
    trainer = build(tmp_path, gpt2(), feed(torch.tensor([[5, 6, 100, 100, 100]])), data_collator=collator)
    batches = list(trainer.get_train_dataloader())
    assert column(batches, "labels") == [[5, 6, 100, IGNORE, IGNORE]]
    assert column(batches, "shift_labels") == [[6, 100, IGNORE, IGNORE, IGNORE]]


@pytest.mark.slow
def test_the_causal_collator_gives_columns_their_labels(tmp_path):
    options = {"settings": IN_ORDER, "data_collator": transformers.DataCollatorForLanguageModeling(words(), mlm=False)}
    reference = trained(tmp_path, gpt2(), [{"input_ids": ids} for ids in DOCUMENTS], **options)
    actual = trained(tmp_path, gpt2(), feed(by_length(DOCUMENTS)), **options)
    assert error(weights(actual.model), weights(reference.model)) < 1e-6


def test_python_floats_reach_the_model_as_a_collator_makes_them(tmp_path):
    records = [{"input_ids": [1, 2], "labels": [0.5]}]
    [batch] = build(tmp_path, bert(transformers.BertForSequenceClassification), feed(records)).get_train_dataloader()
    assert batch["labels"].dtype == transformers.default_data_collator(records)["labels"].dtype


def test_the_flattening_collator_is_harmless(tmp_path):
    collator = transformers.DataCollatorWithFlattening()
    assert warnings_of_a_run_that_matches_transformers(tmp_path, gpt2(), RECORDS, collator) == []


def test_a_classifier_that_looks_for_the_pad_token_gets_the_collators(tmp_path):
    model = transformers.GPT2ForSequenceClassification(gpt2(pad_token_id=100).config)
    records = [{"input_ids": ids, "label": ids[0] % 2} for ids in DOCUMENTS]
    collator = transformers.DataCollatorWithPadding(words(pad_id=100))
    assert warnings_of_a_run_that_matches_transformers(tmp_path, model, records, collator) == []


@pytest.mark.parametrize("tagging", [False, True])
def test_a_feed_with_no_samples_pads_on_the_left_as_the_collator_would(tagging, tmp_path):
    records = [{"input_ids": ids, "labels": [*ids[1:], IGNORE] if tagging else len(ids)} for ids in DOCUMENTS[:4]]
    kind = transformers.DataCollatorForTokenClassification if tagging else transformers.DataCollatorWithPadding
    collator = kind(words(pad_id=100, padding_side="left"))
    table = {name: [row[name] for row in records] for name in records[0]}
    trainer = build(tmp_path, classifier(), feed(as_columns(table), shuffle=False), data_collator=collator)
    assert plain(trainer.get_train_dataloader()) == plain([dict(collator(records))])


def test_label_smoothing_gets_decoder_ids_from_the_seq2seq_collator(tmp_path):
    sizes = {"vocab_size": 101, "d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(**sizes, dropout_rate=0, decoder_start_token_id=0)
    model = transformers.T5ForConditionalGeneration(config)
    records = [{"input_ids": ids, "labels": other} for ids, other in zip(DOCUMENTS, DOCUMENTS[::-1], strict=True)]
    collator = transformers.DataCollatorForSeq2Seq(words(), model)
    assert not warnings_of_a_run_that_matches_transformers(
        tmp_path, model, records, collator, {"label_smoothing_factor": 0.1}
    )


@pytest.mark.slow
def test_with_no_samples_the_masking_collator_is_refused_unless_the_feed_masks_alike(tmp_path):
    def run(data, **options):
        collator = transformers.DataCollatorForLanguageModeling(words(), mlm_probability=0.5, **options)
        return trained(tmp_path, bert(transformers.BertForMaskedLM), feed(data), data_collator=collator)

    with pytest.raises(ValueError, match=r"masked\(data, tokenizer\)"):
        run({"input_ids": DOCUMENTS})
    with pytest.raises(ValueError, match=r"masked\(data, tokenizer, probability=0.5\)"):
        run(masked(DOCUMENTS, words()))
    with pytest.raises(ValueError, match="80% by the mask token"):
        run(masked(DOCUMENTS, words(), 0.5), mask_replace_prob=0.5)
    assert any(99 in rows for rows in run(masked(DOCUMENTS, words(), probability=0.5)).seen)


def pad(rows):
    return transformers.DataCollatorForSeq2Seq(words(pad_id=100), pad_to_multiple_of=16)(rows)


def truncating(rows):
    """Only later batches have rows that it cuts."""
    return pad([{name: row[name][:8] for name in row} for row in rows])


def noisy(rows):
    batch = pad(rows)
    return batch | {"input_ids": batch["input_ids"].where(torch.rand(batch["input_ids"].shape) > 0.2, 99)}


PROMPTED = [{"input_ids": [*ids, 100], "labels": [IGNORE, IGNORE, *ids[2:], 100], "text": "a"} for ids in DOCUMENTS]
CAUSAL = transformers.DataCollatorForLanguageModeling
JOBS = {
    "one that only pads": lambda: (gpt2(), RECORDS, pad),
    "one that truncates": lambda: (gpt2(), sorted(PROMPTED, key=lambda row: len(row["labels"])), truncating),
    "a random one, beside dropout": lambda: (gpt2(resid_pdrop=0.3), RECORDS, noisy),
    "one for lists of ids": lambda: (gpt2(), DOCUMENTS, lambda rows: CAUSAL(words(), mlm=False)(rows)),
    "padding with the end of text": lambda: (
        gpt2(),
        [{"input_ids": row["input_ids"]} for row in PROMPTED],
        CAUSAL(words(pad_id=100), mlm=False),
    ),
    "padding on the left": lambda: (gpt2(), PROMPTED, transformers.DataCollatorForSeq2Seq(words(padding_side="left"))),
    "masking": lambda: (bert(transformers.BertForMaskedLM), DOCUMENTS, CAUSAL(words(), mlm_probability=0.5)),
    "a random dataset": lambda: (classifier(), Noisy(), transformers.DataCollatorWithPadding(words())),
}


@pytest.mark.parametrize("name", JOBS)
def test_any_collator_gives_the_weights_of_transformers_trainer(name, tmp_path):
    said = warnings_of_a_run_that_matches_transformers(tmp_path, *JOBS[name](), {"num_train_epochs": 2})
    assert [text for text in said if "collat" in text] == []


def test_a_collator_that_is_given_to_both_gets_only_the_columns_that_trainer_keeps(tmp_path):
    options = {"settings": IN_ORDER, "data_collator": pad}
    reference = trained(tmp_path, gpt2(), PROMPTED, **options)
    actual = trained(tmp_path, gpt2(), feed(PROMPTED, collate_fn=pad), **options)
    assert error(weights(actual.model), weights(reference.model)) < 1e-6


@pytest.mark.slow
def test_a_random_collator_runs_in_trainers_workers(tmp_path):
    assert not warnings_of_a_run_that_matches_transformers(
        tmp_path, gpt2(), RECORDS, noisy, {"dataloader_num_workers": 1}
    )


@pytest.mark.parametrize("options", [{"data": RECORDS, "pack": True}, {"data": torch.ones(4, 4).long()}])
def test_a_collator_is_refused_by_a_feed_that_makes_its_own_rows(options, tmp_path):
    with pytest.raises(ValueError, match=r"data_collator=pad needs the samples of a dataset.*collate_fn=collator"):
        trained(tmp_path, gpt2(), feed(**options), data_collator=pad)


LABELLED = [{"input_ids": ids, "label": ids[0] % 2, "idx": at} for at, ids in enumerate(DOCUMENTS)]


def classifier():
    return bert(transformers.BertForSequenceClassification)


def reversing(rows):
    """It would pass for padding on the first batch."""
    rows = [row | {"input_ids": row["input_ids"][:: -1 if row["input_ids"] in DOCUMENTS[4:] else 1]} for row in rows]
    return transformers.DataCollatorWithPadding(words(padding_side="left"))(rows)


@pytest.mark.parametrize("kind", ["list", "datasets"])
def test_a_collator_of_ones_own_is_handed_to_a_feed_of_records(kind, tmp_path):
    records = LABELLED if kind == "list" else pytest.importorskip("datasets").Dataset.from_list(LABELLED)
    said = warnings_of_a_run_that_matches_transformers(tmp_path, classifier(), records, reversing)
    assert [text for text in said if "collat" in text] == []


def test_a_collator_is_handed_over_once_and_gets_the_columns_that_trainer_would_give_it(tmp_path):
    def collate(rows):
        assert set(rows[0]) == {"input_ids", "label"}
        return reversing(rows)

    trainer = build(tmp_path, classifier(), None, feed(LABELLED), data_collator=collate)
    first, second = (trainer.get_eval_dataloader().feed for _ in range(2))
    assert first._supply is second._supply and first.nbytes and "eval_loss" in trainer.evaluate()


def test_a_run_with_a_handed_over_collator_resumes_exactly(tmp_path):
    model = classifier()
    options = {"settings": {"save_strategy": "steps", "save_steps": 2}, "data_collator": reversing}
    whole = trained(tmp_path, copy.deepcopy(model), feed(LABELLED), **options)
    resumed = trained(tmp_path, model, feed(LABELLED), resume=str(tmp_path / "checkpoint-2"), **options)
    assert error(weights(resumed.model), weights(whole.model)) < 1e-6 and len(resumed.seen) == 2


class Noisy(torch.utils.data.Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        return {"input_ids": torch.randint(1, 99, (3 + index,)).tolist(), "labels": index % 2}


def test_two_collators_are_refused_and_trainers_default_is_not_one(tmp_path):
    records = [{"input_ids": row["input_ids"], "label": row["label"]} for row in LABELLED]
    with pytest.raises(ValueError, match="data_collator=pad would not run"):
        trained(tmp_path, classifier(), feed(records, collate_fn=reversing), data_collator=pad)
    trained(tmp_path, classifier(), feed(records, collate_fn=reversing), processing_class=words())


@pytest.mark.slow
def test_a_vision_language_model_gets_its_images_or_is_refused(tmp_path):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(image_size=8, patch_size=8, **sizes),
        text_config=transformers.LlamaConfig(vocab_size=100, **sizes),
        image_token_index=99,
    )
    model = transformers.LlavaForConditionalGeneration(config)
    rows = [[1, 99, *range(10, 14 + n)] for n in range(4)]
    table = {"input_ids": rows, "labels": [[IGNORE] * 2 + row[2:] for row in rows]}
    table["pixel_values"] = torch.randn(4, 3, 8, 8)
    for data in (table, split(table, 0.25)[0], mix([table, rows], [1, 1])):
        with pytest.raises(ValueError, match=r"lack the columns \['pixel_values'\].*as_columns"):
            build(tmp_path, model, feed(data)).train()
    before = weights(model.model.multi_modal_projector).clone()
    build(tmp_path, model, feed(as_columns(table))).train()
    assert not torch.equal(weights(model.model.multi_modal_projector), before)


@dataclasses.dataclass
class SpeechCollator:
    """What Whisper's fine-tuning scripts have: the model puts the start token before the labels itself."""

    processor: object
    start_id: int

    def __call__(self, rows):
        features = [{"input_features": row["input_features"]} for row in rows]
        batch = self.processor.feature_extractor.pad(features, return_tensors="pt")
        padded = self.processor.tokenizer.pad([{"input_ids": row["labels"]} for row in rows], return_tensors="pt")
        labels = padded["input_ids"].masked_fill(padded.attention_mask.ne(1), IGNORE)
        batch["labels"] = labels[:, 1:] if (labels[:, 0] == self.start_id).all().cpu().item() else labels
        return batch


def assert_whisper_matches_transformers(folder, model, records, collator, tried=None):
    def metrics(predicted):
        return {"generated": predicted.predictions.tolist(), "labels": predicted.label_ids.tolist()}

    def scores(kind, data, **options):
        settings = IN_ORDER | {"predict_with_generate": True, "generation_max_length": 12, "learning_rate": 1e-3}
        trainer = build(folder, copy.deepcopy(model), data, data, kind, settings, compute_metrics=metrics, **options)
        return trainer.train().training_loss, trainer.evaluate()

    reference_loss, reference = scores(transformers.Seq2SeqTrainer, records, data_collator=collator)
    ways = {
        "handed over": lambda: (feed(records), collator),
        "given to both": lambda: (feed(records, collate_fn=collator), collator),
        "given to the feed": lambda: (feed(records, collate_fn=collator), None),
        "done beforehand": lambda: (feed([row | {"labels": row["labels"][1:]} for row in records]), None),
    }
    for way in list(ways.values())[:tried]:
        data, data_collator = way()
        loss, actual = scores(Seq2SeqTrainer, data, data_collator=data_collator)
        assert (loss, actual["eval_loss"]) == pytest.approx((reference_loss, reference["eval_loss"]), rel=1e-5)
        assert (actual["eval_generated"], actual["eval_labels"]) == (
            reference["eval_generated"],
            reference["eval_labels"],
        )


@pytest.mark.slow
def test_whisper_gives_the_reference_losses_and_metrics(tmp_path):
    sizes = {"d_model": 12, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8}
    heads = {"encoder_attention_heads": 2, "decoder_attention_heads": 2, "num_mel_bins": 4, "max_source_positions": 5}
    ids = {"vocab_size": 101, "pad_token_id": 0, "bos_token_id": 0, "decoder_start_token_id": 100, "eos_token_id": 0}
    config = transformers.WhisperConfig(**sizes, **heads, **ids, init_std=0.5, begin_suppress_tokens=None)
    records = [{"input_features": torch.randn(4, 10), "labels": [100, *ids], "seconds": 1.5} for ids in DOCUMENTS[:7]]
    extractor = transformers.WhisperFeatureExtractor(feature_size=4)
    collator = SpeechCollator(types.SimpleNamespace(feature_extractor=extractor, tokenizer=words()), 100)
    assert_whisper_matches_transformers(
        tmp_path, transformers.WhisperForConditionalGeneration(config), records, collator
    )


@pytest.mark.slow
@pytest.mark.pretrained
def test_whisper_tiny_gives_the_reference_losses_and_metrics(tmp_path):
    processor = transformers.WhisperProcessor.from_pretrained("openai/whisper-tiny")
    clips = [np.sin(np.arange(16_000) * pitch) for pitch in (0.1, 0.3)]
    features = processor.feature_extractor(clips, sampling_rate=16_000, return_tensors="pt").input_features
    labels = processor.tokenizer(["A low tone.", "A tone that is much higher."]).input_ids
    records = [{"input_features": clip, "labels": ids} for clip, ids in zip(features, labels, strict=True)]
    model = transformers.WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny")
    model.freeze_encoder()
    collator = SpeechCollator(processor, model.config.decoder_start_token_id)
    assert_whisper_matches_transformers(tmp_path, model, records, collator, tried=1)
