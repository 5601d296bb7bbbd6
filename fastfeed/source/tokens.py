"""Tokens: language-model data on the host, as rows, documents or one stream. And the check of what a token id is."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from fastfeed.source.disk import Stamp
from fastfeed.source.slices import Sliceable, joined, joined_offsets, offsets_of, ones, selected

CONTEXT = 1024  # GPT-2's: the row length for text that has no length of its own
NARROW_IDS = 1 << 16  # ids below this take 2 bytes
WIDE_IDS = 1 << 32


class Numbering(NamedTuple):
    """The number by which the user knows each document or row, where that is not its index.

    A conversation that is cut in two gives two documents with one number. One side of a split keeps the whole's.
    """

    numbers: np.ndarray
    units: np.ndarray  # ascending: the numbers that a split chooses among, even those that no row length left room for
    given: int = 0  # how many records there were, blank ones included. The next shard's numbers go on from there
    withheld: tuple[int, ...] = ()  # the numbers of records that hold only what should not be learnt

    @staticmethod
    def plain(count: int) -> "Numbering":
        numbers = np.arange(count)
        return Numbering(numbers, numbers, count)

    @staticmethod
    def joined(shards: Sequence["Numbering"]) -> "Numbering":
        firsts = offsets_of([shard.given or shard.units[-1] + 1 for shard in shards])
        pairs = list(zip(shards, firsts, strict=False))
        numbers = np.concatenate([shard.numbers + first for shard, first in pairs])
        units = np.concatenate([shard.units + first for shard, first in pairs])
        withheld = tuple(number + int(first) for shard, first in pairs for number in shard.withheld)
        return Numbering(numbers, units, int(firsts[-1]), withheld)


class Stretches(NamedTuple):
    """The parts of a stream that one side of a split keeps. No sample crosses from one stretch to the next."""

    starts: np.ndarray  # in the whole stream
    offsets: np.ndarray  # in the stretches, laid end to end


@dataclass(frozen=True)
class Tokens:
    """Language-model data on the host: rows if `width` is set, documents if `offsets` is, else a stream."""

    ids: Sliceable
    width: int | None = None
    offsets: np.ndarray | None = None  # int64 [documents + 1]
    loss_mask: Sliceable | None = None  # beside `ids`: nonzero where a token is a target
    seq_len: int | None = None  # the row length that suits these documents, if that is not the longest one's
    on_disk: bool = False  # whether `ids` reads a file or a memory map
    is_spooled: bool = False  # whether that file is only the temporary one that tokenizing wrote
    maps: tuple[Stamp, ...] = ()  # the files that it reads through memory maps
    tokenizer: dict[str, str] | None = None  # the name and hash of the tokenizer that made the ids, if known
    is_settled: bool = False  # whether its padding and its documents have been looked for already
    numbering: Numbering | None = None
    stretches: Stretches | None = None
    locate: Callable[[int], str] | None = None  # replaces `place`, for tokens that were taken from others

    @property
    def is_stream(self) -> bool:
        return self.width is None and self.offsets is None

    def row_length(self) -> int:
        """Return the default `seq_len`."""
        if self.offsets is None:
            return self.width or CONTEXT
        return self.seq_len or int(np.diff(self.offsets).max())

    def boundaries(self) -> np.ndarray:
        """Return the documents' offsets. Each row, or a whole stream, counts as a document."""
        if self.offsets is not None:
            return self.offsets
        return np.arange(0, len(self.ids) + 1, self.width or len(self.ids))

    def common_length(self) -> int | None:
        """Return the length of every row or document, if they all have the same."""
        if self.offsets is None:
            return self.width
        lengths = np.diff(self.offsets)
        return None if np.ptp(lengths) else int(lengths[0])

    def spans(self, starts: np.ndarray, stops: np.ndarray) -> "Tokens":
        """Keep these ascending spans. Rows stay rows, a stream stays one, and errors still name places in the whole."""
        offsets = offsets_of(stops - starts)
        ids = selected(self.ids, starts, stops)
        return replace(
            self,
            ids=ids,
            loss_mask=None if self.loss_mask is None else ids.of(self.loss_mask),
            offsets=None if self.offsets is None else offsets,
            locate=functools.partial(_place_in, self, starts, offsets),
        )

    def select(self, starts: np.ndarray, stops: np.ndarray) -> "Tokens":
        """Keep these spans, each as a document. The rows' width stays the default `seq_len`."""
        documents = replace(self, width=None, offsets=self.boundaries(), seq_len=self.width or self.seq_len)
        return replace(documents.spans(starts, stops), locate=None)

    def cut_at(self, offsets: np.ndarray) -> "Tokens":
        """Cut the tokens into smaller documents. Each keeps the number of the document that it starts in."""
        edges = self.boundaries()
        own = self.numbering or Numbering.plain(len(edges) - 1)
        numbering = own._replace(numbers=own.numbers[edges.searchsorted(offsets[:-1], "right") - 1])
        seq_len = self.row_length()
        return replace(self, width=None, offsets=offsets, seq_len=seq_len, numbering=numbering, locate=self.place)

    def between(self, low: int, high: int) -> "Tokens":
        """Keep the tokens at these flat indices. A document that crosses either end is cut there."""
        edges = self.boundaries()
        cuts = np.concatenate([[low], edges[(edges > low) & (edges < high)], [high]])
        return replace(self.spans(cuts[:-1], cuts[1:]), numbering=None)

    def place(self, index: int) -> str:
        """Say where the user finds the token at a flat index."""
        if self.locate:
            return self.locate(index)
        if self.width:
            return f"row {index // self.width}, column {index % self.width}"
        if self.offsets is not None:
            document = int(self.offsets.searchsorted(index, "right")) - 1
            return f"document {document}, position {index - self.offsets[document]}"
        return f"position {index}"


def _place_in(whole: Tokens, starts: np.ndarray, offsets: np.ndarray, index: int) -> str:
    """Say where the user finds a token of spans of `whole` that lie end to end, as in `Selected`."""
    span = int(offsets.searchsorted(index, "right")) - 1
    return whole.place(int(starts[span] + index - offsets[span]))


def join_shards(shards: Sequence[Tokens]) -> Tokens:
    """Lay shards end to end. Streams make a stream, rows of one width make rows, and any others make documents."""
    if len(shards) == 1:
        return shards[0]
    makers = {shard.tokenizer["hash"]: shard.tokenizer for shard in shards if shard.tokenizer}
    if len(makers) > 1:
        names = " and ".join(maker["name"] for maker in makers.values())
        raise ValueError(f"the shards were made by different tokenizers ({names}); prepare them with the same one")
    loss_mask = None
    if any(shard.loss_mask is not None for shard in shards):
        loss_mask = joined([ones(len(each.ids)) if each.loss_mask is None else each.loss_mask for each in shards])
    whole = Tokens(
        joined([shard.ids for shard in shards]),
        loss_mask=loss_mask,
        on_disk=any(shard.on_disk for shard in shards),
        is_spooled=all(shard.is_spooled or not shard.on_disk for shard in shards),
        maps=tuple(stamp for shard in shards for stamp in shard.maps),
        tokenizer=next(iter(makers.values()), None),
    )
    if all(shard.offsets is None and shard.width == shards[0].width for shard in shards):
        return replace(whole, width=shards[0].width)
    offsets = joined_offsets([shard.boundaries() for shard in shards])
    numbering = None
    if any(shard.numbering for shard in shards):
        numbering = Numbering.joined([each.numbering or Numbering.plain(len(each.boundaries()) - 1) for each in shards])
    return replace(whole, offsets=offsets, seq_len=max(shard.row_length() for shard in shards), numbering=numbering)


def of_integers(tokens: Tokens) -> Tokens:
    """Refuse floats even where they are whole, since a narrow float has already rounded the larger ids."""
    head = tokens.ids[:4096]
    if head.dtype.kind not in "iu":
        odd = np.flatnonzero(head != np.floor(head)) if head.dtype.kind == "f" else head[:0]
        example = f" ({head[odd[0]]} at {tokens.place(int(odd[0]))})" if len(odd) else ""
        raise TypeError(
            f"the ids have dtype {head.dtype}{example}; token ids are integers, so convert them if they are"
        )
    return tokens


def check_ids(ids: np.ndarray, start: int, source: Tokens, vocab_size: int | None) -> int:
    """Refuse what cannot be a token, in a slice that begins at flat index `start`. Returns the largest id."""
    return check_pieces(ids, np.array([start]), np.array([len(ids)]), source, vocab_size)


def check_pieces(ids: np.ndarray, starts: np.ndarray, spans: np.ndarray, source: Tokens, vocab_size: int | None) -> int:
    """Like `check_ids`, for several slices that lie end to end in `ids`."""
    limit = min(vocab_size or WIDE_IDS, WIDE_IDS)
    whole = ids.dtype.kind != "f" or bool((ids == np.floor(ids)).all())
    if whole and ids.min() >= 0 and (largest := ids.max().item()) < limit:
        return int(largest)
    at, value = next((at, x) for at, x in enumerate(ids.tolist()) if not 0 <= x < limit or x != int(x))
    if value < 0:
        problem = "is negative; pass the input ids, not the labels"
    elif not value >= limit:
        problem = "is not a whole number; are these token ids?"
    elif vocab_size:
        problem = f"is outside the vocabulary (size {vocab_size}); was this text tokenized for another model?"
    else:
        problem = "does not fit in 32 bits; are these token ids?"
    raise ValueError(f"token {value} at {_place_in(source, starts, offsets_of(spans), at)} {problem}")
