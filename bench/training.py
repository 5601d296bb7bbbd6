"""GPT-2 small with random weights, and one optimizer step on it."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from transformers import GPT2Config, GPT2LMHeadModel

from bench.machine import DEVICE, PRECISION, autocast, sized

VOCAB = sized(50257, 1001)


def gpt2() -> Any:
    config = GPT2Config(vocab_size=VOCAB, bos_token_id=0, eos_token_id=0, **sized({}, {"n_embd": 24, "n_layer": 1}))
    with DEVICE:
        return GPT2LMHeadModel(config).train()


def stepper(model: Any, **adamw: Any) -> Callable[[Mapping[str, Any]], None]:
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, **{"fused": True, **adamw})
    scaler = torch.amp.GradScaler(DEVICE.type, enabled=torch.float16 == PRECISION)

    def step(batch: Mapping[str, Any]) -> None:
        with autocast():
            loss = model(**batch).loss
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()

    return step


def warm_up(step: Callable[[], None]) -> Callable[[], None]:
    """Three steps on a side stream, as torch asks before a capture."""
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(3):
            step()
    torch.cuda.current_stream().wait_stream(side)
    return step


def captured(step: Callable[[], None]) -> Callable[[], None]:
    warm_up(step)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        step()
    return graph.replay
