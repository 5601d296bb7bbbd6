"""Hold a feed against the batches that its collator makes of the same samples."""

from collections.abc import Mapping

import torch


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
    for batch, samples in zip(feed, samples_of(feed), strict=True):
        assert_same(batch, collate([dataset[sample] for sample in samples]))
