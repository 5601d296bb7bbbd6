"""The host's time for a step on the CUDA path, with no card. A card's is in test_card_step.py."""

import shutil

import pytest

pytest.importorskip("triton")

from bench import host, machine, models, variants
from bench.targets import host_group

pytestmark = [pytest.mark.cpu_only, pytest.mark.skipif(not shutil.which("gcc"), reason="the simulator needs gcc")]


@pytest.mark.headline
def test_host_time(collect):
    names = machine.sized(list(models.SHAPES), [models.GPT2])
    cases = [host.Case(name, variant) for name in names for variant in (variants.STOCK, variants.FUSED)]
    cases += [host.Case(name, each, is_packed=True) for name in names for each in (variants.STOCK, variants.GRAPHED)]
    cases += [host.Case(models.SMOLLM2, each, models.LORA) for each in (variants.STOCK, variants.FUSED)]

    def records():
        for case, timing in host.measure(cases, machine.sized(30, 1)).items():
            yield {
                "group": host_group(case.model, case.is_packed, case.weights),
                "name": variants.LABELS[case.variant],
                "shape": f"a launch is charged {host.LAUNCH_SECONDS * 1e6:.0f} us",
                "unit": "step",
                "seconds": timing.charged,
                "spread": machine.spread(timing.rounds),
                "uncharged_seconds": timing.own,
                "launches": timing.launches,
            }

    collect("the host's time on the CUDA path, fused and stock", names, records)
