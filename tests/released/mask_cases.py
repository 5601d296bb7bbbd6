"""Feeds of chats whose masks release 67afed9 had wrong. To pin them, run this with that release first on the path."""

import itertools
import json
import sys
from pathlib import Path

from fastfeed import FastFeed, chats, mix, split
from tests.support.chat_samples import QUIRKS, quirky_tokenizer, turns
from tests.support.oracles import plain
from tests.support.real_templates import calling, result

RECORDS = [[*turns(f"Q{n}"), calling(n), result(n, "dry"), *turns("", "No.", "And?", f"A{n}")[1:]] for n in range(5)]


def described(template):
    return chats(RECORDS, quirky_tokenizer(QUIRKS[template]))


FEEDS = {
    "only the mask differs": lambda: described("closes a call with several tokens"),
    "a stop is added": lambda: described("ends a turn with the next role"),
    "calls are spelt otherwise": lambda: split(described("wants arguments as text"), 1)[0],
    "a mixture": lambda: mix([described("ends a turn with the next role"), [[5, 6, 7]] * 2], [2, 1]),
}


def feed(name):
    return FastFeed(FEEDS[name](), 1, seq_len=192, seed=7, output="pair", device="cpu")


def as_text(batches):
    """The learnt characters of each batch, and a sum of its ids."""
    return [
        [sum(ids), " ".join(str(target) for target in targets if target >= 0)] for [ids], [targets] in plain(batches)
    ]


if __name__ == "__main__":
    pinned = {}
    for name in FEEDS:
        batches = iter(built := feed(name))
        list(itertools.islice(batches, 2))
        pinned[name] = {"state": built.state_dict(), "batches": as_text([*batches, next(iter(built))])}
    lines = (f"{json.dumps(name)}: {json.dumps(value)}" for name, value in pinned.items())
    Path(sys.argv[1]).write_text("{\n" + ",\n".join(lines) + "\n}\n")
