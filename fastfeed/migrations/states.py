"""Upgrade a feed's state, a stream's, and Trainer's record.

Data is always read in today's way. If a release misread it, its state or run goes on with the correct reading.
"""

import json
from collections.abc import Collection, Mapping
from typing import Any

from fastfeed.notices import notice
from fastfeed.upstream import datasets

FEED_STATE = 5
STREAM_STATE = 2
TRAINER_RECORD = 4

Fingerprint = dict[str, Any]

# What has been corrected for data with each trait of `Reading.traits`.
EARLY_CORRECTIONS = {  # b392015 had these
    "chats": "chats now have checked loss masks",
    "padding": "padding is now stripped from the rows",
    "packed rows": "rows that were packed elsewhere are now split into their documents",
    "text in parts": "a prompt and its completion, and the parts of a long text, are now tokenized as one text",
    "special tokens": "a beginning- or end-of-text token that the text already has is no longer added again",
    "bare quotes": "quotation marks in a tab-separated file that does not quote are now text",
    "linked files": "a file that a folder reaches twice, through a link, is now read once",
}
LATE_CORRECTIONS = {
    "JSON columns": "what Arrow stores as JSON is now parsed",
    "filled nulls": "the nulls that Arrow fills into a stream's tool calls are now dropped",
    "mixed records": "records of text among records of another kind are now learnt",
    "bad examples": "records that are labelled false are now left out",
    "others' words": "what `me` forwarded, quoted or pasted is now left out",
    "repeated chats": "a conversation that two exports hold is now read once",
    "held-out files": "a file named `eval` or `holdout` beside `train` is now left out",
    "end marks": "an end token with which the data ends its answers is no longer learnt letter by letter",
    "false stops": "an end of turn that does not stop generation is no longer learnt",
    "as written": "numbers in JSON, Telegram's links and U+FDD0 are now learnt as they were written",
    "rearranged series": "DataFrames are now matched by their columns' names, and sorted and cut by their index",
    "no-break spaces": "WhatsApp's messages with no-break spaces are now read",
}
CORRECTIONS = EARLY_CORRECTIONS | LATE_CORRECTIONS
MOVE_FEW_TOKENS = {"text in parts", "special tokens"}  # so a large change in size has another cause
CHATS_CHANGE_BY = {"tokens": 4, "seq_len": 1.25}  # at most these factors. The default seq_len is the longest chat's


def feed_state(saved: Mapping[str, Any], data: Fingerprint, samples: int, traits: Collection[str]) -> dict[str, Any]:
    """Upgrade a state for a feed whose data has this fingerprint and these traits, and `samples` in an epoch."""
    state = {name: value for name, value in saved.items() if name != "chat_rules"} | {"version": FEED_STATE}
    before = saved["data"]
    # A feed that a release pickled gives a state of today's version, but its tokens' `sample` has no checksum.
    is_unpickled = saved["version"] >= 5 and any(
        "-" not in before.get(name.replace("tokens", "sample", 1), "-") for name in before if name.startswith("tokens")
    )
    version = 1 if is_unpickled else saved["version"]
    misread = set(traits) & (CORRECTIONS if version < 3 else LATE_CORRECTIONS).keys()
    # A state has no checksum of the files, so the evidence of a correction must be stronger than for a run.
    if version >= 5 or not explains(misread, before, data) or _differs(before, data, "pack"):
        return state
    if misread <= MOVE_FEW_TOKENS and (_differs(before, data, "documents") or not _differs(before, data, "tokens")):
        return state
    tell_of_correction(misread)
    return on_corrected_data(state, data, samples)


def explains(misread: Collection[str], before: Fingerprint, now: Fingerprint) -> bool:
    """Whether correcting the reading of these traits can have turned the data `before` into the data `now`."""
    if not misread or before.keys() != now.keys() or not _differs(before, now, ("sample", "tokens")):
        return False
    if set(misread) <= MOVE_FEW_TOKENS:
        change = abs(_total(before, "tokens") - _total(now, "tokens"))
        return change <= 2 * _total(now, "documents") + _total(now, "tokens") / 100
    if "chats" in misread and LATE_CORRECTIONS.keys().isdisjoint(misread):
        return all(_is_within(before, now, fact, factor) for fact, factor in CHATS_CHANGE_BY.items())
    return True


def _is_within(before: Fingerprint, now: Fingerprint, fact: str, factor: float) -> bool:
    smaller, larger = sorted((_total(before, fact), _total(now, fact)))
    return larger <= factor * smaller


def tell_of_correction(misread: Collection[str]) -> None:
    changes = "; ".join(CORRECTIONS[trait] for trait in sorted(misread))
    notice(
        f"the data differs from what training began with. Unless you changed it, that release misread it: {changes}. "
        "It goes on with the correct reading, from the same share of the epoch, so this epoch may repeat or miss rows"
    )


def on_corrected_data(state: Mapping[str, Any], data: Fingerprint, samples: int) -> dict[str, Any]:
    """Move a feed's state to the same share of the epoch in `data`, whose epoch has `samples`."""
    growth = _rough_samples(data) / _rough_samples(state["data"])
    position = min(round(state["position"] * growth), samples)
    moved = {**state, "version": FEED_STATE, "data": data, "position": position}
    if "weights" in state:  # each set follows the position at which it began, counted over all epochs
        reached = state["epoch"] * samples + position
        phases = {min(round(start * growth), reached): weights for start, weights in state["weights"]}
        moved["weights"] = [list(phase) for phase in phases.items()]
    return moved


def _rough_samples(data: Fingerprint) -> float:
    """A state does not hold the length of its epoch, so this estimates it from the data's size."""

    def of_source(suffix: str) -> float:
        if f"rows{suffix}" in data:
            return float(data[f"rows{suffix}"])
        full_rows = data[f"tokens{suffix}"] / data[f"seq_len{suffix}"]
        return float(max(full_rows, 0 if data[f"pack{suffix}"] else data[f"documents{suffix}"]))

    return sum(of_source(name.removeprefix("sample")) for name in data if name.startswith("sample"))


def _differs(before: Fingerprint, now: Fingerprint, facts: str | tuple[str, ...]) -> bool:
    """Whether one of the facts has changed, in any source of a mixture. Older states have only a `sample`'s start."""
    return any(
        str(before[name]).partition("-")[0] != str(now[name]).partition("-")[0]
        for name in now
        if name.startswith(facts)
    )


def _total(data: Fingerprint, fact: str) -> int:
    """Sum a fact over the sources of a mixture."""
    return sum(value for name, value in data.items() if name.startswith(fact))


def stream_window(saved: Any) -> Any:
    """Open the `window` in a stream's state. Version 1 holds it as a dict, with no `past` and no `decided`."""
    return json.loads(saved) if isinstance(saved, str) else saved


def stream_source_epoch(epoch: int, shuffle: bool, source: Any) -> int | None:
    """Return the epoch that a stream of version 1 gave its source, since the saved epoch must end in that order."""
    if not datasets.is_streaming(source):
        return epoch if hasattr(source, "set_epoch") else None
    was_reordered = (shuffle or datasets.has_shuffle_buffer(source)) and not datasets.is_sliced(source)
    return int(source.epoch + epoch * was_reordered)


def stream_cursor(pickled: tuple[Any, ...]) -> tuple[Any, ...]:
    """Upgrade a pickled stream's cursor. Under version 1, a pass that had begun was followed by the next epoch."""
    epoch, window, position, ended, started, requested = pickled
    return epoch, window, position, ended or (started and isinstance(window, dict)), started, requested


def position_in_corrected_window(position: int, before: Fingerprint, now: Fingerprint, rows: int) -> int:
    return on_corrected_data({"position": position, "data": before}, now, rows)["position"] if rows else 0


def trainer_record(saved: Mapping[str, Any], traits: Collection[str]) -> dict[str, Any]:
    """Upgrade the record in a Trainer checkpoint. It holds no fingerprint, so a correction can only be suspected."""
    misread = set(traits) & {*LATE_CORRECTIONS, *["chats"] * (saved["version"] == 1)}
    if misread and saved["version"] < 4 and "mixture" not in saved:  # a mixture's state does hold one
        changes = "; ".join(CORRECTIONS[trait] for trait in sorted(misread))
        notice(
            f"training began with a release that misread some data: {changes}. It goes on with the correct reading, "
            "from the same step"
        )
    return {name: value for name, value in saved.items() if name != "chat_rules"} | {"version": TRAINER_RECORD}
