"""fastfeed.AdamW under DDP and FSDP2, against torch's on one process. rank_scripts.py runs this."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_optimizer_state_dict, set_optimizer_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import Partial, Replicate, distribute_tensor

from fastfeed import AdamW
from tests.support.oracles import error


def whole(tensor):
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def build(dtype):
    """The last layer has one row, so one rank's part of it is empty."""
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(5, 7), torch.nn.Tanh(), torch.nn.Linear(7, 1)).to(dtype)


def backward(model, step, dtype):
    inputs = torch.randn(4, 5, generator=torch.Generator().manual_seed(2 * step + dist.get_rank())).to(dtype)
    model(inputs).square().sum().backward()


def follows_torch(wrap, dtype, limit):
    model = build(dtype)
    masters = list(copy.deepcopy(model).float().parameters())
    wrapped = wrap(model)
    ours, theirs = AdamW(model.parameters(), 1e-2, max_grad_norm=limit), torch.optim.AdamW(masters, 1e-2)
    for step in range(6):
        backward(wrapped, step, dtype)
        for master, weight in zip(masters, model.parameters(), strict=True):
            master.grad = whole(weight.grad).to(torch.float32, copy=True)
        ours.step()
        assert error(ours.grad_norm, torch.nn.utils.clip_grad_norm_(masters, limit or torch.inf)) < 1e-5
        theirs.step()
        ours.zero_grad()
        if step == 2:
            options = StateDictOptions(full_state_dict=True)
            saved = copy.deepcopy(get_optimizer_state_dict(wrapped, ours, options=options))
            ours = AdamW(model.parameters(), max_grad_norm=limit)
            set_optimizer_state_dict(wrapped, ours, saved, options=options)
    for master, weight in zip(masters, model.parameters(), strict=True):
        assert error(whole(weight), master.to(dtype)) < 1e-6


def one_rank_overflows(mesh):
    model = fully_shard(build(torch.float32), mesh=mesh)
    before = [whole(each).clone() for each in model.parameters()]
    backward(model, 0, torch.float32)
    model[0].weight.grad.to_local().mul_(torch.inf if dist.get_rank() else 1)
    (optimizer := AdamW(model.parameters(), max_grad_norm=1)).step()
    assert not optimizer.grad_norm.isfinite() and all(map(torch.equal, before, map(whole, model.parameters())))


def replicated_and_plain_weights_count_once(mesh):
    replicated = torch.nn.Parameter(distribute_tensor(torch.ones(2), mesh, [Replicate()]))
    replicated.grad = type(replicated).from_local(torch.tensor([1.5, 0.0]), mesh, [Partial()])
    plain = torch.nn.Parameter(torch.ones(1))
    plain.grad = torch.tensor([4.0])
    (optimizer := AdamW([replicated, plain], max_grad_norm=1)).step()
    assert optimizer.grad_norm == 5


def fsdp1_is_refused_clipping():
    model = FullyShardedDataParallel(build(torch.float32), device_id=torch.device("cpu"), use_orig_params=True)
    backward(model, 0, torch.float32)
    with pytest.raises(ValueError, match="one rank's gradients alone"):
        AdamW(model.parameters(), max_grad_norm=1).step()


def check():
    mesh = init_device_mesh("cpu", (2,))
    for wrap in (
        lambda model: torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True),
        lambda model: fully_shard(model, mesh=mesh),
    ):
        for dtype, limit in ((torch.float32, None), (torch.bfloat16, 0.5)):
            follows_torch(wrap, dtype, limit)
    one_rank_overflows(mesh)
    replicated_and_plain_weights_count_once(mesh)
    fsdp1_is_refused_clipping()
