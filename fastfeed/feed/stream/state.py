"""Track, save and check a stream's position. docs/formats.md describes the format."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

from fastfeed.feed.state import check_fits, check_form
from fastfeed.feed.stream.items import Kind
from fastfeed.feed.stream.source import Bookmark

VERSION = 1


@dataclass(frozen=True)
class Mark:
    """Says where a window begins, with all that the cutting needs to go on from there."""

    number: int = 0  # the window's own number
    items: int = 0  # the number of items before it
    checksum: int = 0  # the checksum of all those items
    first_item: int | None = None  # the checksum of the stream's first item
    kind: str | None = None  # the value of the items' `Kind`
    width: int | None = None  # the length of every item of ids so far, or -1 once two have differed
    lead: int | None = None  # in a flat stream: the last target of the window before, which is this one's first input
    bookmark: Bookmark | None = None


@dataclass(frozen=True)
class Identity:
    """Lets a resumed feed find a window again, and check that it is the same."""

    start: Mark
    checksum: int  # covers all items up to the window's end
    tokens: dict[str, Any]  # the fingerprint of its tokens, which reveals a change of tokenizer


class Place(NamedTuple):
    window: Identity
    position: int  # the rows of that window that all ranks together have handed out


@dataclass(slots=True)
class Cursor:
    """A stream's place. Each pass moves a cursor of its own, so two passes at once cannot disturb each other."""

    epoch: int = 0
    place: Place | None = None  # None before the epoch's first batch
    ended: bool = False  # whether the epoch is known to have no batch left
    started: bool = False  # whether a pass has begun here. If so, the next pass starts the next epoch
    requested: bool = False  # whether `set_epoch` chose this epoch. If so, it is served even if nothing is left

    def following(self) -> "Cursor":
        """Return the cursor of the next pass."""
        return Cursor(self.epoch + 1) if self.started or (self.ended and not self.requested) else self

    def for_epoch(self, epoch: int) -> "Cursor":
        if not self.started and epoch == self.epoch:
            return Cursor(epoch, self.place, self.ended, requested=True)
        return Cursor(epoch, requested=True)


def to_dict(cursor: Cursor, seed: int, settings: dict[str, Any]) -> dict[str, Any]:
    place = cursor.place
    return {
        "version": VERSION,
        "stream": dict(settings),
        "seed": seed,
        "epoch": cursor.epoch,
        "ended": cursor.ended,
        "window": place and asdict(place.window),
        "position": place.position if place else 0,
    }


def from_dict(saved: Mapping[str, Any], settings: dict[str, Any]) -> tuple[Cursor, int]:
    """Check a state, and return its cursor and its seed."""
    if isinstance(saved, Mapping) and "stream" not in saved:
        raise ValueError("the state is not a StreamFeed's; pass what the state_dict() of one returned")
    kinds = {"version": int, "stream": dict, "seed": int, "epoch": int, "ended": bool, "position": int}
    check_form(saved, VERSION, kinds)
    check_fits(saved["stream"], settings)
    return Cursor(saved["epoch"], place_at(saved.get("window"), saved["position"]), saved["ended"]), saved["seed"]


def place_at(window: Any, position: int) -> Place | None:
    """Return the place that a state's `window` and `position` describe."""
    if window is None and not position:
        return None
    try:
        start = Mark(**window["start"])
        Kind(start.kind)
        return Place(Identity(start, window["checksum"], dict(window["tokens"])), position)
    except (KeyError, TypeError, ValueError):
        raise ValueError(f"the state's 'window' is {window!r:.80}; pass what state_dict() returned") from None
