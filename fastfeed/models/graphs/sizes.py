"""Lets one graph serve batches of many shapes, by padding each up to the graph's size.

What is added is *filler*, as opposed to the batch's own padding. Filler columns are masked, or else come after all that
a causal model may look at. Filler rows repeat the first row. Their outputs are cut off, so they add no gradient.
"""

import bisect
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from fastfeed.models import fusion
from fastfeed.models.traits import context_in

ROWS, LENGTH, SOURCE = range(3)  # the axes of a `Size`
IS_REAL = "is_real"  # an input of ones, in which filler shows as zeros. See `Call.is_real`
ALONG = {
    LENGTH: (
        "input_ids",
        "inputs_embeds",
        "attention_mask",
        "token_type_ids",
        "position_ids",
        "per_layer_inputs",
        IS_REAL,
    ),
    SOURCE: ("encoder_hidden_states", "encoder_attention_mask"),
}
KNOWN = {fusion.AUDIO, *ALONG[LENGTH], *ALONG[SOURCE]}

FILLER_SHARE = 0.11  # of the real tokens' FLOPs, in the long run. At most one batch's worth can be saved up
MEMORY = 16  # steps, over which the usual FLOPs of one are averaged
ATTENTION_SPAN = 4  # in a row this many times as long as the model is wide, attention takes half of the FLOPs
SPARE_POSITIONS = 2  # a table of positions may end this far before the context does, as RoBERTa's does

Axes = dict[str, tuple[int, ...]]  # for each tensor of a call, the axes of its leading dimensions that may be padded


class Size(NamedTuple):
    rows: int
    length: int
    source: int  # the length of an encoder's output that a decoder reads, or 0

    @property
    def tokens(self) -> int:
        return self.rows * (self.length + self.source)


def size_of(kwargs: dict[str, Any], name: str) -> Size:
    """`name` is that of the call's main input."""
    inputs = kwargs[name]
    source = getattr(kwargs.get("encoder_hidden_states"), "shape", (0, 0))[1]
    return Size(len(inputs), inputs.shape[-1 if name == fusion.AUDIO else 1], source)


def axes_of(kwargs: dict[str, Any], size: Size) -> Axes:
    """A call with any tensor of unknown meaning cannot be padded at all."""
    shapes = {name: value.shape for name, value in kwargs.items() if isinstance(value, torch.Tensor) and value.ndim}
    if any(name not in KNOWN or shape[0] != size.rows for name, shape in shapes.items()):
        return {}
    axes: Axes = dict.fromkeys(shapes, (ROWS,))
    is_packed = "position_ids" in shapes and "attention_mask" not in shapes
    may_grow = {LENGTH: not is_packed and fusion.AUDIO not in shapes, SOURCE: "encoder_attention_mask" in shapes}
    for axis, names in ALONG.items():
        given = [name for name in names if name in shapes]
        is_aligned = all(shapes[name][1:2] == (size[axis],) for name in given)
        if may_grow[axis] and is_aligned and all(len(shapes[name]) == 2 for name in given if name.endswith("mask")):
            axes |= dict.fromkeys(given, (ROWS, axis))
    return axes


def corner(axes: Sequence[int], size: Size) -> tuple[slice, ...]:
    """Returns the index of a batch of this size in a padded tensor."""
    return tuple(slice(size[axis]) for axis in axes)


def padded(tensor: torch.Tensor, axes: Sequence[int], size: Size) -> torch.Tensor:
    """Returns a copy with filler up to `size`."""
    real = tensor.shape[: len(axes)]
    wanted = tuple(size[axis] for axis in axes)
    if real == wanted:
        return tensor.clone()
    result = tensor.new_zeros((*wanted, *tensor.shape[len(axes) :]))
    result[tuple(map(slice, real))] = tensor
    if len(tensor) < size.rows:  # a row with no real token could give NaN
        result[len(tensor) :] = result[0].detach()
    return result


class Ladder:
    """Chooses the sizes that one kind of call is padded to.

    A model may act otherwise from some length on, as with a sliding window or Phi-3's rotary embeddings. Its config
    names that length. So filler never takes a row past any number in the config, which are called *fences*.
    """

    def __init__(self, config: Any) -> None:
        self._fences = sorted(set(_numbers_in(config.to_dict())))
        self._context = context_in(config)
        self._span = ATTENTION_SPAN * (getattr(config, "hidden_size", None) or math.inf)
        self._longest = 0
        self._usual_work = 0.0
        self._credit = math.inf  # the `_work` that can still be spent on filler

    def reaches(self, size: Size, larger: Size) -> bool:
        """True if a call of `size` may be padded to `larger`."""
        lengths = zip(size[LENGTH:], larger[LENGTH:], strict=True)
        return size.rows <= larger.rows and all(own <= other <= self._fence(own, other) for own, other in lengths)

    def affords(self, size: Size, larger: Size) -> bool:
        """True if padding to `larger` keeps the run's filler within its share, or adds at most a usual step's."""
        filler = self._work(larger) - self._work(size)
        return filler <= FILLER_SHARE * self._usual_work or self._credit_after(size, larger) >= 0

    def spend(self, size: Size, larger: Size) -> None:
        self._longest = max(self._longest, size.length)
        self._usual_work += (self._work(size) - self._usual_work) / MEMORY
        self._credit = self._credit_after(size, larger)

    def rung(self, size: Size, recent: Sequence[Size]) -> Size:
        """Returns the size of a new graph. It is rounded up only along the axes where `size` is not the usual one."""
        usual = [2 * [each[axis] for each in recent].count(own) > len(recent) for axis, own in enumerate(size)]
        rows, length, source = (own if keeps else _rounded_up(own) for own, keeps in zip(size, usual, strict=True))
        if self._context and size.length <= self._context:  # a GPU does not survive an index past a table's end
            length = min(length, max(self._context - SPARE_POSITIONS, self._longest, size.length))
        return Size(rows, self._fence(size.length, length), self._fence(size.source, source))

    def _fence(self, length: int, most: int) -> int:
        """Returns the first fence from `length` on, or `most` if that comes earlier."""
        at = bisect.bisect_left(self._fences, length)
        return min([most, *self._fences[at : at + 1]])

    def _credit_after(self, size: Size, larger: Size) -> float:
        saved = min(self._credit, max(self._work(larger), self._usual_work))
        return saved + (1 + FILLER_SHARE) * self._work(size) - self._work(larger)

    def _work(self, size: Size) -> float:
        """Returns a measure of a step's FLOPs."""
        return size.tokens * (1 + size.length / self._span)


def _rounded_up(count: int) -> int:
    """Adds at most an eighth, and from 128 on at most a sixteenth. From 64 on, it gives a multiple of 8."""
    step = 1 << max(count.bit_length() - (4 if count < 128 else 5), 0)
    return -(-count // step) * step


def _numbers_in(setting: Any) -> Iterator[int]:
    if type(setting) is int:
        yield setting
    elif isinstance(setting, dict | list | tuple):
        for each in setting.values() if isinstance(setting, dict) else setting:
            yield from _numbers_in(each)
