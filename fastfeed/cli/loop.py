"""The training loop of `fastfeed train`."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import torch

from fastfeed import FastFeed
from fastfeed.backends.devices import precision_for
from fastfeed.cli.distributed import Ranks
from fastfeed.cli.folder import RunFolder
from fastfeed.cli.report import Display
from fastfeed.cli.settings import History, Settings
from fastfeed.feed.permutation import hash_key

WARM_UP = 0.05  # of the run
FINAL_RATE = 0.1  # of the peak
LOG_EVERY = 10  # steps; reading the loss is the only time that the host waits for the device


def learning_rate(step: int, steps: int, peak: float) -> float:
    """Linear warm-up, then a cosine. It counts optimizer steps over the whole run, and never reaches zero."""
    warm_up = math.ceil(WARM_UP * steps)
    if step < warm_up:
        return peak * (step + 1) / warm_up
    cosine = (1 + math.cos(math.pi * (step - warm_up) / (steps - warm_up))) / 2
    return peak * (FINAL_RATE + (1 - FINAL_RATE) * cosine)


def train(
    model: Any,
    feed: FastFeed,
    held_out: FastFeed,
    settings: Settings,
    folder: RunFolder,
    display: Display,
    ranks: Ranks,
) -> History:
    device = feed.device
    precision = precision_for(feed.device)
    autocast = torch.autocast(device.type, precision, enabled=precision != torch.float32)
    scaler = torch.amp.GradScaler(device.type, enabled=precision == torch.float16)  # one, for the whole run
    matrices, vectors = ([p for p in model.parameters() if (p.ndim > 1) == decay] for decay in (True, False))
    optimizer = torch.optim.AdamW(matrices, fused=True)
    optimizer.add_param_group({"params": vectors, "weight_decay": 0.0})
    stateful = {"model": model, "optimizer": optimizer, "scaler": scaler, "feed": feed}
    history = folder.restore(stateful) or History(validation=[(0, validate(model, held_out, autocast, ranks))])

    steps = settings.total_steps(len(feed))
    totals = torch.zeros(2, device=device)  # the loss and the targets since the last log
    groups = accumulation_groups(feed, settings.accumulate)
    display.start(history, steps)
    wrapped = ranks.wrap(model.train())
    forward = torch.compile(wrapped) if settings.compile else wrapped
    while history.step < steps:
        if history.out_of_patience(settings.patience) or ranks.any(display.interrupted):
            break
        torch.manual_seed(hash_key("dropout", settings.seed, history.step, ranks.rank))  # a resumed run draws the same
        for group in optimizer.param_groups:
            group["lr"] = learning_rate(history.step, steps, settings.lr)

        batches = next(groups)
        targets = torch.stack([(batch["shift_labels"] != -100).sum() for batch in batches]).sum()
        # Every batch divides by the whole step's targets, since a mean of means is another loss. DDP then averages.
        items = ranks.sum(targets.clone()).clamp(min=1) / ranks.size
        for batch in batches:
            with ranks.syncing(wrapped, now=batch is batches[-1]):
                with autocast:
                    loss = forward(**batch, num_items_in_batch=items).loss
                scaler.scale(loss).backward()
            totals[0] += loss.detach() * items
        totals[1] += targets
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)  # this steps the optimizer; do not step it again
        scaler.update()
        optimizer.zero_grad()
        history.step += 1
        display.advance()

        validating = history.step % settings.steps_between_validations(steps) == 0 or history.step == steps
        if validating or history.step % LOG_EVERY == 0:
            loss_sum, tokens = ranks.sum(totals).tolist()
            totals.zero_()
            history.training.append((history.step, finite(loss_sum / max(tokens, 1))))
            display.log(history, tokens)
        if validating:
            history.validation.append((history.step, validate(model, held_out, autocast, ranks)))
            display.validated(history)
            folder.save(stateful, history)
    if folder.saved_step != history.step:
        folder.save(stateful, history)
    return history


def accumulation_groups(feed: FastFeed, size: int) -> Iterator[list[dict[str, Any]]]:
    """Each step's batches, epoch after epoch. An epoch's last step may have fewer."""
    while True:
        epoch = iter(feed)
        while group := list(itertools.islice(epoch, size)):
            yield group


@torch.no_grad()
def validate(model: Any, feed: FastFeed, autocast: torch.autocast, ranks: Ranks) -> float:
    """The mean loss of a target."""
    model.eval()
    totals = torch.zeros(2, device=feed.device)
    for batch in feed:
        with autocast:
            totals[0] += model(**batch, num_items_in_batch=1, skip_logits=True).loss
        totals[1] += (batch["shift_labels"] != -100).sum()
    model.train()
    loss_sum, tokens = ranks.sum(totals).tolist()
    if not tokens:
        raise ValueError("the held-out end of the data has no target to predict; check the labels, or give more data")
    return finite(loss_sum / tokens)


def finite(loss: float) -> float:
    if not math.isfinite(loss):
        raise ValueError(f"the loss became {loss}; the last checkpoint is kept, so resume with a lower --lr")
    return loss
