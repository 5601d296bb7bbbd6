"""Ray Train on two workers. The feed finds Ray's process group and shards itself: leave out prepare_data_loader."""

import os

import ray.train.torch
import torch
from transformers import GPT2Config, GPT2LMHeadModel

from fastfeed import AdamW, FastFeed, fuse


def train():
    feed = FastFeed(torch.arange(2000) % 61, 4, seq_len=32, device=ray.train.torch.get_device())
    model = ray.train.torch.prepare_model(fuse(GPT2LMHeadModel(GPT2Config(vocab_size=64, n_layer=1, n_embd=24))))
    optimizer, losses = AdamW(model.parameters(), 1e-2), []
    for _ in range(2):
        for batch in feed:
            torch.distributed.all_reduce(targets := (batch["shift_labels"] != -100).sum())
            loss = model(**batch, num_items_in_batch=targets.clamp(min=1)).loss * torch.distributed.get_world_size()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.detach())
    print(f"{feed}\nloss {losses[0]:.3f} -> {losses[-1]:.3f}")


if __name__ == "__main__":
    ray.init(num_cpus=3, include_dashboard=False)  # on a cluster, leave these out
    scaling = ray.train.ScalingConfig(num_workers=2, use_gpu=torch.cuda.device_count() >= 2)
    storage = ray.train.RunConfig(storage_path=os.path.abspath("runs/ray"))
    ray.train.torch.TorchTrainer(train, scaling_config=scaling, run_config=storage).fit()
