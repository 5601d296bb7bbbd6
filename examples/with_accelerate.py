"""accelerate, with `prepare` and `accumulate`. Two lines differ: the import of `loader`, and the feed."""

import itertools

import torch
from accelerate import Accelerator
from transformers import GPT2Config, GPT2LMHeadModel

from fastfeed import FastFeed, fuse
from fastfeed.integrations.accelerate import loader

accelerator = Accelerator(gradient_accumulation_steps=2)
model = fuse(GPT2LMHeadModel(GPT2Config(vocab_size=64, n_layer=1, n_embd=24)))
batches = loader(FastFeed(torch.arange(2000) % 61, 4, seq_len=32))
model, optimizer, batches = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), 1e-2), batches)
accelerator.register_for_checkpointing(batches)  # save_state and load_state now resume in the middle of an epoch

losses = []
for _ in range(2):
    epoch = iter(batches)
    while step := list(itertools.islice(epoch, 2)):
        # Count the whole step's targets first, over all ranks: a mean of means is another loss.
        targets = accelerator.reduce(sum((batch["shift_labels"] != -100).sum() for batch in step).float(), "mean")
        for batch in step:
            with accelerator.accumulate(model):
                loss = model(**batch, num_items_in_batch=targets).loss
                accelerator.backward(loss * accelerator.gradient_accumulation_steps)  # backward divides by it
                optimizer.step()
                optimizer.zero_grad()
            losses.append(loss.detach() * len(step))
accelerator.print(f"loss {losses[0]:.3f} -> {losses[-1]:.3f}")
