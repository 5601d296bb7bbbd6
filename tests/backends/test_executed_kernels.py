"""What only the simulator can arrange: the other warp order, and huge tensors of which a kernel touches little.

The other test files run the same PTX through the `device` fixture.
"""

import pytest
import torch
import torch.nn.functional as F

pytest.importorskip("triton")

from fastfeed import FastFeed, cross_entropy
from fastfeed.backends import Backend
from fastfeed.backends.operands import BatchFormat, Block, Corpus, Field, LossOptions, Rows, Samples
from fastfeed.feed.tokens.gather import PAIR
from fastfeed.kernels import columns, gather, order
from fastfeed.loss import rows
from tests.gpusim import ptx
from tests.gpusim.cuda import Card
from tests.gpusim.driver import compiling_for
from tests.support import column_sources, loss_checks
from tests.support.huge_tensors import untouched
from tests.support.oracles import column, error, keyed, numbered, plain, shuffled
from tests.support.processes import python

pytestmark = pytest.mark.kernels


@pytest.mark.slow
@pytest.mark.parametrize(
    ("loss_of", "dtype"),
    [(loss_checks.fused, torch.float32), (loss_checks.fused, torch.float16), (loss_checks.from_logits, torch.bfloat16)],
)
def test_the_loss_is_right_with_warps_in_reverse_order(loss_of, dtype):
    with Card(reverse=True) as card:
        inputs = loss_checks.problem(9, 50257, dtype=dtype)
        loss_checks.check(loss_of, inputs, "cuda:1", loss_checks.TOLERANCE[dtype], label_smoothing=0.1)
    assert card.launches


@pytest.mark.parametrize("name", column_sources.SOURCES)
@pytest.mark.slow
def test_the_column_kernels_are_right_with_warps_in_reverse_order(name):
    expected = plain(FastFeed(column_sources.SOURCES[name](), 50, device="cpu"))
    with Card(reverse=True):
        assert plain(FastFeed(column_sources.SOURCES[name](), 50)) == expected


def test_the_gather_is_right_with_warps_in_reverse_order():
    with Card(reverse=True):
        served = column(FastFeed(numbered(5, 1024), 2))
    assert served == [numbered(5, 1024)[shuffled(position, 5, 0, 0)].tolist() for position in range(5)]


@pytest.mark.parametrize("key", [0, 1, 16, 2**31, 2**63 - 1])
def test_the_gather_reaches_samples_and_offsets_past_2_to_the_31(key):
    count = 2**31 + 2**30
    tokens, expected = untouched(count * 2, torch.int16), [keyed(count - 8 + row, count, key) for row in range(8)]
    for row, sample in enumerate(expected):
        tokens[2 * sample] = row + 1
    with compiling_for(90, ptx.execute):
        chosen = order.shuffle(Block(key, count, count - 8, 1, 8, 8, count), torch.device("cpu"))
        out = gather.gather(chosen, Corpus(tokens), Samples(count, 2, 2), BatchFormat(PAIR, 0))
    assert max(expected) > 2**31 and out[:8, 0].tolist() == list(range(1, 9))


def test_the_column_gather_reaches_offsets_past_2_to_the_31():
    values, out = untouched(2**32, torch.int8), torch.empty(1, 16, dtype=torch.int64)
    values[-8:], ends = torch.arange(8), torch.tensor([2**32 - 8, 2**32])
    for field, sample, lengths in ((Field(values, None, 8, 8), 2**29 - 1, None), (Field(values, ends, 1, 8), 0, [8])):
        with compiling_for(90, ptx.execute):
            columns.take(out.zero_(), field, torch.tensor([[sample]]), lengths and torch.tensor(lengths))
        assert out[0, :8].tolist() == list(range(8))


@pytest.mark.parametrize("width", [50257, 50304])
def test_the_loss_reaches_offsets_past_2_to_the_31(width):
    logits, targets = untouched(42_740 * width, torch.bfloat16).view(-1, width), torch.full((42_740,), 50256)
    last = torch.randn(2, 50257).bfloat16()
    logits[-2:, :50257], losses = last, torch.zeros(42_740)
    with compiling_for(90, lambda launch: ptx.execute(launch, programs=range(42_738, 42_740))):
        rows.run(Rows(logits, 50257, targets, losses, LossOptions(), gradient=logits), Backend.TRITON)
    assert error(losses[-2:], F.cross_entropy(last.double(), targets[:2], reduction="none")) < 2e-5
    assert error(logits[-2:, :50257], last.double().softmax(1) - F.one_hot(targets[:2])) < 4e-3


def test_logits_that_start_off_a_16_byte_boundary_are_read_aligned(gpu):
    logits, targets = torch.randn(3 * 77 + 1), torch.tensor([0, 5, 76])
    loss = cross_entropy(logits.to(gpu)[1:].view(3, 77), targets.to(gpu))
    assert error(loss, F.cross_entropy(logits[1:].view(3, 77), targets)) < 2e-5


@pytest.mark.slow
def test_tritons_interpreter_runs_the_shipped_launch_code():
    script = """import torch, fastfeed
from tests.support import column_sources, loss_checks, oracles
masked = fastfeed.masked(column_sources.sentences(5), column_sources.Bert())
for data in (oracles.numbered(9), [[1, 2, 3], [4], [5, 6]], masked):
    served = [oracles.plain(fastfeed.FastFeed(data, 4, device="cpu", backend=name)) for name in ("triton", "numba")]
    assert served[0] == served[1]
for loss_of in (loss_checks.fused, loss_checks.from_logits):
    loss_checks.check(lambda **inputs: loss_of(**inputs, backend="triton"), loss_checks.problem(), "cpu")
print(type(fastfeed.kernels.gather.gather_tokens).__name__)
"""
    assert "Interpreted" in python("-c", script, TRITON_INTERPRET=1)
