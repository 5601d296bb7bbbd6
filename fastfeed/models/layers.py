"""Swap layers for ones that compute the same function in fewer ops, and swap them back."""

import torch


class OneOpGELU(torch.nn.GELU):
    """`gelu_new` is this function, written as a chain of eight elementwise ops."""

    def __init__(self, stock: torch.nn.Module) -> None:
        super().__init__(approximate="tanh")
        self.stock = type(stock)


def swap(model: torch.nn.Module) -> None:
    for module in list(model.modules()):
        for name, child in module.named_children():
            if type(child).__name__ == "NewGELUActivation":
                setattr(module, name, OneOpGELU(child).train(child.training))


def restore(model: torch.nn.Module) -> None:
    for module in list(model.modules()):
        for name, child in module.named_children():
            if isinstance(child, OneOpGELU):
                setattr(module, name, child.stock().train(child.training))


def describe(model: torch.nn.Module) -> str:
    swapped = sum(isinstance(module, OneOpGELU) for module in model.modules())
    return f"{swapped} gelu_new made one op each, and the rest left alone" if swapped else "left alone"


def remove_pre_hook(module: torch.nn.Module, hook: object) -> None:
    """By identity and not by handle, since a copy or a pickle of a model has its hooks but no handles."""
    for key in [key for key, each in module._forward_pre_hooks.items() if each is hook]:
        del module._forward_pre_hooks[key]
        module._forward_pre_hooks_with_kwargs.pop(key, None)
