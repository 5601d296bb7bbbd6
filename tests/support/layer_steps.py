"""Training steps of a fused model and of the unmodified one, for the tests of swapped layers."""

import copy

import torch

from fastfeed import fuse
from tests.support import toys


def toy(name, **options):
    """No norm's weight is 1 or 0, so that a lost one shows."""
    model = toys.toy(name, pad_token_id=None, **options)
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter.detach().add_(0.2 * torch.randn_like(parameter))
    return model


def pair(model, device="cpu"):
    return fuse(copy.deepcopy(model)).to(device), model.to(device)


def step(model, dtype=None, **more):
    with torch.autocast(model.device.type, dtype or torch.bfloat16, enabled=bool(dtype)):
        torch.manual_seed(0)
        loss = model(**toys.inputs(model, device=model.device), **more).loss
    model.zero_grad()
    loss.backward()
    return loss, torch.cat([each.grad.flatten() for each in model.parameters() if each.grad is not None])
