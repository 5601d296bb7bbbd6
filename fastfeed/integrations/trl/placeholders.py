"""TRL's constructor takes only `datasets` sets, and reads their first row. So it gets one in each feed's place."""

from typing import Any

import datasets

from fastfeed.feed import Feed


class Placeholder(datasets.Dataset):
    """One row, which is never trained on."""


def is_feed(data: Any) -> bool:
    return isinstance(data, Feed)


def members(data: Any) -> list[Any]:
    """`eval_dataset` may be one set, a dict of them, or None."""
    return list(data.values()) if isinstance(data, dict) else [] if data is None else [data]


def like(others: list[Any]) -> Placeholder:
    """TRL chooses its masks by the training set's first row, and applies them to any `others` that it evaluates on."""
    row = next(iter(others[0])) if others else {"input_ids": [0], "labels": [0]}
    return Placeholder(datasets.Dataset.from_list([row]).data)


def for_feeds(data: Any, placeholder: Placeholder) -> Any:
    if isinstance(data, dict):
        return {name: for_feeds(each, placeholder) for name, each in data.items()}
    return placeholder if is_feed(data) else data


def with_feeds_back(prepared: Any, given: Any) -> Any:
    if isinstance(given, dict):
        return {name: with_feeds_back(prepared[name], each) for name, each in given.items()}
    return given if is_feed(given) else prepared
