"""Clipping and AdamW alone, on a model's tensors."""

import pytest
import torch

from bench import machine, models, targets, training
from bench.machine import DEVICE, ON_GPU, sized
from fastfeed import AdamW

SHAPES = [models.GPT2, models.QWEN3] if ON_GPU else [models.SMOLLM2]
STEPS = sized(5 if ON_GPU else 1, 1)  # in a round, so that the host can run ahead as it does in a loop


def weights(name, dtype):
    with torch.device("meta"):
        shapes = [each.shape for each in models.build(name, **sized({}, training.TOY)).parameters()]
    made = [torch.nn.Parameter(torch.randn(shape, dtype=dtype, device=DEVICE)) for shape in shapes]
    for each in made:
        each.grad = torch.randn_like(each)
    return made


def repeated(step):
    return lambda: [step() for _ in range(STEPS)]


def clipped(optimizer):
    def step():
        torch.nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 1.0, foreach=True)
        optimizer.step()

    return step


@pytest.mark.headline
@pytest.mark.parametrize("name", SHAPES)
def test_with_clipping(measure_in_turn, name):
    wide, short = weights(name, torch.float32), weights(name, torch.bfloat16)
    lossy = "torch's fused, bf16 weights"
    steps = {
        targets.OURS: AdamW(short, max_grad_norm=1.0).step,
        "fastfeed, bf16 moments": AdamW(short, max_grad_norm=1.0, moments=torch.bfloat16).step,
        targets.OURS_IN_FP32: AdamW(wide, max_grad_norm=1.0).step,
        targets.TORCHS_ADAMW: clipped(torch.optim.AdamW(wide, fused=True)),
        lossy: clipped(torch.optim.AdamW(short, fused=True)),
    }
    extras = {each: {"loses_updates": "yes" if each == lossy else "no"} for each in steps}
    steps = {each: repeated(step) for each, step in steps.items()}
    options = {"counts": dict.fromkeys(steps, STEPS), "extras": extras, "unit": "step", "rounds": 7}
    measure_in_turn(targets.optimizer_group(name), steps, **options)


@pytest.mark.cpu_only
def test_without_clipping(measure_in_turn):
    wide = weights(models.SMOLLM2, torch.float32)
    steps = {targets.OURS: AdamW(wide).step, targets.TORCHS_ADAMW: torch.optim.AdamW(wide, fused=True).step}
    measure_in_turn(targets.UNCLIPPED, steps, unit="step", rounds=15)


@pytest.mark.card_only
@pytest.mark.parametrize("name", SHAPES[-1:])
def test_torchao(measure, name):
    """It compiles a step for each shape of weight."""
    optim = pytest.importorskip("torchao.optim")
    if not machine.ON_GPU:
        pytest.skip("torchao's optimizers are timed on a GPU")
    step = clipped(optim._AdamW(weights(name, torch.bfloat16), bf16_stochastic_round=True))
    label = "torchao, bf16 weights and moments"
    options = {"count": STEPS, "unit": "step", "loses_updates": "rounds them at random"}
    measure(targets.optimizer_group(name), label, repeated(step), **options)
