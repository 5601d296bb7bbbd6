"""transformers' Trainer on packed batches. Two lines differ from the usual script: Trainer's import, and the feed."""

import numpy as np
from manual import sentences
from transformers import AutoTokenizer, GPT2Config, GPT2LMHeadModel, TrainingArguments

from fastfeed import FastFeed, fuse
from fastfeed.integrations.trainer import Trainer

tokenizer, texts = AutoTokenizer.from_pretrained("distilbert/distilgpt2"), sentences(120)
model = fuse(GPT2LMHeadModel(GPT2Config(n_layer=1, n_embd=24)))  # or from_pretrained


def accuracy(predicted):
    guesses, targets = predicted.predictions[:, :-1], predicted.label_ids[:, 1:]
    return {"accuracy": np.mean((guesses == targets)[targets != -100])}


trainer = Trainer(
    model,
    TrainingArguments("runs/trainer", num_train_epochs=2, gradient_accumulation_steps=2, learning_rate=1e-2),
    train_dataset=FastFeed(texts[20:], 4, tokenizer=tokenizer, seq_len=64, pack=True),
    eval_dataset=FastFeed(texts[:20], 4, tokenizer=tokenizer, seq_len=64, pack=True),
    compute_metrics=accuracy,
    preprocess_logits_for_metrics=lambda logits, labels: logits.argmax(-1),
)
before = trainer.evaluate()["eval_loss"]
trainer.train()  # or train(resume_from_checkpoint=True)
print(f"loss {before:.3f} -> {trainer.evaluate()['eval_loss']:.3f}")
