"""Count the cost of the CUDA path with no GPU: `python -m bench.ledger` prints the tables in docs/ledger.md."""

import torch
from transformers import GPT2Config, GPT2LMHeadModel, LlamaConfig, LlamaForCausalLM

from bench import peers, report
from fastfeed import FastFeed, fuse
from tests.gpusim.ledger import Counts, Ledger

BATCH, SEQ_LEN, DEPTH = 16, 512, 768
TRACEABLE = [name for name in peers.LOSSES if not name.startswith(("compile", "Cut", "quack"))]
FEED_STEPS = 256
PACKED_SHAPES = [
    (2, 4096, 300),
    (2, 4096, 16),
    (16, 512, 128),
    (16, 512, 16),
    (64, 128, 32),
]  # rows, their length, a document's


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


def packed_step(rows: int, seq_len: int, length: int, hinted: bool = True) -> Counts:
    """Two layers of Llama on documents of about `length` tokens. With no hint, a batch takes the masked path."""
    sizes = {"hidden_size": DEPTH, "intermediate_size": 2048, "num_attention_heads": 12, "num_hidden_layers": 2}
    with torch.device("meta"):
        model = LlamaForCausalLM(LlamaConfig(**sizes, max_position_embeddings=seq_len))
    lengths = torch.randint(
        length * 2 // 3,
        length * 4 // 3 + 1,
        (8 * rows * seq_len // length,),
        generator=torch.Generator().manual_seed(0),
    )
    with Ledger() as card:
        fuse(model.to_empty(device="cuda"))
        batch = next(iter(FastFeed([[1] * size for size in lengths.tolist()], rows, seq_len=seq_len, pack=True)))
        if not hinted:
            batch["position_ids"] = batch["position_ids"].clone()
        with card.counting() as counts:
            with torch.autocast("cuda", torch.bfloat16):
                result = model(**batch).loss
            result.backward()
    return counts


def attention_table() -> str:
    rows = []
    for shape in PACKED_SHAPES:
        chosen, masked = packed_step(*shape), packed_step(*shape, hinted=False)
        path = "mask" if chosen.masked_tiles else "variable-length"
        figures = [f"{chosen.tiles:,}", f"{masked.tiles:,}", f"{chosen.peak / 1e9:.2f}", f"{masked.peak / 1e9:.2f}"]
        rows.append(["{} x {:,}, documents of about {}".format(*shape), path, *figures, str(chosen.waits)])
    return report.table(["packed rows", "path", "tiles", "with a mask", "peak GB", "with a mask", "host waits"], rows)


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
    print(attention_table())
    print(table(f"feed, {FEED_STEPS} batches", {name: feed(name) for name in ("fastfeed", "indexing")}))
