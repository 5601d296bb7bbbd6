"""Resumes a run from its checkpoint, and refuses to if the data or the model is not the one that it began with."""

import math
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from fastfeed import FastFeed
from fastfeed.backends.devices import CPU
from fastfeed.cli import sharding
from fastfeed.cli.run.folder import MODEL, RunFolder, has_model
from fastfeed.cli.run.formats import CHECKPOINT, Checkpoint
from fastfeed.cli.run.opening import SavedModel
from fastfeed.cli.settings import History
from fastfeed.cli.weights import ADAPTER_WEIGHTS
from fastfeed.feed.state import OtherData
from fastfeed.migrations import states
from fastfeed.notices import quoted
from fastfeed.optim.sharded import local
from fastfeed.optim.with_torch import joined
from fastfeed.source.slices import chunks
from fastfeed.source.tokens import Tokens

# How far two validation losses of one model may differ, relatively.
ROUNDING = {torch.float32: 1e-4, torch.float16: 2e-3, torch.bfloat16: 2e-3}
ACROSS_PRECISIONS = 2e-2  # the same, if a frozen model was rounded to another dtype for one of them


class Losses(NamedTuple):
    """The validation losses of a run's three models, as measured on resuming."""

    first: float  # the model that --model names
    best: float  # the model that is saved in the folder; infinite if there is none, or it is broken
    last: float  # the model in the checkpoint


def data_checksum(*parts: Tokens) -> int:
    """Returns a CRC of every id, document boundary and loss-mask bit, whatever the width in which they are stored."""
    crc = 0
    for tokens in parts:
        crc = zlib.crc32(np.ascontiguousarray(tokens.boundaries(), "<i8").data, crc)
        for _, ids in chunks(tokens.ids):
            crc = zlib.crc32(np.ascontiguousarray(ids, "<u4").data, crc)
        for _, learnt in () if tokens.loss_mask is None else chunks(tokens.loss_mask):
            crc = zlib.crc32(np.packbits(learnt != 0).data, crc)
    return crc


def restore(folder: RunFolder, parts: dict[str, Any], validate: Callable[[], float], precision: torch.dtype) -> History:
    """Loads the checkpoint into `parts`, and returns its history. `validate` measures the model in `parts`."""
    checkpoint = folder.read_checkpoint()
    history = checkpoint.history
    has_moved = restore_position(folder, parts["feed"], checkpoint)
    # Data may differ only where it was misread. The run then goes on with the corrected reading.
    is_corrected = has_moved or checkpoint.data_checksum not in (None, folder.data_checksum)
    if is_corrected and not folder.misread:
        raise _other_data(folder, "its tokens have another checksum")

    losses = _load_and_measure(folder, parts, checkpoint, validate)
    if is_corrected:
        states.tell_of_correction(folder.misread)
        _supersede_validations(history, losses)
    else:
        _check_recorded_losses(folder, checkpoint, losses, precision)
    if not math.isfinite(losses.last):
        raise ValueError(f"the model in {folder.path / CHECKPOINT} gives a loss of {losses.last}; {folder.recovery}")

    folder.saved_step, folder.checkpoint_loss, folder.best_loss = history.step, losses.last, losses.best
    if is_corrected or folder.is_new_best(history, losses.last):  # as it is if the saved model is gone
        folder.save(parts, history, losses.last)
    else:
        folder.write_settings()
    return history


def restore_position(folder: RunFolder, feed: FastFeed, checkpoint: Checkpoint) -> bool:
    """Puts the feed where the run stopped. Returns whether that place had to be carried over to corrected data."""
    state = checkpoint.states["feed"]
    before, now = state["data"], feed.state_dict()["data"]
    is_corrected = before["seq_len"] == now["seq_len"] and states.explains(folder.misread, before, now)
    if is_corrected:
        state = states.on_corrected_data(state, now, feed.next_pass().samples)
    try:
        feed.load_state_dict(state)
    except ValueError as error:
        raise _other_data(folder, error.changes if isinstance(error, OtherData) else str(error)) from error
    return is_corrected


def _load_and_measure(
    folder: RunFolder, parts: dict[str, Any], checkpoint: Checkpoint, validate: Callable[[], float]
) -> Losses:
    """Validates each of the three models in turn, and leaves `parts` as the checkpoint has them."""
    first = validate()
    best = math.inf
    if has_model(folder.path):  # the checkpoint may be older than this model, so its history cannot be trusted for it
        _load(folder, parts["model"], _placed(best_weights(folder), parts["model"]))
        best = validate()
    checkpoint.states["model"] = _placed(checkpoint.states["model"], parts["model"])
    trained = dict(enumerate(weight for group in parts["optimizer"].param_groups for weight in group["params"]))
    moments = checkpoint.states["optimizer"]["state"]
    for at, state in moments.items():
        state.update({name: sharding.placed_like(tensor, trained.get(at)) for name, tensor in state.items()})
    folder.read_shards(checkpoint)
    for name in ("model", "optimizer", "scaler"):
        if checkpoint.states[name]:  # a run that began without fp16 has no scaler state
            _load(folder, parts[name], checkpoint.states[name])
    _restore_low_bits(trained, moments)
    return Losses(first, best if math.isfinite(best) else math.inf, validate())


def _placed(saved: dict[str, torch.Tensor], model: Any) -> dict[str, torch.Tensor]:
    own = model.state_dict()
    return {name: sharding.placed_like(tensor, own.get(name)) for name, tensor in saved.items()}


def _load(folder: RunFolder, part: Any, state: dict[str, Any]) -> None:
    try:
        part.load_state_dict(state)
    except (RuntimeError, ValueError) as error:
        raise _other_model(folder) from error


def best_weights(folder: RunFolder) -> dict[str, Any]:
    """Reads the state of the saved model, or of its adapters, into the host's memory."""
    saved = SavedModel(str(folder.path))
    try:
        return saved.adapter_weights() if folder.settings.lora else saved.load("auto", CPU).state_dict()
    except (OSError, ValueError) as error:
        name = ADAPTER_WEIGHTS if folder.settings.lora else MODEL
        raise OSError(
            f"the model in {folder.path} does not load; put back a copy, or move {name} away to go on without it"
        ) from error


@torch.no_grad()
def _restore_low_bits(weights: dict[int, torch.Tensor], saved: dict[int, Any]) -> None:
    """Gives fp32 weights the low bits that the optimizer kept for them while the run held them in bf16."""
    for at, state in saved.items():
        if "rest" in state and weights[at].dtype == torch.float32:
            weight = local(weights[at])
            weight.copy_(joined(weight.bfloat16(), local(state["rest"]).to(weight.device)))


def _supersede_validations(history: History, losses: Losses) -> None:
    """Sets aside the recorded losses, which were measured on other targets, and records the new ones in their place."""
    measured = [(0, losses.first)]
    if history.best and history.best[0] < history.step and losses.best < math.inf:
        measured.append((history.best[0], losses.best))
    if history.is_validated:
        measured.append((history.step, losses.last))
    history.superseded += history.validation
    history.validation = measured


def _check_recorded_losses(folder: RunFolder, checkpoint: Checkpoint, losses: Losses, precision: torch.dtype) -> None:
    """Raises if the losses show a change that no checksum covers: in the first model, or in unhashed data."""
    settings, history = folder.settings, checkpoint.history
    assert folder.saved_settings is not None
    if settings.first_adapters:  # those may be gone, so the base's checksum alone vouches for the model
        return
    is_rounded_otherwise = settings.lora and settings.first_precision != str(precision)
    tolerance = ACROSS_PRECISIONS if is_rounded_otherwise else ROUNDING[precision]
    if math.isclose(losses.first, history.validation[0][1], rel_tol=tolerance):
        return
    # A whole model comes from the checkpoint, so it may have changed in its place, or be the run's own folder.
    model, own = Path(settings.model).resolve(), folder.path.resolve()
    if settings.lora or model not in (own, Path(folder.saved_settings.model).resolve()):
        raise _other_model(folder)
    if checkpoint.data_checksum is not None:
        return
    # Only the best model can still vouch for the data. If it has no recorded loss, nothing is left to compare.
    if not (math.isclose(losses.best, history.best[1], rel_tol=tolerance) if history.best else model == own):
        raise _other_data(folder, "the validation set no longer gives the recorded losses")


def _other_model(folder: RunFolder) -> ValueError:
    if folder.settings.lora:
        return ValueError(
            f"the adapters in {folder.path} were trained on another model than {folder.settings.model} now is; "
            "put that one back, or name its new place with --model"
        )
    return ValueError(
        f"the run in {folder.path} began with another model than {folder.settings.model}; leave --model out or, "
        f"if that model has changed or is gone, pass --model {quoted(folder.path)}"
    )


def _other_data(folder: RunFolder, evidence: str) -> ValueError:
    return ValueError(
        f"the run in {folder.path} began with other data ({evidence}); resume with the data, the tokenizer, "
        f"--seq-len, --pack, --me and --validation as they were, or {folder.recovery}"
    )
