"""Count the cost of the CUDA path with no GPU: `python -m bench.ledger` prints the tables in docs/ledger.md."""

import torch
from transformers import GPT2Config, GPT2LMHeadModel

from bench import peers, report
from fastfeed import FastFeed, fuse
from tests.gpusim.ledger import Counts, Ledger

BATCH, SEQ_LEN, DEPTH = 16, 512, 768
TRACEABLE = [name for name in peers.LOSSES if not name.startswith(("compile", "Cut", "quack"))]
FEED_STEPS = 256


def loss(name: str, rows: int = BATCH * SEQ_LEN, vocab: int = 50257, **options: object) -> Counts:
    """Forward and backward under bf16 autocast, from fp32 hidden states and weights."""
    with Ledger() as card:
        loss_of = peers.LOSSES[name]()
        leaves = [torch.empty(size, DEPTH, device="cuda", requires_grad=True) for size in (rows, vocab)]
        targets = torch.randint(0, vocab, (rows,), device="cuda")
        with card.counting() as counts:
            with torch.autocast("cuda", torch.bfloat16):
                result = loss_of(*leaves, targets, **options)
            torch.autograd.grad(result[0] if isinstance(result, tuple) else result, leaves)
    return counts


def step(fused: bool) -> Counts:
    """GPT-2 small, forward and backward under bf16 autocast."""
    with torch.device("meta"):
        model = GPT2LMHeadModel(GPT2Config())
    with Ledger() as card:
        model.to_empty(device="cuda").tie_weights()
        ids = torch.randint(0, 50257, (BATCH, SEQ_LEN), device="cuda")
        with card.counting() as counts:
            with torch.autocast("cuda", torch.bfloat16):
                result = (fuse(model) if fused else model)(ids, labels=ids).loss
            result.backward()
    return counts


def feed(name: str) -> Counts:
    """An epoch of FEED_STEPS batches."""
    rows = torch.randint(0, 50257, (FEED_STEPS * BATCH, SEQ_LEN))
    with Ledger() as card:
        ours, x, y = FastFeed(rows, BATCH), rows.to("cuda"), rows.to("cuda")
        with card.counting() as counts:
            order = () if name == "fastfeed" else torch.randperm(len(rows), device="cuda").split(BATCH)
            for _ in ours if name == "fastfeed" else ((x[perm], y[perm]) for perm in order):
                pass
    return counts


def table(title: str, counted: dict[str, Counts]) -> str:
    rows = [
        [name, f"{c.launches:,}", f"{c.bytes / 1e9:,.2f}", f"{c.flops / 1e12:.2f}", f"{c.peak / 1e9:.2f}", str(c.waits)]
        for name, c in counted.items()
    ]
    return report.table([title, "launches", "GB moved", "TFLOP", "peak GB", "host waits"], rows)


if __name__ == "__main__":
    for rows, vocab in ((8192, 50257), (8192, 128_256), (81_920, 50257)):
        names = [name for name in TRACEABLE if peers.is_installed(name)]
        print(table(f"loss, {rows:,} x {DEPTH} x {vocab:,}", {name: loss(name, rows, vocab) for name in names}))
    print(table("GPT-2 small, forward and backward", {"fused": step(True), "stock": step(False)}))
    print(table(f"feed, {FEED_STEPS} batches", {name: feed(name) for name in ("fastfeed", "indexing")}))
