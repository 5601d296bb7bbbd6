"""The commands' data: read it with a progress bar, split it for validation, or save it prepared."""

import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from fastfeed import FastFeed, arguments, pretrained, source
from fastfeed.cli.model import keeps_documents_apart, vocab_size_of
from fastfeed.cli.settings import Settings
from fastfeed.cli.terminal import printable
from fastfeed.notices import notice
from fastfeed.source import overflow
from fastfeed.source.flat import Tokens, chunks
from fastfeed.source.formats import prepared
from fastfeed.source.ids import check_ids

HELD_OUT_SHARE = 0.05
WORTH_PACKING = 0.02  # the share of padding at which packing makes up for losing attention's causal fast path


def read(settings: Settings, tokenizer: Any) -> Tokens:
    options = source.ReadOptions(
        pad_id=settings.pad_id,
        eos_id=tokenizer.eos_token_id,
        tokenizer=tokenizer,
        token_dtype=arguments.token_dtype(settings.token_dtype),
        column=settings.column,
        pack=settings.pack,
        rules=settings.rules,
    )
    return source.language_only(source.read([Path(path) for path in settings.data] or _manual(), options))


def _manual() -> str:
    from pydoc_data.topics import topics

    paragraphs = (" ".join(paragraph.split()) for topic in topics.values() for paragraph in topic.split("\n\n"))
    prose = (text for text in paragraphs if len(text) > 80 and sum(map(str.isalpha, text)) > 0.75 * len(text))
    return "\n".join(dict.fromkeys(prose))  # no tables or grammar, and nothing twice


def feeds(tokens: Tokens, settings: Settings, most_held_out: int, model: Any) -> tuple[FastFeed, FastFeed]:
    """Hold out the end, so that no validation text lies between training rows."""
    size = len(tokens.ids)
    seq_len = settings.seq_len
    edges = tokens.boundaries()
    if tokens.width == size:  # a single row has to be cut
        tokens = replace(tokens, width=None, offsets=edges)
    if size < 2 * (seq_len + 1) and len(edges) < 3:
        raise ValueError(f"the data has {size} tokens, too few to train and validate at --seq-len {seq_len}; lower it")
    held = min(max(min(int(size * HELD_OUT_SHARE), most_held_out), seq_len + 1), size // 2)
    boundary = int(edges[edges.searchsorted(size - held, "right") - 1])
    cut = boundary if tokens.width or 0 < boundary >= size - 2 * held else size - held
    padding = (-np.diff(edges) % seq_len).sum()
    pack = settings.pack and len(edges) > 2 and padding > WORTH_PACKING * size
    if pack and not keeps_documents_apart(model):
        notice(f"{settings.model} would mix packed documents, so each gets a row of its own; --no-pack says so too")
        pack = False
    options: dict[str, Any] = {
        "seq_len": seq_len,
        "device": model.device,
        "vocab_size": vocab_size_of(model),
        "pack": bool(pack),
    }
    overflow.warn_of_parted_answers(tokens, seq_len, "Pass --seq-len {}, if the model's context allows it")
    options["overflow"] = "split"
    return (
        FastFeed(tokens.between(0, cut), settings.batch_size, seed=settings.seed, **options),
        FastFeed(tokens.between(cut, size), settings.batch_size, shuffle=False, **options),
    )


def prepare_file(settings: Settings, out: Path, overwrite: bool) -> None:
    if out.is_dir():
        raise IsADirectoryError(f"--out {out} is a folder; name a file")
    if out.exists() and not overwrite:
        raise FileExistsError(f"{out} exists; pass --overwrite or another --out")
    with warnings.catch_warnings(action="ignore"):  # reading names the skipped files
        inputs = source.paths.shards(settings.data, source.ReadOptions())
    if out.exists() and any(map(out.samefile, inputs)):
        raise ValueError(f"--out {out} is one of the inputs; name another file")
    pretrained.hush()
    tokenizer = pretrained.tokenizer(settings.model)
    tokens = read(settings, tokenizer)
    largest = max(check_ids(ids, start, tokens, len(tokenizer)) for start, ids in chunks(tokens.ids))
    out.parent.mkdir(parents=True, exist_ok=True)
    prepared.write(out, tokens, largest)
    print(f"wrote {len(tokens.ids):,} tokens in {len(tokens.boundaries()) - 1:,} documents to {printable(str(out))}")
