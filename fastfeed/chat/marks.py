"""The marks that say not to learn an answer: a turn's `loss` and its relatives, and a record's KTO label."""

import contextlib
from typing import Any

from fastfeed.chat import cells
from fastfeed.chat.account import Reason
from fastfeed.chat.fields import Fields, Origin

WEIGHTS = (
    *("weight", "loss", "loss_mask", "loss_weight", "loss_scale", "step_loss_mask", "compute_loss"),
    *("train", "training", "trainable", "learn"),
)
MASKS = ("masked", "is_masked", "no_loss", "ignore_loss", "skip_loss")  # true where a weight is 0
LABELS = ("label", "kto_tag")

MARKED = Reason("answer", "are marked not to be learnt, and are only context", is_expected=True)


def is_marked_out(turn: Fields, role: str, origin: Origin) -> bool:
    """Takes the turn's marks. One that says not to learn it wins over the others."""
    weights = {key: _weight(turn.left.pop(key)) for key in turn.keys(*WEIGHTS)}
    for key in turn.keys(*MASKS):
        mask = _weight(turn.left.pop(key))
        weights[key] = 1 - mask if mask in (0, 1) else None
    if any(weight is not None and weight <= 0 for weight in weights.values()):
        if role == "assistant":
            origin.count(MARKED)
        return role == "assistant"
    for key, weight in weights.items():
        if role != "assistant":
            origin.count(
                Reason(f"{role} turn", f"ask by {key!r} to be learnt, but only answers are", "remove the mark")
            )
        elif weight != 1:
            text = f"have a {key!r} that is neither 0 nor 1, such as 0.5, and are learnt in full"
            origin.count(Reason("answer", text, "make it 0 or 1"))
    return False


def is_labelled_bad(record: Fields, origin: Origin) -> bool:
    """Takes a label that is true or false. A number may be a class or a rating, so it is left."""
    labels = {key: cells.truth(record.left[key]) for key in record.keys(*LABELS)}
    for key, label in labels.items():
        if label is not None:
            del record.left[key]
        if label is False:
            text = f"have {key!r} false, which marks a bad example in KTO data, so their answers are not learnt"
            origin.count(Reason("record", text, f"to learn them too, remove {key!r}"))
    return False in labels.values()


def _weight(mark: Any) -> float | None:
    if (truth := cells.truth(mark)) is not None:
        return float(truth)
    if isinstance(mark, str) or cells.is_number(mark):
        with contextlib.suppress(ValueError, OverflowError):
            return float(mark)
    return None
