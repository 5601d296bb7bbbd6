"""From what the user hands a feed to its pipeline, and again for a state that was saved under other rules for chats."""

from dataclasses import dataclass, replace
from typing import Any, Self

import torch

from fastfeed import source
from fastfeed.feed import collating
from fastfeed.feed.columns import ColumnPipeline
from fastfeed.feed.options import Options
from fastfeed.feed.pipeline import Pipeline
from fastfeed.feed.tokens import TokenPipeline
from fastfeed.notices import tentatively
from fastfeed.source.compose.mix import Mix
from fastfeed.source.options import Reading, ReadOptions
from fastfeed.source.revisions import Revision
from fastfeed.source.values.flat import Tokens

AS_IT_BEGAN = (
    "the run began with a release that read these chats otherwise, so the feed goes on with that release's tokens and "
    "masks; for the corrected ones, start a new run from its model"
)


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


@dataclass(frozen=True)
class ChatSource:
    """What a feed of chats keeps, so that it can read them again."""

    rules: int
    checksums: list[int]  # of the tokens and masks
    given: tuple[Any, ReadOptions] | None

    def under(self, rules: int, options: Options, seed: int) -> tuple[Pipeline, Self] | None:
        """None if those rules give the same tokens and masks, or none at all."""
        if rules == self.rules or self.given is None:
            return None
        tokens, read_options = self.given
        try:
            with tentatively(silent=True):
                pipeline, reading = load(tokens, replace(read_options, rules=rules), options, seed)
        except ValueError:
            return None
        if reading.chat_checksums == self.checksums:
            return None
        return pipeline, replace(self, rules=rules, checksums=reading.chat_checksums)

    def revisions_since(self, rules: int) -> set[Revision]:
        """For the error about a state that does not fit, if the cause may be that nothing can be read again."""
        return {Revision.CHATS} if self.given is None and rules < self.rules else set()

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickled feed holds its tokens, and not the records as well."""
        return type(self), (self.rules, self.checksums, None)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self
