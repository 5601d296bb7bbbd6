"""Count the cost of the CUDA path with no GPU: `python -m bench.ledger` writes bench/results/ledger.md."""

import dataclasses
import importlib.metadata
import itertools
import warnings
from collections.abc import Callable, Iterable, Iterator

import torch
from transformers import (
    BertConfig,
    BertForMaskedLM,
    GPT2Config,
    GPT2LMHeadModel,
    LlamaConfig,
    LlamaForCausalLM,
)

from bench import graphs, models, peers, report, sft, training, variants
from fastfeed import FastFeed, fuse, masked, mix
from fastfeed.models import layers as fused_layers
from fastfeed.models.graphs.cache import CAPTURE_AT
from tests.gpusim.ledger import Counts, Ledger
from tests.support.oracles import bert_tokenizer

BATCH, SEQ_LEN, DEPTH = 16, 512, 768
TRACEABLE = [name for name in peers.LOSSES if not name.startswith(("compile", "Cut", "quack"))]
FEED_STEPS = 256
HEADS = [(576, 49_152), (4096, 32_000), (4096, 128_256), (1152, 262_144)]  # SmolLM2, Llama 2 and 3, Gemma 3
GRID_ROWS = [256, 2048, 8192, 16_384]
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
SPARSE_CASES = ["prompts", "padding", "filler rows", "masked"]
PACKED_SHAPES = [
    (2, 4096, 300),
    (2, 4096, 16),
    (16, 512, 128),
    (16, 512, 16),
    (64, 128, 32),
]  # rows, their length, a document's
LORA_STEPS = [
    (models.SMOLLM2, models.LORA_DROPOUT, 16),
    (models.LLAMA_1B, models.LORA, 8),
    (models.LLAMA_8B, models.LORA, 8),
]  # and their rows
MIXTURE_ROWS = 8
PATH = report.RESULTS / "ledger.md"
PAGE = """\
# The cost ledger

Written by `python -m bench.ledger`, with {versions}. See [the method](README.md#the-ledger).

Every figure is counted on a simulated GPU, and none is timed.

## The step

Forward, backward, clipping and AdamW at 16 x 512, under bf16 autocast. *Fused* rows have fastfeed's AdamW, and the \
others torch's fused one. *Fused, graphs* is the default, and a replay is one launch.

{}
{}
{}
## More with LoRA

Two and three layers are counted, and each further one counts as the third. No row loses updates.

{}
## LoRA in 4 bits

A 7B model with 49,152 tokens at 1 x 2,048, with gradient checkpointing. The peak is that of everything in a step, and \
leaves out the allocator's gaps. Two and three layers are counted.

{}
## A mixture of experts

Forward and backward in bf16 at 8 x 512, with the router's loss. The unmodified model runs transformers' grouped \
matmuls. Attention counts as a matmul.

{}
## A hybrid, and Gemma 4

Forward and backward in bf16 at 8 x 512. Packed rows hold documents of about 128 tokens. The gated delta rule runs in \
torch, as it does without flash-linear-attention.

{}
## Under TRL

`compute_loss`, backward, clipping and AdamW of TRL's SFTTrainer, with its gradient checkpointing and no graphs, on \
SmolLM2-135M. No row loses updates. The rows are 16 x 512, packed from documents of about 128 tokens, of \
which the second half is learnt.

{}
## CUDA graphs

A step on packed chats with fp32 weights. The run is an epoch with a short last batch, a validation that returns \
its logits, and one more step. With 80 GB, the graph stays throughout.

{}
## The feed

{}
## Attention

Two layers of 12 heads, in a fused Llama.

{}
## The loss

{}
{}
From a feed into a fused model with no layers, against a copy of the same batch, whose ignored rows are not known:

{}
### At every size of head

Each cell is *peak / traffic*, as shares of eager's, and the lowest of each is bold.

{}"""


def loss(
    name: str,
    rows: int = BATCH * SEQ_LEN,
    vocab: int = 50257,
    depth: int = DEPTH,
    dtype: torch.dtype = torch.float32,
    frozen: bool = False,
    capability: tuple[int, int] = (9, 0),
    **options: object,
) -> Counts:
    """Forward and backward under bf16 autocast, from hidden states and weights in `dtype`."""
    with Ledger(capability) as card:
        loss_of = peers.LOSSES[name]()
        hidden = torch.empty(rows, depth, device="cuda", dtype=dtype, requires_grad=True)
        weight = torch.empty(vocab, depth, device="cuda", dtype=dtype, requires_grad=not frozen)
        targets = torch.randint(0, vocab, (rows,), device="cuda")
        with card.counting() as counts:
            with torch.autocast("cuda", torch.bfloat16):
                result = loss_of(hidden, weight, targets, **options)
            torch.autograd.grad(result[0] if isinstance(result, tuple) else result, [hidden, weight][: 2 - frozen])
    return counts


def step(
    variant: str,
    name: str = models.GPT2,
    weights: str = models.FP32,
    with_optimizer: bool = False,
    rows: int = BATCH,
    is_packed: bool = False,
    **changes: int,
) -> Counts:
    """Forward and backward under bf16 autocast, and perhaps clipping and AdamW. With graphs, of a replayed step."""
    if variant == variants.COMPILED:
        counts = _at_full_depth(name, lambda layers: compiled_layers(name, weights, layers))
        return _plus(counts, optimizer_step(name, weights, is_ours=False)) if with_optimizer else counts
    with Ledger() as card:
        model, scope = variants.without_values(name, variant, weights, "cuda", **changes)
        update = training.warm_updater(model, variant in variants.WITH_FUSE) if with_optimizer else model.zero_grad
        ids = torch.randint(0, model.config.vocab_size, (rows, SEQ_LEN), device="cuda")
        batch = packed_batch(rows, SEQ_LEN, 128) if is_packed else {"input_ids": ids, "labels": ids}
        earlier = CAPTURE_AT + (name == models.MIXTURE)  # in its first step, transformers adds hooks to the routers
        for _ in range(1 + (earlier if variant == variants.GRAPHED else is_packed)):  # a first packed call is probed
            with scope(), card.counting() as counts:
                with torch.autocast("cuda", torch.bfloat16):
                    result = model(**batch).loss
                result.backward()
                update()
    return counts


def optimizer_step(name: str, weights: str, is_ours: bool) -> Counts:
    with Ledger() as card:
        model, _ = variants.without_values(name, variants.STOCK, weights, "cuda")
        update = training.warm_updater(model, is_ours)
        training.give_gradients(model)
        with card.counting() as counts:
            update()
    return counts


def _plus(first: Counts, second: Counts) -> Counts:
    return Counts(*map(sum, zip(dataclasses.astuple(first), dataclasses.astuple(second), strict=True)))


def compiled_layers(name: str, weights: str, layers: int) -> Counts:
    from tests.gpusim import inductor

    model, _ = variants.without_values(name, variants.COMPILED, weights, "cpu", num_hidden_layers=layers)
    ids = torch.zeros((BATCH, SEQ_LEN), dtype=torch.int64)
    return inductor.count(lambda **inputs: model(**inputs).loss, input_ids=ids, labels=ids.clone())


def lora_step(variant: str, name: str, weights: str, rows: int, with_optimizer: bool = False) -> Counts:
    return _at_full_depth(
        name, lambda layers: step(variant, name, weights, with_optimizer, rows, num_hidden_layers=layers)
    )


def step_in_4_bits(has_graphs: bool, offloads: bool) -> Counts:
    """Its `peak` includes the weights and the optimizer's state."""

    def counted(layers: int) -> Counts:
        with Ledger() as card:
            with torch.device("meta"):
                base = models.build(models.MISTRAL, torch.bfloat16, use_cache=False, num_hidden_layers=layers)
            models.in_4_bits(base, torch.device("cuda", 0)).gradient_checkpointing_enable(offload=offloads)
            model = fuse(models.with_weights(base, models.LORA_4_BITS), graphs=has_graphs)
            update = training.updater(model, is_ours=True)
            ids = torch.zeros(1, 2048, dtype=torch.int64, device="cuda")
            for _ in range(CAPTURE_AT + 1 if has_graphs else 2):
                with card.counting() as counts:
                    with torch.autocast("cuda", torch.bfloat16):
                        loss = model(input_ids=ids, labels=ids).loss
                    loss.backward()
                    update()
            return dataclasses.replace(counts, peak=card.peak)

    return _at_full_depth(models.MISTRAL, counted)


def four_bit_table() -> str:
    counted = {}
    for offloads, has_graphs in itertools.product((False, True), repeat=2):
        counted["fused" + ", graphs" * has_graphs + ", offloaded" * offloads] = step_in_4_bits(has_graphs, offloads)
    return table("step", counted)


def experts(is_fused: bool) -> Counts:
    """Forward and backward of the experts of one layer of the mixture."""
    with Ledger() as card:
        model, _ = variants.without_values(models.MIXTURE, variants.STOCK, models.BF16, "meta", num_hidden_layers=1)
        layer = model.model.layers[0].mlp.experts.to_empty(device="cuda")
        if is_fused:
            fused_layers.swap(layer)
        choices = MIXTURE_ROWS * SEQ_LEN, model.config.num_experts_per_tok
        chosen = torch.randint(0, layer.num_experts, choices, device="cuda")
        weights = torch.empty(choices, device="cuda", dtype=torch.bfloat16, requires_grad=True)
        x = torch.empty(len(chosen), layer.hidden_dim, device="cuda", dtype=torch.bfloat16, requires_grad=True)
        upstream = torch.empty_like(x)
        with card.counting() as counts:
            layer(x, chosen, weights).backward(upstream)
    return counts


def mixture_table() -> str:
    counted = {
        f"one layer's experts, {each}": experts(each == variants.FUSED) for each in (variants.STOCK, variants.FUSED)
    }
    for variant in (variants.STOCK, variants.FUSED, variants.GRAPHED):
        counted[f"whole model, {variant}"] = step(variant, models.MIXTURE, models.BF16, rows=MIXTURE_ROWS)
    rows = [
        [name, f"{c.launches:,}", *(f"{each / 1e9:.2f}" for each in (c.bytes, c.bytes_outside_matmuls)), str(c.waits)]
        for name, c in counted.items()
    ]
    return report.table([models.MIXTURE, "launches", "GB moved", "outside matmuls", "host waits"], rows)


def family_table() -> str:
    cases = [(variants.STOCK, False), (variants.FUSED, False), (variants.FUSED, True), (variants.GRAPHED, True)]
    counted = {
        f"{name}, {variant}{', packed' * is_packed}": step(variant, name, models.BF16, rows=8, is_packed=is_packed)
        for name, (variant, is_packed) in itertools.product((models.HYBRID, models.GEMMA4), cases)
    }
    return table("step", counted)


def sft_table() -> str:
    """At full depth: under checkpointing, the peak of a few layers does not lead to that of many."""
    cases = itertools.product((models.FP32, models.LORA), sft.VARIANTS)
    return table("SFT step", {f"{weights}, {variant}": sft.step(variant, weights, True) for weights, variant in cases})


def _at_full_depth(name: str, count: Callable[[int], Counts]) -> Counts:
    """Counting takes long, so each layer after the second counts as the third does."""
    two, three = (dataclasses.astuple(count(layers)) for layers in (2, 3))
    more = models.config(name).num_hidden_layers - 2
    return Counts(*(first + more * (second - first) for first, second in zip(two, three, strict=True)))


def step_table(name: str) -> str:
    eager = variants.eager(name)
    rows = []
    for weights, variant in itertools.product(
        models.WEIGHTS, [eager[0], variants.COMPILED, *eager[1:], variants.GRAPHED]
    ):
        c = step(variant, name, weights, with_optimizer=True)
        peak = "" if variant in (variants.COMPILED, variants.GRAPHED) else f"{c.peak / 1e9:.1f}"
        waits = "" if variant == variants.COMPILED else str(c.waits)
        counted = [f"{c.launches:,}", f"{c.bytes / 1e9:.1f}", peak, waits]
        rows.append([weights, variant, variants.loses_updates(variant, weights), *counted])
    return report.table([name, "", "loses updates", "launches", "GB moved", "peak GB", "host waits"], rows)


def sparse_head_share(case: str) -> tuple[float, int]:
    """From a feed into a fused model with no layers: the share of a dense batch's FLOPs, and the waits."""
    ids = torch.randint(5, 15, (BATCH, SEQ_LEN), generator=torch.Generator().manual_seed(0))
    fifth = (torch.arange(SEQ_LEN) >= SEQ_LEN * 4 // 5).expand(BATCH, -1)
    data, options = {
        "prompts": lambda: ({"input_ids": ids, "loss_mask": fifth}, {}),
        "padding": lambda: (ids[:, : SEQ_LEN // 5].tolist(), {"seq_len": SEQ_LEN}),
        "filler rows": lambda: (
            {"input_ids": ids[:3], "loss_mask": (fifth | fifth.flip(1))[:3]},
            {"rank": 1, "world_size": 2},
        ),
        "masked": lambda: (masked(ids, bert_tokenizer(), 0.2), {}),
    }[case]()
    model = (
        BertForMaskedLM(BertConfig(num_hidden_layers=0)) if case == "masked" else GPT2LMHeadModel(GPT2Config(n_layer=0))
    )
    with Ledger() as card:
        fuse(model.to("cuda"))
        batch = next(iter(FastFeed(data, BATCH, **options)))
        counted = []
        for given in (batch, {name: value.clone() for name, value in batch.items()}):
            with card.counting() as counts:
                with torch.autocast("cuda", torch.bfloat16):
                    result = model(**given).loss
                result.backward()
            counted.append(counts)
    return counted[0].flops / counted[1].flops, counted[0].waits


def grid_table() -> str:
    """Each peer's peak and traffic, as shares of eager's. The lowest is bold."""
    names = [name for name in TRACEABLE if name != "eager" and peers.is_installed(name)]
    rows = []
    for (depth, vocab), count, dtype, frozen in itertools.product(HEADS, GRID_ROWS, DTYPES, (False, True)):
        eager, *others = (loss(name, count, vocab, depth, DTYPES[dtype], frozen) for name in ["eager", *names])
        shares = [(round(each.peak / eager.peak, 2), round(each.bytes / eager.bytes, 2)) for each in others]
        lowest = [min(column) for column in zip(*shares, strict=True)]
        cells = [
            " / ".join(f"**{x:.2f}**" if x == best else f"{x:.2f}" for x, best in zip(pair, lowest, strict=True))
            for pair in shares
        ]
        shape = [f"{count:,} x {depth:,} x {vocab:,}", f"{dtype}, {'frozen' if frozen else 'trained'}"]
        rows.append([*shape, f"{eager.peak / 1e9:.2f} / {eager.bytes / 1e9:.1f}", *cells])
    return report.table(["rows x width x vocabulary", "head", "eager, GB", *names], rows)


def packed_batch(rows: int, seq_len: int, length: int) -> dict[str, torch.Tensor]:
    """Documents of about `length` tokens."""
    count, generator = 8 * rows * seq_len // length, torch.Generator().manual_seed(0)
    lengths = torch.randint(length * 2 // 3, length * 4 // 3 + 1, (count,), generator=generator)
    return next(iter(FastFeed([[1] * size for size in lengths.tolist()], rows, seq_len=seq_len, pack=True)))


def packed_step(rows: int, seq_len: int, length: int, hinted: bool = True) -> Counts:
    """Two layers of Llama on documents of about `length` tokens. With no hint, a batch takes the masked path."""
    sizes = {"hidden_size": DEPTH, "intermediate_size": 2048, "num_attention_heads": 12, "num_hidden_layers": 2}
    with torch.device("meta"):
        model = LlamaForCausalLM(LlamaConfig(**sizes, max_position_embeddings=seq_len))
    with Ledger() as card:
        fuse(model.to_empty(device="cuda"))
        batch = packed_batch(rows, seq_len, length)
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
        chosen, dense = packed_step(*shape), packed_step(*shape, hinted=False)
        path = "mask" if chosen.masked_tiles else "variable-length"
        figures = [f"{chosen.tiles:,}", f"{dense.tiles:,}", f"{chosen.peak / 1e9:.2f}", f"{dense.peak / 1e9:.2f}"]
        rows.append(["{} x {:,}, documents of about {}".format(*shape), path, *figures, str(chosen.waits)])
    return report.table(["packed rows", "path", "tiles", "with a mask", "peak GB", "with a mask", "host waits"], rows)


def feed(name: str) -> Counts:
    """An epoch of FEED_STEPS batches."""
    rows = torch.randint(0, 50257, (FEED_STEPS * BATCH, SEQ_LEN))
    with Ledger() as card:
        ours = FastFeed(rows if name == "fastfeed" else mix(rows.chunk(8), range(1, 9)), BATCH)
        x, y = rows.to("cuda"), rows.to("cuda")
        with card.counting() as counts:
            order = torch.randperm(len(rows), device="cuda").split(BATCH) if name == "indexing" else ()
            for _ in ((x[perm], y[perm]) for perm in order) if order else ours:
                pass
    return counts


def table(title: str, counted: dict[str, Counts]) -> str:
    rows = [
        [name, f"{c.launches:,}", f"{c.bytes / 1e9:,.2f}", f"{c.flops / 1e12:.2f}", f"{c.peak / 1e9:.2f}", str(c.waits)]
        for name, c in counted.items()
    ]
    return report.table([title, "launches", "GB moved", "TFLOP", "peak GB", "host waits"], rows)


def tables() -> Iterator[str]:
    """In the order of PAGE."""
    yield from map(step_table, models.SHAPES)
    cases = itertools.product(LORA_STEPS, (variants.STOCK, variants.FUSED))
    yield table(
        "step", {"{}, {}, {} x 512, {}".format(*case, each): lora_step(each, *case, True) for case, each in cases}
    )
    yield four_bit_table()
    yield mixture_table()
    yield family_table()
    yield sft_table()
    yield graphs.table()
    feeds = ("fastfeed", "fastfeed, a mixture of 8", "indexing")
    yield table(f"feed, {FEED_STEPS} batches", {name: feed(name) for name in feeds})
    yield attention_table()
    names = [name for name in TRACEABLE if peers.is_installed(name)]
    for rows in (8192, 81_920):
        counted = {name: loss(name, rows) for name in names}
        yield table(
            f"loss, {rows:,} x {DEPTH} x 50,257",
            counted | {"fastfeed, before sm_90": loss("fastfeed", rows, capability=(8, 0))},
        )
    shares = {case: sparse_head_share(case) for case in SPARSE_CASES}
    yield report.table(
        ["a fifth of the targets counted", "share of the FLOPs", "host waits"],
        [[case, f"{share:.1%}", str(waits)] for case, (share, waits) in shares.items()],
    )
    yield grid_table()


def page(counted: Iterable[str], versions: str) -> str:
    return PAGE.format(*counted, versions=versions)


def _versions() -> str:
    packages = {"torch": "torch", "transformers": "transformers", "Liger": "liger-kernel"}
    return ", ".join(
        f"{name} {found.version}"
        for name, package in packages.items()
        for found in itertools.islice(importlib.metadata.distributions(name=package), 1)
    )


def main() -> None:
    warnings.filterwarnings("ignore", "dynamo_pgo force disabled")  # with the compiler's caches
    counted = []
    for text in tables():
        print(text, flush=True)
        counted.append(text)
    PATH.write_text(page(counted, _versions()), encoding="utf-8")


if __name__ == "__main__":
    main()
