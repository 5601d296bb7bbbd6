"""Pretrain a small model of your own on a 70/30 mixture, resume it, and read the text of its worst step.

python pretrain.py [STEPS]
torchrun --nproc-per-node 2 pretrain.py [STEPS]

Run it again with more steps, on any number of ranks, and it goes on from its checkpoint.
"""

import inspect
import itertools
import os
import sys
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

from fastfeed import AdamW, FastFeed, linear_cross_entropy, mix, split

STEPS = int(sys.argv[1]) if sys.argv[1:] else 40
ROWS = 8  # a batch, over all ranks
ACCUMULATE = 2  # batches a step
SEQ_LEN, WIDTH, HEADS, LAYERS, VOCAB = 64, 64, 4, 2, 256
CHECKPOINT = Path("runs/pretrain.pt")

# The data: documents of bytes. Yours may be token files, or text with tokenizer=.
texts = {
    "prose": [paragraph for topic in topics.values() for paragraph in topic.split("\n\n") if len(paragraph) > 40],
    "code": [block for block in inspect.getsource(inspect).split("\n\n") if len(block) > 40],
}
sources = {name: [list(text.encode()) for text in documents] for name, documents in texts.items()}
train, held_out = split(mix(sources, {"prose": 70, "code": 30}), 0.02)

rank, world_size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
feed = FastFeed(train, ROWS // world_size, seq_len=SEQ_LEN, output="pair")  # it takes this rank's GPU, and shards
validation = FastFeed(held_out, ROWS, seq_len=SEQ_LEN, output="pair", shuffle=False)
device = feed.device
if world_size > 1:
    if device.type == "cuda":
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.out = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x):
        query, key, value = self.qkv(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.out(F.scaled_dot_product_attention(query, key, value, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class GPT(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens = nn.Embedding(VOCAB, WIDTH)
        self.positions = nn.Parameter(torch.zeros(SEQ_LEN, WIDTH))
        self.blocks = nn.Sequential(*(Block() for _ in range(LAYERS)), nn.LayerNorm(WIDTH))
        self.head = nn.Linear(WIDTH, VOCAB, bias=False)

    def forward(self, inputs, targets):
        """Returns the summed loss. It is computed inside forward, so that DDP sees the output layer."""
        with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
            hidden = self.blocks(self.tokens(inputs) + self.positions)
            return linear_cross_entropy(hidden, self.head.weight, targets, reduction="sum")


torch.manual_seed(0)
gpt = GPT().to(device)
model = nn.parallel.DistributedDataParallel(gpt) if world_size > 1 else gpt
optimizer = AdamW(gpt.parameters(), 3e-3)


def sum_over_ranks(value):
    if world_size > 1:
        dist.all_reduce(value)
    return value


def count_targets(batches):
    return sum_over_ranks(sum((targets != -100).sum() for _, targets in batches)).clamp(min=1)


@torch.no_grad()
def validate():
    batches = list(validation)
    return float(sum_over_ranks(sum(gpt(*batch) for batch in batches)) / count_targets(batches))


losses = []  # one for each step so far
if CHECKPOINT.exists():
    saved = torch.load(CHECKPOINT, map_location=device)
    gpt.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    feed.load_state_dict(saved["feed"])  # feed.skip(n) here would pass over the next n batches
    losses = saved["losses"]
before = validate()

endless = itertools.chain.from_iterable(itertools.repeat(feed))  # each pass is the next epoch
while len(losses) < STEPS:
    batches = list(itertools.islice(endless, ACCUMULATE))
    targets = count_targets(batches)  # batches and ranks differ in their targets, so a mean of means would be wrong
    step_loss = 0
    for batch in batches:
        loss = model(*batch) / targets
        (loss * world_size).backward()  # DDP averages the ranks' gradients
        step_loss += loss.detach()
    optimizer.step()
    optimizer.zero_grad()
    losses.append(sum_over_ranks(step_loss))  # it stays on the device, so the loop never synchronizes
after = validate()

if rank == 0:
    CHECKPOINT.parent.mkdir(exist_ok=True)
    parts = {"model": gpt, "optimizer": optimizer, "feed": feed}
    torch.save({name: part.state_dict() for name, part in parts.items()} | {"losses": losses}, CHECKPOINT)
    print(f"{feed}\nvalidation loss {before:.4f} -> {after:.4f}")

    # Look back at the step whose loss rose most. A feed with all the ranks' rows shows the whole of it.
    worst = 1 + int(torch.stack(losses).diff().argmax())
    print(f"step {worst} was the worst, at {losses[worst]:.4f}:")
    whole = FastFeed(train, ROWS, seq_len=SEQ_LEN, output="pair", world_size=1)
    for number in range(worst * ACCUMULATE, (worst + 1) * ACCUMULATE):
        epoch, step = divmod(number, len(whole))
        inputs, _ = whole.batch_at(step, epoch)
        for row, [(source, index)] in zip(inputs.tolist(), whole.origins(step, epoch), strict=True):
            print(f"  {source} {index}: {bytes(row).rstrip(bytes(1)).decode(errors='replace')!r}")
if world_size > 1:
    dist.destroy_process_group()
    sys.stdout.flush()
    os._exit(0)  # the model keeps gloo's threads alive, and one that runs while Python shuts down aborts the process
