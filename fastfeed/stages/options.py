"""FastFeed's checked arguments, as the stages take them."""

from dataclasses import dataclass

import torch

from fastfeed import corpus


@dataclass(frozen=True)
class Options:
    device: torch.device
    backend: str
    residency: str
    output: str
    seq_len: int | None
    pack: bool
    vocab_size: int | None
    pads: tuple[int | None, ...]  # ids that could stand for padding, best first

    def home(self, on_host: bool) -> tuple[torch.device, str]:
        """Where the data lives, and the backend that gathers there."""
        return (torch.device("cpu"), "numba") if on_host else (self.device, self.backend)

    @property
    def pad(self) -> int:
        """What fills `input_ids` where there is no token: it must be an id that the model can look up."""
        limit = self.vocab_size or corpus.WIDE_IDS
        return next((pad for pad in self.pads if pad is not None and 0 <= pad < limit), 0)
