"""Limits on what CUDA graphs may cost, by the ledger's counts."""

import functools

import pytest
import torch

pytest.importorskip("triton")

from bench import graphs, models, variants
from tests.gpusim.ledger import Ledger

pytestmark = [pytest.mark.kernels, pytest.mark.slow]

ADAMW_LAUNCHES = 4


@functools.cache
def epoch(variant, memory=80 << 30):
    """Runs four layers through an epoch with a short last batch, and a validation that returns its logits."""
    return graphs.run(variant, 16, 512, memory=memory, num_hidden_layers=4, vocab_size=40_000)


def test_a_replayed_step_costs_what_an_eager_one_does_in_a_few_launches():
    eager = epoch(variants.FUSED)
    step, peak, captures = epoch(variants.GRAPHED, 5 * eager.peak)
    assert step.flops <= 1.015 * eager.step.flops and step.bytes <= 1.04 * eager.step.bytes
    assert step.flops >= eager.step.flops and step.replayed > 130 and step.masked_tiles == 0
    assert step.launches < 64 + ADAMW_LAUNCHES and step.waits == 0 and captures == 2
    assert eager.peak < peak <= 5 * eager.peak


def test_graphs_add_at_most_a_tenth_to_the_peak_of_an_epoch_and_a_validation():
    eager, replayed = (graphs.run(variant, 4, 512) for variant in (variants.FUSED, variants.GRAPHED))
    assert replayed.captures == 2 and replayed.peak <= 1.1 * eager.peak


def test_padded_batches_of_any_shape_are_replayed_for_few_more_flops_in_an_eager_runs_memory():
    eager, replayed = (graphs.padded_run(each, 12, num_hidden_layers=3) for each in (variants.FUSED, variants.GRAPHED))
    assert all(step.replayed for step in replayed[2:])
    assert sum(step.flops for step in replayed[3:]) <= 1.15 * sum(step.flops for step in eager[3:])
    assert max(step.peak for step in replayed) <= 1.1 * max(step.peak for step in eager)


@pytest.mark.parametrize("room", [1.0, 1.3, 1.6])
def test_a_run_that_fits_without_graphs_fits_by_default(room):
    memory = int(room * epoch(variants.FUSED).peak)
    run = epoch(variants.GRAPHED, memory)
    assert run.peak <= memory and (room > 1 or run.captures == 0)


def test_so_does_a_validation_that_keeps_its_logits_and_joins_them():
    """As Trainer's does for `compute_metrics`."""

    def run(variant, memory):
        with Ledger(memory=memory) as card:
            sizes = {"num_hidden_layers": 4, "vocab_size": 4000}
            model, _ = variants.without_values(models.SMOLLM2, variant, models.BF16, "cuda", **sizes)
            ids = torch.zeros(4, 512, dtype=torch.int64, device="cuda")
            for _ in range(3):
                model(ids, labels=ids).loss.backward()
                model.zero_grad()
            with torch.no_grad():
                torch.cat([model.eval()(ids, use_cache=False).logits for _ in range(20)])
            return card.peak, card.replays

    memory = int(1.05 * run(variants.FUSED, 80 << 30)[0])
    peak, replays = run(variants.GRAPHED, memory)
    assert replays and peak <= memory
