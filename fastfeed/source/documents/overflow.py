"""What happens to a document that is longer than a row."""

import numpy as np

from fastfeed.notices import notice
from fastfeed.source.refusals import NothingToLearn
from fastfeed.source.values.flat import Tokens, extents, window

LOOKED_AT = 1 << 27  # tokens, so that a huge file is not read whole for the sake of a warning


def apply(tokens: Tokens, seq_len: int, overflow: str | None) -> Tokens:
    """The documents that remain. Any that are still longer than `seq_len` are split later."""
    if tokens.is_stream:
        if overflow not in (None, "split"):
            raise ValueError(
                f"overflow={overflow!r} is for documents, and this is one stream; pass the eos_id that ends each one"
            )
        return tokens
    if overflow == "split" or (overflow is None and tokens.loss_mask is None):
        return tokens
    edges = tokens.boundaries()
    lengths = np.diff(edges)
    is_long = lengths > seq_len
    if not is_long.any():
        return tokens
    if overflow is None:
        warn_of_parted_answers(tokens, seq_len, "Raise seq_len to {}, or choose overflow='drop', 'truncate' or 'split'")
        return tokens
    if overflow == "error" or (overflow == "drop" and not lengths[~is_long].any()):
        raise ValueError(
            f"{is_long.sum():,} of {len(lengths):,} documents are longer than seq_len={seq_len}, first document "
            f"{is_long.argmax()} with {lengths[is_long.argmax()]:,} tokens; pass seq_len={lengths.max()}, "
            "or overflow='split' or 'truncate'"
        )
    kept = tokens.select(edges[:-1], edges[:-1] + np.where(is_long, seq_len if overflow == "truncate" else 0, lengths))
    if kept.loss_mask is not None:
        _check_targets_remain(kept, is_long & (overflow == "truncate"), seq_len, overflow)
    return kept


def warn_of_parted_answers(tokens: Tokens, seq_len: int, cure: str) -> None:
    """`cure` has a gap for the length that would do."""
    if tokens.loss_mask is None or tokens.is_stream:
        return
    edges = tokens.boundaries()
    seen = edges[: edges.searchsorted(LOOKED_AT) + 1]
    _, stops, counts = extents(window(tokens.loss_mask, 0, int(seen[-1])), seen)
    reach = stops - seen[:-1]  # up to the last target
    has_prompt = reach - counts > 1  # a first token that is not learnt is no prompt
    if (parted := has_prompt & (reach > seq_len + 1)).any():
        among = "" if len(seen) == len(edges) else "the first "
        notice(
            f"{parted.sum():,} of {among}{len(parted):,} documents are split at seq_len={seq_len}, so an answer is "
            f"learnt without all of its prompt. {cure.format(reach[parted].max())}"
        )


def _check_targets_remain(kept: Tokens, is_cut: np.ndarray, seq_len: int, overflow: str) -> None:
    assert kept.loss_mask is not None
    counts = extents(kept.loss_mask, kept.boundaries()).counts
    if not counts.any():
        raise NothingToLearn(f"overflow={overflow!r} leaves no token to learn within seq_len={seq_len}; raise seq_len")
    if lost := int((is_cut & (counts == 0)).sum()):
        notice(
            f"{lost:,} of {len(counts):,} documents lose their whole answer when they are truncated at "
            f"seq_len={seq_len}. Raise seq_len, or pass overflow='drop'"
        )
