"""Limits on what CUDA graphs may cost, by the ledger's counts."""

import functools

import pytest

pytest.importorskip("triton")

from bench import graphs, variants

pytestmark = [pytest.mark.kernels, pytest.mark.slow]

ADAMW_LAUNCHES = 4


def test_a_replayed_step_costs_what_an_eager_one_does_in_a_few_launches():
    eager = graphs.run(variants.FUSED, 16, 512)
    step, peak, captures = graphs.run(variants.GRAPHED, 16, 512)
    assert step.flops <= 1.03 * eager.step.flops and step.bytes <= 1.06 * eager.step.bytes
    assert step.flops >= eager.step.flops and step.replayed > 1000 and step.masked_tiles == 0
    assert step.launches < 64 + ADAMW_LAUNCHES and step.waits == 0 and captures == 2
    assert eager.peak < peak


@pytest.mark.parametrize(("room", "captures"), [(1.0, 0), (1.3, None), (1.6, None), (5.0, 2)])
def test_a_run_that_fits_without_graphs_fits_by_default(room, captures):
    """With a short last batch and a validation that returns its logits, on a GPU that is so much larger than needed."""
    small = {"num_hidden_layers": 4, "vocab_size": 40_000}
    memory = int(room * _eager_peak(**small))
    run = graphs.run(variants.GRAPHED, 16, 512, memory=memory, **small)
    assert run.peak <= memory and captures in (None, run.captures)


@functools.cache
def _eager_peak(**changes):
    return graphs.run(variants.FUSED, 16, 512, **changes).peak
