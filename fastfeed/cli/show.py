"""`fastfeed show`: what a model would be trained on. It reads no weights."""

import itertools
import sys
from typing import Any

import numpy as np

from fastfeed import FastFeed, pretrained
from fastfeed.backends.devices import choose_device
from fastfeed.cli.terminal import printable, write
from fastfeed.cli.train import data
from fastfeed.cli.train.model import context_by_name
from fastfeed.cli.train.settings import Settings
from fastfeed.source.values.flat import Tokens, chunks

BINS = 8
BAR = 40  # characters for the fullest bin
LONGEST_STRETCH = 1200  # characters; the middle of a longer one is left out
GREEN, USUAL_COLOUR = "\x1b[32m", "\x1b[0m"


def show(settings: Settings, seq_len: int | None, rows: int) -> None:
    pretrained.hush()
    tokenizer = pretrained.tokenizer(settings.model)
    try:
        context = context_by_name(settings.model)
    except OSError:  # a folder with only a tokenizer
        context = int(tokenizer.model_max_length)
    found = data.read(settings, tokenizer, settings.data, seq_len, context)
    data.warn_of_unused_plain(settings, found)
    seq_len = seq_len or data.row_length(found, choose_device(None), context)
    found = data.with_overflow(found, settings.overflow, seq_len)
    tokens = found.tokens
    data.warn_of_parted_answers(tokens, settings, seq_len)
    edges = tokens.boundaries()

    lines = ["What stands in [[double brackets]] is learnt."]
    for number in dict.fromkeys(np.linspace(0, len(edges) - 2, rows).astype(int).tolist()):
        start = int(edges[number])
        stop = min(int(edges[number + 1]), start + seq_len)
        lines += ["", f"--- document {number + 1:,} of {len(edges) - 1:,} ---", _marked(tokens, start, stop, tokenizer)]
    lines += ["", "Tokens in a document:", *_histogram(np.diff(edges)), "", *_totals(found, settings, seq_len)]
    write("\n".join(lines) + "\n")


def _marked(tokens: Tokens, start: int, stop: int, tokenizer: Any) -> str:
    ids = tokens.ids[start:stop].tolist()
    learnt = [True] * len(ids) if tokens.loss_mask is None else (tokens.loss_mask[start:stop] != 0).tolist()
    opening, closing = (f"{GREEN}[[", f"]]{USUAL_COLOUR}") if sys.stdout.isatty() else ("[[", "]]")
    stretches = []
    at = 0
    shown = 0
    for is_learnt, flags in itertools.groupby(learnt):
        at += len(list(flags))
        so_far = tokenizer.decode(ids[:at], clean_up_tokenization_spaces=False)  # a stretch alone may lose its space
        text = printable(_shortened(so_far[shown:]))
        shown = len(so_far)
        stretches.append(f"{opening}{text}{closing}" if is_learnt else text)
    return "".join(stretches).rstrip("\n")


def _shortened(text: str) -> str:
    if len(text) <= LONGEST_STRETCH:
        return text
    kept = LONGEST_STRETCH // 3
    return f"{text[:kept]} ...({len(text) - 2 * kept:,} more characters)... {text[-kept:]}"


def _histogram(lengths: np.ndarray) -> list[str]:
    low = int(lengths.min())
    step = -(-(int(lengths.max()) - low + 1) // BINS)
    counts = np.bincount((lengths - low) // step)
    lines = []
    for at, count in enumerate(counts):
        first = low + at * step
        bar = "#" * -(-count * BAR // counts.max())
        lines.append(f"{first:>9,} to {first + step - 1:<9,} {count:>9,} {bar}".rstrip())
    return lines


def _totals(found: data.Data, settings: Settings, seq_len: int) -> list[str]:
    tokens = found.tokens
    size = len(tokens.ids)
    learnt = size if tokens.loss_mask is None else sum(np.count_nonzero(part) for _, part in chunks(tokens.loss_mask))
    pack = settings.pack and data.is_worth_packing(tokens, seq_len)
    feed = FastFeed(
        tokens, 1, seq_len=seq_len, pack=pack, overflow="split", device="cpu", residency="host", world_size=1
    )
    fill = next(fact for fact in repr(feed).split(", ") if fact.startswith("fill"))
    lines = [
        f"{size:,} tokens, of which {learnt:,} ({learnt / size:.0%}) are learnt.",
        f"{len(feed):,} {'packed ' if pack else ''}rows of {seq_len:,} tokens, with a {fill.replace(' ', ' of ')}.",
    ]
    if chats := found.chats:
        return [
            *lines,
            f"{len(chats.conversations):,} conversations, of which {chats.cut:,} are cut between turns to fit a row.",
            f"Left out: {chats.unanswered:,} conversations with no answer, "
            f"and {chats.lost_answers:,} answers that fit no row.",
            *map(printable, chats.account.lines()),
        ]
    cut = int((np.diff(tokens.boundaries()) > seq_len + 1).sum())
    rest = "nothing else" if settings.overflow in ("truncate", "drop") else "nothing"
    return [*lines, f"{cut:,} documents are cut into several rows, and {rest} is left out."]
