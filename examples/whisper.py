"""Whisper, with its features kept on the device in 16 bits. There are no workers, so Windows needs no main guard."""

import numpy as np
import torch
from transformers import WhisperConfig, WhisperFeatureExtractor, WhisperForConditionalGeneration

from fastfeed import FastFeed, in_16_bits

# Eight tones stand in for clips, and their "transcripts" have different lengths.
clips = [np.sin(np.arange(16_000) * (0.1 + 0.05 * pitch)) for pitch in range(8)]
features = WhisperFeatureExtractor()(clips, sampling_rate=16_000, return_tensors="pt").input_features
labels = [[10 + pitch] * (1 + pitch % 3) + [2] for pitch in range(8)]

feed = FastFeed(in_16_bits({"input_features": features, "labels": labels}), 4)  # labels are padded with -100
sizes = {"d_model": 24, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32}
ids = {"vocab_size": 32, "pad_token_id": 0, "bos_token_id": 1, "decoder_start_token_id": 1, "eos_token_id": 2}
model = WhisperForConditionalGeneration(WhisperConfig(**sizes, **ids)).to(feed.device)  # or from_pretrained
optimizer, losses = torch.optim.AdamW(model.parameters(), 1e-2), []
for _ in range(3):
    for batch in feed:
        loss = model(**batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
print(f"{feed}\nloss {losses[0]:.3f} -> {losses[-1]:.3f}")
