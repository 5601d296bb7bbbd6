"""What pickles of fused models from release c21d359 hold in the place of each `gelu_new`."""

from typing import Any

import torch


class OneOpGELU(torch.nn.Module):
    """Turns back into the activation that it replaced as it loads. The model then fuses that anew."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__class__ = state.pop("stock")
        del state["approximate"]
        self.__setstate__(state)


def restore(model: torch.nn.Module) -> None: ...  # MOVED
