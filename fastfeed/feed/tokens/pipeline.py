"""The pipeline for language-model data: corpus -> samples -> order -> gather."""

import contextlib
import copy
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch

from fastfeed import hints
from fastfeed.backends.devices import CPU
from fastfeed.backends.operands import BatchFormat, Block, Corpus
from fastfeed.feed import residency
from fastfeed.feed.mixing import Mixing
from fastfeed.feed.options import Options
from fastfeed.feed.order import Chosen, Order, Selection
from fastfeed.feed.pipeline import Filled, Pipeline
from fastfeed.feed.residency import Placement
from fastfeed.feed.schedule import Tail
from fastfeed.feed.state import SMALL_FILE, fingerprint_mixture, fingerprint_tokens, with_checksum
from fastfeed.feed.tokens import corpus
from fastfeed.feed.tokens.batch import batch_class
from fastfeed.feed.tokens.gather import GATHER, PACKED, PAIR, UNPACKED
from fastfeed.feed.tokens.hint import BlockHint
from fastfeed.feed.tokens.samples import Boundaries, inputs_per_row, pieces_of, row_length, stacked
from fastfeed.notices import notice
from fastfeed.source.arrays import Raveled
from fastfeed.source.boundaries import apply_overflow
from fastfeed.source.mix import Mixture, Name, common_row_length, naming, stack_tokens
from fastfeed.source.slices import Bits, Mapped, not_equal, offsets_of
from fastfeed.source.tokens import Tokens

MOST_PADDING = 0.5  # pairs with a larger share of padding get a note


@dataclass(frozen=True)
class StoredTokens:
    """Loaded language-model data. A mixture's sources lie end to end, so that one launch gathers from them all."""

    tokens: Corpus | Tokens  # `Tokens` stay on disk
    sources: list[Boundaries]
    overflowed: int  # the number of tokens that `overflow` removed
    fingerprint: dict[str, Any]


class TokenPipeline(Pipeline):
    tail = Tail.FILLED

    def __init__(
        self, stored: StoredTokens, mixing: Mixing | None, placement: Placement, options: Options, seed: int
    ) -> None:
        """The mixture's sizes and seed are set here, since packing decides how many samples a source has."""
        self.stored = stored
        self.placement = placement
        self.fingerprint = stored.fingerprint
        self._options = options
        self._bases = offsets_of([source.size for source in stored.sources])
        outputs = PAIR if options.output == "pair" else PACKED if options.pack else UNPACKED
        parts = [source.cut(seed) for source in stored.sources]
        self._samples = stacked(parts, self._bases, outputs is PACKED) if mixing else parts[0]
        self._placed_samples = self._samples.moved(lambda table: table.to(placement.device))
        self.count = self._samples.count
        self.order = Order(placement, mixing and replace(mixing, sizes=tuple(part.count for part in parts), seed=seed))
        self._format = BatchFormat(outputs, options.pad_id, options.ignore_index)
        self.row_bytes = 8 * self._format.size * self._samples.seq_len
        placement.check(GATHER)

    @property
    def tensors(self) -> list[torch.Tensor]:
        tokens = self.stored.tokens
        return (tokens.tensors if isinstance(tokens, Corpus) else []) + self._placed_samples.tensors

    def fill(self, block: Block) -> Filled:
        selection = Selection(self.order, block, self.placement)
        tokens = self.stored.tokens
        samples, placed = self._samples, self._placed_samples
        if isinstance(tokens, Tokens):
            chosen, tokens, samples = corpus.read_block(tokens, samples, selection.on_host, self._options.vocab_size)
            selection = Selection(self.order, Chosen.of(chosen), self.placement)
            placed = samples
        buffer = self.placement.run(GATHER, selection.samples, tokens, placed, self._format)
        return Filled(block, {None: buffer}, BlockHint(selection, samples, tokens.loss_mask_on_host, self._format))

    def split(self, filled: Filled) -> Iterable[Any]:
        assert filled.hint is not None
        hints.leave(filled.buffers[None], filled.hint)
        # Plain views share one version counter, so editing one batch would break another's backward. These do not.
        steps = filled.block.steps
        views = filled.buffers[None].unsafe_split_with_sizes([filled.block.rows] * (steps * self._format.size))
        input_ids, shift_labels, labels, positions = [
            () if place is None else views[place * steps : (place + 1) * steps] for place in self._format.outputs
        ]
        if not labels:
            return zip(input_ids, shift_labels, strict=True)
        batches = list(map(batch_class(self._format.ignore_index).served, input_ids, labels, shift_labels))
        if positions:
            for batch, position_ids in zip(batches, positions, strict=True):
                batch["position_ids"], batch["use_cache"] = position_ids, False
        return batches

    def reseeded(self, seed: int) -> Self:
        if self._format.outputs is PACKED:
            return type(self)(self.stored, self.order.mixing, self.placement, self._options, seed)
        return super().reseeded(seed)

    def moved(self, placement: Placement, move: Callable[[torch.Tensor], torch.Tensor]) -> Self:
        """Return a copy whose tensors `move` has sent to their place. A stream builds its windows on the host."""
        on_host = self.stored.tokens
        assert isinstance(on_host, Corpus)
        loss_mask = None if on_host.loss_mask is None else move(on_host.loss_mask)
        other = copy.copy(self)
        other.placement = placement
        other.stored = replace(self.stored, tokens=Corpus(move(on_host.tokens), loss_mask, on_host.loss_mask))
        other._placed_samples = self._samples.moved(move)
        return other

    def _numbers(self, source: int, sample: int, in_source: int) -> list[int]:
        boundaries = self.stored.sources[source]
        starts = pieces_of(self._samples, np.array([sample])).starts - self._bases[source]
        return boundaries.numbers_at(np.append(starts, boundaries.starts_in_row(starts[0]))).tolist()

    def warn_of_padding(self) -> None:
        padding = 1 - inputs_per_row(self._samples).mean() / self._samples.seq_len
        if padding > MOST_PADDING and self.count > 1:
            notice(
                f"{padding:.0%} of the rows' tokens are padding; pass pack=True for full rows, "
                "in which documents lie end to end and see each other"
            )

    def summary(self, dropped: np.ndarray, filler: int) -> list[str]:
        seq_len = self._samples.seq_len
        inputs = inputs_per_row(self._samples)
        rows = f"{'packed rows' if self._options.pack else 'rows'} of {seq_len} tokens"
        unused = sum(source.leftover for source in self.stored.sources) + self.stored.overflowed
        if mixing := self.order.mixing:
            tokens = np.add.reduceat(inputs, offsets_of(mixing.sizes)[:-1], dtype=np.int64)
            fill = np.average(tokens / mixing.sizes, weights=mixing.weights) / seq_len
            return [rows, f"fill about {fill:.1%}", f"{unused:,} tokens in no row", f"{len(dropped):,} rows left out"]
        lost = int(inputs[dropped].sum())
        served = int(inputs.sum()) - lost
        cells = (self.count - len(dropped) + filler) * seq_len
        counts = f"{served:,} tokens served", f"{cells - served:,} padded", f"{unused + lost:,} left out"
        return [rows, f"fill {served / cells:.1%}", *counts]


def load_tokens(data: Tokens | Mixture[Tokens], options: Options, seed: int, keeps_tail: bool = False) -> TokenPipeline:
    """`keeps_tail` is for a stream's window, since joined documents would lose some tokens in each one."""
    is_mixed = isinstance(data, Mixture)
    given: dict[Name, Tokens] = data.sources if isinstance(data, Mixture) else {0: data}
    has_documents = not all(source.is_stream for source in given.values())
    if options.pack and not (has_documents or options.joins_documents):
        raise ValueError("pack=True needs documents, and this is one stream; pass the eos_id that ends each one")
    stated = options.seq_len or (common_row_length(given) if is_mixed else None)
    sources: dict[Name, Tokens] = {}
    boundaries = []
    for name, source in given.items():
        with naming(name) if is_mixed else contextlib.nullcontext():
            seq_len = row_length(source, stated)
            rule = None if source.is_stream and has_documents else options.overflow
            sources[name] = apply_overflow(source, seq_len, rule)
            own = Boundaries.of(sources[name], seq_len, options.pack)
            boundaries.append(own.joined(keeps_tail) if options.joins_documents else own)
    overflowed = sum(len(source.ids) for source in given.values()) - sum(each.size for each in boundaries)
    tokens, placement = _place(sources, is_mixed, options)

    if options.joins_documents:  # a state must match the one stream that they make
        sources = {name: replace(source, width=None, offsets=None) for name, source in sources.items()}
    prints = {name: fingerprint_tokens(source, seq_len, options.pack) for name, source in sources.items()}
    fingerprint = _with_checksum(fingerprint_mixture(prints) if is_mixed else prints[0], tokens)
    stored = StoredTokens(tokens, boundaries, overflowed, fingerprint)
    mixing = Mixing(tuple(sources), (), data.weights, seed) if isinstance(data, Mixture) else None
    pipeline = TokenPipeline(stored, mixing, placement, options, seed)
    if options.output == "pair" and not options.pack:
        pipeline.warn_of_padding()
    return pipeline


def _with_checksum(fingerprint: dict[str, Any], tokens: Corpus | Tokens) -> dict[str, Any]:
    """Cover every id and mask bit, unless that would read a large file that is otherwise read only as it is served."""
    if isinstance(tokens, Corpus) and tokens.tokens.is_meta:
        return fingerprint
    if isinstance(tokens, Corpus):
        bits = tokens.loss_mask_on_host
        loss_mask = None if bits is None else Bits(bits.numpy(), len(tokens.tokens))
        return with_checksum(fingerprint, Mapped(_unsigned, Raveled(tokens.tokens)), loss_mask)
    if len(tokens.ids) > SMALL_FILE and not tokens.is_spooled:
        return fingerprint
    return with_checksum(fingerprint, tokens.ids, None if tokens.loss_mask is None else not_equal(tokens.loss_mask, 0))


def _unsigned(ids: np.ndarray) -> np.ndarray:
    return ids.view(f"u{ids.itemsize}")


def _place(sources: dict[Name, Tokens], is_mixed: bool, options: Options) -> tuple[Corpus | Tokens, Placement]:
    vocab_size = options.vocab_size
    whole = stack_tokens(sources) if is_mixed else sources[0]
    staged = residency.stays_on_host(lambda: corpus.estimate_bytes(whole, vocab_size), whole.on_disk, options)
    placement = residency.place(options, staged)
    if not (staged and whole.on_disk):
        return corpus.load(whole, placement.device, vocab_size), placement
    corpus.spot_check(whole, vocab_size)
    if is_mixed:
        whole = stack_tokens({name: _snapshot(name, source, vocab_size) for name, source in sources.items()})
    return whole, placement


def _snapshot(name: Name, source: Tokens, vocab_size: int | None) -> Tokens:
    """Copy a source that is in memory while others stay on disk, so that later edits to it reach no batch."""
    if source.on_disk:
        return source
    with naming(name):
        ids, _ = corpus.load(replace(source, loss_mask=None), CPU, vocab_size).arrays
    return replace(source, ids=ids, loss_mask=None if source.loss_mask is None else source.loss_mask[:] != 0)
