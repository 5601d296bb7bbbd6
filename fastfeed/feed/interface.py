"""The values that a feed exchanges with fastfeed's integrations. None of this is public API."""

from typing import NamedTuple


class NextPass(NamedTuple):
    """A stream knows neither its steps nor its samples, and gives 0 for both."""

    steps: int  # that are left of its epoch
    samples: int  # that a whole epoch serves, over all ranks
    samples_a_step: int  # over all ranks
    rank: int
    world_size: int


class Sampling(NamedTuple):
    """Which samples make each batch. A framework has settings of its own for these."""

    batch_size: int
    seed: int
    shuffle: bool
    drop_last: bool


class Contents(NamedTuple):
    """What the batches hold."""

    causal: bool  # language-model batches, and not columns
    packed: bool
    by_length: bool
    mask_probability: float | None  # of `masked`
    pad_id: int
    ignore_index: int
    collated: bool = False  # made by a `collate_fn`
    left_out: frozenset[str] = frozenset()  # the table's other inputs, such as images, which causal batches lack
    traits: frozenset[str] = frozenset()  # of `Reading`
