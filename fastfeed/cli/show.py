"""The commands that read data and no weights: `fastfeed show` prints it, and `fastfeed prepare` saves its tokens."""

import itertools
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from fastfeed import atomic, pretrained
from fastfeed.backends.devices import CPU, choose_device
from fastfeed.cli import data
from fastfeed.cli.run.opening import SavedModel
from fastfeed.cli.settings import Settings, from_options
from fastfeed.cli.terminal import printable, say, write
from fastfeed.models.traits import context_in
from fastfeed.notices import notice
from fastfeed.source.files import prepared
from fastfeed.source.slices import chunks
from fastfeed.source.tokens import Tokens, check_ids

BINS = 8
BAR = 40  # characters for the fullest bin
LONGEST_STRETCH = 1200  # characters; the middle of a longer one is left out
GREEN, USUAL_COLOUR = "\x1b[32m", "\x1b[0m"


def _tokenizer_and_context(name: str) -> tuple[Any, int | None]:
    pretrained.hush()
    saved = SavedModel(name, reads_weights=False)
    tokenizer = saved.tokenizer()
    try:
        return tokenizer, context_in(saved.config())
    except (OSError, ValueError):  # there is only a tokenizer, or adapters whose base is gone
        return tokenizer, int(tokenizer.model_max_length)


def prepare(options: dict[str, Any]) -> None:
    settings = from_options(options)
    first = Path(settings.data[0])
    if data.hub_dataset(settings.data[0]):
        first = Path(first.name.replace(":", "-") + ".data")
    out = options.get("out") or first.absolute().with_suffix(".safetensors")
    with atomic.reserving(out):
        if out.is_dir():
            raise IsADirectoryError(f"--out {out} is a folder; name a file")
        if out.exists() and not options["overwrite"]:
            raise FileExistsError(f"{out} exists; pass --overwrite or another --out")
        local = [name for name in settings.data if not data.hub_dataset(name)]
        if out.exists() and any(map(out.samefile, data.files_under(local))):
            raise ValueError(f"--out {out} is one of the inputs; name another file")

        tokenizer, context = _tokenizer_and_context(settings.model)
        found = data.read(settings, tokenizer, context)
        if found.chats:
            found, _ = data.fit_to_rows(found, settings, CPU, context)
        elif settings.overflow:
            notice("--overflow has no effect, since only chats are fitted to rows here; pass it to `fastfeed train`")
        tokens = found.tokens
        largest = max(check_ids(ids, start, tokens, len(tokenizer)) for start, ids in chunks(tokens.ids))
        out.parent.mkdir(parents=True, exist_ok=True)
        prepared.write(out, tokens, largest, found.prompting)
    say(f"wrote {len(tokens.ids):,} tokens in {len(tokens.boundaries()) - 1:,} documents to {out}")


def show(options: dict[str, Any]) -> None:
    settings = from_options(options)
    tokenizer, context = _tokenizer_and_context(settings.model)
    found, settings = data.fit_to_rows(data.read(settings, tokenizer, context), settings, choose_device(None), context)
    tokens = found.tokens
    data.warn_of_parted_answers(tokens, settings)
    edges = tokens.boundaries()

    lines = ["What stands in [[double brackets]] is learnt."]
    for number in dict.fromkeys(np.linspace(0, len(edges) - 2, options["rows"]).astype(int).tolist()):
        start = int(edges[number])
        stop = min(int(edges[number + 1]), start + settings.seq_len)
        lines += ["", f"--- document {number + 1:,} of {len(edges) - 1:,} ---", _marked(tokens, start, stop, tokenizer)]
    lines += ["", "Tokens in a document:", *_histogram(np.diff(edges)), "", *_totals(found, settings)]
    write("\n".join(lines) + "\n")


def _marked(tokens: Tokens, start: int, stop: int, tokenizer: Any) -> str:
    """Decodes a range of tokens, and puts brackets around each stretch that is learnt."""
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


def _totals(found: data.Data, settings: Settings) -> list[str]:
    tokens, seq_len = found.tokens, settings.seq_len
    size = len(tokens.ids)
    learnt = size if tokens.loss_mask is None else sum(np.count_nonzero(part) for _, part in chunks(tokens.loss_mask))
    pack = data.should_pack(tokens, settings)
    feed = data.feed_of(tokens, replace(settings, batch_size=1), pack=pack, device=CPU, residency="host", world_size=1)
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
