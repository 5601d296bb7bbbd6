"""Both of the loss's paths on bf16 operands, beside the three matrix products that any exact loss needs.

On a GPU each is replayed from a CUDA graph, so that the host's time does not count.
"""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from bench import heads, machine, targets
from bench.machine import DEVICE, ON_GPU
from fastfeed import linear_cross_entropy
from fastfeed.loss import folded, plan

pytestmark = pytest.mark.card_only


def replayed(function):
    function()
    if not ON_GPU:
        return function
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        function()
    return graph.replay


@pytest.mark.headline
@pytest.mark.parametrize("head", targets.HEADS)
def test_loss_paths(measure_in_turn, head):
    if ON_GPU and not folded.suits(DEVICE):
        pytest.skip("the folded softmax needs sm_90; lower OLDEST_GPU in fastfeed/loss/folded.py to time it here")
    depth, vocab = machine.sized(targets.HEADS[head], (heads.DEPTH, heads.GPT2))
    hidden, weight = (torch.randn(rows, depth, device=DEVICE).bfloat16() for rows in (heads.USUAL, vocab))
    weight, wanted = weight / 50, torch.randint(0, vocab, (heads.USUAL,), device=DEVICE)
    padded = F.pad(weight, (0, 0, 0, -vocab % plan.VOCAB_ALIGN))

    def loss(**options):
        leaves = hidden.detach().requires_grad_(), weight.detach().requires_grad_()
        torch.autograd.grad(linear_cross_entropy(*leaves, wanted, **options), leaves)

    def with_row_kernel():
        with mock.patch.object(folded, "OLDEST_GPU", (99, 0)):
            loss()

    def products():
        logits = hidden @ padded.T
        return logits @ padded, logits.T @ hidden

    ways = {targets.OURS: loss, "fastfeed, with the row kernel": with_row_kernel, targets.PRODUCTS: products}
    for chunks in (1, 2, 4):
        budget = heads.USUAL // chunks * len(padded) * padded.itemsize
        ways[f"fastfeed, memory_budget for 1/{chunks} of the logits"] = lambda budget=budget: loss(memory_budget=budget)
    extras = {name: {"peak_bytes": machine.peak_bytes(way)} for name, way in ways.items()}
    shape = f"{heads.USUAL:,} x {depth:,} x {vocab:,}"
    ways = {name: replayed(way) for name, way in ways.items()}
    measure_in_turn(targets.paths_group(head), ways, extras=extras, rounds=15, shape=shape)
