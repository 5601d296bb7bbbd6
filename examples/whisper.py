"""Whisper under Seq2SeqTrainer, with its usual collator. There are no workers, so Windows needs no main guard."""

import numpy as np
from transformers import Seq2SeqTrainingArguments, WhisperConfig, WhisperForConditionalGeneration, WhisperProcessor

from fastfeed import FastFeed
from fastfeed.integrations.trainer import Seq2SeqTrainer

processor = WhisperProcessor.from_pretrained("openai/whisper-tiny")
sizes = {"d_model": 24, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32}
config = WhisperConfig.from_pretrained("openai/whisper-tiny", **sizes)
model = WhisperForConditionalGeneration(config)  # or from_pretrained

# Eight tones stand in for clips, and their transcripts have different lengths.
clips = [np.sin(np.arange(16_000) * (0.1 + 0.05 * pitch)) for pitch in range(8)]
dataset = [
    {
        "input_features": processor.feature_extractor(clip, sampling_rate=16_000).input_features[0],
        "labels": processor.tokenizer(f"A {'very ' * (pitch % 3)}high tone.").input_ids,
    }
    for pitch, clip in enumerate(clips)
]


def collate(rows):
    features = [{"input_features": row["input_features"]} for row in rows]
    batch = processor.feature_extractor.pad(features, return_tensors="pt")
    padded = processor.tokenizer.pad([{"input_ids": row["labels"]} for row in rows], return_tensors="pt")
    labels = padded.input_ids.masked_fill(padded.attention_mask != 1, -100)
    if (labels[:, 0] == config.decoder_start_token_id).all():  # the model puts it back
        labels = labels[:, 1:]
    batch["labels"] = labels
    return batch


feed = FastFeed(dataset, 4, collate_fn=collate)  # the collator runs now, and not during training
arguments = Seq2SeqTrainingArguments("runs/whisper", learning_rate=1e-2, logging_steps=1, save_strategy="no")
trainer = Seq2SeqTrainer(model, arguments, train_dataset=feed, data_collator=collate)
trainer.train()
losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
print(f"{feed}\nloss {losses[0]:.3f} -> {losses[-1]:.3f}")
