"""The speed targets. Each compares fastfeed with the best of some peers, within one run."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from bench.models import (
    BF16,
    FP32,
    GEMMA4,
    GPT2,
    HYBRID,
    LLAMA_1B,
    LLAMA_8B,
    LORA,
    LORA_4_BITS,
    MISTRAL,
    MIXTURE,
    QWEN2,
    QWEN3,
    SMOLLM2,
)

OURS = "fastfeed"


@dataclass(frozen=True)
class Target:
    title: str
    group: str
    peer: str | None  # part of the peers' names; None for a limit, in seconds or bytes
    goal: float  # peer / fastfeed at least, or that limit
    device: str = "cpu"
    metric: str = "seconds"
    ours: str = OURS
    as_time: bool = False  # whether it reads as a share of the peer's time, even where that is under 1

    def judge(self, results: list[dict[str, Any]]) -> tuple[float, bool] | None:
        """The figure and whether it meets the goal, or None if it was not measured."""
        rows = [row for row in results if row["group"] == self.group and row.get(self.metric)]
        ours = [row[self.metric] for row in rows if row["name"] == self.ours]
        if self.peer is None:
            return (ours[0], ours[0] <= self.goal) if ours else None
        peers = [row[self.metric] for row in rows if self.peer in row["name"]]
        return (min(peers) / ours[0], min(peers) / ours[0] >= self.goal) if ours and peers else None


class Job(NamedTuple):
    """A step that other trainers publish a figure for. It has no dropout."""

    model: str
    weights: str
    rows: int
    seq_len: int
    fp8: bool = False
    offloads: bool = False  # its checkpoints, to the host's memory

    @property
    def group(self) -> str:
        how = " in fp8" * self.fp8 + ", offloaded" * self.offloads
        return f"step of {self.model}, {self.weights}{how}, {self.rows} x {self.seq_len:,}"


def host_group(model: str, is_packed: bool = False, weights: str = FP32) -> str:
    return f"host's time for {model}" + f" with {weights}" * (weights != FP32) + " on packed chats" * is_packed


def card_group(model: str, weights: str, rows: int) -> str:
    return f"step of {model}, {weights}, {rows} x 512"


def optimizer_group(model: str) -> str:
    return f"clipping and AdamW for {model}"


def paths_group(model: str) -> str:
    return f"loss in bf16 at the head of {model}"


USUAL_ROWS, SMALL_ROWS, LORA_ROWS = 16, 4, 8
GPT2_CARD, LLAMA_CARD = (card_group(model, FP32, USUAL_ROWS) for model in (GPT2, SMOLLM2))
SMALL_LLAMA_CARD = card_group(SMOLLM2, FP32, SMALL_ROWS)
HOST_SHARES = {GPT2: 1.0, SMOLLM2: 0.7, QWEN3: 0.7}  # of stock's
TOKENS_A_SECOND = {
    Job(GPT2, BF16, 64, 1024): 570e3,
    Job(QWEN2, BF16, 32, 1024): 165e3,
    Job(QWEN3, LORA, 2, 2048): 120e3,
    Job(LLAMA_8B, LORA, 2, 2048): 18e3,
    Job(LLAMA_8B, LORA, 2, 2048, fp8=True): 25e3,
}
IN_4_BITS = Job(MISTRAL, LORA_4_BITS, 1, 2048)  # with gradient checkpointing
OFFLOADED = IN_4_BITS._replace(offloads=True)  # as Unsloth's are
# These are also timed unmodified.
BESIDE_STOCK = [Job(MIXTURE, BF16, 8, 512), Job(HYBRID, BF16, 8, 512), Job(GEMMA4, LORA, 2, 2048)]
RESERVED = "reserved_bytes"
EAGER = "fastfeed, no graphs"
OURS_IN_FP32 = "fastfeed, fp32 weights"
TORCHS_ADAMW = "torch's fused, fp32 weights"
UNCLIPPED = "AdamW without clipping, fp32 weights"
PRODUCTS = "the three products alone"
HEADS = {GPT2: (768, 50_257), QWEN3: (1024, 151_936), LLAMA_8B: (4096, 128_256)}
GRAPHED_HOST_SHARES = {GPT2: 0.4, SMOLLM2: 0.15}
GPT2_STEP = "whole step of GPT-2 small"
LLAMA_STEP = "whole step of a Llama, SmolLM2-135M"
BERT_SCRIPT = "BERT under Trainer"
TRL_SCRIPT = "TRL by one import"
MEMORY = "peak_bytes"
TENTH = "fastfeed, a tenth of the documents"
SIZES = ("", ", ten times the size")
LOADED = ("a shuffled Dataset", "a column of ragged lists", "one padded row", "one long record")
STREAMS = ("a generator", "a streaming dataset")

TARGETS = [
    Target("The feed, against the best DataLoader", "feed", "DataLoader", 12),
    Target("The feed, against indexing two tensors", "feed", "indexing", 2),
    Target(
        "The feed from a file in the page cache, against a DataLoader over RAM",
        "feed",
        "DataLoader",
        2,
        ours="fastfeed, from a file in the page cache",
    ),
    Target("An epoch's first batch, with ten times the rows", "first batch of an epoch", "a tenth of the rows", 1 / 2),
    Target("A mixture of 8 sources, against one source", "mixing", "one source", 1 / 1.5),
    Target("A mixture of 8 sources, against interleave_datasets", "mixing", "interleave_datasets", 10),
    *(
        Target(f"A stream from {source}, against the best DataLoader", f"streaming from {source}", "DataLoader", 5)
        for source in STREAMS
    ),
    Target("A loop's wait at a stream's edges, against its whole time", "a stream's edges", "whole loop", 100),
    Target("Memory for a stream of ten times the length", "a stream's memory", "a tenth", 1 / 1.2, metric=MEMORY),
    *(
        Target(f"{title}, against DataLoader with {workers} workers", f"{job}, {group} workers", "DataLoader", goal)
        for title, job, goal in (
            ("A weighted sampler over stored rows", "weighted sampler", 5),
            ("A weighted sampler over rows of tokens", "weighted tokens", 5),
            ("A batch sampler of one's own", "own batch sampler", 1),
            ("A dataset that augments", "random crops", 1),
        )
        for workers, group in (("no", "no"), ("its", "with"))
    ),
    Target("batch_at, with ten times the rows", "batch_at", "a tenth of the rows", 1 / 1.2),
    Target("The loss, against eager", "loss", "eager", 1.15),
    Target("The loss, against eager", "loss", "eager", 3, metric=MEMORY),
    Target("The loss, against torch's own", "loss", "torch's own", 1),
    Target("The loss with half its targets ignored, against eager", "loss, half the targets ignored", "eager", 1.8),
    *(
        Target("The loss at Llama's vocabulary, against torch's own", "loss, Llama's vocabulary", "large chunks", *goal)
        for goal in ((1,), (1 / 1.2, "cpu", MEMORY))
    ),
    Target("A whole step of GPT-2 small, against stock", GPT2_STEP, "stock, eager", 1.47),
    *(
        Target(
            f"The host's time for {model} without graphs, against stock",
            host_group(model),
            "stock",
            1 / share,
            ours=EAGER,
            as_time=True,
        )
        for model, share in HOST_SHARES.items()
    ),
    *(
        Target(
            f"The host's time for {model} with graphs, against stock",
            host_group(model, is_packed=True),
            "stock",
            1 / share,
            as_time=True,
        )
        for model, share in GRAPHED_HOST_SHARES.items()
    ),
    Target(
        f"The host's time for {SMOLLM2} with LoRA, against peft",
        host_group(SMOLLM2, weights=LORA),
        "stock",
        1 / 0.9,
        ours=EAGER,
        as_time=True,
    ),
    Target("AdamW on fp32 weights, against torch's fused one", UNCLIPPED, TORCHS_ADAMW, 1),
    Target("Planning the packs of a million documents", "planning packs", None, 2, ours=TENTH),
    Target("Planning the packs of ten times as many", "planning packs", TENTH, 1 / 12),
    Target("Packed messages, against padding to 512", "training on messages", "padded to 512", 12),
    Target("Packed messages, against padding to the longest", "training on messages", "padded to the longest", 2),
    Target("Packed messages, against grouping by length", "training on messages", "grouped by length", 0.95),
    Target(
        "Packed messages in rows of 1,024, against grouping by length",
        "training on messages",
        "grouped by length",
        0.95,
        ours="fastfeed, rows of 1,024",
    ),
    Target("SmolLM2 on packed chats, against stock padded to the longest", "training on chats", "padded", 2),
    Target("Ragged rows, against a DataLoader", "ragged rows", "DataLoader", 10),
    Target("Masking, against a DataLoader", "masking", "DataLoader", 10),
    Target("Sliding windows, against a DataLoader", "sliding windows", "DataLoader", 10),
    Target("A TimeSeriesDataSet with its collator, against its DataLoader", "time series dataset", "DataLoader", 10),
    Target("Large dense rows, against a DataLoader", "large dense rows", "DataLoader", 1),
    *(
        Target(
            f"Loading small text files{size}, against one file", f"loading small text files{size}", "one file", 1 / 3
        )
        for size in SIZES
    ),
    *(
        Target(
            f"Loading a shuffled Dataset{size}, against unshuffled", f"loading {LOADED[0]}{size}", "own order", 1 / 3
        )
        for size in SIZES
    ),
    *(
        Target(f"Memory for loading {source}{size}", f"loading {source}{size}", None, 256e6, metric=MEMORY)
        for source in LOADED
        for size in SIZES
    ),
    Target("Parsing a million messages", "loading a chat export", None, 20),
    *(
        Target("Parsing ten times the messages", "loading a chat export", "a tenth", 1 / 12, metric=metric)
        for metric in ("seconds", MEMORY)
    ),
    Target("Reading a chat of ten times the turns", "loading a long chat with calls", "a tenth", 1 / 12),
    Target("The loss at GPT-2's shape", "loss", None, 3.5e-3, "cuda"),
    Target("The loss, against eager", "loss", "eager", 2, "cuda"),
    Target("The loss, against Liger", "loss", "Liger", 2, "cuda"),
    Target("The loss, against torch.compile", "loss", "compile", 1, "cuda"),
    Target("A whole step of GPT-2 small, against stock", GPT2_CARD, "stock, eager", 3, "cuda"),
    Target("The same, both compiled", GPT2_CARD, "stock, compiled", 1.1, "cuda", ours="fastfeed, compiled"),
    Target("A whole step of SmolLM2, against stock", LLAMA_CARD, "stock, eager", 2.2, "cuda"),
    Target("A whole step of SmolLM2, against Liger", LLAMA_CARD, "all its patches", 1.1, "cuda"),
    Target("SmolLM2 at 4 x 512, against stock", SMALL_LLAMA_CARD, "stock, eager", 3.5, "cuda"),
    Target("GPT-2 small at 400k tokens/s", GPT2_CARD, None, USUAL_ROWS * 512 / 400e3, "cuda"),
    *(
        Target(
            f"Clipping and AdamW for {model} in bf16, against torch's in fp32",
            optimizer_group(model),
            TORCHS_ADAMW,
            1 / 0.6,
            "cuda",
            as_time=True,
        )
        for model in (GPT2, QWEN3)
    ),
    *(
        Target(f"The loss of {model}, against its three products", paths_group(model), PRODUCTS, 1 / 1.15, "cuda")
        for model in HEADS
    ),
    Target("Llama 1B with LoRA, against peft", card_group(LLAMA_1B, LORA, LORA_ROWS), "stock, eager", 2, "cuda"),
    *(
        Target(f"The host's time for a replayed step of {model}", group, None, before / 3, "cuda", "host_seconds")
        for model, group, before in ((GPT2, GPT2_CARD, 17e-3), (SMOLLM2, LLAMA_CARD, 25e-3))
    ),
    Target(f"{BERT_SCRIPT}, against stock", BERT_SCRIPT, "stock", 2, "cuda"),
    Target(f"{TRL_SCRIPT}, against stock", TRL_SCRIPT, "stock", 2.5, "cuda"),
    *(
        Target(f"A {job.group}, at {rate / 1e3:.0f}k tokens/s", job.group, None, job.rows * job.seq_len / rate, "cuda")
        for job, rate in TOKENS_A_SECOND.items()
    ),
    Target("Memory reserved for LoRA on a 7B model in 4 bits", IN_4_BITS.group, None, 5.8e9, "cuda", RESERVED),
    Target("The same, with checkpoints offloaded as Unsloth's are", OFFLOADED.group, None, 5.8e9, "cuda", RESERVED),
    Target("The host's time for a batch", "feed, host time", None, 5e-6, "cuda"),
]
