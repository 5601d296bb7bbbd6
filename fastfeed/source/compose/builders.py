from fastfeed.source.builders import as_columns  # noqa  # MOVED
from fastfeed.source.builders import by_length  # noqa  # MOVED
from fastfeed.source.builders import in_16_bits  # noqa  # MOVED
from fastfeed.source.builders import masked  # noqa  # MOVED
from fastfeed.source.builders import windows  # noqa  # MOVED
from fastfeed.source.builders import with_masking as Masked  # noqa  # MOVED
