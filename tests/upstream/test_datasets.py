"""Each test fails when `datasets` moves something that fastfeed/upstream/datasets.py relies on."""

import pytest

from fastfeed.upstream import datasets as upstream

datasets = pytest.importorskip("datasets")


@pytest.fixture
def dataset():
    return datasets.Dataset.from_dict({"n": range(12)}).to_iterable_dataset(num_shards=3)


def test_a_copy_shares_neither_position_nor_epoch(dataset):
    joined = datasets.concatenate_datasets([dataset, dataset]).map(dict)
    one, other = upstream.own_copy(joined, 0), upstream.own_copy(joined, 0)
    assert [(a["n"], b["n"]) for a, b in zip(one, other, strict=True)] == [(n % 12, n % 12) for n in range(24)]
    one.load_state_dict(one.state_dict())
    assert upstream.own_copy(joined, 2).epoch == 2
    assert (joined.epoch, len(list(joined))) == (0, 24)


def test_a_shuffle_buffer_is_found_at_any_depth(dataset):
    assert not upstream.has_shuffle_buffer(dataset.map(dict))
    assert upstream.has_shuffle_buffer(datasets.interleave_datasets([dataset, dataset.shuffle(0)]).map(dict))


def test_a_split_by_node_and_python_between_the_tables_are_seen(dataset):
    from datasets.distributed import split_dataset_by_node

    assert upstream.is_split_by_node(split_dataset_by_node(dataset, 0, 2))
    assert not upstream.is_split_by_node(dataset)
    assert upstream.is_plain_arrow(dataset)
    assert not upstream.is_plain_arrow(dataset.map(dict))
