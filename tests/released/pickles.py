"""Pickled feeds. `python -m tests.released.pickles FOLDER` pins those of the fastfeed that is on the path.

Tokenizers, paths and file stamps are stored as references, since they differ between versions and between checkouts.
"""

import difflib
import gzip
import io
import itertools
import os
import pickle
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pyarrow
import torch
import transformers

import fastfeed as ff
from tests.released import cases
from tests.support.chat_samples import chat_tokenizer, turns
from tests.support.oracles import plain

FILE = "pickles.gz"
ROWS = torch.arange(5, 5 + 12 * 4).view(12, 4)
DOCUMENTS = [list(range(5 + number, 7 + number + number % 5)) for number in range(12)]
CLASSIFIED = {"input_ids": DOCUMENTS, "label": list(range(12))}
ANSWERED = {
    "input_ids": DOCUMENTS,
    "labels": [[-100, *document[1:]] for document in DOCUMENTS],
    "attention_mask": [[1] * len(document) for document in DOCUMENTS],
    "loss_mask": [[1] * len(document) for document in DOCUMENTS],
}
ITEMS = [(row / 2, {"label": row[0]}) for row in ROWS]
RAGGED = [{"input_ids": document, "label": number} for number, document in enumerate(DOCUMENTS)]
TEXTS = [f"Text {number}." for number in range(8)]
CHATS = [turns(f"Q{number}", f"A{number}") for number in range(8)]


def tokenizer():
    both = chat_tokenizer()
    both.add_special_tokens({"mask_token": "<|mask|>"})
    return both


def padding_collator():
    padding = tokenizer()
    padding.pad_token = padding.eos_token
    return transformers.DataCollatorWithPadding(padding)


def shuffled_dataset():
    import datasets

    return datasets.Dataset.from_dict(CLASSIFIED).select([7, 1, 5, 3, 9, 0])


def builders(folder):
    """(data, FastFeed's options) by name."""
    prepared = folder / "prepared.safetensors"
    on_disk = {"residency": "host"}
    series = {"x": ROWS[:, 0] / 2, "day": np.arange(12)}
    return {
        "by_length": (ff.by_length({"input_ids": ROWS, "label": ROWS[:, 0]}), {}),
        "masked": (ff.masked({"input_ids": ROWS}, tokenizer(), 0.4), {}),
        "in_16_bits": (ff.in_16_bits({"x": ROWS / 3}), {}),
        "windows": (ff.windows(ROWS / 2, 3, 2), {}),
        "as_columns": (ff.as_columns(CLASSIFIED), {}),
        "by_length of a list": (ff.by_length(DOCUMENTS), {}),
        "by_length of a dataset": (ff.by_length(shuffled_dataset()), {}),
        "by_length of a file": (ff.by_length(prepared), {}),
        "masked text": (ff.masked(pyarrow.table({"text": TEXTS}), tokenizer(), 0.4), {}),
        "collated": (ITEMS, {"collate_fn": torch.utils.data.default_collate}),
        "padded by a collator": (RAGGED, {"collate_fn": padding_collator()}),
        "named windows": (ff.windows(series, 2, 1, time="day"), {}),
        "chats": (ff.chats(CHATS, tokenizer()), {}),
        "chats of an export": (ff.chats(folder / "export.txt", tokenizer(), me="B"), {"seq_len": 96}),
        "mix": (ff.mix({"a": ROWS, "b": ROWS.flatten().tolist(), "c": ANSWERED}, [1, 2, 1]), {}),
        "mix of files": (ff.mix([prepared, ROWS], [1, 1]), {"seq_len": 8, **on_disk}),
        "mix of padded rows": (ff.mix([ROWS.clamp(max=40), DOCUMENTS], [1, 1]), {"pad_id": 40}),
        "split": (ff.split(DOCUMENTS, 0.25)[0], {}),
        "split stream": (ff.split(torch.arange(60), 0.3)[1], {"seq_len": 4}),
        "split file": (ff.split(prepared, 0.25)[0], on_disk),
        "split text": (ff.split(TEXTS, 0.25)[0], {"tokenizer": tokenizer(), **on_disk}),
        "builder around a split": (ff.by_length(ff.split(CLASSIFIED, 0.25)[0]), {}),
        "chats around a split": (ff.chats(ff.split(CHATS, 0.25)[0], tokenizer()), {}),
    }


def with_constants(samples):
    rows = [torch.tensor(sample["input_ids"]) for sample in samples]
    padded = torch.nn.utils.rnn.pad_sequence(rows, padding_side="left")
    return difflib.Match(padded, {"use_cache": False}, [padded[-1]])  # any named tuple that stays importable


def read_on_demand(folder, scratch):
    """(data, FastFeed's options) by name, for data that stays on disk and that a pickle holds by value."""
    import datasets

    masks = [[1] * (len(document) - 1) + [0] for document in DOCUMENTS]
    datasets.Dataset.from_dict(ANSWERED | {"loss_mask": masks}).save_to_disk(scratch / "table")
    torch.save(DOCUMENTS, scratch / "documents.pt")
    table = datasets.load_from_disk(scratch / "table")
    return {
        "memory map": (np.memmap(folder / "text.txt", np.uint8, "r"), {"seq_len": 16}),
        "saved dataset": (table, {}),
        "picked rows of a saved dataset": (table.select([7, 1, 5, 3, 9, 0], keep_in_memory=True), {}),
        "a file beside lists": ([folder / "prepared.safetensors", scratch / "documents.pt"], {}),
    }


def more_feeds(folder, scratch):
    feeds = {
        name: ff.FastFeed(data, 3, seed=7, device="cpu", residency="host", **options)
        for name, (data, options) in read_on_demand(folder, scratch).items()
    }
    if hasattr(ff, "StreamFeed"):
        feeds["rearranged by a collator"] = ff.FastFeed(RAGGED, 3, device="cpu", collate_fn=with_constants)
        for name in ("stream", "restored stream"):
            feeds[name] = ff.StreamFeed(DOCUMENTS, 2, seq_len=8, window=20, pack=True, seed=7, device="cpu")
    return feeds


class _Pickler(pickle.Pickler):
    def __init__(self, file, folder):
        super().__init__(file)
        self._names = {path.stat().st_ino: path.name for path in folder.iterdir()}

    def persistent_id(self, value):
        if isinstance(value, Path):
            return "path", value.name
        if isinstance(value, os.stat_result) and value.st_ino in self._names:
            return "stamp", self._names[value.st_ino]
        return ("tokenizer", None) if isinstance(value, transformers.PreTrainedTokenizerBase) else None


class _Unpickler(pickle.Unpickler):
    def __init__(self, file, folder):
        super().__init__(file)
        self._folder = folder

    def persistent_load(self, reference):
        kind, name = reference
        if kind == "tokenizer":
            return tokenizer()
        return self._folder / name if kind == "path" else (self._folder / name).stat()


def dumps(value, folder):
    _Pickler(file := io.BytesIO(), folder).dump(value)
    return file.getvalue()


def loads(pickled, folder):
    return _Unpickler(io.BytesIO(pickled), folder).load()


def pinned(folder):
    """(pickle, batches) by name."""
    return pickle.loads(gzip.decompress((folder / FILE).read_bytes()))


def batches(feed):
    """What is left of the epoch, and the first batch of the next."""
    return plain([dict(batch) if isinstance(batch, Mapping) else batch for batch in [*feed, next(iter(feed))]])


def _pin_feed(feed, folder, is_restored=False):
    """A copy goes on with the epoch after the one that was begun, unless it has just loaded a state."""
    list(itertools.islice(feed, 1))
    if is_restored:
        feed.load_state_dict(feed.state_dict())
    return dumps(feed, folder), batches(feed)


def write(folder):
    entries = {}
    for name, (data, options) in builders(folder).items():
        entries[f"feed of a builder: {name}"] = _pin_feed(ff.FastFeed(data, 3, seed=7, device="cpu", **options), folder)
    for name, build in cases.feeds(folder).items():
        entries[f"feed: {name}"] = _pin_feed(build(seed=7, device="cpu"), folder)
    with tempfile.TemporaryDirectory() as scratch:
        for name, feed in more_feeds(folder, Path(scratch)).items():
            entries[f"feed: {name}"] = _pin_feed(feed, folder, is_restored=name.startswith("restored"))
    (folder / FILE).write_bytes(gzip.compress(pickle.dumps(entries), mtime=0))


if __name__ == "__main__":
    write(Path(sys.argv[1]).absolute())
