"""Coordinates the processes of one run under torchrun. In a single process, nothing is communicated."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from transformers import PreTrainedModel

from fastfeed import launcher
from fastfeed.backends.devices import choose_device

T = TypeVar("T")


class Ranks:
    def __init__(self, host_group: Any = None) -> None:
        self.rank, self.world_size = launcher.rank_and_world_size()
        self.host_group = host_group  # a gloo group, whose messages never synchronize with the GPU

    def wrap(self, model: PreTrainedModel) -> Any:
        if self.world_size == 1:
            return model
        has_towers = bool(model.config.sub_configs)  # text does not reach the weights for images or sound
        return torch.nn.parallel.DistributedDataParallel(model, find_unused_parameters=has_towers)

    def averaging(self, wrapped: Any, enabled: bool) -> contextlib.AbstractContextManager[Any]:
        """Returns a context in which DDP averages the gradients only if `enabled`."""
        is_replicated = isinstance(wrapped, torch.nn.parallel.DistributedDataParallel)
        return wrapped.no_sync() if is_replicated and not enabled else contextlib.nullcontext()

    def sum(self, tensor: torch.Tensor) -> torch.Tensor:
        """Sums a tensor over the ranks, in place."""
        if self.world_size > 1:
            dist.all_reduce(tensor)
        return tensor

    def average(self, weights: list[torch.Tensor]) -> None:
        """Averages the gradients that neither DDP nor FSDP2 can take. A rank that has skipped a layer adds 0."""
        if self.world_size == 1 or not weights:
            return
        ranks_with_one = torch.tensor([weight.grad is not None for weight in weights], dtype=torch.int64)
        dist.all_reduce(ranks_with_one, group=self.host_group)
        sums = []
        for weight in itertools.compress(weights, ranks_with_one.tolist()):
            if weight.grad is None:
                weight.grad = torch.zeros_like(weight, dtype=weight.grad_dtype)
            sums.append(dist.all_reduce(weight.grad.div_(self.world_size), async_op=True))
        for each in sums:
            each.wait()

    def gather(self, value: int) -> list[int]:
        """Returns every rank's value, without synchronizing with the GPU."""
        if self.world_size == 1:
            return [value]
        values = torch.tensor([value if rank == self.rank else 0 for rank in range(self.world_size)], dtype=torch.int64)
        dist.all_reduce(values, group=self.host_group)
        return values.tolist()

    def on_rank_zero(self, action: Callable[[], T]) -> T:
        """Runs `action` on rank 0 alone. Every rank gets its result, or raises its error."""
        if self.world_size == 1:
            return action()
        outcome: list[Any] = [None]
        if self.rank == 0:
            try:
                outcome = [action()]
            except (OSError, ValueError) as error:
                outcome = [error]
        dist.broadcast_object_list(outcome, src=0, group=self.host_group)
        if isinstance(outcome[0], Exception):
            raise outcome[0]
        return outcome[0]


def own_device(name: str | None) -> torch.device:
    """Returns the device that --device names. Under torchrun, "cuda" is each rank's own GPU."""
    device = choose_device(name)
    if device.type == "meta":
        raise ValueError("the meta device holds no values; leave --device out")
    if name == "cuda":
        return choose_device(None)
    if name and device.type == "cuda" and min(launcher.local_world_size(), torch.cuda.device_count()) > 1:
        cure = "leave it out, and choose the GPUs with CUDA_VISIBLE_DEVICES"
        raise ValueError(f"--device {name} would put every rank on one GPU; {cure}")
    return device


@contextlib.contextmanager
def joined(device: torch.device, even_alone: bool = False) -> Iterator[Ranks]:
    """Joins the process group that torchrun has set up for the length of the block. One process needs none."""
    is_alone = launcher.rank_and_world_size()[1] == 1
    if is_alone and not even_alone:
        yield Ranks()
        return
    if device.type == "cuda":
        torch.cuda.set_device(device)
    backend = "nccl" if device.type == "cuda" and dist.is_nccl_available() else "gloo"  # Windows has no NCCL
    alone: dict[str, Any] = {"store": dist.HashStore(), "rank": 0, "world_size": 1} if is_alone else {}
    dist.init_process_group(backend, **alone)
    ranks = Ranks(dist.new_group(backend="gloo"))
    try:
        yield ranks
    finally:
        dist.destroy_process_group()
        ranks.host_group = None  # joins gloo's threads, which would abort the process if they ran while Python exits
