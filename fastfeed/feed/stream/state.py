"""Track, save and check a stream's position. docs/formats.md describes the format."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

from fastfeed.feed.state import check_fits, check_form
from fastfeed.feed.stream.items import Kind
from fastfeed.feed.stream.source import Bookmark, Past
from fastfeed.migrations import states


@dataclass(frozen=True, kw_only=True)
class Mark:
    """Says where a window begins, with all that the cutting needs to go on from there."""

    number: int = 0  # the window's own number
    items: int = 0  # the number of items before it
    checksum: int = 0  # the checksum of all those items
    first_item: int | None = None  # the checksum of the stream's first item
    kind: Kind
    width: int | None = None  # the length of every item of ids so far, or -1 once two have differed
    lead: int | None = None  # in a flat stream: the last target of the window before, which is this one's first input
    bookmark: Bookmark | None = None
    past: Past | None = None  # None in an epoch that began under version 1, whose items keep their unread fields


@dataclass(frozen=True)
class Identity:
    """Lets a resumed feed find a window again, and check that it is the same."""

    start: Mark
    checksum: int  # covers all items up to the window's end
    tokens: dict[str, Any]  # the fingerprint of its tokens, which reveals a change of tokenizer
    decided: list[str] | None = None  # `ReadOptions.decided` for this window. Version 1 does not have it


class Place(NamedTuple):
    window: Identity
    position: int  # the rows of that window that all ranks together have handed out


@dataclass(slots=True)
class Cursor:
    """A stream's place. Each pass moves a cursor of its own, so two passes at once cannot disturb each other."""

    epoch: int = 0
    place: Place | None = None  # None before the epoch's first batch
    ended: bool = False  # whether the epoch is known to have no batch left
    started: bool = False  # whether a pass has begun here
    requested: bool = False  # whether this very epoch is wanted. If so, it is served even if nothing is left
    was_left: bool = False  # whether the place is where a loop left the last pass

    def following(self) -> "Cursor":
        """Return the cursor of the next pass. A new epoch would serve the source's first items again."""
        if self.ended and (self.started or not self.requested):
            return Cursor(self.epoch + 1)
        return Cursor(self.epoch, self.place, was_left=True) if self.started else self

    def restarted(self) -> "Cursor":
        return Cursor()

    def for_epoch(self, epoch: int) -> "Cursor":
        if not self.started and epoch == self.epoch:
            return Cursor(epoch, self.place, self.ended, requested=True)
        return Cursor(epoch, requested=True)


def to_dict(cursor: Cursor, seed: int, settings: dict[str, Any]) -> dict[str, Any]:
    place = cursor.place
    return {
        "version": states.STREAM_STATE,
        "stream": dict(settings),
        "seed": seed,
        "epoch": cursor.epoch,
        "ended": cursor.ended,
        # torch.distributed.checkpoint loads only the keys that a new feed's state has, so this is one string.
        "window": place and json.dumps(asdict(place.window)),
        "position": place.position if place else 0,
    }


def from_dict(saved: Mapping[str, Any], settings: dict[str, Any]) -> tuple[Cursor, int]:
    """Check a state, and return its cursor and its seed."""
    if isinstance(saved, Mapping) and "stream" not in saved:
        raise ValueError("the state is not a StreamFeed's; pass what the state_dict() of one returned")
    kinds = {"version": int, "stream": dict, "seed": int, "epoch": int, "ended": bool, "position": int}
    check_form(saved, states.STREAM_STATE, kinds)
    check_fits(saved["stream"], settings)
    return Cursor(saved["epoch"], place_at(saved.get("window"), saved["position"]), saved["ended"]), saved["seed"]


def place_at(window: Any, position: int) -> Place | None:
    """Return the place that a state's `window` and `position` describe."""
    if window is None and not position:
        return None
    try:
        window = states.stream_window(window)
        past = window["start"].get("past")
        start = Mark(**window["start"] | {"past": past and Past(*past), "kind": Kind(window["start"]["kind"])})
        return Place(Identity(start, window["checksum"], dict(window["tokens"]), window.get("decided")), position)
    except (AttributeError, KeyError, TypeError, ValueError):
        raise ValueError(f"the state's 'window' is {window!r:.80}; pass what state_dict() returned") from None
