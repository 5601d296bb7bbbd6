"""A whole step of GPT-2 small, from fetching the batch to the optimizer, with each gain added in turn."""

import functools
import itertools

import pytest
import torch
from torch.utils.data import DataLoader

from bench import training
from bench.machine import DEVICE, EVERYTHING, ON_GPU, PRECISION, REHEARSAL, autocast, sized
from fastfeed import FastFeed, fuse

BATCH, SEQ_LEN = sized((16 if ON_GPU else 2, 512), (2, 16))
ROWS = torch.randint(0, training.VOCAB, (256 * BATCH, SEQ_LEN))
STEPS = sized(10 if ON_GPU else 1, 1)
OPTIONS = {"count": STEPS, "unit": "step", "rounds": 3, "shape": f"GPT-2 small, {BATCH} x {SEQ_LEN}"}


def from_dataloader():
    for rows in DataLoader(ROWS, BATCH, shuffle=True, pin_memory=ON_GPU):
        rows = rows.to(DEVICE, non_blocking=True)
        yield {"input_ids": rows, "labels": rows}


def from_fastfeed():
    return iter(FastFeed(ROWS, BATCH))


def with_the_stock_gelu(model):
    activations = [block.mlp.act for block in model.transformer.h]
    for block, activation in zip(fuse(model).transformer.h, activations, strict=True):
        block.mlp.act = activation
    return model


VARIANTS = {
    "stock, eager": (from_dataloader, lambda model: model),
    "+ FastFeed": (from_fastfeed, lambda model: model),
    "+ fused loss, no cache": (from_fastfeed, with_the_stock_gelu),
    "fastfeed": (from_fastfeed, fuse),  # and the one-op GELU
    "stock, compiled": (from_dataloader, torch.compile),
    "fastfeed, compiled": (from_fastfeed, lambda model, **how: torch.compile(fuse(model), fullgraph=True, **how)),
}


@pytest.mark.skipif(not (EVERYTHING or REHEARSAL), reason="slow on a CPU; set FASTFEED_BENCH=all")
@pytest.mark.parametrize("name", VARIANTS)
def test_step(measure, name):
    source, prepare = VARIANTS[name]
    torch.compiler.reset()
    if REHEARSAL and "compiled" in name:  # the tracing is rehearsed, and the C++ compiler is spared
        prepare = functools.partial(prepare, backend="eager")
    model = training.gpt2()
    model.config.use_cache = name != "stock, compiled"  # compiled, the stock model does better without its cache
    batches, step = source(), training.stepper(prepare(model))

    def steps():
        for batch in itertools.islice(batches, STEPS):
            step(batch)

    measure("whole step", name, steps, memory=lambda: None, **OPTIONS)


@pytest.mark.skipif(torch.bfloat16 != PRECISION, reason="the CUDA graph needs a card with bf16")
def test_cuda_graph(measure):
    model, batches = fuse(training.gpt2()), from_fastfeed()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True, capturable=True)
    static = {name: tensor.clone() for name, tensor in next(batches).items()}

    def step():
        optimizer.zero_grad()
        with autocast(cache_enabled=False):
            loss = model(**static).loss
        loss.backward()
        optimizer.step()

    replay = training.captured(step)

    def steps():
        for batch in itertools.islice(batches, STEPS):
            for name, tensor in batch.items():
                static[name].copy_(tensor)
            replay()

    measure("whole step", "fastfeed, CUDA graph", steps, **OPTIONS)
