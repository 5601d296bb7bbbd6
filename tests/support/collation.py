"""Hold a feed against the batches that its collator makes of the same samples."""

import random
from collections.abc import Mapping

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

ROWS = [torch.arange(1 + n * 7 % 11) + 10 * n + 1 for n in range(23)]


def padded(rows, value=0, side="right"):
    return pad_sequence(rows, batch_first=True, padding_value=value, padding_side=side)


def lengths(rows):
    return torch.tensor([len(row) for row in rows])


class Made:
    def __init__(self, count, make):
        self.count, self.make, self.reads = count, make, 0

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        self.reads += 1
        return self.make(index)


def seeded(run):
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)
    return run()


def assert_same(actual, expected, path="batch"):
    assert type(actual) is type(expected) or isinstance(actual, torch.Tensor), path
    if isinstance(expected, torch.Tensor):
        assert actual.is_contiguous(), path
        torch.testing.assert_close(actual.cpu(), expected, rtol=0, atol=0, equal_nan=True, msg=lambda m: f"{path}: {m}")
    elif isinstance(expected, Mapping):
        assert list(actual) == list(expected), path
        for key in expected:
            assert_same(actual[key], expected[key], f"{path}[{key!r}]")
    elif isinstance(expected, list | tuple):
        for at, pair in enumerate(zip(actual, expected, strict=True)):
            assert_same(*pair, f"{path}[{at}]")
    else:
        assert actual == expected, path


def samples_of(feed, epoch=0):
    return [[origin.index for [origin] in feed.origins(step, epoch)] for step in range(len(feed))]


def assert_serves_what_it_collates(feed, dataset, collate):
    assert "DataLoader" not in repr(feed), "the data was to be stored"
    for batch, samples in zip(feed, samples_of(feed), strict=True):
        assert_same(batch, collate([dataset[sample] for sample in samples]))
