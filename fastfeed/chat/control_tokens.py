"""Tokenize a rendered chat, so that a special token which someone typed inside a message stays text."""

import functools
import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import tokenizers

from fastfeed.source.text.passages import Passage, in_pieces
from fastfeed.source.text.tokenizing import BATCH_CHARACTERS, LEAD_IN

BREAK = "\ufdd0"  # a Unicode noncharacter. Inside a special token it hides that, and the tokenizer then removes it
LONGEST_WHOLE = 2 * BATCH_CHARACTERS


class Encoded(NamedTuple):
    ids: np.ndarray
    spans: np.ndarray  # [tokens, 2]: the characters of each


def check_offsets(tokenizer: Any) -> None:
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise ValueError(
            f"a {type(tokenizer).__name__} cannot say which characters a token stands for, so answers cannot be "
            "told from prompts; load the tokenizer from a tokenizer.json"
        )


class ControlTokens:
    def __init__(self, tokenizer: Any, of_turns: str = "") -> None:
        """The added tokens in `of_turns` count as special. DeepSeek's tokens for the roles are not marked so."""
        self._tokenizer = tokenizer
        added = tokenizer.added_tokens_decoder.values()
        self._special = {
            token.content
            for token in added
            if token.special or (token.content.strip() and token.content in of_turns and "think" not in token.content)
        }
        self.special = _any_of(list(self._special))
        self.added = _any_of([token.content for token in added if token.content.strip()])

    def hidden_in(self, value: Any) -> Any:
        """`value`, with a BREAK in each special token of each of its strings."""
        if isinstance(value, str):
            return self.special.sub(lambda found: found[0][0] + BREAK + found[0][1:], value)
        if isinstance(value, Mapping):
            return {self.hidden_in(name): self.hidden_in(each) for name, each in value.items()}
        return [self.hidden_in(each) for each in value] if isinstance(value, list | tuple | np.ndarray) else value

    def encode(self, texts: list[str]) -> list[Encoded]:
        """A very long text is tokenized in pieces, since a tokenizer takes about 100 bytes for each character."""
        short = iter(self.encode_whole([text for text in texts if len(text) <= LONGEST_WHOLE]))
        return [next(short) if len(text) <= LONGEST_WHOLE else self._encode_pieces(text) for text in texts]

    def _encode_pieces(self, text: str) -> Encoded:
        """Each piece is tokenized after the end of the one before it, so that it gets no space of its own."""
        ids, spans = [], []
        start = 0
        for piece in in_pieces([Passage(text)]):
            lead_in = text[max(start - LEAD_IN, 0) : start]
            alone, joined = self.encode_whole([lead_in, lead_in + piece.text])
            skipped = len(alone.ids)
            if not np.array_equal(joined.ids[:skipped], alone.ids):  # a token spans the cut
                [joined], lead_in, skipped = self.encode_whole([piece.text]), "", 0
            ids.append(joined.ids[skipped:])
            spans.append((joined.spans[skipped:] + (start - len(lead_in))).astype(np.uint32))
            start += len(piece.text)
        return Encoded(np.concatenate(ids), np.concatenate(spans))

    def encode_whole(self, texts: list[str]) -> list[Encoded]:
        if not texts:
            return []
        options = {"add_special_tokens": False, "return_offsets_mapping": True, "return_attention_mask": False}
        try:
            usual = self._tokenizer(texts, verbose=False, **options)
        except TypeError as error:
            raise ValueError("a message holds half of a surrogate pair, such as a cut emoji; remove it") from error
        results = []
        for text, ids, spans in zip(texts, usual["input_ids"], usual["offset_mapping"], strict=True):
            if BREAK in text:
                encoding = self._break_remover.encode(text, add_special_tokens=False)
                ids, spans = encoding.ids, encoding.offsets
            results.append(Encoded(np.array(ids, np.uint32), np.array(spans, np.int64).reshape(-1, 2)))
        return results

    @functools.cached_property
    def _break_remover(self) -> tokenizers.Tokenizer:
        """A copy that looks for special tokens first, and removes each BREAK afterwards."""
        state = json.loads(self._tokenizer.backend_tokenizer.to_str())
        for token in state["added_tokens"]:
            token["normalized"] = token["normalized"] and token["content"] not in self._special
        removal = {"type": "Replace", "pattern": {"String": BREAK}, "content": ""}
        state["normalizer"] = {"type": "Sequence", "normalizers": [removal, *filter(None, [state["normalizer"]])]}
        return tokenizers.Tokenizer.from_str(json.dumps(state | {"truncation": None, "padding": None}))


def _any_of(words: list[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(words, key=len, reverse=True))) or "(?!)")
