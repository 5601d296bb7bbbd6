"""The data of a training run, split into what is learnt and what is held out."""

import re
from pathlib import Path
from typing import Any

import numpy as np

from fastfeed.cli.settings import Settings
from fastfeed.source.flat import Tokens

HELD_OUT_SHARE = 0.05


def read(settings: Settings, tokenizer: Any) -> Tokens:
    if settings.data:
        text = "\n".join(Path(path).read_text(encoding="utf-8-sig") for path in settings.data)
    else:
        from pydoc_data.topics import topics

        text = "\n".join(dict.fromkeys(topics.values()))  # some topics share their text
        text = re.sub(r"([ *=+|-])\1+", r"\1", text)  # indents and rules would cost a token for each character
    return Tokens(np.array(tokenizer(text, verbose=False)["input_ids"], np.int64))


def split(tokens: Tokens, seq_len: int, most_held_out: int) -> tuple[Tokens, Tokens]:
    """Hold out the end, so that no validation text lies between training rows."""
    size = len(tokens.ids)
    if size < 2 * (seq_len + 1):
        raise ValueError(f"the data has {size} tokens, too few to train and validate at --seq-len {seq_len}; lower it")
    cut = size - max(min(int(size * HELD_OUT_SHARE), most_held_out), seq_len + 1)
    return tokens.between(0, cut), tokens.between(cut, size)
