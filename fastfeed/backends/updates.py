"""The operands of AdamW's kernels: many tensors, as one table of their addresses.

A bf16 weight has a signed 16-bit *rest*. Added to the weight's bits, it gives those of the fp32 *master* weight.
"""

import functools
import itertools
import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch

CHUNK = 16_384  # values that one program updates
LARGEST_REST = 0x7FFF  # half a step of bf16, less one. So a rest never changes what its weight rounds to
STEP_STRIDE = 0x3779B1  # odd, so that each step rounds the moments with other random bits
CLIP_EPS = 1e-6  # as in torch's clip_grad_norm_

# What the host knows of each tensor. An address is 0 where there is no such tensor.
PLACES = ("size", "weight", "step", "mean", "square", "rest", "gradient", "has_bf16_gradient")
LASTING_PLACES = PLACES.index("gradient")  # this many of them stay the same from step to step
OPTIONS = ("lr", "weight_decay", "eps", "beta1", "beta2", "gain1", "gain2", "log_beta1", "log_beta2")
DERIVED = ("next_step", "step_size", "unbias", "shrink", "clip")  # computed on the device in each step
ROW = np.dtype(
    [(name, np.int64) for name in (*PLACES, "first_chunk", "lr_address")]
    + [(name, np.float32) for name in (*OPTIONS, *DERIVED)]
)
OPTIONS_IN_ROW = ROW[["lr_address", *OPTIONS]]


class Update(NamedTuple):
    """One weight with its gradient and state. For a sharded weight, these are this rank's parts."""

    weight: torch.Tensor
    gradient: torch.Tensor
    step: torch.Tensor  # fp32 []
    mean: torch.Tensor  # the first moment
    square: torch.Tensor  # the second moment
    rest: torch.Tensor | None


def places_of(update: Update) -> tuple[int, ...]:
    """Returns the values that PLACES names."""
    weight, gradient, *state = update
    addresses = [0 if tensor is None else tensor.data_ptr() for tensor in state]
    return weight.numel(), weight.data_ptr(), *addresses, gradient.data_ptr(), gradient.dtype is torch.bfloat16


@dataclass
class Updates:
    """Updates on one device. If `is_flat`, each one's tensors are dense with equal strides, as the kernels need."""

    device: torch.device
    is_flat: bool
    moments: torch.dtype
    loss_scale: torch.Tensor | None = None  # fp32 []: a GradScaler's, which the gradients are divided by
    overflow: torch.Tensor | None = None  # fp32 []: nonzero if the scaler has found a gradient that is not finite
    columns: list[list[Any]] = field(default_factory=lambda: [[] for _ in Update._fields])  # a list for each field
    groups: list[dict[str, Any]] = field(default_factory=list)  # each tensor's options
    places: list[int] = field(default_factory=list)  # each tensor's PLACES, end to end
    earlier: np.ndarray | None = None  # in their place, an earlier step's table with the same lasting ones

    def add(self, update: Update, group: dict[str, Any], places: tuple[int, ...]) -> None:
        for column, tensor in zip(self.columns, update, strict=True):
            column.append(tensor)
        self.groups.append(group)
        self.places += places

    @property
    def tensors(self) -> list[Update]:
        return list(map(Update, *self.columns))

    @functools.cached_property
    def table(self) -> np.ndarray:
        """Holds one ROW for each tensor."""
        if self.earlier is None:
            table = np.zeros(len(self.groups), ROW)
            table.view(np.int64).reshape(len(table), -1)[:, : len(PLACES)] = np.reshape(self.places, (len(table), -1))
            chunks = np.array(list(map(_chunks, table["size"].tolist())))
            table["first_chunk"] = chunks.cumsum() - chunks
        else:
            table = self.earlier.view(np.int64).copy().view(ROW)  # numpy would copy a record field by field
            table["gradient"] = list(map(torch.Tensor.data_ptr, self.columns[1]))
        options, start = table.view(OPTIONS_IN_ROW), 0
        for _, run in itertools.groupby(self.groups, id):
            end = start + len(list(run))
            options[start:end] = self._options(self.groups[start])
            start = end
        return table

    @functools.cached_property
    def chunks(self) -> int:
        last = self.table[-1]
        return int(last["first_chunk"]) + _chunks(int(last["size"]))

    @functools.cached_property
    def staged(self) -> torch.Tensor:
        """The table in pinned memory. A CUDA graph that has captured the upload reads it again in each replay."""
        return torch.from_numpy(self.table.view(np.int64)).pin_memory()

    @functools.cached_property
    def uploaded(self) -> torch.Tensor:
        return self.staged.to(self.device, non_blocking=True)

    def _options(self, group: dict[str, Any]) -> tuple[Any, ...]:
        """A learning rate on the device is read there, so that nothing synchronizes."""
        lr = group["lr"]
        is_on_device = isinstance(lr, torch.Tensor) and lr.device == self.device and lr.dtype == torch.float32
        rate = (lr.data_ptr(), 0.0) if is_on_device else (0, float(lr))
        betas = [float(beta) for beta in group["betas"]]
        gains = [1 - beta for beta in betas]
        logarithms = [math.log(beta) if beta else -math.inf for beta in betas]
        return *rate, float(group["weight_decay"]), float(group["eps"]), *betas, *gains, *logarithms


def _chunks(size: int) -> int:
    """Returns a tensor's number of chunks. An empty shard gets one too, to count its steps."""
    return max(-(-size // CHUNK), 1)
