"""Tell whether a table is language-model data, and turn it into tokens with a loss mask."""

import functools
from dataclasses import replace
from typing import NamedTuple, cast

import numpy as np

from fastfeed.constants import IGNORE_INDEX
from fastfeed.notices import notice, tentatively
from fastfeed.source import boundaries, padding
from fastfeed.source.options import NothingToLearn, Reading, ReadOptions
from fastfeed.source.slices import Mapped, Sliceable, changes, chunks, offsets_of
from fastfeed.source.table import Column, Columns
from fastfeed.source.tokens import Tokens, of_integers

LOSS_MASKS = ("loss_mask", "completion_mask", "assistant_masks")
BOUNDARIES = ("position_ids", "document_ids", "seq_lengths")  # each says where the documents of a packed row start
READ = {"input_ids", "labels", "label", "attention_mask", *LOSS_MASKS, *BOUNDARIES}  # all columns that have an effect
SHIFTED_SHARE = 0.95  # of labels that equal the next token: a few may differ, where documents meet


class Objection(NamedTuple):
    reason: str  # why a table is not language-model data
    is_surprising: bool = False  # whether the user probably meant it to be


def why_not(table: Columns, options: ReadOptions, reading: Reading) -> Objection | None:
    ids = table.get("input_ids")
    if not isinstance(ids, Column) or len(ids.as_ragged().shape):
        return Objection(f"it has no column `input_ids` with a sequence in each row (only {list(table)})")
    if "label" in table:
        return Objection("it has a column `label`")
    given = of_integers(ids.as_tokens())
    if "labels" not in table:
        return None
    if not alike(table["labels"], ids):
        return Objection("its `labels` have another shape than its `input_ids`")
    labels = _beside(table, "labels")
    differences = Mapped(functools.partial(_differ, options.ignore_index), labels, given.ids)
    if not any(chunk.any() for _, chunk in chunks(differences)):
        return None
    with tentatively(silent=True):  # they may differ only in the padding
        found = _unpadded(table, given, options, reading)
    return _compare_labels(found, padding.alongside(found, labels), options.ignore_index)


def _unpadded(table: Columns, given: Tokens, options: ReadOptions, reading: Reading) -> Tokens:
    if "attention_mask" in table:
        return padding.attended(given, _beside(table, "attention_mask"))
    return boundaries.split_stream(given, options.eos_id) if given.is_stream else padding.strip(given, options, reading)


def to_tokens(table: Columns, options: ReadOptions, reading: Reading) -> Tokens:
    """Convert a table that `why_not` has no objection to."""
    given = cast(Column, table["input_ids"]).as_tokens()
    found = _unpadded(table, given, options, reading)
    maps = tuple(stamp for column in table.values() if isinstance(column, Column) for stamp in column.maps)
    found = replace(found, loss_mask=_loss_mask(table, found, options), maps=maps)

    stated = [name for name in BOUNDARIES if _states_boundaries(table, name)]
    if stated:
        parted = boundaries.split_at(found, _document_starts(table, stated[0], found), reading)
        found = (
            boundaries.without_lone_tokens(parted) if parted is not found and stated[0] == "position_ids" else parted
        )
    elif not given.is_stream:
        found = boundaries.split_at_end_of_text(found, given, options, reading)
    used = ("input_ids", "labels", "attention_mask", *LOSS_MASKS, *stated)
    if unused := [name for name in table if name not in used]:
        reading.left_out |= {name for name in unused if _is_another_input(table[name], table["input_ids"])}
        notice(
            f"language-model batches leave out the columns {unused}. A mask over the targets is used if it is named "
            "`loss_mask`, and as_columns(data) serves every column as it is"
        )
    return found


def _is_another_input(column: object, ids: object) -> bool:
    """Whether a column holds an input such as images: neither a value for each token, nor one number for the row."""
    is_number = isinstance(column, Column) and not column.shape and column.offsets is None
    return not (is_number or alike(column, ids))


def _beside(table: Columns, name: str) -> Sliceable:
    column = table[name]
    if not (isinstance(column, Column) and alike(column, table["input_ids"])):
        raise ValueError(f"column {name!r} has another shape than input_ids; it needs one value for each token")
    return column.values


def _loss_mask(table: Columns, found: Tokens, options: ReadOptions) -> Sliceable | None:
    """Combine the labels and the mask columns. Returns None if every token is learnt."""
    masks = [
        Mapped(functools.partial(_as_loss_mask, name), _beside(table, name)) for name in LOSS_MASKS if name in table
    ]
    if "labels" in table:
        masks.append(Mapped(functools.partial(_is_target, options.ignore_index), _beside(table, "labels")))
    if not masks:
        return None
    loss_mask = padding.alongside(found, Mapped(_all_of, *masks))
    count = sum(np.count_nonzero(chunk) for _, chunk in chunks(loss_mask))
    if count == 0:
        raise NothingToLearn("the labels and loss masks leave no token to learn; -100 and 0 mark what is *not* learnt")
    return None if count == len(loss_mask) else loss_mask


def _as_loss_mask(name: str, mask: np.ndarray) -> np.ndarray:
    if (odd := mask[(mask != 0) & (mask != 1)]).size:
        raise ValueError(
            f"{name} holds {odd[0]}; it takes 1 for a token that is learnt and 0 for one that is not. "
            f"Pass `{name} > 0`, or put -100 in `labels`"
        )
    return mask != 0


def _is_target(ignore_index: int, labels: np.ndarray) -> np.ndarray:
    return (labels != IGNORE_INDEX) & (labels != ignore_index)


def _all_of(*masks: np.ndarray) -> np.ndarray:
    return np.logical_and.reduce(masks)


def _states_boundaries(table: Columns, name: str) -> bool:
    """Whether this column marks documents. With only one value for each row, it is a note about the row."""
    column = table.get(name)
    if name == "seq_lengths":
        return isinstance(column, Column) and column.as_ragged().offsets is not None
    return alike(column, table["input_ids"])


def _document_starts(table: Columns, name: str, found: Tokens) -> np.ndarray:
    """Return the flat indices into `found` at which the column says that documents start."""
    if name != "seq_lengths":
        values = padding.alongside(found, _beside(table, name))
        if name == "document_ids":
            return changes(values, np.not_equal)
        return changes(values, lambda before, position: position != before + 1)
    column = table[name]
    if isinstance(column, Column) and not column.dtype.is_floating_point and not column.as_ragged().shape:
        lengths = column.values[:]
        ends = offsets_of(lengths)
        rows = column.as_ragged().offsets
        if lengths.min() >= 0 and np.array_equal(ends[rows], found.boundaries()):
            return ends
    raise ValueError("`seq_lengths` do not add up to each row's tokens, without its padding; mend them or remove them")


def refuse_shifted(table: Columns) -> None:
    """Refuse labels that are shifted already, in a table that is served as columns whatever it holds."""
    ids = table.get("input_ids")
    labels = table.get("labels")
    if isinstance(ids, Column) and isinstance(labels, Column) and alike(labels, ids):
        _compare_labels(ids.as_tokens(), labels.values, IGNORE_INDEX)


def alike(column: object, ids: object) -> bool:
    """Whether a column has one value for each of the ids."""
    if not (isinstance(column, Column) and isinstance(ids, Column)) or column.shape != ids.shape:
        return False
    if column.offsets is None or ids.offsets is None:
        return column.offsets is ids.offsets
    return np.array_equal(column.offsets, ids.offsets)


def _differ(ignore_index: int, labels: np.ndarray, ids: np.ndarray) -> np.ndarray:
    return _is_target(ignore_index, labels) & (labels != ids)


def _compare_labels(tokens: Tokens, labels: Sliceable, ignore_index: int) -> Objection | None:
    """Object to labels that do not repeat the ids, and raise for those that are shifted already."""
    for start, given in chunks(labels):
        ids = tokens.ids[start : start + len(given)]
        differs = _differ(ignore_index, given, ids)
        if not (wrong := np.flatnonzero(differs)).size:
            continue
        first = given[wrong[0]]
        if first < 0 and (given[wrong] == first).all():
            reason = f"its `labels` hold {first}, which is not ignored unless you pass ignore_index={first}"
            return Objection(reason, is_surprising=True)
        where = f"{first} at {tokens.place(start + int(wrong[0]))}, where input_ids has {ids[wrong[0]]}"
        if _are_next_tokens(given, ids, differs, tokens.boundaries() - start):
            raise ValueError(
                f"`labels` are already shifted to the next token ({where}), and the model would shift them twice; "
                "leave `labels` out, or give them unshifted, with -100 where nothing is learnt. "
                "For a model that does not shift, pass as_columns(data)"
            )
        return Objection(f"its `labels` do not repeat its `input_ids` ({where})")
    return None


def _are_next_tokens(labels: np.ndarray, ids: np.ndarray, differs: np.ndarray, edges: np.ndarray) -> bool:
    has_next = differs.copy()
    has_next[edges[(edges > 0) & (edges < len(labels))] - 1] = False  # a document's last token has no next one
    before_more = has_next[:-1] & differs[1:]  # nor has the last one before padding
    matches = (labels[:-1] == ids[1:])[before_more if before_more.any() else has_next[:-1]]
    return bool(matches.size and matches.mean() >= SHIFTED_SHARE)
