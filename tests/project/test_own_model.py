"""The loop in docs/own-model.md, against itself with both changed lines put back."""

import re

import numpy as np
import torch

from fastfeed import FastFeed
from tests.support.processes import ROOT


def get_batches(path, batch_size, seq_len):
    """Slices of a memory map. Only their starts come from a feed, so that both loops see the same rows."""
    data = np.memmap(path, np.uint16, "r")
    feed = FastFeed(path, batch_size, seq_len=seq_len)
    for step in range(len(feed)):
        starts = [index * seq_len for [(_, index)] in feed.origins(step)]
        rows = torch.from_numpy(np.stack([data[start : start + seq_len + 1] for start in starts]).astype(np.int64))
        rows = rows.to("cuda" if torch.cuda.is_available() else "cpu")
        yield rows[:, :-1], rows[:, 1:]


def losses(code):
    names = {"get_batches": get_batches}
    exec(code, names)
    return torch.stack(names["losses"])


def test_the_converted_loop_gives_the_unconverted_loops_loss_at_every_step(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    [converted] = re.findall(r"```python\n(.*?)```", (ROOT / "docs/own-model.md").read_text("utf-8"), re.DOTALL)
    unconverted, changes = re.subn(r"# was: (.*\n).*\n", r"\1", converted)
    unconverted = re.sub(r"from fastfeed import .*", "", unconverted)
    actual, expected = losses(converted), losses(unconverted)
    assert changes == 3 and actual[-1] < actual[0] / 2
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=0)
