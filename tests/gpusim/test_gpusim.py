"""The simulator's own tests: it computes what torch computes, and catches faults planted for it."""

import contextlib
import dataclasses
import re
from types import SimpleNamespace

import pytest
import torch

triton = pytest.importorskip("triton")

import triton.language as tl  # noqa: E402

from fastfeed import cross_entropy  # noqa: E402
from tests.gpusim import ptx  # noqa: E402
from tests.gpusim.cuda import Card  # noqa: E402
from tests.gpusim.driver import access_widths, compiling_for, spilled_bytes  # noqa: E402
from tests.gpusim.translate import UnknownInstruction  # noqa: E402

pytestmark = pytest.mark.kernels


@triton.jit
def copy(source, out, shift, SIZE: tl.constexpr, LIE: tl.constexpr = False):
    index = tl.arange(0, SIZE)
    start = tl.multiple_of(shift.to(tl.int64), 16) if LIE else shift
    tl.store(out + index, tl.load(source + start + index))


@triton.jit
def centre(x, SIZE: tl.constexpr):
    values = tl.load(x + tl.arange(0, SIZE))
    tl.store(x + tl.arange(0, SIZE), values - tl.sum(values) / SIZE)


@triton.jit
def integers(a, b, out):
    index = tl.arange(0, 256)
    x, y = tl.load(a + index), tl.load(b + index)
    tl.store(out + index, tl.where(x < y, x * y + x // 7, (x >> (y & 15)) ^ tl.maximum(x % y, -y)))


@triton.jit
def spin(x):
    at = tl.load(x)
    while at != 1:
        at = at * at % 7 * 2
    tl.store(x, at)


def edited(pattern, replacement, **options):
    """Runs launches with their PTX changed."""

    def run(launch):
        text, changes = re.subn(pattern, replacement, launch.kernel.asm["ptx"])
        assert changes
        kernel = SimpleNamespace(asm={"ptx": text}, metadata=launch.kernel.metadata, name=launch.kernel.name)
        ptx.execute(dataclasses.replace(launch, kernel=kernel), **options)

    return run


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_integer_arithmetic_equals_torchs(dtype):
    x, y = torch.randint(torch.iinfo(dtype).min, torch.iinfo(dtype).max, (2, 256), dtype=dtype)
    with compiling_for(90, ptx.execute):
        integers[(1,)](x, y, out := torch.empty_like(x))
    expected = torch.where(x < y, x * y + x.div(7, rounding_mode="trunc"), (x >> (y & 15)) ^ x.fmod(y).maximum(-y))
    assert torch.equal(out, expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_rounding_equals_torchs(dtype):
    x = torch.randn(1024) * torch.logspace(-9, 6, 1024)
    x[:5] = torch.tensor([torch.nan, torch.inf, 1 + 2**-8, 1 + 3 * 2**-8, 1 + 2**-11])  # ties go to even
    with compiling_for(90, ptx.execute):
        copy[(1,)](x, narrow := torch.empty(1024, dtype=dtype), 0, 1024)
        copy[(1,)](narrow, wide := torch.empty(1024), 0, 1024)
    torch.testing.assert_close(wide, x.to(dtype).float(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("sizes", "shift", "lie", "fault"),
    [
        ((1026, 1024), 3, False, "illegal"),
        ((1024, 1024), -3, False, "illegal"),
        ((1024, 1023), 0, False, "illegal"),
        ((2048, 1024), 3, True, "misaligned"),
    ],
)
def test_a_bad_access_is_caught(sizes, shift, lie, fault):
    with compiling_for(90, ptx.execute), pytest.raises(ptx.Fault, match=fault):
        copy[(1,)](*map(torch.zeros, sizes), shift, 1024, lie)


@pytest.mark.parametrize("reverse", [False, True])
def test_a_missing_barrier_gives_a_wrong_result(reverse):
    def is_right(run):
        x = torch.arange(1024.0)
        with compiling_for(90, run):
            centre[(1,)](x, 1024)
        return torch.equal(x, torch.arange(1024.0) - 511.5)

    assert is_right(lambda launch: ptx.execute(launch, reverse))
    assert not is_right(edited(r"bar\.sync\s+0;", "", reverse=reverse))


def test_an_endless_loop_is_caught():
    with compiling_for(90, ptx.execute), pytest.raises(ptx.Fault, match="endless"):
        spin[(1,)](torch.tensor([2], dtype=torch.int32))


@pytest.mark.parametrize("replacement", ["sin.approx.f32", "add.rz.f32", "add.sat.f32"])
def test_an_unknown_instruction_or_modifier_raises(replacement):
    with compiling_for(90, edited(r"add(\.rn)?\.f32", replacement)), pytest.raises(UnknownInstruction):
        centre[(1,)](torch.zeros(1024), 1024)


def test_narrow_loads_and_spills_are_seen():
    with compiling_for(90) as launches:
        copy[(1,)](torch.zeros(2048), torch.zeros(1024), 3, 1024)
        centre[(1,)](torch.zeros(2048), 2048, num_warps=1, maxnreg=24)
    assert set(access_widths(launches[0].kernel, "ld")) == {32}
    assert spilled_bytes(launches[0].kernel) == 0 < spilled_bytes(launches[1].kernel)


@pytest.mark.parametrize(
    "read",
    [float, bool, lambda x: x.tolist(), lambda x: x.cpu(), torch.nonzero, lambda x: x[x > 0], lambda x: x.to("cpu")],
)
def test_every_way_to_read_the_device_is_a_wait(read):
    with Card() as card:
        read(torch.ones(1, device="cuda:1") * 2)
    assert card.waits


@pytest.mark.parametrize("read", [bool, int])
@pytest.mark.slow
def test_a_read_inside_a_registered_op_is_a_wait(read, monkeypatch):
    monkeypatch.setattr("fastfeed.loss.logits.checked", lambda targets, *_: (read(targets[0]), targets)[1])
    with Card() as card:
        card.past_first_use()
        cross_entropy(torch.zeros(1, 4, device="cuda"), torch.ones(1, dtype=torch.int64, device="cuda"))
    assert len(card.waits) == 1


def test_a_read_in_backward_and_an_upload_are_seen():
    with Card() as card:
        x = torch.ones(2, device="cuda", requires_grad=True)
        x.register_hook(lambda gradient: print(gradient.sum().item()))
        x.sum().backward()
        torch.tensor([1], device="cuda")
    assert card.waits[0] == "_local_scalar_dense" and card.transfers == [("upload", 8)]


def test_the_stand_ins_refuse_what_cuda_refuses():
    with Card(capability=(7, 5)):
        x = torch.ones(32, 32, device="cuda:1")
        for message, refused in {
            "same device": lambda: x + torch.ones(32),
            "Expected all": lambda: x + torch.ones(32, device="cuda:0"),
            "to numpy": x.numpy,
            "cannot access": lambda: copy[(1,)](x, x, 0, 1024),
            "capability 8.0": lambda: torch.mm(x.bfloat16(), x.bfloat16(), out_dtype=torch.float32),
            "fp32 for": lambda: torch.mm(x, x, out_dtype=torch.float16),
            "must be the same": lambda: torch.mm(x.half(), x, out_dtype=torch.float32),
            "provided out": lambda: torch.mm(x.half(), x.half(), out_dtype=torch.float32, out=x.half()),
            "self dtype": lambda: torch.addmm(x.double(), x.half(), x.half(), out_dtype=torch.float32),
            "CPU": lambda: torch.mm(x.cpu().half(), x.cpu().half(), out_dtype=torch.float32),
        }.items():
            with pytest.raises((RuntimeError, TypeError, ValueError), match=message):
                refused()


@pytest.mark.parametrize("wait", [True, False])
def test_refilling_pinned_memory_before_its_copy_ends_is_a_race(wait):
    card = Card()
    with card:
        pinned = torch.zeros(4, pin_memory=True)
        torch.empty(4, device="cuda").copy_(pinned, non_blocking=True)
        if wait:
            torch.cuda.current_stream().record_event().synchronize()
        pinned.numpy()[:] = 1
        assert bool(card.checker.races) != wait
        card.checker.races.clear()


AUTOCAST_CASES = {
    "GPT-2's GELU": lambda x: 0.5 * x * (1 + torch.tanh(x + torch.pow(x, 3.0))),
    "layer_norm": lambda x: torch.nn.functional.layer_norm(x, [4]),
    "softmax": lambda x: x.softmax(-1),
    "softmax to a dtype": lambda x: torch.softmax(x, -1, torch.bfloat16),
    "a mean square": lambda x: torch.rsqrt(x.mean(-1)),
    "sums": lambda x: x.sum(-1),
    "a count": lambda x: (x > 0).sum(),
    "silu": torch.nn.functional.silu,
    "a product": lambda x: x.float() @ x.float(),
}


@pytest.mark.skipif(not torch.version.cuda, reason="only a CUDA build of torch has CUDA's rules")
@pytest.mark.parametrize("case", AUTOCAST_CASES)
def test_autocast_gives_the_dtypes_that_cudas_own_rules_give(case):
    from torch._subclasses import FakeTensorMode

    with FakeTensorMode(), contextlib.ExitStack() as undo:
        undo.callback(torch.set_autocast_dtype, "cuda", torch.get_autocast_dtype("cuda"))
        undo.callback(torch.set_autocast_enabled, "cuda", False)
        torch.set_autocast_enabled("cuda", True)  # `torch.autocast` would look for a card
        torch.set_autocast_dtype("cuda", torch.bfloat16)
        expected = AUTOCAST_CASES[case](torch.empty(4, 4, dtype=torch.bfloat16, device="cuda")).dtype
    with Card(), torch.autocast("cuda", torch.bfloat16):
        assert AUTOCAST_CASES[case](torch.ones(4, 4, dtype=torch.bfloat16, device="cuda")).dtype == expected


@triton.jit
def one_product(left, right, out):
    out.store([0, 0], tl.dot(left.load([0, 0]), right.load([0, 0]).T).to(tl.bfloat16))


def multiplied(run):
    """Whole numbers, in tensors that are smaller than their tiles."""
    from triton.tools.tensor_descriptor import TensorDescriptor

    left, right = (torch.randint(-2, 3, (rows, 48)).bfloat16() for rows in (50, 40))
    out = torch.zeros(50, 40).bfloat16()
    with compiling_for(90, run):
        one_product[(1,)](*(TensorDescriptor.from_tensor(each, [64, 64]) for each in (left, right, out)))
    return torch.equal(out, left @ right.T)


def test_hoppers_tensor_copies_and_products_give_torchs_result():
    assert multiplied(ptx.execute)


def test_a_tensor_copy_that_never_arrives_is_caught():
    with pytest.raises(ptx.Fault, match="endless"):
        multiplied(edited(r"(expect_tx\S* _, \[[^]]*\]), \d+", r"\1, 16"))


def test_an_address_in_a_table_that_points_at_no_tensor_is_caught():
    from fastfeed.optim import stepping

    with Card():
        given = stepping._sample(torch.device("cuda", 1), torch.float32)
        given.table["size"][-1] += 1
        with pytest.raises(ptx.Fault, match="illegal address"):
            stepping.NORMS.fast(given)


def test_a_16_bit_addmm_rounds_its_product_first_as_an_h200_does():
    with Card():
        left, right = torch.ones(1, 64, device="cuda").bfloat16(), torch.full((64, 64), 4.0, device="cuda").bfloat16()
        right[0].fill_(5)  # so the product is 257, which bf16 lacks
        assert not torch.addmm(left * -256, left, right).any()


def test_a_captured_product_takes_a_workspace_from_its_graphs_pool():
    with Card() as card:
        x, graph = torch.ones(2, 2, device="cuda"), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            x @ x
        assert card.allocated > 32 << 20
