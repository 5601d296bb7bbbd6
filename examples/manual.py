"""Text for the examples that needs no download: the sentences of Python's own manual."""

import re
from pydoc_data.topics import topics


def sentences(count: int) -> list[str]:
    text = " ".join(" ".join(topics.values()).split())
    return list(dict.fromkeys(re.findall(r"(?<=\. )[A-Z][a-z ,]{20,200}\.", text)))[:count]
