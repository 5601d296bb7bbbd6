"""Read how a streaming dataset is put together, which `datasets` keeps private.

`datasets` is not imported here: if the program has not imported it, nothing is one of its datasets.
"""

import copy
import sys
from collections.abc import Iterator
from typing import Any


def is_streaming(source: Any) -> bool:
    return isinstance(source, getattr(sys.modules.get("datasets"), "IterableDataset", ()))


def own_copy(dataset: Any, epoch: int) -> Any:
    """Returns a copy with the same data and its own position. Each stage holds a position, so each is copied."""
    other = object.__new__(type(dataset))  # copy.copy would share the __dict__ itself
    vars(other).update(vars(dataset))
    other._ex_iterable = _copied(dataset._ex_iterable)
    other._epoch = 0  # the original's is a tensor in shared memory
    other.set_epoch(epoch)
    return other


def has_shuffle_buffer(dataset: Any) -> bool:
    """Returns whether it shuffles through a buffer, whose items its state leaves out."""
    buffer = sys.modules["datasets.iterable_dataset"].BufferShuffledExamplesIterable
    return any(isinstance(stage, buffer) for stage in _stages(dataset._ex_iterable))


def is_sliced(dataset: Any) -> bool:
    """Returns whether `take` or `skip` has been applied to it."""
    module = sys.modules["datasets.iterable_dataset"]
    slices = module.TakeExamplesIterable, module.SkipExamplesIterable
    return any(isinstance(stage, slices) for stage in _stages(dataset._ex_iterable))


def is_split_by_node(dataset: Any) -> bool:
    return dataset._distributed is not None and dataset._distributed.world_size > 1


def is_plain_arrow(dataset: Any) -> bool:
    """Returns whether it reads Arrow tables from their start, with no Python code in between."""
    return dataset._ex_iterable.iter_arrow is not None and not dataset._starting_state_dict


def _is_stage(value: Any) -> bool:
    return isinstance(value, sys.modules["datasets.iterable_dataset"]._BaseExamplesIterable)


def _stages(stage: Any) -> Iterator[Any]:
    yield stage
    for value in vars(stage).values():
        for inner in filter(_is_stage, value if isinstance(value, list) else [value]):
            yield from _stages(inner)


def _copied(stage: Any) -> Any:
    other = copy.copy(stage)
    for name, value in vars(stage).items():
        if _is_stage(value):
            setattr(other, name, _copied(value))
        elif isinstance(value, list) and value and _is_stage(value[0]):
            setattr(other, name, [_copied(inner) for inner in value])
    return other
