"""Parse a JSON file only as far as the first value at a given place in it."""

import json
import re
from collections.abc import Iterator
from typing import IO, Any

FIRST_READ = 1 << 14  # bytes
LONGEST_READ = 1 << 26
GROWTH = 8
LONGEST_LITERAL = 16  # characters: an error this near the end may come from the cut
SPACE = re.compile(r"\s*")
DECODER = json.JSONDecoder()

# Where to look. A dict leads into an object by its keys, a list into each item of an array, and None takes the value.
Route = dict[str, "Route"] | list["Route"] | None


def first_value(file: IO[bytes], encoding: str, route: Route) -> Any:
    """In the file's first JSON value, so that JSON Lines cost one line. None if there is none, or no JSON."""
    size = FIRST_READ
    while size <= LONGEST_READ:
        file.seek(0)
        data = file.read(size)
        text = data.decode(encoding, "replace")
        if not text.lstrip().startswith("[" if isinstance(route, list) else "{"):
            return None
        try:
            return next(_Parser(text).values(route), None)
        except json.JSONDecodeError as error:
            is_at_the_cut = error.pos >= len(text) - LONGEST_LITERAL or error.msg.startswith("Unterminated string")
            if len(data) < size or not is_at_the_cut:
                return None
        except (RecursionError, ValueError):  # the second is for a number with thousands of digits
            return None
        size *= GROWTH
    return None


class _Parser:
    def __init__(self, text: str) -> None:
        self.text = text
        self.at = 0

    def values(self, route: Route) -> Iterator[Any]:
        """Passes over one value, and gives those in it that the route leads to."""
        if route is None:
            yield self._value()
        elif isinstance(route, dict) and self._takes("{"):
            while not self._takes("}"):
                key = str(self._value())
                self._takes(":")
                if key in route:
                    yield from self.values(route[key])
                else:
                    self._value()
                self._takes(",")
        elif isinstance(route, list) and self._takes("["):
            while not self._takes("]"):
                yield from self.values(route[0])
                self._takes(",")
        else:
            self._value()

    def _takes(self, mark: str) -> bool:
        self.at = after_space(self.text, self.at)
        is_next = self.text.startswith(mark, self.at)
        self.at += is_next
        return is_next

    def _value(self) -> Any:
        value, self.at = DECODER.raw_decode(self.text, after_space(self.text, self.at))
        return value


def after_space(text: str, at: int) -> int:
    space = SPACE.match(text, at)
    return space.end() if space else at
