"""`fastfeed eval`: measures a model's loss on data that is read as `train` reads it."""

import json
import math
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from fastfeed import pretrained
from fastfeed.backends.devices import precision_for
from fastfeed.cli import data
from fastfeed.cli.distributed import joined, own_device
from fastfeed.cli.run.opening import SavedModel
from fastfeed.cli.settings import Settings, from_options
from fastfeed.cli.terminal import say
from fastfeed.cli.train.model import Batch, autocast_for, fuse_and_shard, keeps_documents_apart, mean_loss
from fastfeed.cli.train.report import perplexity
from fastfeed.constants import IGNORE_INDEX
from fastfeed.models.traits import context_in
from fastfeed.notices import collected, notice
from fastfeed.progress import progress

BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")  # how SentencePiece spells one byte


def evaluate(options: dict[str, Any]) -> None:
    device = own_device(options.get("device"))
    precision = precision_for(device)
    pretrained.hush()
    settings = from_options(options | {"graphs": False})
    saved = SavedModel(settings.model)
    run = saved.settings or Settings()
    tokenizer, config = saved.tokenizer(), saved.config()
    context = context_in(config)

    # A run is prompted as it was trained. Its system prompt is not the user's, so it gets no note on plain text.
    is_inherited = settings.system is None
    settings = replace(settings, system=run.system if is_inherited else settings.system, began=run.began)
    with collected() as notes:
        found = data.read(settings, tokenizer, context, splits=(*data.HELD_OUT_SPLITS, "train"))
        found, settings = data.fit_to_batches(found, settings, device, context)
    for note in notes:
        if not (is_inherited and note.startswith("--system")):
            notice(note)
    data.warn_of_parted_answers(found.tokens, settings)

    # The weights are held as they are in training: in 16 bits only if they are frozen, or stored in bf16.
    four_bit = settings.four_bit or run.four_bit
    is_rounded = saved.has_adapters or four_bit or config.dtype == precision == torch.bfloat16
    model = saved.load(precision if is_rounded else torch.float32, device, four_bit)
    fuse_and_shard(model, settings, device)
    pack = data.should_pack(found.tokens, settings) and keeps_documents_apart(model, settings)
    vocab = model.config.get_text_config(decoder=True).vocab_size
    counts = torch.zeros(vocab, dtype=torch.int64, device=device)  # how often each token is a target

    with joined(device) as ranks:
        feed = data.feed_of(found.tokens, settings, shuffle=False, pack=pack, device=device, vocab_size=vocab)

        def counted_batches() -> Iterator[Batch]:
            with progress("evaluating", len(feed)) as advance:
                for batch in feed:
                    targets = batch["shift_labels"].flatten()
                    counts.index_add_(0, targets.clamp(min=0), (targets != IGNORE_INDEX).long())
                    yield batch
                    advance(1)

        loss = mean_loss(model, counted_batches(), autocast_for(settings, device, precision), ranks)
        times = ranks.sum(counts).tolist()
    if loss is None:
        raise ValueError("the data has no target to predict; check the labels, or give more data")
    if not math.isfinite(loss):
        raise ValueError(f"{settings.model} gives a loss of {loss}; check its weights, or pass --device cpu")
    if ranks.rank == 0:
        size = sum(count * _bytes_of(token, tokenizer) for token, count in enumerate(times) if count)
        _report(loss, sum(times), size, settings.seq_len, options["as_json"])


def _bytes_of(token: int, tokenizer: Any) -> int:
    """Returns how many bytes of UTF-8 a token stands for. A special token stands for none."""
    options = {"skip_special_tokens": True, "clean_up_tokenization_spaces": False}
    once, twice = (tokenizer.decode([token] * count, **options) for count in (1, 2))
    if "\ufffd" not in once:
        return len(twice.encode()) - len(once.encode())  # a text's first token may lose its space
    piece = tokenizer.convert_ids_to_tokens(token)  # it holds part of a character, so it is spelt byte by byte
    return 1 if BYTE_TOKEN.fullmatch(piece) else len(piece)


def _report(loss: float, tokens: int, size: int, seq_len: int, as_json: bool) -> None:
    bits_per_byte = loss * tokens / size / math.log(2) if size else None
    if as_json:
        scores = {"loss": loss, "perplexity": perplexity(loss), "bits_per_byte": bits_per_byte}
        say(json.dumps(scores | {"tokens": tokens, "bytes": size, "seq_len": seq_len}))
        return
    bits = "" if bits_per_byte is None else f", bits per byte {bits_per_byte:.4f}"
    say(f"loss {loss:.4f}, perplexity {perplexity(loss):,.2f}{bits}")
    say(f"over {tokens:,} predicted tokens of {size:,} bytes, in rows of {seq_len:,} tokens")
