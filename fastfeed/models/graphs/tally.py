"""Count a backbone's training steps, for `print(model)` and for the warning about a cause that lasts."""

import collections
from typing import Any

from fastfeed.models.fusion import warn_once

LATEST = 16  # steps


class Tally:
    def __init__(self) -> None:
        self.steps = 0
        self.replays = 0
        self.cause: str | None = None  # the latest that has lasted
        self._latest: collections.deque[str | None] = collections.deque(maxlen=LATEST)

    def replayed(self) -> None:
        self.steps += 1
        self.replays += 1
        self._latest.append(None)

    def ran_eagerly(self, cause: str, patience: int) -> bool:
        """Returns whether the cause has lasted."""
        self.steps += 1
        self._latest.append(cause)
        if has_lasted := self._latest.count(cause) >= patience:
            self.cause = cause
        return has_lasted

    def describe(self, held: int) -> str:
        share = f"{self.replays:,} of {self.steps:,} training steps replayed ({self.replays / (self.steps or 1):.0%})"
        return f"{held} held, {share}" + (f"; others ran eagerly since {self.cause}" if self.cause else "")


def warn(model: Any, cause: str) -> None:
    warn_once(model, cause, f"fastfeed's CUDA graphs are not used, since {cause}. Such steps give the same result")
