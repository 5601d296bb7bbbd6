"""From what the user hands a feed to its pipeline."""

from typing import Any

import torch

from fastfeed import source
from fastfeed.feed import collating
from fastfeed.feed.columns import ColumnPipeline
from fastfeed.feed.options import Options
from fastfeed.feed.pipeline import Pipeline
from fastfeed.feed.tokens import TokenPipeline
from fastfeed.source.compose.mix import Mix
from fastfeed.source.options import Reading, ReadOptions
from fastfeed.source.values.flat import Tokens


def load(tokens: Any, read_options: ReadOptions, options: Options, seed: int) -> tuple[Pipeline, Reading]:
    reading = Reading()
    read = Mix.read if isinstance(tokens, Mix) else source.read
    with torch.inference_mode(False):
        data: Any = read(tokens, read_options, reading)
        first = next(iter(data.sources.values())) if isinstance(tokens, Mix) else data
        kind = TokenPipeline if isinstance(first, Tokens) else ColumnPipeline
        return kind(data, options, seed), reading


def load_samples(
    tokens: Any, collate_fn: Any, batch_size: int, read_options: ReadOptions, options: Options, seed: int
) -> tuple[Pipeline, Reading, collating.Given]:
    """`load`, for data that may come with a collator."""
    if collate_fn is not None:
        collating.check(tokens, collate_fn, read_options)
        pipeline = collating.load(tokens, collate_fn, batch_size, options, seed)
        return pipeline, Reading(), collating.Given(collate_fn=collate_fn)
    loaded, reading = load(tokens, read_options, options, seed)
    return loaded, reading, collating.Given(tokens if collating.could_take_collator(tokens, loaded) else None)


class ChatSource:
    """Pickled feeds name this class."""

    def __init__(self, *_: Any) -> None:
        pass
