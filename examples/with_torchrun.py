"""A plain loop that runs alone, or on several ranks with DDP or FSDP2. It uses only public names.

python with_torchrun.py
torchrun --nproc-per-node 2 with_torchrun.py
torchrun --nproc-per-node 2 with_torchrun.py --fsdp
"""

import os
import sys

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from transformers import GPT2Config, GPT2LMHeadModel

from fastfeed import AdamW, FastFeed, fuse

world_size = int(os.environ.get("WORLD_SIZE", 1))
feed = FastFeed(torch.arange(2000) % 61, 8 // world_size, seq_len=32)  # it takes this rank's GPU, and shards itself
device = feed.device

torch.manual_seed(0)
config = GPT2Config(vocab_size=64, n_layer=2, n_embd=24, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0)
model = fuse(GPT2LMHeadModel(config)).to(device)  # or from_pretrained. Fuse first, and then wrap or shard

if world_size > 1:
    if device.type == "cuda":
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    if "--fsdp" in sys.argv:
        mesh = dist.init_device_mesh(device.type, (world_size,))
        for block in model.transformer.h:
            fully_shard(block, mesh=mesh)
        fully_shard(model, mesh=mesh)
    else:
        model = torch.nn.parallel.DistributedDataParallel(model)


def sum_over_ranks(value):
    if world_size > 1:
        dist.all_reduce(value)
    return value


optimizer = AdamW(model.parameters(), 1e-2)
losses = []
for _ in range(2):
    for batch in feed:
        # Ranks hold different numbers of targets, so each divides by their sum, and not by its own. It may be 0.
        targets = sum_over_ranks((batch["shift_labels"] != -100).sum()).clamp(min=1)
        loss = model(**batch, num_items_in_batch=targets).loss
        (loss * world_size).backward()  # the ranks' gradients are averaged
        optimizer.step()
        optimizer.zero_grad()
        losses.append(sum_over_ranks(loss.detach()))

if os.environ.get("RANK", "0") == "0":
    print(f"{feed}\nloss {losses[0]:.3f} -> {losses[-1]:.3f}")
if world_size > 1:
    dist.destroy_process_group()
    sys.stdout.flush()
    os._exit(0)  # the model keeps gloo's threads alive, and one that runs while Python shuts down aborts the process
