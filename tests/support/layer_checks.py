"""The layers' ops, forward and backward, held against torch's own in float64."""

import torch
import torch.nn.functional as F

from fastfeed.backends import Backend
from fastfeed.backends.operands import Activation, Branch, Norm
from fastfeed.models.linear import adapters, fp8
from fastfeed.models.ops import gate, norm, rotary
from tests.support.oracles import error

BOUNDS = {torch.float32: 2e-6, torch.float16: 1e-3, torch.bfloat16: 8e-3}


def results(function, inputs, twice=False):
    """The outputs, then the gradients. With `twice`, those of the squared gradients."""
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    outputs = [output for output in function(*leaves) if output is not None]
    upstream = [
        torch.arange(out.numel()).add(at).sin().view(out.shape).bfloat16().to(out) for at, out in enumerate(outputs)
    ]
    gradients = torch.autograd.grad(outputs, leaves, upstream, create_graph=twice)
    if twice:
        gradients = torch.autograd.grad(sum(each.square().sum() for each in gradients), leaves, materialize_grads=True)
    return [*outputs, *gradients]


def check(ours, exact, inputs, device, dtype, twice=False):
    actual = results(ours, [tensor.to(device) for tensor in inputs], twice)
    expected = results(exact, [tensor.double() for tensor in inputs], twice)
    assert max(error(*pair) for pair in zip(actual, expected, strict=True)) < BOUNDS[dtype] * (10 if twice else 1)


def kept(like, rate):
    """The mask that the next add will use."""
    with torch.random.fork_rng([like.device] if like.is_cuda else []):
        return norm.add_norm(torch.zeros_like(like), None, torch.ones_like(like), None, rate)[0].cpu() != 0


def check_gpt2s_block(device, dtype, shape, twice=False):
    width = shape[-1]
    inputs = [torch.randn(shape) + 3, torch.randn(shape).to(dtype), *torch.randn(3, width)]
    mask = kept(inputs[0].to(device), 0.25)

    def ours(stream, output, branch_bias, weight, bias):
        return norm.add_norm(stream, Norm(weight, bias, 1e-5, True, 0.0, dtype), output, branch_bias, 0.25)

    def exact(stream, output, branch_bias, weight, bias):
        total = stream + (output + branch_bias) * mask / 0.75
        return total, F.layer_norm(total, [width], weight, bias, 1e-5)

    check(ours, exact, inputs, device, dtype, twice)


def check_gate(device, dtype, shape, twice=False):
    both = (4 * torch.randn(*shape[:-1], 2 * shape[-1])).to(dtype)

    def halves(both):
        x, up = both.chunk(2, -1)
        return [gate.gate(Activation.SILU, x, None, up)]

    check(halves, lambda both: [F.silu(both.chunk(2, -1)[0]) * both.chunk(2, -1)[1]], [both], device, dtype, twice)
    for kind, approximate in ((Activation.GELU, "tanh"), (Activation.EXACT_GELU, "none")):
        check(
            lambda x, bias, kind=kind: [gate.gate(kind, x, bias, None)],
            lambda x, bias, approximate=approximate: [F.gelu(x + bias, approximate=approximate)],
            [(3 * torch.randn(shape)).to(dtype), torch.randn(shape[-1])],
            device,
            dtype,
            twice,
        )


def check_rotation(device, dtype, heads, width, angle_rows, length=5, twice=False):
    """Queries and keys of two layouts; then all three heads from one tensor, without and with norms."""
    cos, sin = torch.randn(2, angle_rows, length, width)
    queries, keys = torch.randn(2, length, heads, width).transpose(1, 2), torch.randn(2, 1, length, width)

    def split(tensors):
        return (
            tensors
            if tensors[-1].ndim == 4 and len(tensors) == 2
            else tensors[0].transpose(1, 2).split([heads, 1, 1], 1)
        )

    def ours(*tensors):
        norms = [Norm(weight, None, 1e-3, False, 1.0, dtype) for weight in tensors[1:] if weight.ndim == 1]
        return rotary.rotate(split(tensors), cos.to(device), sin.to(device), norms, dtype)

    def exact(*tensors):
        query, key, *value = split(tensors)
        if len(tensors) == 3:
            query, key = (F.rms_norm(x, [width], w + 1, 1e-3) for x, w in zip((query, key), tensors[1:], strict=True))
        turned = [torch.cat([-x[..., width // 2 :], x[..., : width // 2]], -1) for x in (query, key)]
        return [x * cos[:, None] + other * sin[:, None] for x, other in zip((query, key), turned, strict=True)] + value

    together = torch.randn(2, length, heads + 2, width)
    for inputs in ([queries, keys], [together], [together, *torch.randn(2, width)])[
        2 * twice :
    ]:  # the others are linear
        check(ours, exact, [each.to(dtype) for each in inputs], device, dtype, twice)


def check_lone_rotation(device, dtype, width):
    cos, sin = torch.randn(2, 2, 5, width)

    def ours(x, *weight):
        norms = [Norm(each, None, 1e-3, False, 0.0, dtype) for each in weight]
        return rotary.rotate([x], cos.to(device), sin.to(device), norms, dtype)

    def exact(x, *weight):
        x = F.rms_norm(x, [width], *weight, 1e-3) if weight else x
        return [x * cos[:, None] + torch.cat([-x[..., width // 2 :], x[..., : width // 2]], -1) * sin[:, None]]

    inputs = [torch.randn(2, 5, 3, width).transpose(1, 2).to(dtype), torch.randn(width).to(dtype)]
    check(ours, exact, inputs, device, dtype)
    check(ours, exact, inputs[:1], device, dtype)


def check_dropouts(device):
    seed = torch.tensor([7], device=device)
    x, upstream = torch.ones(50, 70, device=device), torch.randn(3, 50, 70).to(device)
    with torch.no_grad():
        copies = adapters.dropouts(x, 0.25, seed, 3).cpu()
        total = adapters.DROPOUT.run(Backend.AUTO, x.device, upstream, Branch(x.dtype, None, 0.25, seed), 3, x)
    kept = copies != 0
    assert copies[kept].allclose(torch.tensor(4 / 3)) and abs(kept.float().mean() - 0.75) < 0.02
    assert abs((kept[0] & kept[1]).float().mean() - 0.75**2) < 0.03
    assert error(total, 1 + (upstream.cpu() * copies).sum(0)) < 1e-6


def rounded_to_fp8(x):
    """Each row to e4m3, with its largest value at 448, in float64."""
    scales = x.double().abs().amax(-1, keepdim=True) / 448
    return (x.double() / scales).nan_to_num().float().to(torch.float8_e4m3fn).double() * scales


def check_fp8(device, width=48):
    """The rows lie apart, and range from 0 to nearly bf16's largest value.

    Each one's largest value has a prime mantissa. So no other lies halfway between two of fp8's, where either is right.
    """
    rows, weight = torch.randn(5, 2 * width), torch.randn(16, width).bfloat16()
    rows[:, -1] = weight[:, 0] = 131 / 16
    rows = (rows * torch.tensor([0, 2.0**-100, 1, 2.0**10, 2.0**100])[:, None]).bfloat16()
    with torch.no_grad():
        actual = fp8.multiply(rows.to(device)[:, width:], fp8.quantized(weight.to(device)), None, False).cpu()
    expected = rounded_to_fp8(rows[:, width:]) @ rounded_to_fp8(weight).T
    assert not actual[0].any() and max(map(error, actual[1:], expected[1:])) < 1e-2
    assert error(expected[2], F.linear(rows[2, width:].double(), weight.double())) > 1e-2
