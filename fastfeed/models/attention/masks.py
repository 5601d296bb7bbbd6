from fastfeed.models.subclass import no_padding_warning  # noqa: F401  # MOVED
