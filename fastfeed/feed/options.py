"""Check a feed's arguments, and sort them into those for reading the data and those for serving it."""

from dataclasses import dataclass
from typing import Any

import torch

from fastfeed import arguments, backends
from fastfeed.arguments import integer, one_of, optional_integer
from fastfeed.backends import Backend
from fastfeed.constants import MAX_SEQ_LEN, OVERFLOWS
from fastfeed.source.options import Reading, ReadOptions
from fastfeed.source.tokens import WIDE_IDS


@dataclass(frozen=True)
class Options:
    """The checked arguments that say how data is served."""

    device: torch.device
    backend: Backend
    residency: str
    output: str
    seq_len: int | None
    pack: bool
    vocab_size: int | None
    overflow: str | None
    ignore_index: int
    pad_candidates: tuple[int | None, ...]  # `pad_id`, `eos_id`, and then the tokenizer's

    @property
    def joins_documents(self) -> bool:
        """Whether packing lays documents end to end, since a pair has no `position_ids` to keep them apart."""
        return self.pack and self.output == "pair"

    @property
    def pad_id(self) -> int:
        """The id that pads `input_ids`. It is the first candidate that the model can look up."""
        limit = self.vocab_size or WIDE_IDS
        return next((pad for pad in self.pad_candidates if pad is not None and 0 <= pad < limit), 0)


def for_reading(
    seq_len: int | None,
    pad_id: int | None,
    eos_id: int | None,
    pack: bool,
    tokenizer: Any,
    token_dtype: Any,
    overflow: str | None,
    ignore_index: int,
) -> ReadOptions:
    return ReadOptions(
        pad_id=optional_integer("pad_id", pad_id, -(2**63), 2**63 - 1),
        eos_id=optional_integer("eos_id", eos_id, 0, 2**32 - 1),
        tokenizer=arguments.tokenizer(tokenizer),
        token_dtype=arguments.token_dtype(token_dtype),
        seq_len=optional_integer("seq_len", seq_len, 1, MAX_SEQ_LEN),
        pack=bool(pack),
        overflow=None if overflow is None else one_of("overflow", overflow, *OVERFLOWS),
        ignore_index=integer("ignore_index", ignore_index, -(2**63), 2**63 - 1),
        text_reader=read_text,
    )


def for_serving(
    reading: ReadOptions, device: torch.device, output: str, vocab_size: int | None, residency: str, backend: str
) -> Options:
    return Options(
        device=device,
        backend=backends.feed_backend(backend, device),
        residency=one_of("residency", residency, "auto", "device", "host"),
        output=one_of("output", output, "dict", "pair"),
        seq_len=reading.seq_len,
        pack=reading.pack,
        vocab_size=optional_integer("vocab_size", vocab_size, 1),
        overflow=reading.overflow,
        ignore_index=reading.ignore_index,
        pad_candidates=reading.pad_candidates,
    )


def read_text(data: Any, options: ReadOptions, reading: Reading) -> Any:
    """Read a source that may hold chats. Only data with a tokenizer imports the chat package."""
    from fastfeed.chat import builder

    return builder.read_text(data, options, reading)
