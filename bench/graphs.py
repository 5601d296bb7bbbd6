"""Count a step whose layers are replayed as CUDA graphs, beside the eager fused one, on packed chats."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np
import torch

from bench import models, report, training, variants
from fastfeed import FastFeed
from tests.gpusim.ledger import Counts, Ledger

SHAPES = [(16, 512), (4, 512)]
FULL_STEPS = 8  # of an epoch, before its short last one


class Run(NamedTuple):
    step: Counts  # of the last full batch
    peak: int  # bytes, of everything
    captures: int  # CUDA graphs in the run: one for forward and one for backward


def chats(tokens: int) -> dict[str, list[list[int]]]:
    """Conversations of 60 to 500 tokens, which each learn their last 20 to 60%."""
    rng = np.random.default_rng(0)
    lengths = rng.integers(60, 500, tokens)
    lengths = lengths[lengths.cumsum() <= tokens]
    ids = [rng.integers(3, 40_000, length).tolist() for length in lengths]
    cuts = [int(len(each) * rng.uniform(0.4, 0.8)) for each in ids]
    return {"input_ids": ids, "labels": [[-100] * cut + each[cut:] for each, cut in zip(ids, cuts, strict=True)]}


def run(
    variant: str, rows: int, seq_len: int, name: str = models.SMOLLM2, memory: int = 80 << 30, **changes: Any
) -> Run:
    """An epoch with a short last batch, a validation that returns its logits, and one more step."""
    with Ledger(memory=memory) as card:
        model, _ = variants.without_values(name, variant, models.FP32, "cuda", **changes)
        update = training.updater(model, is_ours=True)
        feed = FastFeed(chats((FULL_STEPS + 2) * rows * seq_len), rows, seq_len=seq_len, pack=True, pad_id=0)
        batches = list(feed)[: FULL_STEPS + 1]
        batches[-1] = {key: value[:-1] if torch.is_tensor(value) else value for key, value in batches[-1].items()}
        peaks = []

        def step(batch: dict[str, Any]) -> Counts:
            peaks.append(card.peak)
            with card.counting() as counts:
                with torch.autocast("cuda", torch.bfloat16):
                    loss = model(**batch).loss
                loss.backward()
                update()
            return counts

        counted = [step(batch) for batch in batches]
        with torch.no_grad(), torch.autocast("cuda", torch.bfloat16):
            model.eval()(**batches[0])
        model.train()
        step(batches[0])
        return Run(counted[-2], max(*peaks, card.peak), len(card.graphs))


def padded_run(variant: str, steps: int, name: str = models.SMOLLM2, **changes: Any) -> list[Counts]:
    """Counts each step on up to 16 rows, padded to 100 to 500 tokens. A step's `peak` is that of everything."""
    rng = np.random.default_rng(0)
    with Ledger() as card:
        model, _ = variants.without_values(name, variant, models.FP32, "cuda", **changes)
        update = training.updater(model, is_ours=True)
        counted = []
        for step, length in enumerate(rng.integers(100, 500, steps).tolist()):
            ids = torch.zeros(16 if step % 10 < 9 else 11, length, dtype=torch.int64, device="cuda")
            with card.counting() as counts:
                with torch.autocast("cuda", torch.bfloat16):
                    loss = model(input_ids=ids, attention_mask=torch.ones_like(ids), labels=ids).loss
                loss.backward()
                update()
            counted.append(dataclasses.replace(counts, peak=card.peak))
        return counted


def table() -> str:
    rows = []
    for shape in SHAPES:
        for variant in (variants.FUSED, variants.GRAPHED):
            counts, peak, captures = run(variant, *shape)
            work = [
                f"{counts.launches:,}",
                f"{counts.bytes / 1e9:.1f}",
                f"{counts.flops / 1e12:.2f}",
                str(counts.waits),
            ]
            rest = [f"{peak / 1e9:.2f}", str(captures)]
            rows.append(["{} x {}".format(*shape), variant, *work, *rest])
    counted = ["launches", "GB moved", "TFLOP", "host waits", "peak GB of the run", "CUDA graphs captured"]
    return report.table([models.SMOLLM2, "", *counted], rows)
