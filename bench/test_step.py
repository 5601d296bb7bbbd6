"""A whole step of GPT-2 and of a Llama, from fetching the batch to the optimizer."""

import itertools

import pytest
import torch
from torch.utils.data import DataLoader

from bench import machine, models, peers, training
from bench.machine import DEVICE, EVERYTHING, ON_GPU, PRECISION, REHEARSAL, autocast, sized
from bench.targets import GPT2_STEP, LLAMA_STEP
from fastfeed import FastFeed, fuse
from fastfeed.models import layers

BATCH, SEQ_LEN = sized((16 if ON_GPU else 2, 512), (2, 16))
ROWS = torch.randint(0, training.VOCAB, (256 * BATCH, SEQ_LEN))
STEPS = sized(10 if ON_GPU else 1, 1)
OPTIONS = {"unit": "step", "rounds": 5, "shape": f"{BATCH} x {SEQ_LEN}"}
GROUPS = {models.GPT2: GPT2_STEP, models.SMOLLM2: LLAMA_STEP}

pytestmark = pytest.mark.skipif(not (EVERYTHING or REHEARSAL), reason="slow on a CPU; set FASTFEED_BENCH=all")


def from_dataloader():
    for rows in DataLoader(ROWS, BATCH, shuffle=True, pin_memory=ON_GPU):
        rows = rows.to(DEVICE, non_blocking=True)
        yield {"input_ids": rows, "labels": rows}


def from_fastfeed():
    return iter(FastFeed(ROWS, BATCH))


def with_stock_layers(model):
    layers.restore(fuse(model))
    return model


def steps_of(source, model):
    batches, step = source(), training.stepper(model)

    def steps():
        for batch in itertools.islice(batches, STEPS):
            step(batch)

    return steps


EAGER = {
    "stock, eager": (from_dataloader, lambda model: model),
    "fastfeed, with the stock layers": (from_fastfeed, with_stock_layers),
    "fastfeed": (from_fastfeed, fuse),
}


@pytest.mark.parametrize("shape", GROUPS)
def test_step(measure_in_turn, shape):
    variants = {name: steps_of(source, prepare(training.model(shape))) for name, (source, prepare) in EAGER.items()}
    for steps in variants.values():
        steps()  # which makes the optimizer's state
    peaks = {name: {"peak_bytes": machine.peak_bytes(steps)} for name, steps in variants.items()}
    measure_in_turn(GROUPS[shape], variants, counts=dict.fromkeys(variants, STEPS), extras=peaks, **OPTIONS)


@pytest.mark.skipif(not ON_GPU, reason="Liger needs a card")
def test_liger(measure):
    pytest.importorskip("liger_kernel", reason="Liger is not installed")
    with peers.ligers_patches(training.model(models.SMOLLM2)) as model:
        model.config.use_cache = False
        steps = steps_of(from_dataloader, model)
        measure(GROUPS[models.SMOLLM2], "Liger, all its patches", steps, count=STEPS, memory=lambda: None, **OPTIONS)


@pytest.mark.parametrize("name", ["stock, compiled", "fastfeed, compiled"])
def test_compiled(measure, name):
    torch.compiler.reset()
    how = {"backend": "eager"} if REHEARSAL else {}  # the tracing is rehearsed, and the C++ compiler is spared
    model = training.model()
    model.config.use_cache = False  # compiled, the stock model does better without its cache
    if name == "stock, compiled":
        steps = steps_of(from_dataloader, torch.compile(model, **how))
    else:
        steps = steps_of(from_fastfeed, torch.compile(fuse(model), fullgraph=True, **how))
    measure(GROUPS[models.GPT2], name, steps, count=STEPS, memory=lambda: None, **OPTIONS)


@pytest.mark.skipif(torch.bfloat16 != PRECISION, reason="the CUDA graph needs a card with bf16")
def test_cuda_graph(measure):
    model, batches = fuse(training.model()), from_fastfeed()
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

    measure(GROUPS[models.GPT2], "fastfeed, CUDA graph", steps, count=STEPS, **OPTIONS)
