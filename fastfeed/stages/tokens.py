"""corpus -> samples -> gather, for language-model data."""

import copy

import numpy as np

from fastfeed import corpus, samples
from fastfeed.gather import Gather
from fastfeed.gather.disk import DiskGather
from fastfeed.gather.tokens import TokenGather
from fastfeed.residency import stays_on_host
from fastfeed.schedule import Tail
from fastfeed.source.flat import Tokens
from fastfeed.stages.options import Options
from fastfeed.state import describe_tokens


class TokenStages:
    gather: Gather
    tail = Tail.FILLED

    def __init__(self, source: Tokens, options: Options, seed: int) -> None:
        self._options, self._layout = options, samples.Layout(source, options.seq_len, options.pack)
        size = corpus.estimate_bytes(source, options.vocab_size)
        self.on_host = stays_on_host(options.residency, size, source.on_disk, options.device)
        self._data: Tokens | corpus.Corpus = source
        if not (self.on_host and source.on_disk):
            self._data = corpus.load(source, options.home(self.on_host)[0], options.vocab_size)
        self.description = describe_tokens(source, self._layout.seq_len, options.pack)
        self._build(seed)

    def reseeded(self, seed: int) -> "TokenStages":
        if not self._options.pack:  # nothing else here depends on the seed
            return self
        other = copy.copy(self)
        other._build(seed)
        return other

    def _build(self, seed: int) -> None:
        options, cut = self._options, self._layout.cut(seed)
        self.count, self._used = cut.count, cut.tokens_a_row()
        if isinstance(self._data, Tokens):
            self.gather = DiskGather(self._data, cut, options.pad, options.output, options.vocab_size)
        else:
            device, backend = options.home(self.on_host)
            self.gather = TokenGather(self._data, cut.to(device), options.pad, options.output, backend)

    def summary(self, dropped: np.ndarray, filler: int) -> list[str]:
        """Accounts for an epoch that leaves out the `dropped` samples, and adds `filler` rows."""
        layout, lost = self._layout, int(self._used[dropped].sum())
        served, cells = int(self._used.sum()) - lost, (self.count - len(dropped) + filler) * layout.seq_len
        return [
            f"{'packed ' * self._options.pack}rows of {layout.seq_len} tokens",
            f"fill {served / cells:.1%}",
            f"{served:,} tokens served",
            f"{cells - served:,} padded",
            f"{layout.leftover + lost:,} left out",
        ]
