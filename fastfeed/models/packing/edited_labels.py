"""Follow `labels` that are not as the feed served them, with no wait. Under torch.compile these run as ops."""

import torch

from fastfeed import hints
from fastfeed.models import fusion


def targets(key: str, labels: torch.Tensor, shift_labels: torch.Tensor) -> torch.Tensor:
    """`shift_labels`, or new ones if `labels` has been edited and they have not. A model reads only the former."""
    served = hints.served(shift_labels)
    if not served or served.is_edited or "labels" not in served.hint.keys or labels.shape != shift_labels.shape:
        return shift_labels
    given = hints.served(labels)
    if given and given.hint is served.hint and given.rows == served.rows and not given.is_edited:
        return shift_labels
    labels = labels.to(shift_labels.device)
    followed = torch.nn.functional.pad(labels[:, 1:], (0, 1), value=served.hint.ignore_index)
    if served.is_packed:
        followed[:, :-1].masked_fill_(
            served.sibling(shift_labels, "position_ids")[:, 1:] == 0, served.hint.ignore_index
        )
    if not (given and given.is_edited):  # another tensor, which may be only a copy
        is_copy = (labels == served.sibling(shift_labels, "labels")).all()
        if labels.device.type == "cpu" and is_copy:
            return shift_labels
        followed = torch.where(is_copy, shift_labels, followed)
    fusion.tell(
        fusion.model_of(key),
        "edited labels",
        "`labels` was edited or replaced and `shift_labels` was not, so the targets now come from `labels`, less the "
        "one that lies in the next row; remove `shift_labels` from the batch, and count num_items_in_batch without it",
    )
    return followed


@torch.library.custom_op("fastfeed::targets", mutates_args=())
def traced_targets(key: str, labels: torch.Tensor, shift_labels: torch.Tensor) -> torch.Tensor:
    return targets(key, labels, shift_labels).clone(memory_format=torch.contiguous_format)


@traced_targets.register_fake
def _(key: str, labels: torch.Tensor, shift_labels: torch.Tensor) -> torch.Tensor:
    return shift_labels.new_empty(shift_labels.shape)


def within_documents(labels: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
    """A document's first token is no target: the token before it is another document's."""
    served = hints.served(positions)
    given = hints.served(labels)
    if not served or labels.shape != positions.shape or (given and given.key == "labels" and not given.is_edited):
        return labels
    if given and given.key == "input_ids" and given.joins_documents():
        raise ValueError(
            "this batch is packed, so with labels=input_ids the model would learn its padding, and each document's "
            "start from the one before; pass the batch's own `labels`, as model(**batch) does"
        )
    return labels.masked_fill(positions.to(labels.device) == 0, served.hint.ignore_index)


@torch.library.custom_op("fastfeed::within_documents", mutates_args=())
def traced_within_documents(labels: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
    return within_documents(labels, positions).clone(memory_format=torch.contiguous_format)


@traced_within_documents.register_fake
def _(labels: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
    return labels.new_empty(labels.shape)
