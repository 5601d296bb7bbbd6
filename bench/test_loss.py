"""The head and the loss, forward and backward."""

import pytest
import torch
import torch.nn.functional as F

from bench.machine import DEVICE, ON_GPU, autocast, sized
from fastfeed import linear_cross_entropy

ROWS, DEPTH, VOCAB = sized((8192 if ON_GPU else 4096, 768, 50257), (64, 16, 1001))


@pytest.mark.parametrize(
    ("name", "loss_of"), [("fastfeed", linear_cross_entropy), ("eager", lambda h, w, t: F.cross_entropy(h @ w.T, t))]
)
def test_loss(measure, name, loss_of):
    hidden = torch.randn(ROWS, DEPTH, device=DEVICE, requires_grad=True)
    weight = (torch.randn(VOCAB, DEPTH, device=DEVICE) / 10).requires_grad_()
    targets = torch.randint(0, VOCAB, (ROWS,), device=DEVICE)

    def step():
        with autocast():
            loss = loss_of(hidden, weight, targets)
        torch.autograd.grad(loss, (hidden, weight))

    measure(
        "loss", name, step, rounds=30 if ON_GPU else 3, warm=ON_GPU, memory=True, shape=f"{ROWS} x {DEPTH} x {VOCAB}"
    )
