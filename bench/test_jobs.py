"""Whole steps at the settings that other trainers publish figures for, on a GPU."""

import importlib.util

import pytest
import torch

from bench import models, step, targets, variants
from bench.machine import DEVICE, ON_GPU, PRECISION, sized
from fastfeed.models.linear import fp8

JOBS = [*targets.TOKENS_A_SECOND, targets.IN_4_BITS, targets.OFFLOADED]
STOCK = variants.LABELS[variants.STOCK]
CASES = [(job, targets.OURS) for job in sized(JOBS, JOBS[::5])]
CASES += [(job, name) for job in targets.BESIDE_STOCK for name in (targets.OURS, STOCK)]

pytestmark = [
    pytest.mark.card_only,
    pytest.mark.skipif(ON_GPU and torch.bfloat16 != PRECISION, reason="these jobs need bf16"),
]


@pytest.mark.parametrize(("job", "name"), CASES, ids=lambda each: getattr(each, "group", each))
def test_job(collect, job, name):
    if job.fp8 and not fp8.suits(DEVICE):
        pytest.skip("this GPU has no fp8")
    if job.weights == models.LORA_4_BITS and not importlib.util.find_spec("bitsandbytes"):
        pytest.skip("bitsandbytes is not installed")

    def record():
        model, one_step = step.of_job(job, name == targets.OURS)
        step.free_the_device()
        figures = step.times(one_step)
        figures["tokens_a_second"] = job.rows * job.seq_len / figures["seconds"]
        figures[targets.RESERVED] = torch.cuda.max_memory_reserved() if ON_GPU else None
        return [{"group": job.group, "name": name, "unit": "step"} | figures | step.about_graphs(model)]

    try:
        collect(job.group, [name], record)
    except torch.OutOfMemoryError:
        pytest.skip(f"out of memory: {job.group}")
    finally:
        step.free_the_device()
