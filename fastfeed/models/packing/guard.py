"""The checks on a batch that need its hints. They take no wait, unless the model is known to mix documents.

Hints belong to real tensors, so under torch.compile each check is an op, which runs at every step.
"""

from typing import Any

import torch

from fastfeed import hints
from fastfeed.backends.devices import is_capturing
from fastfeed.models import fusion
from fastfeed.models.attention import varlen
from fastfeed.models.fusion import calling


def is_packed(values: list[Any]) -> bool:
    """Whether any of these is a feed's tensor with more than one document in a row."""
    return any(served and served.joins_documents() for served in map(hints.served, values))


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
        if is_packed([*tokens, positions, calling.embedded]):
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
