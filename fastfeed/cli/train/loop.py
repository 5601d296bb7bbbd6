"""The training loop of `fastfeed train`."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import torch
from transformers import PreTrainedModel

from fastfeed import AdamW, FastFeed
from fastfeed.backends.devices import precision_for
from fastfeed.cli.run import resuming
from fastfeed.cli.run.folder import RunFolder
from fastfeed.cli.train import board, divergence
from fastfeed.cli.train.distributed import Ranks
from fastfeed.cli.train.lora import Adapters
from fastfeed.cli.train.model import Batch, batch_loss, count_served, count_targets
from fastfeed.cli.train.report import Display
from fastfeed.cli.train.settings import History, Settings
from fastfeed.cli.train.validation import mean_loss, validate
from fastfeed.feed.permutation import hash_key
from fastfeed.notices import notice
from fastfeed.optim.adamw import SKIPPED

WARM_UP = 0.05  # of the run
FINAL_RATE = 0.1  # of the peak
LOG_EVERY = 10  # steps; reading the loss is the only synchronization with the GPU
MAX_GRAD_NORM = 1.0
ROUNDING = {torch.float32: 1e-4, torch.float16: 2e-3, torch.bfloat16: 2e-3}  # of a validation loss, relatively


@dataclass(frozen=True)
class Outcome:
    history: History
    first_step: int  # at which this command took the run up
    steps: int  # that the run was to take
    divergence: str | None  # why its last step was not saved, and the cure


def learning_rate(step: int, steps: int, peak: float) -> float:
    """Linear warm-up, then a cosine. It counts optimizer steps over the whole run, and never reaches zero."""
    warm_up = math.ceil(WARM_UP * steps)
    if step < warm_up:
        return peak * (step + 1) / warm_up
    cosine = (1 + math.cos(math.pi * (step - warm_up) / (steps - warm_up))) / 2
    return peak * (FINAL_RATE + (1 - FINAL_RATE) * cosine)


def planned_steps(settings: Settings, feed: FastFeed, taken: int) -> int:
    """Epochs are counted from the feed's position, since the steps so far may have had another size."""
    if settings.fixed_steps:
        return settings.fixed_steps
    state = feed.state_dict()
    next_pass = feed.next_pass()
    next_epoch = state["epoch"] + (state["position"] >= next_pass.samples)
    later_epochs = (settings.epochs or 1) - next_epoch - 1
    steps_per_epoch = math.ceil(len(feed) / settings.accumulate)
    return taken + math.ceil(next_pass.steps / settings.accumulate) + later_epochs * steps_per_epoch


def train(
    model: PreTrainedModel,
    feed: FastFeed,
    held_out: FastFeed,
    settings: Settings,
    folder: RunFolder,
    display: Display,
    ranks: Ranks,
    record: board.Record,
) -> Outcome:
    device = feed.device
    precision = precision_for(feed.device)
    autocast = torch.autocast(device.type, precision, enabled=precision != torch.float32)
    scaler = torch.amp.GradScaler(device.type, enabled=precision == torch.float16)  # one, for the whole run
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = AdamW([p for p in trained if p.ndim > 1], max_grad_norm=MAX_GRAD_NORM)
    optimizer.add_param_group({"params": [p for p in trained if p.ndim <= 1], "weight_decay": 0.0})
    parts = {
        "model": Adapters(model) if settings.lora else model,
        "optimizer": optimizer,
        "scaler": scaler,
        "feed": feed,
    }

    def validation_loss() -> float:
        return validate(model, held_out, autocast, ranks)

    def save_unless_diverged(loss: float, last_batches: list[Batch]) -> str | None:
        training_loss = partial(mean_loss, model, last_batches, autocast, ranks)
        diagnosis = divergence.diagnose(model, loss, training_loss, history, folder)
        if diagnosis:
            display.say(f"step {history.step}: not saved, since the loss has diverged")
        else:
            folder.save(parts, history, loss)
        return diagnosis

    if folder.has_checkpoint:
        history = resuming.restore(folder, parts, validation_loss, ROUNDING[precision])
    else:
        history = History(validation=[(0, validation_loss())])
        if not math.isfinite(history.validation[0][1]):
            raise ValueError(f"{settings.model} gives no finite loss even before training; pass another --model")

    steps = planned_steps(settings, feed, history.step)
    first_step = history.step
    diagnosis = None
    has_skipped = False
    totals = torch.zeros(4, device=device)  # the loss, the targets, the tokens and the skipped steps since the last log
    groups = accumulation_groups(feed, settings.accumulate)
    display.start(history, steps)
    if not first_step:
        record("loss/validation", history.validation[0][1], 0)
    # A sum in bf16 would drop the small parts of later batches.
    widens = settings.bf16_weights and settings.accumulate > 1
    for parameter in trained if widens else ():
        parameter.grad_dtype = torch.float32
    wrapped = ranks.wrap(model.train())
    forward = torch.compile(wrapped) if settings.compile else wrapped
    while history.step < steps:
        if history.out_of_patience(settings.patience) or ranks.any(display.interrupted):
            break
        torch.manual_seed(hash_key("dropout", settings.seed, history.step, ranks.rank))  # a resumed run draws the same
        rate = learning_rate(history.step, steps, settings.lr)
        for group in optimizer.param_groups:
            group["lr"] = rate

        batches = next(groups)
        targets = torch.stack([count_targets(batch) for batch in batches]).sum()
        # Every batch divides by the whole step's targets, since a mean of means is another loss. DDP then averages.
        items = ranks.sum(targets.clone()).clamp(min=1) / ranks.world_size
        for batch in batches:
            with ranks.syncing(wrapped, now=batch is batches[-1] and not widens):
                with autocast:
                    loss = batch_loss(model, forward, batch, items)
                scaler.scale(loss).backward()
            totals[0] += loss.detach() * items
            totals[2] += count_served(batch)
        totals[1] += targets
        if widens:
            ranks.average([parameter.grad for parameter in trained if parameter.grad is not None])
        scaler.step(optimizer)  # this steps the optimizer; do not step it again
        scaler.update()
        if optimizer.grad_norm is not None:
            totals[3] += ~optimizer.grad_norm.isfinite()
        optimizer.zero_grad()
        history.step += 1
        display.advance()

        validating = history.step % settings.steps_between_validations(steps) == 0 or history.step == steps
        if validating or history.step % LOG_EVERY == 0:
            loss_sum, counted, served, skipped = ranks.sum(totals).tolist()
            totals.zero_()
            divergence.check_finite("the loss", loss_sum, folder)
            has_skipped = has_skipped or skipped > 0
            history.training.append((history.step, loss_sum / max(counted, 1)))
            speed = display.log(history, served)
            record("loss/training", history.training[-1][1], history.step)
            record("learning_rate", rate, history.step)
            record("tokens_per_second", speed, history.step)
        if validating:
            history.validation.append((history.step, validation_loss()))
            display.validated(history)
            record("loss/validation", history.validation[-1][1], history.step)
            diagnosis = save_unless_diverged(history.validation[-1][1], batches)
            display.restart_clock()
    if history.step != folder.saved_step and not history.is_validated:
        # Not recorded in the history: an interruption must not use up patience.
        diagnosis = save_unless_diverged(validation_loss(), batches)
    if has_skipped and not (diagnosis or scaler.is_enabled()):  # a scaler overflows on purpose
        notice(SKIPPED)
    return Outcome(history, first_step, steps, diagnosis)


def accumulation_groups(feed: FastFeed, size: int) -> Iterator[list[Batch]]:
    """Each step's batches, epoch after epoch. An epoch's last step may have fewer."""
    while True:
        epoch = iter(feed)
        while group := list(itertools.islice(epoch, size)):
            yield group
