"""Small streams, and what a feed should make of them."""

import itertools
import threading

from fastfeed import StreamFeed
from tests.support.documents import distinct
from tests.support.oracles import IGNORE

LENGTHS = [2 + n * 7 % 13 for n in range(60)]
LENGTHS[20] = 150  # longer than a window
DOCUMENTS = distinct(LENGTHS)


def stream(items=DOCUMENTS, batch_size=3, **options):
    source = (lambda: iter(items)) if isinstance(items, list) else items
    return StreamFeed(source, batch_size, **{"seq_len": 8, "window": 60, "device": "cpu"} | options)


def targets(batches):
    """Each input with its target, sorted."""
    rows = [zip(b["input_ids"].flatten().tolist(), b["shift_labels"].flatten().tolist(), strict=True) for b in batches]
    return sorted(pair for row in rows for pair in row if pair[1] != IGNORE)


def pairs(documents):
    return sorted(pair for ids in documents for pair in itertools.pairwise(ids))


def workers():
    return [thread for thread in threading.enumerate() if thread.name.startswith("fastfeed")]
