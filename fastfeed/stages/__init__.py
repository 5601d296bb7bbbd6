"""Build the stages between a source and the prefetcher."""

from fastfeed.source.flat import Tokens
from fastfeed.source.table import Table
from fastfeed.stages.columns import ColumnStages
from fastfeed.stages.options import Options
from fastfeed.stages.tokens import TokenStages


def build(source: Tokens | Table, options: Options, seed: int) -> TokenStages | ColumnStages:
    return TokenStages(source, options, seed) if isinstance(source, Tokens) else ColumnStages(source, options)
