"""Open what earlier releases stored. No other module knows an older format.

Each function takes a stored value of any version, and returns today's. docs/formats.md describes those.
Data is always read in today's way. If a release misread it, its state or run goes on with the correct reading.
"""

import functools
import importlib
import pkgutil
import sys
import weakref
from collections.abc import Callable, Collection, Mapping
from types import ModuleType
from typing import Any

import numpy as np
import torch

from fastfeed.notices import notice

FEED_STATE = 4
FEED_RECORD = 1  # the record in a pickled FastFeed or StreamFeed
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
CHATS_CHANGE_BY = {"tokens": 4, "seq_len": 1.25}  # at most these factors. The default seq_len is the longest chat's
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
    if "chats" in misread:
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


# Feeds that 67afed9 and b392015 pickled name internal classes and functions. These are their modules, and their names.
OLD_MODULES = """
    backends backends.choice backends.operands feed.collating feed.columns feed.columns.collated feed.columns.gather
    feed.columns.outputs feed.columns.pipeline feed.columns.recycling feed.columns.store feed.cursor feed.loading
    feed.mixing feed.options feed.order feed.prefetch feed.ranks feed.residency feed.schedule feed.stream.source
    feed.stream.state feed.tokens feed.tokens.disk feed.tokens.gather feed.tokens.pipeline feed.tokens.samples
    source.arrays source.collated.layout source.collated.structure source.compose.stacking source.documents.language
    source.files.formats.prepared source.files.formats.stored source.flat source.formats.prepared source.formats.stored
    source.language source.lists source.memory.arrays source.memory.lists source.options source.picked source.revisions
    source.stacking source.stamps source.values.flat source.values.picked source.values.stamps
"""
OLD_NAMES = """
    Backend BatchFormat Blend ChatSource CollatedGather ColumnGather ColumnPipeline Constant Container Corpus Cursor
    DiskGather Documents Encoding Field Given GroupedByLength Identity Joined Layout Leaf Lengths Mark Masker Mixed
    Mixing Numbering Options Output Outputs Phase Picked Place Placement Ranks Raveled ReadOptions Recycler Revision
    Samples Selected Shuffled Slot Source Stamp Stored Stretches Tail TokenGather TokenPipeline Tokens Uploader
    WindowStarts _Bits _Listed _Shards _all_of _applied _as_loss_mask _from_document _from_stream _is_target _ones
    _place _shifted _slice_of place_in
"""

_old_pickles: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()  # the feeds that are being loaded


class _Inert:
    """Stands for any old class or function. It keeps the arguments and attributes that the pickle gives it."""

    __slots__ = ("__dict__", "args")
    args: tuple[Any, ...]
    place = None  # pickles hold this method of `Tokens`

    def __new__(cls, *args: Any) -> "_Inert":
        inert = super().__new__(cls)
        inert.args = args
        return inert


class _OldModule(ModuleType):
    """While an old feed loads, this gives pickle an `_Inert` class for each old name, whatever it is today."""

    def __getattribute__(self, name: str) -> Any:
        is_old = _old_pickles and name in OLD_NAMES.split()
        if is_old and not sys._getframe(1).f_globals.get("__name__", "").startswith("fastfeed."):
            return type(name, (_Inert,), {})
        return super().__getattribute__(name)


def begin_old_pickle(feed: object) -> None:
    """Make the old names loadable. An old pickle calls a feed's `__new__` with no arguments before it names them."""
    for name in (f"fastfeed.{path}" for path in OLD_MODULES.split()):
        try:
            importlib.import_module(name).__class__ = _OldModule
        except ModuleNotFoundError:
            sys.modules[name] = _OldModule(name)
    _old_pickles[id(feed)] = feed


def end_old_pickle(feed: object) -> None:
    _old_pickles.pop(id(feed), None)


def feed_record(feed: object, saved: dict[str, Any], open_values: Callable[[Any], Any]) -> dict[str, Any]:
    """Upgrade what a pickle holds for a FastFeed. `open_values` opens today's description of values on disk."""
    if _is_current(feed, saved):
        return saved
    old = dict(saved)
    pipeline = old.pop("_pipeline")
    mixing = getattr(pipeline, "mixing", None)
    data = {
        "staged": pipeline.placement.staged,
        "mixing": mixing and (mixing.names, mixing.sizes, mixing.given, [phase.args for phase in mixing.history]),
    }
    is_table = hasattr(pipeline, "_outputs")
    data |= {"table": _old_table(pipeline)} if is_table else {"tokens": _old_tokens(pipeline, open_values)}
    cursor = old.pop("_cursor")
    return {
        "data": data,
        "cursor": (cursor.epoch, cursor.position, cursor.started, cursor.requested, cursor.skipped_from, cursor.idles),
        "history": (old.pop("_restored"), old.pop("_agreed")),
        "reading": (old.pop("_left_out", frozenset()), frozenset()),
    } | _old_settings(old)


def stream_record(feed: object, saved: dict[str, Any]) -> dict[str, Any]:
    """Upgrade what a pickle holds for a StreamFeed."""
    if _is_current(feed, saved):
        return saved
    old = dict(saved)
    placement, device = old.pop("_uploader").args  # the old `_options` were those for the host
    residency = "host" if placement.staged else "device"
    vars(old["_options"]).update(device=device, backend=placement.backend, residency=residency)
    read = old.pop("_read_options")
    cursor = old.pop("_cursor")
    window, position = cursor.place.args if cursor.place else (None, 0)
    window = window and vars(window) | {"start": vars(window.start)}
    return {
        "source": (old.pop("_source")._given, old.pop("_window")),
        "reading": (read.pad_id, read.eos_id, read.tokenizer, read.token_dtype),
        "cursor": (cursor.epoch, window, position, cursor.ended, cursor.started, cursor.requested),
    } | _old_settings(old)


def _is_current(feed: object, saved: dict[str, Any]) -> bool:
    end_old_pickle(feed)
    if "_options" not in saved and saved["version"] > FEED_RECORD:
        raise ValueError(f"the pickled feed has version {saved['version']}, which is unknown; upgrade fastfeed")
    return "_options" not in saved


def _old_settings(old: dict[str, Any]) -> dict[str, Any]:
    """Take what both feeds have out of `old`. What is then left, a user or a subclass added."""
    options = old.pop("_options")
    ranks = old.pop("_ranks")
    drop_last = old.pop("_tail").args == ("dropped",)
    unused = ("device", "_chats", "_given", "_revisions", "_noticed", "_tokenizer")
    return {
        "sampling": (old.pop("batch_size"), old.pop("_seed"), old.pop("_shuffle"), drop_last),
        "ranks": (ranks.rank, ranks.world_size),
        "is_for_evaluation": old.pop("_is_for_evaluation"),
        "options": vars(options) | {"backend": options.backend.args[0]},
        "attributes": {name: value for name, value in old.items() if name not in unused},
    }


def _old_tokens(pipeline: Any, open_values: Callable[[Any], Any]) -> dict[str, Any]:
    data = pipeline._data
    record = {"overflowed": pipeline._overflowed, "fingerprint": pipeline.fingerprint}
    record["sources"] = [
        {name: getattr(each, f"_{name}") for name in ("size", "pack", "is_stream", "offsets")}
        | {"seq_len": each.seq_len, "stretches": each._stretches and each._stretches.args}
        | {"numbers": each._numbering and each._numbering.args[0]}
        for each in pipeline._layouts
    ]
    if hasattr(data, "tokens"):
        return record | {"tokens": {"corpus": (data.tokens, data.loss_mask, data.loss_mask_on_host)}}
    loss_mask = None if data.loss_mask is None else _old_values(data.loss_mask, open_values)
    return record | {"tokens": {"on_disk": (_old_values(data.ids, open_values), data.width, data.offsets, loss_mask)}}


def _old_values(old: Any, open_values: Callable[[Any], Any]) -> tuple[Any, ...]:
    """Describe an old object that read values on demand. A mask that was computed from columns is computed now."""
    convert = functools.partial(_old_values, open_values=open_values)
    read: Any = getattr(old, "_read", None)  # most often a partial, whose function says what the object is
    match getattr(read, "func", read or type(old)).__name__:
        case "Stored":
            return "file", old.path, old._dtype, old._count, old._offset, old.stamp._status
        case "_Bits":
            return "bits", convert(old._packed), old._count
        case "Selected":
            return "selected", convert(old._part), old._starts, old._offsets
        case "_slice_of":
            return "joined", list(map(convert, read.args[0]))
        case "_ones":
            return "ones", int(old._offsets[-1])
        case "_applied":
            function, parts = read.args
            columns = [open_values(convert(part))[:] for part in parts]
            if getattr(function, "func", function).__name__ == "_is_target":
                return "array", ~np.isin(columns[0], (-100, *function.args))
            return "array", np.logical_and.reduce(columns, dtype=bool)
        case "Picked":
            arrays, starts, offsets = old.args
            at = np.arange(offsets[-1]) + np.repeat(starts - offsets[:-1], np.diff(offsets))
            return "array", np.concatenate(arrays)[at]
        case "_from_document" | "_Listed":
            return "array", np.concatenate([row for row in (read.args[0] if read else old._rows) if len(row)])
        case "_from_stream":
            return "array", np.asarray(read.args[0])
    array = getattr(old, "_array", old)
    return "array", (array.numpy(force=True) if torch.is_tensor(array) else array).reshape(-1)


def _old_table(pipeline: Any) -> dict[str, Any]:
    layout = getattr(pipeline.gather, "_layout", None)
    gather = pipeline.gather._columns if layout else pipeline.gather
    leaves = {name: vars(leaf) for name, leaf in layout.leaves.items()} if layout else {}
    outputs = pipeline._outputs
    grouped = (name for name, output in outputs.items() if output.lengths and output.lengths is pipeline._grouped_by)
    return {
        "outputs": {name: (vars(each.field), vars(each.encoding), each.shape) for name, each in outputs.items()},
        "numbers": [numbering and numbering.args[0] for numbering in pipeline._numberings],
        "positional": gather._positional,
        "sorted_by": next(grouped, None),
        "starts": gather._starts and (gather._starts.ends, gather._starts.shifts, gather._starts.stride),
        "masker": gather._masker and vars(gather._masker),
        "targets_per_row": gather._targets_a_row,
        "layout": layout and (_old_batch(layout.structure, list(leaves)), leaves),
    } | {name: getattr(pipeline, name) for name in ("count", "fingerprint", "by_length", "mask_probability")}


def _old_batch(part: Any, names: list[str]) -> Any:
    """Build an example of a collator's batch from its old structure."""
    if not hasattr(part, "members"):
        return part.value if hasattr(part, "value") else torch.tensor(names.index(part.name), device="cpu")
    members = {key: _old_batch(member, names) for key, member in part.members.items()}
    if not issubclass(part.kind, list | tuple):
        return part.kind(members)
    return part.kind(*members.values()) if hasattr(part.kind, "_fields") else part.kind(members.values())


# Names that only older pickles of fused models hold, and what each stands for today. Hooks that no longer exist
# load as the one that does: a fused model removes that from all its modules as it loads, and adds it anew.
FUSED_MODEL_NAMES = {
    "fastfeed.integrations.fusion": {
        "_new_fused": "fastfeed.models.subclass:new_fused",
        "OneOpGELU": "fastfeed.migrations:_OneOpGELU",
    },
    "fastfeed.integrations.attention": {"drop_marker": "fastfeed.models.subclass:before_embedding"},
    "fastfeed.models.hooks": dict.fromkeys(
        ("before_backbone", "before_embedding"), "fastfeed.models.subclass:before_embedding"
    ),
    "fastfeed.models.attention.masks": {"no_padding_warning": "fastfeed.models.subclass:no_padding_warning"},
}


class _OneOpGELU(torch.nn.Module):
    """Turns back into the activation that c21d359 replaced with it. The model then fuses that anew."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__class__ = state.pop("stock")
        del state["approximate"]
        self.__setstate__(state)


class _Aliases(ModuleType):
    """Imports a name only when a pickle asks for it, since that imports transformers."""

    def __getattr__(self, name: str) -> Any:
        if name not in FUSED_MODEL_NAMES[self.__name__]:
            raise AttributeError(name)
        return pkgutil.resolve_name(FUSED_MODEL_NAMES[self.__name__][name])


sys.modules.update({name: _Aliases(name) for name in FUSED_MODEL_NAMES})
