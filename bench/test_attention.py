"""Packed rows' attention, forward and backward: variable-length against a mask, and which of them the rule picks."""

import contextlib

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from bench.machine import DEVICE, ON_GPU, sized
from bench.targets import OURS
from fastfeed.models.attention import documents, varlen

LAYERS = sized(12, 1)  # calls in a round. The mask or the offsets are made once, as in a model
HEADS = sized([(12, 64), (16, 128)], [(1, 8)])  # GPT-2's and Qwen3's: how many, and how wide
# For each shape of batch, the documents' mean lengths. They lie on both sides of the rule's choice.
LENGTHS = {(64, 128): (16, 64), (16, 512): (16, 32, 64, 128, 300), (4, 2048): (8, 16, 300), (2, 4096): (16, 300)}
BATCHES = sized(
    [(*shape, mean) for shape, means in LENGTHS.items() for mean in means],
    [(1, 256, 16), (1, 256, 200)],
)

pytestmark = [
    pytest.mark.card_only,
    pytest.mark.skipif(ON_GPU and not varlen.suits(DEVICE), reason="this card has no flash attention"),
]


def positions_of(rows, length, mean):
    sizes = np.random.default_rng(0).integers(mean * 2 // 3, mean * 4 // 3 + 1, (rows, 2 * length // mean + 1))
    packed = [np.concatenate([np.arange(size) for size in row])[:length] for row in sizes]
    return torch.from_numpy(np.stack(packed)).to(DEVICE)


@pytest.fixture
def _flash():
    from tests.gpusim import flash

    with contextlib.nullcontext() if ON_GPU else flash.on_the_cpu():
        yield


@pytest.mark.usefixtures("_flash")
@pytest.mark.parametrize(("rows", "length", "mean"), BATCHES)
@pytest.mark.parametrize(("heads", "width"), HEADS)
def test_attention(measure_in_turn, heads, width, rows, length, mean):
    positions = positions_of(rows, length, mean)
    layout = varlen.layout_of(positions)
    document = documents.starts(positions).cumsum(1)
    mask = (document[:, :, None] == document[:, None, :]).tril()[:, None]
    *operands, upstream = torch.randn(4, rows, length, heads, width, device=DEVICE).bfloat16().transpose(2, 3)
    operands = [operand.detach().requires_grad_() for operand in operands]
    paths = {
        "variable-length": lambda: varlen.attend(*operands, layout),
        "a mask": lambda: F.scaled_dot_product_attention(*operands, mask),
    }
    torch.testing.assert_close(*(attend() for attend in paths.values()), atol=0.05, rtol=0.05)

    def layers(attend):
        return lambda: torch.autograd.grad([attend() for _ in range(LAYERS)], operands, [upstream] * LAYERS)

    chosen = "variable-length" if varlen.saves_tiles(positions) else "a mask"
    functions = {OURS if name == chosen else name: layers(attend) for name, attend in paths.items()}
    measure_in_turn(
        f"attention, {rows} x {length:,}, documents of about {mean}, {heads} heads of {width}",
        functions,
        counts=dict.fromkeys(functions, LAYERS),
        extras={OURS: {"note": f"the rule picks {chosen}"}},
        unit="layer",
        rounds=7,
    )
