"""The commands' data: read it with a progress bar, make its feeds, or save it prepared."""

import datetime
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from transformers import PreTrainedModel

from fastfeed import FastFeed, arguments, pretrained, source
from fastfeed.chat.builder import chats, read_text
from fastfeed.chat.conversation import ChatStats
from fastfeed.chat.kinds import kind_of
from fastfeed.chat.records import Kind
from fastfeed.cli import hub
from fastfeed.cli.terminal import printable
from fastfeed.cli.train.model import keeps_documents_apart, vocab_size_of
from fastfeed.cli.train.settings import Settings
from fastfeed.constants import MAX_SEQ_LEN, OVERFLOWS
from fastfeed.notices import notice, tentatively
from fastfeed.source.documents import overflow
from fastfeed.source.files import paths
from fastfeed.source.files.formats import prepared
from fastfeed.source.files.formats.prepared import Prompting
from fastfeed.source.options import Reading, ReadOptions
from fastfeed.source.read import language_only
from fastfeed.source.values.flat import Numbering, Tokens, chunks
from fastfeed.source.values.ids import check_ids

LONGEST_CHAT_ROW = 4096  # tokens, unless --seq-len says more
WIDEST_TOKEN = 5  # bytes on the device: an id and its loss mask
NEGLIGIBLE = 16 << 20  # bytes of data, which the host's batches in flight would take as well
WORTH_PACKING = 0.02  # the share of padding at which packing makes up for losing attention's causal fast path


class Data(NamedTuple):
    tokens: Tokens
    chats: ChatStats | None  # if it was read as conversations
    prompting: Prompting | None = None  # of those, or of prepared ones
    traits: frozenset[str] = frozenset()  # of `Reading`


def read(settings: Settings, tokenizer: Any, names: list[str], seq_len: int | None, context: int | None) -> Data:
    """Without a `seq_len`, conversations choose one of their own, up to `context`."""
    if settings.overflow not in (None, *OVERFLOWS):
        raise ValueError(f"--overflow {settings.overflow} is unknown; pass one of {', '.join(OVERFLOWS)}")
    options = ReadOptions(
        pad_id=settings.pad_id,
        eos_id=tokenizer.eos_token_id,
        tokenizer=tokenizer,
        token_dtype=arguments.token_dtype(settings.token_dtype),
        column=settings.column,
        pack=settings.pack,
        text_reader=read_text,
        context=min(context or LONGEST_CHAT_ROW, LONGEST_CHAT_ROW),
        today=datetime.date.fromisoformat(settings.began) if settings.began else None,
        suggests_chats=not settings.plain,
    )
    is_training = names is settings.data  # an option need not have an effect on --validation
    data: Any = hub.files_of(names, hub.TRAINING if is_training else hub.HELD_OUT) or _manual()
    kind = kind_of(data, options) if names and not settings.column else None
    if settings.fields and (settings.column or settings.plain or not names):
        clash = "--column" if settings.column else "--plain" if names else "the default data"
        raise ValueError(f"--field is for conversations, and {clash} is for plain text; give only one of them")
    if settings.fields or _is_read_as_chats(kind, settings, tokenizer):
        me = settings.me if kind is Kind.EXPORT or is_training else None
        fields = settings.columns_by_role if kind is not Kind.EXPORT or is_training else None
        data = chats(data, tokenizer, me=me, system=settings.system, fields=fields)
        options = replace(options, seq_len=seq_len, overflow=settings.overflow)
    elif settings.me is not None and is_training:
        raise ValueError(
            "--me is for WhatsApp and Telegram exports, and the data is not read as one; if it is one, its dates "
            "are in an unknown form, so set the phone's language to English and export it again"
        )
    reading = Reading()
    tokens = language_only(source.read(data, options, reading))
    if settings.pad_id is not None and "pad_id" not in reading.used_options:
        notice(f"--pad-id has no effect on {', '.join(names) or 'text'}: it is for rows of ids with no attention_mask")
    if reading.chats:
        return Data(
            tokens, reading.chats, Prompting(settings.system, reading.chats.has_reasoning), frozenset(reading.traits)
        )
    prompting = _prompting_of(data) if tokens.loss_mask is not None else None  # prepared chats have a mask
    if settings.system not in (None, prompting and prompting.system):
        notice(
            f"--system has no effect on {', '.join(names) or 'the default data'}, which is not read as conversations"
        )
    return Data(tokens, None, prompting, frozenset(reading.traits))


def _prompting_of(given: list[Path]) -> Prompting | None:
    with tentatively(silent=True):  # reading has named the skipped files
        found = set(filter(None, map(prepared.prompting_of, paths.shards(given, ReadOptions(), Reading()))))
    if len(found) > 1:
        notice("the files were prepared with different --system or reasoning, so `fastfeed chat` will use none of them")
    return found.pop() if len(found) == 1 else None


def warn_of_unused_plain(settings: Settings, data: Data) -> None:
    """Not a part of `read`, since `prepare` sets `plain` unasked."""
    if settings.plain and data.chats:
        notice("--plain has no effect, since these records can only be read as conversations; leave it out")


def _is_read_as_chats(kind: Kind | None, settings: Settings, tokenizer: Any) -> bool:
    """Prompts are for a base model to complete, unless the model has a chat template, or is given a system prompt."""
    if kind is Kind.CHATS or settings.plain:
        return kind is Kind.CHATS
    if settings.system is not None:
        return kind is not None
    return kind in (Kind.EXPORT, Kind.TURNS) or (kind is Kind.PROMPTS and bool(tokenizer.chat_template))


def with_overflow(data: Data, rule: str | None, seq_len: int) -> Data:
    """What --overflow leaves of the documents. Those that are still longer than a row are split by the feed."""
    if rule is None:
        return data
    tokens = data.tokens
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
        return data
    kept = overflow.apply(tokens, seq_len, rule)
    notice(f"{count}, so --overflow {rule} leaves out {len(tokens.ids) - len(kept.ids):,} tokens")
    edges = kept.boundaries()  # a dropped document is still there, with no token
    numbers = (kept.numbering or Numbering.plain(len(lengths))).numbers[np.diff(edges) > 0]
    numbering = Numbering(numbers, np.unique(numbers))
    return data._replace(tokens=replace(kept, offsets=np.unique(edges), numbering=numbering))


def warn_of_parted_answers(tokens: Tokens, settings: Settings, seq_len: int) -> None:
    if settings.overflow is None:
        overflow.warn_of_parted_answers(tokens, seq_len, "Pass --seq-len {}, if the model's context allows it")


def row_length(data: Data, device: torch.device, context: int | None) -> int:
    """Where the user names none."""
    if data.chats:
        return data.tokens.row_length()
    return data.tokens.width or min(default_batch_shape(device)[1], context or MAX_SEQ_LEN)


def default_batch_shape(device: torch.device) -> tuple[int, int]:
    """The rows of a batch, and their length."""
    return (16, 512) if device.type == "cuda" else (4, 128)


def _manual() -> str:
    from pydoc_data.topics import topics

    paragraphs = (" ".join(paragraph.split()) for topic in topics.values() for paragraph in topic.split("\n\n"))
    prose = (text for text in paragraphs if len(text) > 80 and sum(map(str.isalpha, text)) > 0.75 * len(text))
    return "\n".join(dict.fromkeys(prose))  # no tables or grammar, and nothing twice


def is_worth_packing(tokens: Tokens, seq_len: int) -> bool:
    edges = tokens.boundaries()
    return bool(len(edges) > 2 and (-np.diff(edges) % seq_len).sum() > WORTH_PACKING * len(tokens.ids))


def feeds(
    whole: Tokens, parts: tuple[Tokens, Tokens], settings: Settings, model: PreTrainedModel, room: int
) -> tuple[FastFeed, FastFeed]:
    """For training and for validation. The data goes onto a GPU only if it fits the bytes of `room`."""
    pack = settings.pack and is_worth_packing(whole, settings.seq_len)
    if pack and not keeps_documents_apart(model):
        notice(f"{settings.model} would mix packed documents, so each gets a row of its own; --no-pack says so too")
        pack = False
    warn_of_parted_answers(whole, settings, settings.seq_len)
    options: dict[str, Any] = {
        "seq_len": settings.seq_len,
        "device": model.device,
        "vocab_size": vocab_size_of(model),
        "overflow": "split",
    }
    if model.device.type == "cuda" and WIDEST_TOKEN * len(whole.ids) > max(room, NEGLIGIBLE):
        options["residency"] = "host"
    return (
        FastFeed(parts[0], settings.batch_size, seed=settings.seed, pack=pack, **options),
        FastFeed(parts[1], settings.batch_size, shuffle=False, pack=pack, **options),
    )


def prepare_file(settings: Settings, out: Path, overwrite: bool) -> None:
    if out.is_dir():
        raise IsADirectoryError(f"--out {out} is a folder; name a file")
    if out.exists() and not overwrite:
        raise FileExistsError(f"{out} exists; pass --overwrite or another --out")
    with warnings.catch_warnings(action="ignore"):  # reading names the skipped files
        inputs = paths.shards([name for name in settings.data if not hub.is_name(name)], ReadOptions(), Reading())
    if out.exists() and any(map(out.samefile, inputs)):
        raise ValueError(f"--out {out} is one of the inputs; name another file")
    pretrained.hush()
    tokenizer = pretrained.tokenizer(settings.model)
    found = read(settings, tokenizer, settings.data, None, int(tokenizer.model_max_length))
    if settings.overflow and not found.chats:
        notice(
            "--overflow has no effect, since only conversations are fitted to rows here; pass it to `fastfeed train`"
        )
    tokens = (with_overflow(found, settings.overflow, found.tokens.row_length()) if found.chats else found).tokens
    largest = max(check_ids(ids, start, tokens, len(tokenizer)) for start, ids in chunks(tokens.ids))
    out.parent.mkdir(parents=True, exist_ok=True)
    prepared.write(out, tokens, largest, found.prompting)
    print(f"wrote {len(tokens.ids):,} tokens in {len(tokens.boundaries()) - 1:,} documents to {printable(str(out))}")
