"""Quick versions of the two walks over all modules that Trainer makes in each step.

torch's own build each module's name on the way. With LoRA, they take the host longer than the rest of a replayed step.
"""

from typing import Any

import torch
from transformers import PreTrainedModel

from fastfeed.upstream.torch import CHILDREN, PARAMETERS

ONLY_SET_THE_MODE = {torch.nn.Module.train, PreTrainedModel.train}


def train(model: torch.nn.Module, mode: bool = True) -> torch.nn.Module:
    """Does what `model.train` does, which is nothing if all modules are in that mode and none has code for it."""
    modules = _modules_of(model)
    is_plain = {kind.train for kind in {type(each) for each in modules}} <= ONLY_SET_THE_MODE
    return model if is_plain and {each.training for each in modules} == {mode} else type(model).train(model, mode)


def zero_grad(model: torch.nn.Module, set_to_none: bool = True) -> None:
    if not set_to_none or type(model).zero_grad is not torch.nn.Module.zero_grad:
        return type(model).zero_grad(model, set_to_none)
    for weight in [each for module in _modules_of(model) for each in module.__dict__[PARAMETERS].values()]:
        if weight is not None:
            weight.grad = None


def _modules_of(model: torch.nn.Module) -> list[Any]:
    modules = [model]
    for module in modules:
        if children := module.__dict__[CHILDREN]:
            modules += [each for each in children.values() if each is not None]
    return modules
