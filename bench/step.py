"""A whole step, from fetching the batch to the optimizer, with the host's time and the device's apart."""

import gc
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile
from torch.utils.data import DataLoader

from bench import machine, models, targets, training, variants
from bench.machine import DEVICE, ON_GPU, sized
from fastfeed import FastFeed, fuse
from fastfeed.models.fusion import graphs_in

SEQ_LEN = sized(512, 16)
BATCHES_AN_EPOCH = 128  # more than any case takes
WARM_UP = 2  # steps. The next one captures any CUDA graphs, and so shows their memory
ROUNDS = sized(3, 1)
STEPS_A_ROUND = sized(8, 1)  # at most
ROUND_SECONDS = 0.3

Batches = Iterator[Mapping[str, Any]]
Step = Callable[[], None]
Record = dict[str, Any]


class Case(NamedTuple):
    model: str
    weights: str
    rows: int
    variant: str

    def record(self, **figures: Any) -> Record:
        group = targets.card_group(self.model, self.weights, self.rows)
        lossy = {"loses_updates": variants.loses_updates(self.variant, self.weights)}
        return {"group": group, "name": variants.LABELS[self.variant], "unit": "step", **lossy, **figures}


def _tokens(rows: int, seq_len: int = SEQ_LEN) -> torch.Tensor:
    return torch.randint(0, training.VOCAB, (BATCHES_AN_EPOCH * rows, seq_len))


def from_dataloader(rows: int, seq_len: int = SEQ_LEN) -> Batches:
    loader = DataLoader(_tokens(rows, seq_len), rows, shuffle=True, pin_memory=ON_GPU)
    uploaded = (ids.to(DEVICE, non_blocking=True) for ids in loader)
    return ({"input_ids": ids, "labels": ids} for ids in uploaded)


def from_fastfeed(rows: int, seq_len: int = SEQ_LEN) -> Batches:
    return iter(FastFeed(_tokens(rows, seq_len), rows))


def prepared(model: str, weights: str, variant: str) -> tuple[Any, variants.Scope]:
    base = training.model(model)
    built = models.with_weights(base, weights)
    return built, variants.apply(variant, base)


def fed(train: Callable[[Mapping[str, Any]], None], case: Case) -> Step:
    """A model with no part of fastfeed gets a DataLoader."""
    batches = (from_fastfeed if case.variant in variants.WITH_FUSE else from_dataloader)(case.rows)
    return lambda: train(next(batches))


def times(step: Step) -> Record:
    """The host's time ends when it has issued a round's first step, which finds the device idle."""
    for _ in range(WARM_UP):
        step()
    peak = machine.peak_bytes(step)
    gc.collect()
    step()  # the first after a capture, which takes its memory from the driver again
    whole, host = [], []
    for _ in range(ROUNDS):
        machine.synchronize()
        start = time.perf_counter()
        step()
        host.append(time.perf_counter() - start)
        count = 1
        while count < STEPS_A_ROUND and (count < 2 or time.perf_counter() - start < ROUND_SECONDS):
            step()
            count += 1
        machine.synchronize()
        whole.append((time.perf_counter() - start) / count)
    medians = {"seconds": statistics.median(whole), "host_seconds": statistics.median(host)}
    return medians | {"spread": machine.spread(whole), "peak_bytes": peak}


def device_time(step: Step) -> Record:
    """The sum of its kernels and copies. Take it last: once the profiler has run, launches may stay dearer."""
    for _ in range(WARM_UP + 1):
        step()
    machine.synchronize()
    with profile(activities=[ProfilerActivity.CUDA if ON_GPU else ProfilerActivity.CPU]) as trace:
        step()
        machine.synchronize()
    events = trace.profiler.kineto_results.events()  # the public `events()` takes seconds to build its tree
    work = [each.duration_ns() for each in events if each.device_type() == DeviceType.CUDA and not _is_a_label(each)]
    return {"device_seconds": sum(work) / 1e9, "launches": len(work)}


def _is_a_label(event: Any) -> bool:
    """Such as the optimizer's, which spans kernels that are counted already."""
    return event.is_user_annotation()


def about_graphs(model: Any) -> Record:
    """A note, if a model that could replay its steps has not."""
    idle = [each.tally.cause for each in graphs_in(model) if ON_GPU and not each.tally.replays]
    return {"note": f"not replayed, since {idle[0]}"} if idle else {}


def free_the_device() -> None:
    """Also of the last case's peak, by which a model judges whether its graphs would fit."""
    gc.collect()
    if ON_GPU:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()


def of_job(job: targets.Job, is_ours: bool = True) -> tuple[Any, Step]:
    """A fused model at its defaults, or else the unmodified one, and its step."""
    changes = sized({}, training.TOY | {"hidden_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1})
    changes |= {"attn_pdrop": 0.0, "resid_pdrop": 0.0, "embd_pdrop": 0.0} if job.model == models.GPT2 else {}
    changes |= sized({}, training.TOY_PARTS.get(job.model, {}))
    is_packed = job.weights == models.LORA_4_BITS
    with torch.device("meta") if is_packed else DEVICE:
        base = models.build(job.model, torch.bfloat16, **changes, use_cache=False)
    if is_packed:
        models.in_4_bits(base, DEVICE).gradient_checkpointing_enable(offload=job.offloads)
    model = models.with_weights(base, job.weights)
    if is_ours:
        fuse(model, fp8=job.fp8 and ON_GPU)
    train = training.stepper(model, is_ours)
    batches = (from_fastfeed if is_ours else from_dataloader)(*sized((job.rows, job.seq_len), (2, SEQ_LEN)))
    return model, lambda: train(next(batches))


def unless_out_of_memory(case: Case, measure: Callable[[], Record]) -> Record:
    try:
        return case.record(**measure())
    except torch.OutOfMemoryError:
        return case.record(note="out of memory")
