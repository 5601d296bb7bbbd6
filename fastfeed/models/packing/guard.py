"""The checks on a batch that need its hints. They take no wait, unless the model is known to mix documents.

Hints belong to real tensors, so under torch.compile each check is an op, which runs at every step.
"""

import threading
from typing import Any

import torch

from fastfeed import hints
from fastfeed.backends.devices import is_capturing
from fastfeed.models import fusion, layers
from fastfeed.models.attention import varlen

_thread = threading.local()


def check(
    key: str,
    tokens: list[torch.Tensor],
    positions: torch.Tensor | None,
    length: int,
    obstacle: str | None,
    reads_positions: bool,
    context: int | None,
    has_table: bool,
) -> None:
    """Raise `obstacle` if the batch is packed, and look for a document longer than `context`.

    `tokens` are its ids and labels. With `reads_positions`, a batch with no hint is read to see whether it is packed.
    """
    if obstacle:
        found = [*map(hints.served, [*tokens, positions]), _embedded()]
        if any(served and served.joins_documents() for served in found):
            raise ValueError(obstacle)
        if reads_positions and positions is not None and _restarts_without_hint(positions):
            raise ValueError(obstacle)
    if context is None or (longest := _longest(positions, length)) <= context:
        return
    what = f"rows of {length} tokens are" if positions is None else f"a document of {longest} tokens is"
    message = f"{what} longer than the model's context; pass seq_len={context}"
    if has_table:  # on a GPU the stock model ends in a device-side assert
        raise ValueError(message)
    fusion.tell(fusion.model_of(key), "context", f"{message}, unless you mean to extend it")


def _restarts_without_hint(positions: torch.Tensor) -> bool:
    served = hints.served(positions)
    if (served and not served.is_edited) or is_capturing(positions.device):
        return False
    return len(varlen.run_lengths(positions)) > len(positions)


def _longest(positions: torch.Tensor | None, length: int) -> int:
    """0 if it would take a wait."""
    if positions is None:
        return length
    served = hints.served(positions)
    if served and served.is_intact and served.is_packed:
        return int(served.documents().lengths.max(initial=0))
    return int(positions.max()) + 1 if positions.device.type == "cpu" else 0


def padding_overflows(positions: torch.Tensor, context: int) -> bool:
    """Padding counts its positions from 0 as a document does, so in a long row it may pass the context too."""
    served = hints.served(positions)
    return bool(served and served.is_intact and served.is_packed and served.documents().padding.max() > context)


@torch.library.custom_op("fastfeed::check_batch", mutates_args=())
def traced_check(
    key: str,
    tokens: list[torch.Tensor],
    positions: torch.Tensor | None,
    length: int,
    obstacle: str | None,
    reads_positions: bool,
    context: int | None,
    has_table: bool,
    device: torch.device,
) -> torch.Tensor:
    """Returns 0, to be added to the inputs: the compiler removes an op whose result is not used."""
    check(key, tokens, positions, length, obstacle, reads_positions, context, has_table)
    if has_table and context and positions is not None and padding_overflows(positions, context):
        raise ValueError(f"a row's padding is longer than the model's context; to compile it, pass seq_len={context}")
    return torch.zeros((), dtype=torch.int64, device=device)


@traced_check.register_fake
def _(*arguments: Any) -> torch.Tensor:
    return torch.empty((), dtype=torch.int64, device=arguments[-1])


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


# Prompt tuning embeds the ids by itself, and hands the model no tensor of the batch. So the embedding notes them.


def note_ids(_: torch.nn.Module, args: tuple[Any, ...]) -> None:
    """A forward pre-hook. Pickles of fused models name it."""
    if not torch.compiler.is_compiling():
        _thread.embedded = hints.served(args[0]) if args else None


def _embedded() -> hints.Served | None:
    return getattr(_thread, "embedded", None)


def forget_ids() -> None:
    if not torch.compiler.is_compiling():
        _thread.embedded = None


def watch_embedding(model: Any) -> None:
    unwatch_embedding(model)
    try:
        embedding = model.get_input_embeddings()
    except NotImplementedError:
        return
    if isinstance(embedding, torch.nn.Module):
        embedding.register_forward_pre_hook(note_ids)


def unwatch_embedding(model: torch.nn.Module) -> None:
    for module in model.modules():
        layers.remove_pre_hook(module, note_ids)
