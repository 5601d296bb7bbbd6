"""Turn what the user has into `Tokens`, which are language-model data, or into a `Table` of columns.

`read` tells what the data is, and hands it to `arrays`, `columns`, `arrow`, `dataset`, `files` or `text`. Then
`language`, `padding` and `boundaries` find its documents. `builders`, `mix` and `split` describe data for a later read.
"""

from fastfeed.source.options import ReadOptions
from fastfeed.source.read import read

__all__ = ["ReadOptions", "read"]
