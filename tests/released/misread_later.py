"""Data that release b392015 read otherwise, and streams whose source it reordered.

To pin their states: `python -m tests.released.misread_later FOLDER`, with that release first on the path.
"""

import itertools
import json
import os
import sys
import tempfile
from pathlib import Path

from fastfeed import FastFeed, StreamFeed, chats
from tests.support.chat_samples import chat_tokenizer, turns
from tests.support.oracles import column

LABELLED = [{"prompt": f"Q{n:02}", "completion": f" A{n:02}", "label": n % 3 > 0} for n in range(60)]
CHATS = [{"messages": turns(f"Q{n}", f"A{n}")} for n in range(8)]


def written(path, text):
    path.parent.mkdir(exist_ok=True)
    path.write_text(text, "utf-8")
    return path


def telegram(folder, **more):
    said = [{"type": "message", "date": f"2024-12-{n // 3 + 1:02}T09:00:00", "from": "ABB"[n % 3]} for n in range(24)]
    messages = [each | {"text": f"m{n}"} | (more if n % 6 == 2 else {}) for n, each in enumerate(said)]
    return chats(written(folder / "result.json", json.dumps({"messages": messages})), chat_tokenizer(), me="B")


def whatsapp(folder):
    lines = [f"{n // 4 + 13}/01/24, 10:0{n % 4} - {'AB'[n % 2]}: m{n}\n" for n in range(24)]
    lines[2] = lines[2].replace(" ", "\xa0")
    return chats(written(folder / "chat.txt", "".join(lines)), chat_tokenizer(), me="B")


def with_json(folder):
    import datasets

    records = [*CHATS, {"messages": turns([{"type": "text", "text": "Q"}], "A")}]
    path = written(folder / "mixed.jsonl", "\n".join(map(json.dumps, records)))
    return datasets.Dataset.from_json(str(path), cache_dir=str(folder / "cache")).cache_files[0]["filename"]


def with_eval(folder):
    written(folder / "texts/eval.txt", "ab" * 99)
    return written(folder / "texts/train.txt", "ab" * 99).parent


DATA = {  # by the trait that each has
    "JSON columns": with_json,
    "mixed records": lambda _: [{"messages": None, "text": "a" * n} if n % 2 else CHATS[n] for n in range(8)],
    "bad examples": lambda _: LABELLED,
    "others' words": lambda folder: telegram(folder, forwarded_from="C"),
    "held-out files": with_eval,
    "end marks": lambda _: [turns("Q", f"A{n}<|endoftext|>") for n in range(8)],
    "as written": lambda folder: written(folder / "numbers.jsonl", '{"question": "Q", "answer": 1.10}\n' * 8),
    "no-break spaces": whatsapp,
}


def feed(trait, folder):
    return FastFeed(DATA[trait](folder), 1, seq_len=96, seed=7, tokenizer=chat_tokenizer(), device="cpu")


def dataset():
    import datasets

    rows = {"input_ids": [[n] * (3 + n % 4) for n in range(1, 65)], "url": ["a" * 9] * 64}
    return datasets.Dataset.from_dict(rows).to_iterable_dataset(8)


class Rotating(list):
    def set_epoch(self, epoch):
        self[:] = [[(n + 7 * epoch) % 64] * 4 for n in range(64)]


SOURCES = {
    "a dataset": dataset,
    "a shuffled dataset": lambda: dataset().shuffle(seed=1, buffer_size=10),
    "a slice": lambda: dataset().take(50),
    "a source with set_epoch": Rotating,
    "records with an unread field": lambda: [{"text": f"{n:02}", "html": "a" * 30} for n in range(64)],
    "bad examples": lambda: LABELLED,
}


def stream(name):
    return StreamFeed(SOURCES[name](), 3, seq_len=8, window=40, seed=7, tokenizer=chat_tokenizer(), device="cpu")


if __name__ == "__main__":
    os.chdir(sys.argv[1])
    pinned = {}
    for trait in DATA:
        with tempfile.TemporaryDirectory() as scratch:
            list(itertools.islice(built := feed(trait, Path(scratch)), 2))
        pinned[trait] = built.state_dict()
    for name in SOURCES:
        (built := stream(name)).set_epoch(2)
        list(itertools.islice(batches := iter(built), 9))
        pinned[f"stream of {name}"] = {"state": built.state_dict(), "rows": [row[:2] for row in column(batches)]}
    lines = (f"{json.dumps(key)}: {json.dumps(value, separators=(',', ':'))}" for key, value in pinned.items())
    Path("misread_states.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
