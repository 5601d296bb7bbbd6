"""Open the feeds and fused models that earlier releases pickled."""

import functools
import importlib
import pkgutil
import sys
import weakref
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np
import torch

from fastfeed.notices import notice

FEED_RECORD = 2  # the record in a pickled FastFeed or StreamFeed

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
        return saved  # version 2 only adds what a sampler and the DataLoader path need
    old = dict(saved)
    pipeline = old.pop("_pipeline")
    mixing = getattr(pipeline, "mixing", None)
    data = {
        "staged": pipeline.placement.staged,
        "mixing": mixing and (mixing.names, mixing.sizes, mixing.given, [phase.args for phase in mixing.history]),
    }
    is_table = hasattr(pipeline, "_outputs")
    data |= {"table": _old_table(pipeline)} if is_table else {"tokens": _old_tokens(pipeline, open_values)}
    if not is_table and pipeline._data.loss_mask is not None and "_left_out" not in old:  # b392015 added that
        notice(
            "this feed was pickled by a release whose masks were wrong for some chats, and it holds no text to read "
            "again. If its data is chats, build a new feed from them, and load this one's state_dict() into it"
        )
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
        "OneOpGELU": "fastfeed.migrations.pickles:_OneOpGELU",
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
