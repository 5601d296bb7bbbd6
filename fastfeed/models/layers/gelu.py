"""GPT-2's activation as torch's own op, on every device."""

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
