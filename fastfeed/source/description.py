"""What a builder returns."""

from abc import ABC, abstractmethod

from fastfeed.source.flat import Tokens
from fastfeed.source.options import ReadOptions
from fastfeed.source.table import Table


class Description(ABC):
    """Says how data is to be served. The feed that is given it reads it, with that feed's tokenizer and ids."""

    @abstractmethod
    def read(self, options: ReadOptions) -> Tokens | Table: ...
