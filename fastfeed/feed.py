"""FastFeed: composes the stages, and owns the position."""

import copy
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from fastfeed import arguments, backends, ranks, samples, source, stages
from fastfeed.arguments import integer, one_of, optional_integer
from fastfeed.notices import notice
from fastfeed.order import UNSHUFFLED, hash_key, samples_on_host
from fastfeed.prefetch import prefetcher
from fastfeed.schedule import Schedule, Tail
from fastfeed.state import State


@dataclass(slots=True)
class _Place:
    """Each pass moves a place of its own, so two passes at once cannot disturb each other."""

    epoch: int = 0
    position: int = 0
    taken: bool = False  # by a pass; the next pass starts the epoch after
    named: bool = False  # by set_epoch; the next pass serves this epoch, even if nothing of it is left


class FastFeed:
    """A DataLoader replacement that keeps the data on the device, and builds batches there.

    `tokens` is rows of ids, one stream of them, a list of documents, a table, a dataset, or paths to any of these. A
    language-model batch is a dict for `model(**batch)`: `input_ids`, unshifted `labels`, and `shift_labels`. An epoch
    serves each sample once, in an order that depends only on `seed` and the epoch, and a batch is never overwritten.

    `pad_id`, `eos_id` and `tokenizer` find documents, which are padded to `seq_len` or, with `pack`, share rows.
    `rank` and `world_size` default to torch.distributed's. docs/api.md lists every argument.
    """

    batch_sampler = None  # Lightning reads it from any loader that has a `sampler`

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
        pad_id: int | None = None,
        eos_id: int | None = None,
        pack: bool = False,
        tokenizer: Any = None,
        token_dtype: Any = None,
        rank: int | None = None,
        world_size: int | None = None,
        residency: str = "auto",
        backend: str = "auto",
        **dataloader_arguments: Any,
    ) -> None:
        arguments.check_dataloader_arguments(dataloader_arguments)
        self.batch_size = integer("batch_size", batch_size, 1)
        self.device = backends.choose_device(device)
        self._seed, self._shuffle = integer("seed", seed), bool(shuffle)
        self._ranks = ranks.Ranks(optional_integer("rank", rank, 0), optional_integer("world_size", world_size, 1))
        self._ranks.resolve()
        self._place = _Place()
        self._agreed: tuple[int, int] | None = None  # the last start of a pass that all ranks confirmed
        if pack and output == "pair":
            raise ValueError("pack=True needs output='dict': a pair has no position_ids to keep documents apart")
        recipe = source.Recipe(
            pad_id=optional_integer("pad_id", pad_id, -(2**63), 2**63 - 1),
            eos_id=optional_integer("eos_id", eos_id, 0, 2**32 - 1),
            tokenizer=arguments.tokenizer(tokenizer),
            token_dtype=arguments.token_dtype(token_dtype),
        )
        options = stages.Options(
            device=self.device,
            backend=backends.feed_backend(backend, self.device),
            residency=one_of("residency", residency, "auto", "device", "host"),
            output=one_of("output", output, "dict", "pair"),
            seq_len=optional_integer("seq_len", seq_len, 1, samples.MAX_SEQ_LEN),
            pack=bool(pack),
            vocab_size=optional_integer("vocab_size", vocab_size, 1),
            pads=recipe.pads,
        )
        with torch.inference_mode(False):
            self._stages = stages.build(source.read(tokens, recipe), options, self._seed)
        self._tail = Tail.DROPPED if drop_last else self._stages.tail
        self._prefetch = prefetcher(self._stages.gather, self.device, self._stages.on_host)
        len(self)  # refuses data that makes no step

    @property
    def nbytes(self) -> int:
        """The memory that the data takes."""
        return sum(tensor.nbytes for tensor in self._prefetch.gather.tensors)

    @property
    def sampler(self) -> "FastFeed":
        """The feed itself, for Lightning and other code that calls `loader.sampler.set_epoch`."""
        return self

    def __len__(self) -> int:
        """The steps in a whole epoch."""
        return self._schedule.steps()

    def __iter__(self) -> Iterator[Any]:
        """One epoch, or what is left of a restored one. Nothing changes until a batch is drawn."""
        schedule = self._schedule
        place = self._next_place()
        if schedule.world_size > 1 and self._agreed != (place.epoch, place.position):
            self._agree(schedule, place)
        if schedule.tail is Tail.UNEVEN and (lost := schedule.left_out(place.position)):
            notice(
                f"each epoch leaves out its last {lost} sample(s), too few to give all {schedule.world_size} ranks one"
            )
        self._place, place.taken = place, True
        salt = hash_key("salt", self._seed, place.epoch)
        blocks = schedule.blocks(
            self._key(place.epoch), salt, place.position, self._prefetch.steps_a_block(self.batch_size)
        )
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
        return State(
            self._seed, self._shuffle, self._place.epoch, self._place.position, self._stages.description
        ).to_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass go on from `state`, with its seed. The batch size may differ; the data may not."""
        saved = State.from_dict(state)
        saved.check_fits(self._stages.description, self._shuffle)
        built = self._stages if saved.seed == self._seed else self._stages.reseeded(saved.seed)
        integer("the state's position", saved.position, 0, built.count)
        if built is not self._stages:
            self._stages, self._prefetch = built, prefetcher(built.gather, self.device, built.on_host)
        self._seed, self._place, self._agreed = saved.seed, _Place(saved.epoch, saved.position), None

    def __repr__(self) -> str:
        """Accounts for every token of the next epoch."""
        schedule = self._schedule
        dropped = samples_on_host(schedule.dropped(self._key(self._next_place().epoch)))
        where = f"on {self.device}" + " from the host" * self._stages.on_host
        shared = f" on {schedule.world_size} ranks" if schedule.world_size > 1 else ""
        steps = f"{len(self):,} steps of {self.batch_size}{shared}"
        facts = [where, f"{self.nbytes:,} bytes", f"{schedule.samples:,} samples", steps]
        return f"FastFeed({', '.join(facts + self._stages.summary(dropped, schedule.filler()))})"

    def _agree(self, schedule: Schedule, start: _Place) -> None:
        facts = {"data": self._stages.description, "seed": self._seed, "shuffle": self._shuffle}
        facts |= {"batch_size": self.batch_size, "drop_last": self._tail is Tail.DROPPED}
        facts |= {"the epoch and position": [start.epoch, start.position]}
        facts |= {"where the last pass ended": self._place.position if self._place.taken else None}
        ranks.agree(schedule.rank, schedule.world_size, facts)
        self._agreed = start.epoch, start.position

    def _for_evaluation(self) -> "FastFeed":
        """The same data in its own order, with a place of its own, and the tail that accelerate expects."""
        other = copy.copy(self)
        other._shuffle, other._place, other._agreed = False, _Place(), None
        if self._tail is not Tail.DROPPED and self._ranks.resolve()[1] > 1:
            other._tail = Tail.PADDED
        return other

    @property
    def _schedule(self) -> Schedule:
        schedule = Schedule(self._stages.count, self.batch_size, *self._ranks.resolve(), self._tail)
        if schedule.steps() == 0:
            raise ValueError(
                f"{schedule.samples} samples make no batch of {self.batch_size} on {schedule.world_size} rank(s); "
                "lower batch_size, unset drop_last or add data"
            )
        return schedule

    def _next_place(self) -> _Place:
        place = self._place
        if place.taken or not (place.named or self._schedule.steps(place.position)):
            return _Place(place.epoch + 1)
        return place

    def _key(self, epoch: int) -> int:
        return hash_key(self._seed, epoch) if self._shuffle else UNSHUFFLED
