"""The layers' ops against torch's own in float64: the kernels on a GPU, and their references on the CPU."""

import pytest
import torch
import torch.nn.functional as F

from fastfeed.backends.operands import Activation, Branch, Norm
from fastfeed.models.ops import gate, norm
from tests.support.layer_checks import (
    check,
    check_gate,
    check_gpt2s_block,
    check_lone_rotation,
    check_rotation,
    kept,
    results,
)
from tests.support.oracles import error, no_waits

DTYPES = pytest.mark.parametrize(
    "dtype", [torch.float32, torch.bfloat16, pytest.param(torch.float16, marks=pytest.mark.slow)]
)


@DTYPES
@pytest.mark.parametrize("shape", [(2, 3, 768), (37, 21)])
def test_bias_dropout_add_and_layer_norm(device, dtype, shape):
    check_gpt2s_block(device, dtype, shape)


@DTYPES
@pytest.mark.parametrize(("shape", "offset"), [((3, 576), 0.0), ((2, 9, 64), 1.0)])
@pytest.mark.slow_when_simulated
def test_rms_norm_alone_and_after_an_add(device, dtype, shape, offset):
    def ours(weight, stream, output=None):
        return norm.add_norm(stream, Norm(weight, None, 1e-6, False, offset, dtype), output)

    def exact(weight, stream, output=0):
        return stream + output, F.rms_norm(stream + output, shape[-1:], weight + offset, 1e-6)

    inputs = [torch.randn(size).to(dtype) for size in (shape[-1], shape, shape)]
    check(ours, exact, inputs, device, dtype)
    check(ours, exact, inputs[:2], device, dtype)
    for used in (0, 1):  # the other output has no gradient
        given = inputs[1 - used :]
        fixed = inputs[: 1 - used]
        check(
            lambda *rest, used=used, fixed=fixed: [ours(*(each.to(device) for each in fixed), *rest)[used]],
            lambda *rest, used=used, fixed=fixed: [exact(*(each.double() for each in fixed), *rest)[used]],
            given,
            device,
            dtype,
        )


@DTYPES
@pytest.mark.parametrize("shape", [(2, 3, 304), (70, 13)])
@pytest.mark.slow_when_simulated
def test_gated_and_biased_activations(device, dtype, shape):
    check_gate(device, dtype, shape)


def test_a_gate_takes_rows_that_are_not_evenly_spaced(device):
    def ours(x, up):
        return [gate.gate(Activation.SILU, x.transpose(0, 1), None, up)]

    inputs = [torch.randn(3, 2, 13), torch.randn(2, 3, 13)]
    check(ours, lambda x, up: [F.silu(x.transpose(0, 1)) * up], inputs, device, torch.float32)


def test_activations_stay_finite_far_from_zero(device):
    x = torch.tensor([[-6e4, -100.0, 0.0, 100.0, 6e4]])
    for activation in Activation:
        out, gradient = results(lambda x, kind=activation: [gate.gate(kind, x, None, None)], [x.to(device)])
        assert error(out, x.relu()) < 1e-7 and gradient.isfinite().all()


@DTYPES
@pytest.mark.parametrize(("heads", "width", "angle_rows"), [(9, 64, 1), (33, 128, 2), (2, 6, 2)])
def test_rotation(device, dtype, heads, width, angle_rows):
    check_rotation(device, dtype, heads, width, angle_rows)


@pytest.mark.slow_when_simulated
def test_rotation_of_one_tensor_with_wide_heads(device):
    check_lone_rotation(device, torch.bfloat16, 512)


@pytest.mark.slow
def test_programs_that_take_several_tiles(device):
    check_gpt2s_block(device, torch.float32, (1031, 520))
    check_gate(device, torch.float32, (8300, 130))
    check_rotation(device, torch.float32, 2, 6, 2, length=1027)


@pytest.mark.slow
@pytest.mark.kernels
def test_no_barrier_is_missing():
    from tests.gpusim.cuda import Card

    with Card(reverse=True):
        check_gpt2s_block("cuda", torch.bfloat16, (1031, 768))
        check_gate("cuda", torch.bfloat16, (9, 304))
        check_rotation("cuda", torch.bfloat16, 33, 128, 2)


def test_gradients_can_be_differentiated_again(device):
    check_gpt2s_block(device, torch.float32, (37, 21), twice=True)
    check_gate(device, torch.float32, (70, 13), twice=True)
    check_rotation(device, torch.float32, 2, 6, 2, twice=True)


def test_dropout_follows_torchs_seed_and_takes_no_sync(device):
    like = torch.zeros(37, 21, device=device)
    first = kept(like, 0.5)
    with no_waits(device):
        norm.add_norm(like, None, like, None, 0.5)
    assert not torch.equal(kept(like, 0.5), first)
    torch.manual_seed(0)
    assert torch.equal(kept(like, 0.5), first)


@pytest.mark.parametrize("seed", [0, 1, 2**63 - 2])
def test_dropout_has_its_rate_and_no_pattern_among_rows_columns_or_seeds(seed):
    def mask(seed):
        branch = Branch(torch.float32, None, 0.1, torch.tensor([seed]))
        total, _ = norm.forward_with_torch(torch.zeros(512, 512), torch.ones(512, 512), branch, None)
        return ((total == 0).double() - 0.1) / 0.3  # of mean 0 and variance 1

    x = mask(seed)
    assert abs(x.mean()) * 512 < 4 and abs((x * mask(seed + 1)).mean()) * 512 < 4
    for pairs in (x @ x.T, x.T @ x):
        correlations = pairs.triu(1) / 512**0.5
        assert correlations.abs().max() < 7 and (correlations.square().sum() / (512 * 511 / 2)) == pytest.approx(
            1, 0.05
        )


@pytest.mark.kernels
def test_rows_past_2_to_the_31_are_reached():
    from fastfeed.kernels import norm as kernel
    from tests.gpusim import ptx
    from tests.gpusim.driver import compiling_for
    from tests.support.huge_tensors import untouched

    stream = untouched(2**21 * 1032, torch.bfloat16).view(-1, 1032)
    stream[-1] = last = torch.randn(1032).bfloat16()
    form = Norm(torch.ones(1032), None, 1e-6, False, 0.0, torch.bfloat16)
    with compiling_for(90, lambda launch: ptx.execute(launch, programs=range(1023, 1024))):
        _, normed = kernel.forward(stream, None, None, form)
    assert error(normed[-1], F.rms_norm(last.double(), [1032])) < 4e-3
