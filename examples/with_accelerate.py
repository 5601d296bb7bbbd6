"""Train under accelerate, with `prepare` and `accumulate`. `loader` wraps the feed as a DataLoader."""

import itertools
import math

import torch
from accelerate import Accelerator
from transformers import GPT2Config, GPT2LMHeadModel, get_linear_schedule_with_warmup

from fastfeed import AdamW, FastFeed, fuse
from fastfeed.integrations.accelerate import loader

EPOCHS, ACCUMULATION = 2, 2
accelerator = Accelerator(gradient_accumulation_steps=ACCUMULATION)
model = fuse(GPT2LMHeadModel(GPT2Config(vocab_size=64, n_layer=1, n_embd=24)))
batches = loader(FastFeed(torch.arange(2000) % 61, 4, seq_len=32), accelerator=accelerator)
optimizer = AdamW(model.parameters(), 1e-2)
# len(batches) counts one rank's steps, and a prepared scheduler takes a step for each rank.
steps = EPOCHS * math.ceil(len(batches) / ACCUMULATION)
scheduler = get_linear_schedule_with_warmup(optimizer, 0, steps * accelerator.num_processes)
model, optimizer, batches, scheduler = accelerator.prepare(model, optimizer, batches, scheduler)
accelerator.register_for_checkpointing(batches)  # save_state and load_state now resume in the middle of an epoch

losses = []
for _ in range(EPOCHS):
    epoch = iter(batches)
    while step := list(itertools.islice(epoch, ACCUMULATION)):
        # Count the whole step's targets first, over all ranks: a mean of means would be the wrong loss.
        targets = accelerator.reduce(sum((batch["shift_labels"] != -100).sum() for batch in step), "sum").clamp(min=1)
        for batch in step:
            with accelerator.accumulate(model):
                # The ranks' gradients are averaged, so multiply by their number.
                loss = model(**batch, num_items_in_batch=targets).loss * accelerator.num_processes
                accelerator.backward(loss * ACCUMULATION)  # backward divides by ACCUMULATION
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
            losses.append(loss.detach() * len(step))
accelerator.print(f"loss {losses[0]:.3f} -> {losses[-1]:.3f}")
