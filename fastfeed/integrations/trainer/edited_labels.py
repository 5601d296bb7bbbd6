"""Let a subclass's edit of `labels` take effect. A model reads only `shift_labels` when it is given both.

Tensors are told apart by identity and version, which takes no wait for the device.
"""

from typing import Any, NamedTuple

import torch

from fastfeed.integrations.trainer.batches import Batch, targets_within_rows

MARK = "_fastfeed_served_with"  # an attribute of `shift_labels`


class _Served(NamedTuple):
    labels: torch.Tensor
    labels_version: int
    targets_version: int


def marked(batch: Batch) -> Batch:
    """Notes that the batch's two kinds of label agree now, unless that has been noted before."""
    targets = batch.get("shift_labels")
    labels = batch.get("labels")
    if targets is not None and labels is not None and not hasattr(targets, MARK) and not targets.is_inference():
        setattr(targets, MARK, _Served(labels, labels._version, targets._version))
    return batch


def followed(batch: Batch) -> Batch:
    """The batch with new `shift_labels`, if its `labels` have been edited and those have not."""
    targets = batch.get("shift_labels")
    labels = batch.get("labels")
    served = getattr(targets, MARK, None)
    if targets is None or labels is None or served is None or targets._version != served.targets_version:
        return batch
    is_unedited = labels is served.labels and labels._version == served.labels_version
    return batch if is_unedited else targets_within_rows(batch)


@torch.compiler.disable
def before_forward(_: torch.nn.Module, args: tuple[Any, ...], kwargs: Batch) -> tuple[tuple[Any, ...], Batch]:
    return args, followed(kwargs)
