"""A stream's position, and its saved form. docs/formats.md describes the format."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

from fastfeed.feed.stream.items import Kind
from fastfeed.feed.stream.source import Bookmark

VERSION = 1


@dataclass(frozen=True)
class Mark:
    """Where a window begins, with all that the cutting needs to go on from there."""

    number: int = 0  # of the window
    items: int = 0  # before it
    checksum: int = 0  # of all those items
    first_item: int | None = None  # the checksum of the stream's first item
    kind: str | None = None  # of the items
    width: int | None = None  # of every item of ids so far, or -1 once two have differed
    lead: int | None = None  # in a flat stream: the last target of the window before, which is this one's first input
    bookmark: Bookmark | None = None


@dataclass(frozen=True)
class Identity:
    """By which a window is found again, and known to be the same."""

    start: Mark
    checksum: int  # of all items up to its end
    tokens: dict[str, Any]  # its fingerprint, which shows another tokenizer


class Place(NamedTuple):
    window: Identity
    position: int  # the rows of that window that all ranks together have handed out


@dataclass(slots=True)
class Cursor:
    """Each pass moves a cursor of its own, so two passes at once cannot disturb each other."""

    epoch: int = 0
    place: Place | None = None  # None before the epoch's first batch
    ended: bool = False  # whether the epoch is known to have no batch left
    started: bool = False  # by a pass; the next pass starts the epoch after
    requested: bool = False  # by set_epoch; the next pass serves this epoch, even if nothing of it is left

    def following(self) -> "Cursor":
        """That of the next pass."""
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
    """The cursor and the seed."""
    if not isinstance(saved, Mapping):
        raise TypeError(f"the state is a {type(saved).__name__}; pass the dict that state_dict() returned")
    if "stream" not in saved:
        raise ValueError("the state is not a StreamFeed's; pass what the state_dict() of one returned")
    if saved.get("version") != VERSION:
        raise ValueError(f"the state has version {saved.get('version')!r}, and this is {VERSION}; upgrade fastfeed")
    for name, kind in {"stream": dict, "seed": int, "epoch": int, "ended": bool, "position": int}.items():
        if type(saved.get(name)) is not kind or (name in ("epoch", "position") and saved[name] < 0):
            raise ValueError(f"the state's {name!r} is {saved.get(name)!r}; pass what state_dict() returned")
    then = saved["stream"]
    if changes := [
        f"{name} was {then.get(name)} and is {now}" for name, now in settings.items() if then.get(name) != now
    ]:
        raise ValueError(f"the state was saved for other data ({', '.join(changes)}); build the feed as it was then")
    has_place = saved.get("window") is not None or saved["position"]
    place = Place(_identity(saved.get("window")), saved["position"]) if has_place else None
    return Cursor(saved["epoch"], place, saved["ended"]), saved["seed"]


def _identity(saved: Any) -> Identity:
    try:
        start = Mark(**saved["start"])
        Kind(start.kind)
        return Identity(start, saved["checksum"], dict(saved["tokens"]))
    except (KeyError, TypeError, ValueError):
        raise ValueError(f"the state's 'window' is {saved!r:.80}; pass what state_dict() returned") from None
