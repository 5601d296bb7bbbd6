"""Validate the arguments of the public API, including those that a feed accepts for DataLoader's sake."""

import operator
import os
from typing import Any

import numpy as np
import torch

WITHOUT_EFFECT = ("num_workers", "pin_memory", "persistent_workers", "prefetch_factor")  # there are no workers
ONLY_ABOUT_WORKERS = ("timeout", "multiprocessing_context", "pin_memory_device", "in_order")
INSTEAD = {
    "sampler": "use `shuffle` and `seed`",
    "batch_sampler": "use `batch_size`, `shuffle` and `drop_last`",
    "generator": "use `seed`",
    "worker_init_fn": "there are no workers, so call it yourself",
}


def integer(name: str, value: Any, least: int | None = None, most: int | None = None) -> int:
    try:
        number = operator.index(None if isinstance(value, bool) else value)  # type: ignore[arg-type]
    except TypeError:
        raise TypeError(f"{name}={value!r} is not an integer; pass a whole number") from None
    if least is not None and number < least:
        raise ValueError(f"{name}={number} is too small; pass {least} or more")
    if most is not None and number > most:
        raise ValueError(f"{name}={number} is too large; pass {most} or less")
    return number


def optional_integer(name: str, value: Any, least: int | None = None, most: int | None = None) -> int | None:
    return None if value is None else integer(name, value, least, most)


def one_of(name: str, value: Any, *choices: str) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name}={value!r} is unknown; use {' or '.join(map(repr, choices))}")
    return value


def check_dataloader_arguments(arguments: dict[str, Any], feed: str = "FastFeed") -> None:
    for name, value in arguments.items():
        if name in INSTEAD:
            if value is not None:
                raise TypeError(f"{feed} takes no `{name}`: {INSTEAD[name]}")
        elif name not in WITHOUT_EFFECT + ONLY_ABOUT_WORKERS:
            raise TypeError(f"{feed} got an unexpected keyword argument {name!r}; see help({feed})")


def token_dtype(value: Any) -> np.dtype | None:
    if value is None:
        return None
    try:
        dtype = np.dtype(str(value).removeprefix("torch.") if isinstance(value, torch.dtype) else value)
    except TypeError:
        dtype = np.dtype(object)
    if dtype.kind not in "iu":
        raise ValueError(f"token_dtype={value!r} is no integer type; use 'uint16', 'uint32', 'int64' or the like")
    return dtype


def tokenizer(value: Any) -> Any:
    """Returns a transformers tokenizer, given one, its name, or a tokenizer from the `tokenizers` library."""
    is_bare = hasattr(value, "encode_batch") and hasattr(value, "to_str")
    if isinstance(value, str | os.PathLike) or is_bare:
        from fastfeed import pretrained

        return pretrained.wrapped(value) if is_bare else pretrained.tokenizer(os.fspath(value))
    if value is not None and not (callable(value) and hasattr(value, "get_vocab")):
        raise TypeError(f"tokenizer is a {type(value).__name__}; pass a transformers tokenizer, or its name")
    return value
