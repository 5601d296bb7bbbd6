"""The processes of one run under torchrun. Alone, every method does nothing."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from transformers import PreTrainedModel

from fastfeed import launcher

T = TypeVar("T")


class Ranks:
    def __init__(self, host_group: Any = None) -> None:
        self.rank, self.world_size = launcher.rank_and_world_size()
        self._host_group = host_group

    def wrap(self, model: PreTrainedModel) -> Any:
        if self.world_size == 1:
            return model
        has_towers = bool(model.config.sub_configs)  # for images or sound, which text does not reach
        return torch.nn.parallel.DistributedDataParallel(model, find_unused_parameters=has_towers)

    def syncing(self, wrapped: Any, now: bool) -> contextlib.AbstractContextManager[Any]:
        """Gradients need to be averaged only on a step's last batch."""
        return wrapped.no_sync() if self.world_size > 1 and not now else contextlib.nullcontext()

    def sum(self, tensor: torch.Tensor) -> torch.Tensor:
        """In place, on the device."""
        if self.world_size > 1:
            dist.all_reduce(tensor)
        return tensor

    def average(self, gradients: list[torch.Tensor]) -> None:
        """In place. DDP cannot, for gradients in another dtype than their weights."""
        if self.world_size > 1:
            for work in [dist.all_reduce(each.div_(self.world_size), async_op=True) for each in gradients]:
                work.wait()

    def any(self, flag: bool) -> bool:
        """Reduced on the CPU, so it does not synchronize with the GPU. It is a barrier too."""
        if self.world_size == 1:
            return flag
        votes = torch.tensor([int(flag)])
        dist.all_reduce(votes, group=self._host_group)
        return bool(votes)

    def least(self, value: int) -> int:
        if self.world_size == 1:
            return value
        values = torch.tensor([value])
        dist.all_reduce(values, dist.ReduceOp.MIN, group=self._host_group)
        return int(values)

    def on_rank_zero(self, action: Callable[[], T]) -> T:
        """Only rank 0 acts. Every rank gets its result, or raises its error."""
        if self.world_size == 1:
            return action()
        outcome: list[Any] = [None]
        if self.rank == 0:
            try:
                outcome = [action()]
            except (OSError, ValueError) as error:
                outcome = [error]
        dist.broadcast_object_list(outcome, src=0, group=self._host_group)
        if isinstance(outcome[0], Exception):
            raise outcome[0]
        return outcome[0]

    def leave(self) -> None:
        """Dropping a gloo group joins its threads. One that runs while Python shuts down aborts the process."""
        self._host_group = None


@contextlib.contextmanager
def joined(device: torch.device) -> Iterator[Ranks]:
    if launcher.rank_and_world_size()[1] == 1:
        yield Ranks()
        return
    if device.type == "cuda":
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    ranks = Ranks(dist.new_group(backend="gloo"))
    try:
        yield ranks
    finally:
        dist.destroy_process_group()
        ranks.leave()
