"""A whole step of GPT-2 and of a Llama on a CPU, from fetching the batch to the optimizer."""

import pytest
import torch

from bench import machine, models, step, training, variants
from bench.machine import COMPILER
from bench.targets import GPT2_STEP, LLAMA_STEP
from fastfeed import fuse

BATCH = 2
OPTIONS = {"unit": "step", "rounds": 5, "shape": f"{BATCH} x {step.SEQ_LEN}"}
GROUPS = {models.GPT2: GPT2_STEP, models.SMOLLM2: LLAMA_STEP}

pytestmark = pytest.mark.cpu_only


def step_of(source, model):
    batches, train = source(BATCH), training.stepper(model, is_ours=source is step.from_fastfeed)
    return lambda: train(next(batches))


@pytest.mark.parametrize("shape", [pytest.param(models.GPT2, marks=pytest.mark.headline), models.SMOLLM2])
def test_step(measure_in_turn, plain, shape):
    steps = {
        "stock, eager": step_of(step.from_dataloader, training.model(shape)),
        "fastfeed": step_of(step.from_fastfeed, fuse(training.model(shape))),
    }
    peaks = {}
    if not plain:
        steps[variants.LABELS[variants.FUSED_LOSS]] = step_of(
            step.from_fastfeed, step.prepared(shape, models.FP32, variants.FUSED_LOSS)[0]
        )
        for name, one_step in steps.items():
            one_step()  # which makes the optimizer's state
            peaks[name] = {"peak_bytes": machine.peak_bytes(one_step)}
    measure_in_turn(GROUPS[shape], steps, extras=peaks, **OPTIONS)


@pytest.mark.parametrize("name", ["stock, compiled", "fastfeed, compiled"])
def test_compiled(measure, name):
    torch.compiler.reset()
    model = training.model()
    model.config.use_cache = False  # compiled, the stock model does better without its cache
    if name == "stock, compiled":
        one_step = step_of(step.from_dataloader, torch.compile(model, backend=COMPILER))
    else:
        one_step = step_of(step.from_fastfeed, torch.compile(fuse(model), fullgraph=True, backend=COMPILER))
    measure(GROUPS[models.GPT2], name, one_step, memory=lambda: None, **OPTIONS)
