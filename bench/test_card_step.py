"""A whole step on a GPU, with clipping and AdamW: by model, kind of weights and batch, against stock and its helpers.

The most wanted cases come first, and each test is a stage of the GPU command.
"""

import importlib.util
import os

import pytest
import torch

from bench import compilers, peers, step, training, variants
from bench.machine import ON_GPU, PRECISION, sized
from bench.models import BF16, FP32, GPT2, LLAMA_1B, LORA, QWEN3, SMOLLM2
from bench.targets import LORA_ROWS, SMALL_ROWS, USUAL_ROWS

# The largest batches at which the stock step's counted peak leaves room on a GPU of 80 GB.
LARGE_ROWS = {GPT2: 64, SMOLLM2: 64, QWEN3: 24}
HAS_BF16 = torch.bfloat16 == PRECISION or not ON_GPU
HAS_LORA = HAS_BF16 and importlib.util.find_spec("peft") is not None
SETUPS = [(GPT2, FP32), *[(SMOLLM2, BF16), (QWEN3, BF16)] * HAS_BF16, (SMOLLM2, FP32), (QWEN3, FP32)]
SETUPS = sized(SETUPS, SETUPS[:2]) + [(LLAMA_1B, LORA)] * HAS_LORA
NEEDS_LIGER = [
    pytest.mark.skipif(not peers.is_installed("Liger"), reason="Liger is not installed"),
    pytest.mark.skipif(not ON_GPU, reason="Liger needs a card"),
]

pytestmark = pytest.mark.card_only


def cases(setups, chosen, rows_of=lambda model: USUAL_ROWS):
    """Liger has no patch for GPT-2."""
    for model, weights in setups:
        for variant in chosen:
            if not (variant in variants.LIGERS and model == GPT2):
                case = step.Case(model, weights, LORA_ROWS if weights == LORA else rows_of(model), variant)
                marks = NEEDS_LIGER if variant in variants.LIGERS else ()
                yield pytest.param(case, marks=marks, id="-".join(map(str, case)))


USUAL = [variants.STOCK, variants.GRAPHED, variants.FUSED, variants.LIGER]
OTHERS = [
    *cases(SETUPS[:2], USUAL[:2], lambda model: SMALL_ROWS),
    *cases([(SMOLLM2, FP32)], USUAL[:2], lambda model: SMALL_ROWS),
    *cases(SETUPS[:3], USUAL[:3], LARGE_ROWS.get),
    *cases(SETUPS[1:3], [variants.LIGER_FUSED, variants.FUSED_LOSS]),
]
COMPILED = [
    *cases(SETUPS[:1], [variants.REDUCE_OVERHEAD, variants.FUSED_COMPILED]),
    *cases(sized([(SMOLLM2, FP32), (QWEN3, FP32)], []), [variants.REDUCE_OVERHEAD]),
]


@pytest.fixture
def measured(collect):
    def run(case, measure):
        def record():
            built, scope = step.prepared(case.model, case.weights, case.variant)
            with scope():
                figures = measure(step.fed(training.stepper(built, case.variant in variants.WITH_FUSE), case))
            return figures | step.about_graphs(built)

        names = case.record()
        collect(names["group"], [names["name"]], lambda: [step.unless_out_of_memory(case, record)])

    yield run
    step.free_the_device()


@pytest.mark.headline
@pytest.mark.parametrize("case", list(cases(SETUPS, USUAL)))
def test_usual_batch(measured, case):
    measured(case, step.times)


@pytest.mark.parametrize("case", OTHERS)
def test_other_cases(measured, case):
    measured(case, step.times)


@pytest.mark.parametrize("case", list(cases(SETUPS[:3], USUAL[:2])))
def test_device_time(measured, case):
    measured(case, step.device_time)


@pytest.fixture(scope="module")
def compiling(request):
    chosen = [item.callspec.params["case"] for item in request.session.items if "compiling" in item.fixturenames]
    deadline = os.environ.get("FASTFEED_DEADLINE")
    processes = compilers.Compilers(chosen, float(deadline) if deadline else None)
    yield processes
    processes.close()


@pytest.mark.parametrize("case", COMPILED)
def test_compiled(collect, compiling, case):
    names = case.record()
    try:
        collect(names["group"], [names["name"]], lambda: [compiling.time(case)])
    except compilers.NotCompiledInTime:
        pytest.skip(f"not compiled in time: {case.model}, {case.weights}")
