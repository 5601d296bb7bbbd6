"""Run one loop on a fused model with CUDA graphs and without, and compare what it returns."""

import copy
import re
import warnings
from typing import NamedTuple

import numpy as np
import torch
import transformers

from fastfeed import FastFeed, fuse
from tests.support.oracles import IGNORE, gap, tiny_gpt2, tiny_llama, weights

DROPOUT = {"resid_pdrop": 0.2, "embd_pdrop": 0.2, "attn_pdrop": 0.2}


def llama(**config):
    return tiny_llama(**{"num_hidden_layers": 1} | config)


def gpt2(**config):
    return tiny_gpt2(n_layer=1, **config)


def whisper():
    torch.manual_seed(0)
    halves = {"layers": 1, "attention_heads": 2, "ffn_dim": 32}
    sizes = {f"{half}_{name}": size for half in ("encoder", "decoder") for name, size in halves.items()}
    ids = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"), 0)
    audio = {"num_mel_bins": 8, "max_source_positions": 10, "begin_suppress_tokens": None}
    config = transformers.WhisperConfig(vocab_size=101, d_model=16, init_std=0.2, **sizes, **ids, **audio)
    return transformers.WhisperForConditionalGeneration(config)


def chats(count, shortest=3, longest=12):
    """Each learns its second half."""
    rng = np.random.default_rng(0)
    ids = [rng.integers(1, 100, length).tolist() for length in rng.integers(shortest, longest, count)]
    return {"input_ids": ids, "labels": [[IGNORE] * (len(each) // 2) + each[len(each) // 2 :] for each in ids]}


def packed(device, count=5):
    return list(FastFeed(chats(8 * count), 2, seq_len=16, pack=True, device=device))[:count]


def rows(device, width=8, seed=0):
    ids = torch.randint(1, 100, (2, width), generator=torch.Generator().manual_seed(seed)).to(device)
    return {"input_ids": ids, "labels": ids}


def padded(count, length, side, device="cpu"):
    """Each row but the first has two more tokens of padding. With no `side`, there is no mask."""
    ids = torch.randint(3, 100, (count, length), generator=torch.Generator().manual_seed(length))
    if side is None:
        return {"input_ids": ids.to(device), "labels": ids.to(device)}
    mask = torch.arange(length) < length - 2 * torch.arange(count)[:, None]
    mask = mask.flip(1) if side == "left" else mask
    batch = {"input_ids": ids * mask, "attention_mask": mask.long(), "labels": ids.masked_fill(~mask, IGNORE)}
    return {name: value.to(device) for name, value in batch.items()}


def train(model, batches, dtype=None, before=lambda step: None):
    """The losses, and then what SGD has added to the weights."""
    start, losses = weights(model).cpu(), []
    for step, batch in enumerate(batches):
        before(step)
        with torch.autocast(model.device.type, dtype, enabled=dtype is not None):
            losses.append(model(**batch).loss)
        losses[-1].backward()
        torch.optim.SGD(model.parameters(), 0.05).step()
        model.zero_grad()
    end = weights(model).cpu()
    return [torch.stack(losses), end - start if end.shape == start.shape else end]


class Graphed(NamedTuple):
    model: torch.nn.Module
    said: list[str]  # the warnings about graphs

    @property
    def replays(self):
        return replays(self.model)


def replays(model):
    return sum(map(int, re.findall(r"(\d+) of \d+ training steps replayed", repr(model))))


def held(model):
    return sum(map(int, re.findall(r"fastfeed graphs: (\d+) held", repr(model))))


def same_as_eager(start, device, loop, tolerance=1e-4, graphs=True):
    """`loop(model)` returns tensors. Both runs also have to leave the same random state."""
    results, draws = [], []
    for choice in (False, graphs):
        model = fuse(copy.deepcopy(start).to(device), graphs=choice).train()
        torch.manual_seed(1)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            results.append(loop(model))
        draws.append([torch.rand(1).item(), torch.rand(1, device=device).item()])
    assert gap(*reversed(results)) < tolerance and draws[0] == draws[1]
    return Graphed(model, [str(each.message) for each in caught if "CUDA graphs" in str(each.message)])
