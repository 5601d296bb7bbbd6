"""Tell the user about a choice that was made for them."""

import inspect
import warnings


def notice(message: str) -> None:
    """A UserWarning that points at the user's line, however deep in fastfeed it is raised."""
    frame = inspect.currentframe()
    level = 1
    while frame is not None and frame.f_globals.get("__name__", "").partition(".")[0] == "fastfeed":
        frame = frame.f_back
        level = level + 1
    warnings.warn(message, stacklevel=level)
