"""The speed targets. Each compares fastfeed with the best of some peers, within one run."""

from dataclasses import dataclass
from typing import Any

OURS = "fastfeed"


@dataclass(frozen=True)
class Target:
    group: str
    peer: str | None  # part of the peers' names; None for a limit, in seconds or bytes
    goal: float  # peer / fastfeed at least, or that limit
    device: str = "cpu"
    metric: str = "seconds"
    ours: str = OURS

    def judge(self, results: list[dict[str, Any]]) -> tuple[float, bool] | None:
        """The figure and whether it meets the goal, or None if it was not measured."""
        rows = [row for row in results if row["group"] == self.group and row.get(self.metric)]
        ours = [row[self.metric] for row in rows if row["name"] == self.ours]
        if self.peer is None:
            return (ours[0], ours[0] <= self.goal) if ours else None
        peers = [row[self.metric] for row in rows if self.peer in row["name"]]
        return (min(peers) / ours[0], min(peers) / ours[0] >= self.goal) if ours and peers else None


SIZES = ("", ", ten times the size")
LOADED = ("a shuffled Dataset", "a column of ragged lists", "one padded row", "one long record")

TARGETS = [
    Target("feed", "DataLoader", 12),
    Target("feed", "indexing", 2),
    Target("first batch of an epoch", "fastfeed, a tenth of the rows", 0.5),
    Target("mixing", "one source", 1 / 1.5),
    Target("mixing", "interleave_datasets", 10),
    Target("batch_at", "a tenth of the rows", 1 / 1.2),
    Target("loss", "eager", 1.15),
    Target("loss", "eager", 3, metric="peak_bytes"),
    Target("loss", "torch's own", 1),
    Target("loss, half the targets ignored", "eager", 1.8),
    Target("loss, Llama's vocabulary", "torch's own, large chunks", 1),
    Target("loss, Llama's vocabulary", "torch's own, large chunks", 1 / 1.2, metric="peak_bytes"),
    Target("planning packs", None, 2, ours="fastfeed, a tenth of the documents"),
    Target("planning packs", "fastfeed, a tenth of the documents", 1 / 12),
    Target("training on messages", "padded to 512", 12),
    Target("training on messages", "padded to the longest", 2),
    Target("ragged rows", "DataLoader", 10),
    Target("masking", "DataLoader", 10),
    Target("sliding windows", "DataLoader", 10),
    Target("large dense rows", "DataLoader", 1),
    *(Target(f"loading small text files{size}", "in one file", 1 / 3) for size in SIZES),
    *(Target(f"loading a shuffled Dataset{size}", "in its own order", 1 / 3) for size in SIZES),
    *(Target(f"loading {source}{size}", None, 256e6, metric="peak_bytes") for source in LOADED for size in SIZES),
    Target("loading a chat export", None, 20),
    *(Target("loading a chat export", "a tenth", 1 / 12, metric=metric) for metric in ("seconds", "peak_bytes")),
    Target("loss", None, 3.5e-3, "cuda"),
    Target("loss", "eager", 2, "cuda"),
    Target("loss", "Liger", 2, "cuda"),
    Target("loss", "compile", 1, "cuda"),
    Target("whole step", "stock, eager", 2, "cuda"),
    Target("whole step", "stock, compiled", 1.1, "cuda", ours="fastfeed, compiled"),
    Target("feed, host time", None, 5e-6, "cuda"),
]
