"""Reads the data of `train`, `eval`, `show` and `prepare`, in the same way for all of them."""

import datetime
import functools
import re
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from fastfeed import FastFeed, arguments, source
from fastfeed.chat.builder import chats, read_text
from fastfeed.chat.conversation import ChatStats
from fastfeed.chat.kinds import Kind, kind_of
from fastfeed.cli.settings import Settings, require
from fastfeed.constants import MAX_SEQ_LEN, OVERFLOWS
from fastfeed.notices import notice, tentatively
from fastfeed.source import boundaries
from fastfeed.source.files import paths, prepared
from fastfeed.source.files.prepared import Prompting
from fastfeed.source.options import Reading, ReadOptions
from fastfeed.source.read import language_only
from fastfeed.source.tokens import Numbering, Tokens

LONGEST_CHAT_ROW = 4096  # tokens, unless --seq-len says more
WORTH_PACKING = 0.02  # the share of padding at which packing makes up for losing attention's causal fast path
HUB_DATASET = re.compile(r"(?P<dataset>(?P<owner>\w[\w.-]*)/\w[\w.-]*)(?::(?P<config>[^:]+))?")
HELD_OUT_SPLITS = ("validation", "valid", "dev", "test")  # of a hub dataset, in order of preference


class Data(NamedTuple):
    tokens: Tokens
    chats: ChatStats | None  # None unless the data was read as conversations
    prompting: Prompting | None  # how the conversations were prompted, prepared ones too
    traits: frozenset[str]  # `Reading.traits`, by which migrations/ knows data that was misread


def _default_batch_shape(device: torch.device) -> tuple[int, int]:
    """Returns the default number of rows in a batch, and their length."""
    return (16, 512) if device.type == "cuda" else (4, 128)


def read(
    settings: Settings,
    tokenizer: Any,
    context: int | None,
    held_out: bool = False,
    splits: tuple[str, ...] = ("train",),
) -> Data:
    """Tokenizes the training data or, with `held_out`, the data that --validation names.

    Of a hub dataset, the training data is the first of `splits` that it has.
    """
    names = settings.validation if held_out else settings.data
    if settings.overflow not in (None, *OVERFLOWS):
        raise ValueError(f"--overflow {settings.overflow} is unknown; pass one of {', '.join(OVERFLOWS)}")
    if settings.fields and (settings.column or settings.plain or not names):
        clash = "--column" if settings.column else "--plain" if names else "the default data"
        raise ValueError(f"--field is for conversations, and {clash} is for plain text; give only one of them")
    options = ReadOptions(
        pad_id=settings.pad_id,
        eos_id=tokenizer.eos_token_id,
        tokenizer=tokenizer,
        token_dtype=arguments.token_dtype(settings.token_dtype),
        column=settings.column,
        pack=settings.pack,
        seq_len=settings.seq_len or None,
        overflow=settings.overflow,
        text_reader=functools.partial(read_text, system=settings.system),
        context=min(context or LONGEST_CHAT_ROW, LONGEST_CHAT_ROW),
        today=datetime.date.fromisoformat(settings.began) if settings.began else None,
        suggests_chats=not settings.plain,
    )
    splits = HELD_OUT_SPLITS if held_out else splits
    given: Any = [path for name in names for path in _files_of(name, splits)] or _python_manual()
    kind = kind_of(given, options) if names and not settings.column else None
    if settings.fields or _is_read_as_chats(kind, settings, tokenizer):
        # Held-out data may be of another kind than the training data, so it gets only the options that suit it.
        me = None if held_out and kind is not Kind.EXPORT else settings.me
        fields = None if held_out and kind is Kind.EXPORT else settings.columns_by_role
        given = chats(given, tokenizer, me=me, system=settings.system, fields=fields)
    elif settings.me is not None and not held_out:
        raise ValueError(
            "--me is for WhatsApp and Telegram exports, and the data is not read as one; if it is one, its dates "
            "are in an unknown form, so set the phone's language to English and export it again"
        )
    reading = Reading()
    tokens = language_only(source.read(given, options, reading))
    if reading.chats:
        prompting: Prompting | None = Prompting(settings.system, reading.chats.has_reasoning, tokenizer.chat_template)
    else:
        prompting = None if tokens.loss_mask is None else _prepared_prompting(given)  # prepared chats have a mask

    place = ", ".join(names) or "the default data"
    if settings.pad_id is not None and "pad_id" not in reading.used_options:
        notice(f"--pad-id has no effect on {place}: it is for rows of ids with no attention_mask")
    if settings.system not in (None, prompting and prompting.system):
        notice(f"--system has no effect on {place}, which is not read as conversations")
    if settings.plain and reading.chats and not held_out:
        notice("--plain has no effect, since these records can only be read as conversations; leave it out")
    return Data(tokens, reading.chats, prompting, frozenset(reading.traits))


def hub_dataset(name: str) -> re.Match[str] | None:
    """Parses `owner/name` or `owner/name:config`. Returns None for a path, even a mistyped one."""
    match = HUB_DATASET.fullmatch(Path(name).as_posix())
    is_file_name = name.lower().endswith(paths.TOKENS + paths.TEXT + paths.COMPRESSED + (".zip",))
    return match if match and not is_file_name and not Path(match["owner"]).exists() else None


def _files_of(name: str, splits: tuple[str, ...]) -> list[Path]:
    """Returns a path as it is. For a hub dataset, downloads it and returns the Arrow files of one of `splits`."""
    if not (hub := hub_dataset(name)):
        return [Path(name)]
    missing = f"{name} does not exist here"
    require("datasets", "datasets", f"{missing}; check the path. Reading it from the hub")
    import datasets

    try:
        found = datasets.load_dataset(hub["dataset"], hub["config"])
    except Exception as error:  # the hub's client and each file format raise their own
        reason = " ".join(str(error).split())[:300]
        raise FileNotFoundError(
            f"{missing}, and does not load from the hub ({reason}); check the path, or give a dataset as "
            "OWNER/NAME or OWNER/NAME:CONFIG"
        ) from error
    if (split := next((split for split in splits if split in found), None)) is None:
        raise ValueError(
            f"the dataset {name} has no split {splits[0]!r}, only {list(found)}; "
            "save one of those with datasets' save_to_disk, and pass that folder"
        )
    return [Path(file["filename"]) for file in found[split].cache_files]


def _python_manual() -> str:
    """Returns the default data: the prose of Python's own help, without its tables, grammar and repeats."""
    from pydoc_data.topics import topics

    paragraphs = (" ".join(paragraph.split()) for topic in topics.values() for paragraph in topic.split("\n\n"))
    prose = (text for text in paragraphs if len(text) > 80 and sum(map(str.isalpha, text)) > 0.75 * len(text))
    return "\n".join(dict.fromkeys(prose))


def _is_read_as_chats(kind: Kind | None, settings: Settings, tokenizer: Any) -> bool:
    """Prompts stay plain text for a base model to complete, unless it has a chat template or gets a system prompt."""
    if kind is Kind.CHATS or settings.plain:
        return kind is Kind.CHATS
    if settings.system is not None:
        return kind is not None
    return kind in (Kind.EXPORT, Kind.TURNS) or (kind is Kind.PROMPTS and bool(tokenizer.chat_template))


def files_under(given: list[Any]) -> list[Path]:
    """Lists the data files in these paths. It does not name the skipped ones, since `read` does."""
    with tentatively(silent=True):
        return list(paths.shards(given, ReadOptions(), Reading()))


def _prepared_prompting(given: list[Path]) -> Prompting | None:
    """Returns what all the files of prepared chats agree on."""
    if not (found := list(filter(None, map(prepared.prompting_of, files_under(given))))):
        return None
    if found.count(found[0]) < len(found):
        notice("the files were prepared with different --system, reasoning or templates; only what they share is kept")
    shared: list[Any] = [each[0] if each.count(each[0]) == len(each) else None for each in zip(*found, strict=True)]
    return Prompting(*shared)


def fit_to_rows(data: Data, settings: Settings, device: torch.device, context: int | None) -> tuple[Data, Settings]:
    """Chooses the row length, unless the settings have one, and applies --overflow to the documents that exceed it."""
    tokens = data.tokens
    usual = min(tokens.row_length(), LONGEST_CHAT_ROW) if data.prompting else _default_batch_shape(device)[1]
    seq_len = settings.seq_len or tokens.width or min(usual, context or MAX_SEQ_LEN)
    if settings.overflow:
        data = data._replace(tokens=_apply_overflow(tokens, settings.overflow, seq_len))
    return data, replace(settings, seq_len=seq_len)


def fit_to_batches(data: Data, settings: Settings, device: torch.device, context: int | None) -> tuple[Data, Settings]:
    """Fits the data to rows that the model can take, and chooses the batch size, unless the settings have one."""
    data, settings = fit_to_rows(data, settings, device, context)
    if context and settings.seq_len > context:
        cure = f"pass --seq-len {context} or less"
        raise ValueError(f"rows of {settings.seq_len} tokens are longer than the model's context; {cure}")
    rows, seq_len = _default_batch_shape(device)
    if data.prompting:  # longer rows make a smaller batch, so that a step takes about the usual memory
        rows = min(max(rows * seq_len // settings.seq_len, 1), rows)
    return data, replace(settings, batch_size=settings.batch_size or rows)


def _apply_overflow(tokens: Tokens, rule: str, seq_len: int) -> Tokens:
    """Drops or truncates the documents that are longer than a row. Splitting them is left to the feed."""
    if tokens.is_stream and rule != "split":
        raise ValueError(f"--overflow {rule} is for documents, and the data is one stream of tokens; leave it out")
    lengths = np.diff(tokens.boundaries())
    long = int((lengths > seq_len).sum())
    count = f"{long:,} of {len(lengths):,} documents are longer than a row's {seq_len:,} tokens"
    if long and (rule == "error" or (rule == "drop" and long == len(lengths))):
        raise ValueError(f"{count}; pass --seq-len {lengths.max()}, or another --overflow")
    if not long and rule != "error":
        notice(f"--overflow {rule} has no effect, since no document is longer than a row's {seq_len:,} tokens")
    if not long or rule == "split":
        return tokens
    kept = boundaries.apply_overflow(tokens, seq_len, rule)
    notice(f"{count}, so --overflow {rule} leaves out {len(tokens.ids) - len(kept.ids):,} tokens")
    edges = kept.boundaries()  # a dropped document is still there, with no token
    numbers = (kept.numbering or Numbering.plain(len(lengths))).numbers[np.diff(edges) > 0]
    return replace(kept, offsets=np.unique(edges), numbering=Numbering(numbers, np.unique(numbers)))


def warn_of_parted_answers(tokens: Tokens, settings: Settings) -> None:
    if settings.overflow is None:
        boundaries.warn_of_parted_answers(
            tokens, settings.seq_len, "Pass --seq-len {}, if the model's context allows it"
        )


def should_pack(tokens: Tokens, settings: Settings) -> bool:
    edges = tokens.boundaries()
    padding = (-np.diff(edges) % settings.seq_len).sum()
    return bool(settings.pack and len(edges) > 2 and padding > WORTH_PACKING * len(tokens.ids))


def feed_of(tokens: Tokens, settings: Settings, **options: Any) -> FastFeed:
    return FastFeed(tokens, settings.batch_size, seq_len=settings.seq_len, overflow="split", **options)
