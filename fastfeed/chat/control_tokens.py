"""Tokenize a rendered conversation, so that a control token which someone typed inside a message stays text.

Before rendering, a BREAK is put inside each such token. The tokenizer then fails to match it, and removes the BREAK.
"""

import functools
import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import tokenizers

from fastfeed.source.text.passages import Passage, in_pieces
from fastfeed.source.text.tokenizing import BATCH_CHARACTERS, LEAD_IN, run_tokenizer

BREAK = "\ufdef\ufde0\ufde7"  # Unicode noncharacters. A text may hold any one of them, but not this run
MAX_WHOLE_TEXT = 2 * BATCH_CHARACTERS  # a tokenizer takes about 100 bytes for each character


class Encoded(NamedTuple):
    ids: np.ndarray
    offsets: np.ndarray  # [tokens, 2]: the range of characters that each token stands for


class ControlTokens:
    def __init__(self, tokenizer: Any, sample_chat: str) -> None:
        """Added tokens that occur in `sample_chat` count too, since DeepSeek does not flag its roles as special."""
        self._tokenizer = tokenizer
        added = tokenizer.added_tokens_decoder.values()
        visible = [token.content for token in added if token.content.strip()]
        self._control = {token.content for token in added if token.special}
        self._control |= {token for token in visible if token in sample_chat and "think" not in token}
        self._control_pattern = _any_of(list(self._control))
        self.added = _any_of(visible)

    def escape(self, value: Any) -> Any:
        """Returns a deep copy of `value`, with a BREAK inside each control token of each string."""
        if isinstance(value, str):
            return self._control_pattern.sub(lambda found: found[0][0] + BREAK + found[0][1:], value)
        if isinstance(value, Mapping):
            return {self.escape(name): self.escape(each) for name, each in value.items()}
        return [self.escape(each) for each in value] if isinstance(value, list | tuple | np.ndarray) else value

    def encode(self, texts: list[str]) -> list[Encoded]:
        short = iter(self._encode_whole([text for text in texts if len(text) <= MAX_WHOLE_TEXT]))
        return [next(short) if len(text) <= MAX_WHOLE_TEXT else self._encode_in_pieces(text) for text in texts]

    def _encode_in_pieces(self, text: str) -> Encoded:
        """Tokenizes each piece after the end of the previous one, so that the tokenizer adds no space before it."""
        ids, offsets = [], []
        start = 0
        for piece in in_pieces([Passage(text)]):
            lead_in = text[max(start - LEAD_IN, 0) : start]
            alone, joined = self._encode_whole([lead_in, lead_in + piece.text])
            skipped = len(alone.ids)
            if not np.array_equal(joined.ids[:skipped], alone.ids):  # a token spans the cut
                [joined], lead_in, skipped = self._encode_whole([piece.text]), "", 0
            ids.append(joined.ids[skipped:])
            offsets.append((joined.offsets[skipped:] + (start - len(lead_in))).astype(np.uint32))
            start += len(piece.text)
        return Encoded(np.concatenate(ids), np.concatenate(offsets))

    def _encode_whole(self, texts: list[str]) -> list[Encoded]:
        if not texts:
            return []
        batch = run_tokenizer(self._tokenizer, texts, with_spans=True)
        results = []
        for text, ids, offsets in zip(texts, batch["input_ids"], batch["offset_mapping"], strict=True):
            if BREAK in text:
                encoding = self.unescaping_tokenizer.encode(text, add_special_tokens=False)
                ids, offsets = encoding.ids, encoding.offsets
            results.append(Encoded(np.array(ids, np.uint32), np.array(offsets, np.int64).reshape(-1, 2)))
        return results

    @functools.cached_property
    def unescaping_tokenizer(self) -> tokenizers.Tokenizer:
        """A copy of the tokenizer that matches control tokens first, and removes each BREAK afterwards."""
        state = json.loads(self._tokenizer.backend_tokenizer.to_str())
        for token in state["added_tokens"]:
            token["normalized"] = token["normalized"] and token["content"] not in self._control
        removal = {"type": "Replace", "pattern": {"String": BREAK}, "content": ""}
        state["normalizer"] = {"type": "Sequence", "normalizers": [removal, *filter(None, [state["normalizer"]])]}
        return tokenizers.Tokenizer.from_str(json.dumps(state | {"truncation": None, "padding": None}))


def _any_of(words: list[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(words, key=len, reverse=True))) or "(?!)")
