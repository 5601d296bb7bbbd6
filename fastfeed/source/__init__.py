"""Turn what the user has into arrays. One small reader a format."""

from collections.abc import Sequence
from typing import Any

from fastfeed.source import arrays
from fastfeed.source.flat import Tokens


def read(data: Any) -> Tokens:
    if isinstance(data, Tokens):
        return data
    if isinstance(data, arrays.Array):
        return arrays.from_array(data)
    if isinstance(data, Sequence) and not isinstance(data, str | bytes | tuple):
        return arrays.from_list(data)
    raise TypeError(f"tokens is a {type(data).__name__}; give a tensor, an array or a list of token ids")
