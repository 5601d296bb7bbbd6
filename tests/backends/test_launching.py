"""A kernel that is launched again without Triton's front end is the one that the front end would choose."""

import pytest
import torch

triton = pytest.importorskip("triton")

import triton.language as tl  # noqa: E402

from fastfeed import fuse  # noqa: E402
from fastfeed.kernels import launching  # noqa: E402
from tests.support import toys  # noqa: E402
from tests.support.oracles import tiny_gpt2, tiny_llama  # noqa: E402


@triton.jit
def add_rows(x, other, out, stride, WIDTH: tl.constexpr):
    row, column = tl.program_id(0), tl.arange(0, WIDTH)
    values = tl.load(x + row * stride + column)
    if other is not None:
        values += tl.load(other + column)
    tl.store(out + row * WIDTH + column, values)


@pytest.fixture
def front_end(monkeypatch):
    """The kernels that went through it."""
    names, run = [], triton.JITFunction.run

    def counted(kernel, *args, **kwargs):
        names.append(kernel.__name__)
        return run(kernel, *args, **kwargs)

    monkeypatch.setattr(triton.JITFunction, "run", counted)
    return names


def check(launcher, x, other=None):
    out = x.new_empty(x.shape)
    launcher.launch(x.device, (len(x), 1, 1), 1, (x, other, out), (x.stride(0), x.shape[1]))
    assert torch.equal(out, x if other is None else x + other)


def test_each_change_that_needs_other_code_gets_it_and_new_values_do_not(gpu, front_end):
    launcher = launching.Launcher(add_rows)
    for _ in range(2):
        x = torch.randn(4, 272, device=gpu)
        check(launcher, x[:, :256])
        check(launcher, x[:, 1:257])  # the aligned code would fault
        check(launcher, x.view(-1)[: 4 * 257].view(4, 257)[:, :256])
        check(launcher, x[:3, :256])
        check(launcher, x.half()[:, :256])
        check(launcher, x[:, :256], x[0, :256])
    assert len(front_end) == 6


def test_shapes_that_never_repeat_do_not_pile_up(gpu, monkeypatch):
    monkeypatch.setattr(launching, "MOST_SIGNATURES", 3)
    launcher = launching.Launcher(add_rows)
    for rows in range(1, 9):
        check(launcher, torch.randn(rows, 256, device=gpu))
    assert len(launcher._compiled) <= 3


@pytest.mark.model
@pytest.mark.parametrize("make", [tiny_gpt2, tiny_llama])
def test_after_the_first_step_no_layer_goes_through_the_front_end(gpu, make, front_end):
    model = fuse(make()).to(gpu)
    for _ in range(2):
        front_end.clear()
        model(**toys.inputs(model, device=gpu)).loss.backward()
    assert front_end == ["cross_entropy_rows"]


def test_a_profilers_hook_sees_every_launch_while_it_is_there(gpu, front_end):
    launcher, x, hooks = launching.Launcher(add_rows), torch.randn(4, 256, device=gpu), triton.knobs.runtime
    check(launcher, x)
    hooks.launch_enter_hook.add(id)
    try:
        check(launcher, x)
    finally:
        hooks.launch_enter_hook.remove(id)
    check(launcher, x)
    assert len(front_end) == 2
