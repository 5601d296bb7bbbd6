"""The layers' ops, forward and backward, held against torch's own in float64."""

import torch
import torch.nn.functional as F

from fastfeed.backends.operands import Activation, Norm
from fastfeed.models.ops import gate, lora, norm, rotary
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
    check(
        lambda x, bias: [gate.gate(Activation.GELU, x, bias, None)],
        lambda x, bias: [F.gelu(x + bias, approximate="tanh")],
        [(3 * torch.randn(shape)).to(dtype), torch.randn(shape[-1])],
        device,
        dtype,
        twice,
    )


def check_rotation(device, dtype, heads, width, angle_rows):
    cos, sin = torch.randn(2, angle_rows, 5, width)
    inputs = [torch.randn(2, 5, heads, width).to(dtype).transpose(1, 2), torch.randn(2, 1, 5, width).to(dtype)]

    def exact(*both):
        turned = [torch.cat([-x[..., width // 2 :], x[..., : width // 2]], -1) for x in both]
        return [x * cos[:, None] + other * sin[:, None] for x, other in zip(both, turned, strict=True)]

    check(lambda q, k: rotary.rotate(q, k, cos.to(device), sin.to(device), dtype), exact, inputs, device, dtype)


def check_dropouts(device):
    group, seed = lora.Group(1.0, 0.25, [None] * 3), torch.tensor([7], device=device)
    x, upstream = torch.ones(50, 70, device=device), torch.randn(3, 50, 70).to(device)
    with torch.no_grad():
        copies, total = lora._dropouts(x, group, seed).cpu(), lora._dropouts(upstream, group, seed)
    kept = copies != 0
    assert copies[kept].allclose(torch.tensor(4 / 3)) and abs(kept.float().mean() - 0.75) < 0.02
    assert abs((kept[0] & kept[1]).float().mean() - 0.75**2) < 0.03
    assert error(total, (upstream.cpu() * copies).sum(0)) < 1e-6
