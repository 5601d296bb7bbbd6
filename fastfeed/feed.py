"""FastFeed: composes the stages, and owns the position."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from fastfeed import backends, corpus, samples, source
from fastfeed.arguments import check_dataloader_arguments, integer, one_of, optional_integer
from fastfeed.gather.tokens import TokenGather
from fastfeed.order import UNSHUFFLED, hash_key
from fastfeed.prefetch import prefetcher
from fastfeed.schedule import Schedule
from fastfeed.state import State, describe_tokens


@dataclass(slots=True)
class _Place:
    """Each pass moves a place of its own, so two passes at once cannot disturb each other."""

    epoch: int = 0
    position: int = 0
    taken: bool = False  # by a pass; the next pass starts the epoch after
    named: bool = False  # by set_epoch; the next pass serves this epoch, even if nothing of it is left


class FastFeed:
    """A DataLoader replacement that keeps the data on the device, and builds batches there."""

    def __init__(
        self,
        tokens: Any,
        batch_size: int,
        *,
        seq_len: int | None = None,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
        output: str = "dict",
        device: torch.device | str | int | None = None,
        vocab_size: int | None = None,
        backend: str = "auto",
        **dataloader_arguments: Any,
    ) -> None:
        check_dataloader_arguments(dataloader_arguments)
        self.batch_size = integer("batch_size", batch_size, 1)
        self.device = backends.choose_device(device)
        self._seed, self._shuffle = integer("seed", seed), bool(shuffle)
        self._place = _Place()
        seq_len = optional_integer("seq_len", seq_len, 1, samples.MAX_SEQ_LEN)
        vocab_size = optional_integer("vocab_size", vocab_size, 1)
        output, backend = one_of("output", output, "dict", "pair"), backends.feed_backend(backend, self.device)
        data = source.read(tokens)
        with torch.inference_mode(False):
            cut = samples.cut(data, seq_len, self.device)
            gather = TokenGather(corpus.load(data, self.device, vocab_size), cut, 0, output, backend)
        self._data = describe_tokens(data, cut.seq_len, False)
        self._prefetch = prefetcher(gather, self.device)
        self._schedule = Schedule(cut.count, self.batch_size, bool(drop_last))
        if len(self) == 0:
            raise ValueError(f"{cut.count} samples make no batch of {batch_size}; lower batch_size or unset drop_last")

    @property
    def nbytes(self) -> int:
        """The memory that the data takes."""
        return sum(tensor.nbytes for tensor in self._prefetch.gather.tensors)

    def __len__(self) -> int:
        """The steps in a whole epoch."""
        return self._schedule.steps()

    def __iter__(self) -> Iterator[Any]:
        """One epoch, or what is left of a restored one. Nothing changes until a batch is drawn."""
        schedule, place = self._schedule, self._place
        if place.taken or not (place.named or schedule.steps(place.position)):
            place = self._place = _Place(place.epoch + 1)
        place.taken = True
        key = hash_key(self._seed, place.epoch) if self._shuffle else UNSHUFFLED
        blocks = schedule.blocks(key, place.position, self._prefetch.steps_a_block(self.batch_size))
        stride, count = schedule.stride, schedule.samples
        for batch in self._prefetch.batches(blocks):
            place.position = min(place.position + stride, count)
            yield batch

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass serve `epoch`: from its start, or from the position that was just restored in it."""
        epoch = integer("epoch", epoch, 0)
        if self._place.taken or self._place.epoch != epoch:
            self._place = _Place(epoch)
        self._place.named = True

    def state_dict(self) -> dict[str, Any]:
        """The place after the last batch handed out: small, JSON-serialisable and versioned."""
        return State(self._seed, self._shuffle, self._place.epoch, self._place.position, self._data).to_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass go on from `state`, with its seed. The batch size may differ; the data may not."""
        saved = State.from_dict(state)
        saved.check_fits(self._data, self._shuffle)
        integer("the state's position", saved.position, 0, self._schedule.samples)
        self._seed, self._place = saved.seed, _Place(saved.epoch, saved.position)
