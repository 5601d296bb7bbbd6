"""The training loop of `fastfeed train`."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from transformers import PreTrainedModel

from fastfeed import AdamW, FastFeed
from fastfeed.backends.devices import precision_for
from fastfeed.cli import sharding
from fastfeed.cli.distributed import Ranks
from fastfeed.cli.run import resuming
from fastfeed.cli.run.folder import RunFolder
from fastfeed.cli.settings import History, Settings
from fastfeed.cli.train.model import Batch, autocast_for, batch_loss, count_targets, mean_loss
from fastfeed.cli.train.report import Display
from fastfeed.cli.weights import Adapters
from fastfeed.constants import IGNORE_INDEX
from fastfeed.feed.permutation import hash_key
from fastfeed.notices import notice
from fastfeed.optim.adamw import SKIPPED
from fastfeed.optim.sharded import is_sharded, local

FINAL_RATE = 0.1  # of the peak learning rate
LOG_EVERY = 10  # steps; reading the loss is the only synchronization with the GPU
MAX_GRAD_NORM = 1.0
DIVERGED = 1.0  # nats above the lowest validation loss: nearly three times its perplexity


class Outcome(NamedTuple):
    history: History
    first_step: int  # the step at which this command took up the run
    steps: int  # the run's planned length
    divergence: str | None  # why the last step was not saved, and the cure


def train(
    model: PreTrainedModel, feed: FastFeed, held_out: FastFeed, folder: RunFolder, display: Display, ranks: Ranks
) -> Outcome:
    settings, device = folder.settings, feed.device
    precision = precision_for(device)
    autocast = autocast_for(settings, device, precision)
    scaler = torch.amp.GradScaler(device.type, enabled=precision == torch.float16)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = AdamW([p for p in trained if p.ndim > 1], max_grad_norm=MAX_GRAD_NORM)
    optimizer.add_param_group({"params": [p for p in trained if p.ndim <= 1], "weight_decay": 0.0})
    saved_model = Adapters(model) if settings.lora else model
    parts = {"model": saved_model, "optimizer": optimizer, "scaler": scaler, "feed": feed}

    def validate() -> float:
        if (loss := mean_loss(model, held_out, autocast, ranks)) is None:
            raise ValueError("the held-out data has no target to predict; check the labels, or give more data")
        return loss

    def save_unless_diverged(loss: float, last_batches: list[Batch]) -> str | None:
        """Returns why nothing was saved, if so. A run can recover from a finite loss, so it goes on."""
        _check_finite("the loss", loss, folder)
        _check_finite("a weight", _largest_weight(model, ranks), folder)
        lowest = min(folder.best_loss, folder.checkpoint_loss, *(each for _, each in history.validation))
        if loss > lowest + DIVERGED:
            # Overfitting raises only the validation loss. Divergence also raises that of the batches just trained on.
            training_loss = mean_loss(model, last_batches, autocast, ranks)
            if training_loss is None or not training_loss <= lowest + DIVERGED:
                display.say(f"step {history.step}: not saved, since the loss has diverged")
                return _with_cure(f"the run diverged: its validation loss rose from {lowest:.4g} to {loss:.4g}", folder)
        folder.save(parts, history, loss)
        return None

    # Start, or resume.
    if folder.has_checkpoint:
        history = resuming.restore(folder, parts, validate, precision)
    else:
        history = History(validation=[(0, validate())])
        if not math.isfinite(history.validation[0][1]):
            raise ValueError(f"{settings.model} gives no finite loss even before training; pass another --model")
        if folder.is_in_place:
            folder.best_loss = history.validation[0][1]
    optimizer.param_groups[0]["weight_decay"] = settings.weight_decay  # a checkpoint brings its own
    first_step = history.step
    steps = planned_steps(settings, feed, first_step)
    eval_every = settings.eval_every or min(max(steps // 10, 10), 1000)
    display.start(history, steps, folder.path if settings.tensorboard else None)

    # A sum in bf16 would drop the small parts of later batches.
    sums_in_fp32 = settings.bf16_weights and settings.accumulate > 1
    sharded = list(filter(is_sharded, trained))
    whole = [parameter for parameter in trained if not is_sharded(parameter)]
    for parameter in trained if sums_in_fp32 else ():
        parameter.grad_dtype = None if is_sharded(parameter) else torch.float32
    wrapped = model.train() if settings.shard else ranks.wrap(model.train())
    forward = torch.compile(wrapped) if settings.compile else wrapped
    batches_by_step = _batches_by_step(feed, settings.accumulate)
    totals = torch.zeros(4, device=device)  # the loss, the targets, the tokens and the skipped steps since the last log
    has_skipped = False
    divergence = None

    while history.step < steps:
        if history.is_out_of_patience(settings.patience) or any(ranks.gather(display.interrupted)):
            break
        torch.manual_seed(hash_key("dropout", settings.seed, history.step, ranks.rank))  # a resumed run draws the same
        rate = learning_rate(history.step, steps, settings.lr, settings.warmup)
        for group in optimizer.param_groups:
            group["lr"] = rate

        # Forward and backward. Each batch divides by the whole step's targets, since a mean of means is another loss.
        batches = next(batches_by_step)
        targets = torch.stack([count_targets(batch) for batch in batches]).sum()
        items = ranks.sum(targets.clone()).clamp(min=1) / ranks.world_size  # the gradients are averaged over the ranks
        for batch in batches:
            with ranks.averaging(wrapped, enabled=batch is batches[-1] and not sums_in_fp32):
                with autocast:
                    loss = batch_loss(model, forward, batch, items)
                scaler.scale(loss).backward()
            if sums_in_fp32:
                sharding.widen_gradients(sharded)
            totals[0] += loss.detach() * items
            totals[2] += _count_tokens(batch)
        totals[1] += targets
        if sums_in_fp32 or settings.shard:
            ranks.average(whole)

        # Update the weights.
        scaler.step(optimizer)
        scaler.update()
        if optimizer.grad_norm is not None:
            totals[3] += ~optimizer.grad_norm.isfinite()
        optimizer.zero_grad()
        history.step += 1
        display.advance()

        # Log, validate and save.
        is_validating = history.step % eval_every == 0 or history.step == steps
        if is_validating or history.step % LOG_EVERY == 0:
            loss_sum, counted, tokens, skipped = ranks.sum(totals).tolist()
            totals.zero_()
            _check_finite("the loss", loss_sum, folder)
            has_skipped = has_skipped or skipped > 0
            history.training.append((history.step, loss_sum / max(counted, 1)))
            display.log(history, rate, tokens)
        if is_validating:
            history.validation.append((history.step, validate()))
            display.validated(history)
            divergence = save_unless_diverged(history.validation[-1][1], batches)
            display.restart_clock()

    if history.step != folder.saved_step and not history.is_validated:
        # The run was interrupted. This validation stays out of the history, so that it uses up no patience.
        divergence = save_unless_diverged(validate(), batches)
    if has_skipped and not (divergence or scaler.is_enabled()):  # a scaler overflows on purpose
        notice(SKIPPED)
    return Outcome(history, first_step, steps, divergence)


def learning_rate(step: int, steps: int, peak: float, warmup: float) -> float:
    """Warms up linearly, and then follows a cosine that never reaches zero. A `warmup` below 1 is a share."""
    warm_up = math.ceil(warmup * steps if warmup < 1 else warmup)
    if step < warm_up:
        return peak * (step + 1) / warm_up
    cosine = (1 + math.cos(math.pi * (step - warm_up) / (steps - warm_up))) / 2
    return peak * (FINAL_RATE + (1 - FINAL_RATE) * cosine)


def planned_steps(settings: Settings, feed: FastFeed, taken: int) -> int:
    """Returns the run's length. Epochs count from the feed's position, since earlier steps may differ in size."""
    if settings.fixed_steps:
        return settings.fixed_steps
    state = feed.state_dict()
    next_pass = feed.next_pass()
    next_epoch = state["epoch"] + (state["position"] >= next_pass.samples)
    later_epochs = (settings.epochs or 1) - next_epoch - 1
    steps_per_epoch = math.ceil(len(feed) / settings.accumulate)
    return taken + math.ceil(next_pass.steps / settings.accumulate) + later_epochs * steps_per_epoch


def _batches_by_step(feed: FastFeed, accumulate: int) -> Iterator[list[Batch]]:
    """Yields each step's batches, epoch after epoch. An epoch's last step may have fewer."""
    while True:
        epoch = iter(feed)
        while batches := list(itertools.islice(epoch, accumulate)):
            yield batches


def _count_tokens(batch: Batch) -> torch.Tensor:
    """Counts each row's tokens up to its last target, which takes in prompts and leaves out padding."""
    return (batch["shift_labels"] != IGNORE_INDEX).flip(1).cumsum(1).count_nonzero()


@torch.no_grad()
def _largest_weight(model: PreTrainedModel, ranks: Ranks) -> float:
    """Returns NaN if any weight on any rank is NaN, even one that the validation set does not reach."""
    parts = [part for part in map(local, model.parameters()) if part.numel()]
    largest = torch.stack([part.abs().max() for part in parts]).max()
    return ranks.sum(largest.float() / ranks.world_size).item()


def _check_finite(name: str, value: float, folder: RunFolder) -> None:
    """Ends the run at NaN or infinity, from which none recovers."""
    if not math.isfinite(value):
        raise ValueError(_with_cure(f"{name} became {value}", folder))


def _with_cure(symptom: str, folder: RunFolder) -> str:
    if not folder.holds_this_run:
        return f"{symptom}; {folder.path} is as it was, so run the command again with a lower --lr"
    kept = f"the checkpoint of step {folder.saved_step} is kept" if folder.saved_step else "nothing was saved"
    return f"{symptom}; {kept}, so resume with a lower --lr"
