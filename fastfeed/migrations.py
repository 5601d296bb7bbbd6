"""Open what earlier releases stored. No other module knows an older format.

Each function takes a stored value of any version, and returns today's. docs/formats.md describes those.
Data is always read in today's way. If a release misread it, its state or run goes on with the correct reading.
"""

from collections.abc import Collection, Mapping
from typing import Any

from fastfeed.notices import notice

FEED_STATE = 4
TRAINER_RECORD = 3
RUN_SETTINGS = 7
RUN_CHECKPOINT = 4

Fingerprint = dict[str, Any]

# What has been corrected for data with each trait of `Reading.traits`.
CORRECTIONS = {
    "chats": "chats now have checked loss masks",
    "padding": "padding is now stripped from the rows",
    "packed rows": "rows that were packed elsewhere are now split into their documents",
    "text in parts": "a prompt and its completion, and the parts of a long text, are now tokenized as one text",
    "special tokens": "a beginning- or end-of-text token that the text already has is no longer added again",
    "bare quotes": "quotation marks in a tab-separated file that does not quote are now text",
    "linked files": "a file that a folder reaches twice, through a link, is now read once",
}
MOVE_FEW_TOKENS = {"text in parts", "special tokens"}  # so a large change in size has another cause
# The traits that were misread under each of the `rules` that runs recorded: c21d359's, and 67afed9's.
MISREAD_UNDER = {1: frozenset(CORRECTIONS), 2: frozenset({"chats"})}


def feed_state(saved: Mapping[str, Any], data: Fingerprint, samples: int, traits: Collection[str]) -> dict[str, Any]:
    """Upgrade a state for a feed whose data has this fingerprint and these traits, and `samples` in an epoch."""
    state = {name: value for name, value in saved.items() if name != "chat_rules"} | {"version": FEED_STATE}
    before = saved["data"]
    # Versions 1 and 2 do not say which release wrote them, so the evidence of a correction must be stronger.
    if saved["version"] >= 3 or not explains(traits, before, data) or _differs(before, data, "pack"):
        return state
    if set(traits) <= MOVE_FEW_TOKENS and (_differs(before, data, "documents") or not _differs(before, data, "tokens")):
        return state
    tell_of_correction(traits)
    return on_corrected_data(state, data, samples)


def explains(misread: Collection[str], before: Fingerprint, now: Fingerprint) -> bool:
    """Whether correcting the reading of these traits can have turned the data `before` into the data `now`."""
    if not misread or before.keys() != now.keys() or not _differs(before, now, ("sample", "tokens")):
        return False
    if set(misread) <= MOVE_FEW_TOKENS:
        change = abs(_total(before, "tokens") - _total(now, "tokens"))
        return change <= 2 * _total(now, "documents") + _total(now, "tokens") / 100
    return True


def tell_of_correction(misread: Collection[str]) -> None:
    changes = "; ".join(CORRECTIONS[trait] for trait in sorted(misread))
    notice(
        f"training began with a release that misread this data: {changes}. It goes on with the correct reading, from "
        "the same share of the epoch, so this one epoch may repeat or miss rows"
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
    """Whether one of the facts has changed, in any source of a mixture."""
    return any(before[name] != now[name] for name in now if name.startswith(facts))


def _total(data: Fingerprint, fact: str) -> int:
    """Sum a fact over the sources of a mixture."""
    return sum(value for name, value in data.items() if name.startswith(fact))


def trainer_record(saved: Mapping[str, Any], traits: Collection[str]) -> dict[str, Any]:
    """Upgrade the record in a Trainer checkpoint. It holds no fingerprint, so a correction can only be suspected."""
    if saved["version"] == 1 and "chats" in traits and "mixture" not in saved:  # a mixture's state does hold one
        notice(
            f"training began with a release that misread some data: {CORRECTIONS['chats']}. It goes on with those, "
            "from the same step"
        )
    return {name: value for name, value in saved.items() if name != "chat_rules"} | {"version": TRAINER_RECORD}


# The settings that each version of run.json added, with the values that a run from before it has.
ADDED_SETTINGS: dict[int, dict[str, Any]] = {
    2: {"rules": 1, "most_held_out": None},
    3: {"validation": [], "lora": None, "me": None, "plain": True, "began": None, "holds_out_end": True},
    4: {
        "graphs": False,
        "four_bit": False,
        "checkpointing": None,
        "tensorboard": False,
        "trained_tokens": [],
        "first_precision": None,
    },
    5: {"system": None, "fields": [], "overflow": None, "reasoning": None},
    6: {"bf16_weights": False},
    7: {"held_out_count": None},
}
CPU_HELD_OUT_TOKENS = 1 << 11  # the `most_held_out` of every run that began on a CPU
LARGE_BATCH = 2 * 16 * 512  # tokens: before version 4, chats in larger batches were checkpointed unasked


def run_settings(version: int, saved: Mapping[str, Any]) -> tuple[dict[str, Any], frozenset[str]]:
    """Upgrade the settings in run.json. Also returns the traits of data that the run's release misread."""
    settings = dict(saved)
    if version == RUN_SETTINGS:
        return settings, frozenset()
    for later in range(version + 1, RUN_SETTINGS + 1):
        settings = ADDED_SETTINGS[later] | settings
    misread = MISREAD_UNDER.get(settings.pop("rules"), frozenset())
    settings.pop("fp16_base", None)
    settings["splits_fitting_chats"] = not misread
    if version < 6 and settings["graphs"] is False:  # that was the default, and no choice
        settings["graphs"] = None
    if settings["checkpointing"] is None:
        is_large = settings["batch_size"] * settings["seq_len"] > LARGE_BATCH
        settings["checkpointing"] = is_large and not settings["plain"]
    if not settings["first_precision"] and settings["most_held_out"] == CPU_HELD_OUT_TOKENS:
        settings["first_precision"] = "torch.float32"
    return settings, misread


def run_checkpoint(saved: Mapping[str, Any]) -> dict[str, Any]:
    """Upgrade checkpoint.pt. Version 1 has no checksum of the data."""
    return {"data_checksum": None, **saved} if saved["version"] == 1 else dict(saved)
