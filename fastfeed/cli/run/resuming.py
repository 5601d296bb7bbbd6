"""Take up a run at its checkpoint, once the data and the model have proved to be the ones that it began with."""

import math
import shlex
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from fastfeed import migrations, pretrained
from fastfeed.backends.devices import precision_for
from fastfeed.cli.run.folder import CHECKPOINT, MODEL, RunFolder
from fastfeed.cli.run.formats import Checkpoint
from fastfeed.cli.train import lora
from fastfeed.cli.train.settings import History
from fastfeed.feed.state import OtherData
from fastfeed.optim.with_torch import joined
from fastfeed.source.values.flat import Tokens, chunks

ACROSS_PRECISIONS = 2e-2  # how far rounding a frozen model to 16 bits can move its loss, relatively


def checksum(tokens: Tokens, crc: int = 0) -> int:
    """A CRC of every id, document boundary and loss-mask bit, whatever the width in which they are stored."""
    crc = zlib.crc32(np.ascontiguousarray(tokens.boundaries(), "<i8").data, crc)
    for _, ids in chunks(tokens.ids):
        crc = zlib.crc32(np.ascontiguousarray(ids, "<u4").data, crc)
    if tokens.loss_mask is not None:
        for _, learnt in chunks(tokens.loss_mask):
            crc = zlib.crc32(np.packbits(learnt != 0).data, crc)
    return crc


def restore(folder: RunFolder, parts: dict[str, Any], validate: Callable[[], float], tolerance: float) -> History:
    """Load the checkpoint into `parts`, whose model is still the one that --model names.

    `validate` gives that model's present validation loss. Two losses of the same model differ by `tolerance` at most.
    """
    checkpoint = folder.read_checkpoint()
    history = checkpoint.history
    is_corrected = restore_feed(folder, parts["feed"], checkpoint)
    if checkpoint.data_checksum not in (None, folder.data_checksum) and not is_corrected:
        if not folder.misread:
            raise _other_data(folder, "its tokens have another checksum")
        is_corrected = True
    if is_corrected:  # the recorded losses are of other targets, so each that is still needed is measured again
        migrations.tell_of_correction(folder.misread)
        best_step = history.best[0] if history.best else history.step
        history.superseded += history.validation
        history.validation = [(0, validate())]
    is_adapted = bool(folder.settings.lora)
    is_rounded_otherwise = is_adapted and folder.settings.first_precision != str(precision_for(parts["feed"].device))

    def starts_as_recorded() -> bool:
        allowed = ACROSS_PRECISIONS if is_rounded_otherwise else tolerance
        return math.isclose(validate(), history.validation[0][1], rel_tol=allowed)

    # A checkpoint of adapters does not hold their base, which may have changed where it lies.
    if (is_adapted or _names_another_model(folder)) and not starts_as_recorded():
        raise _other_model(folder)
    # Version 1 has no checksum. Its validation set is unchanged if the first or the best model gives its recorded loss.
    is_same_data = checkpoint.data_checksum is not None or is_corrected or starts_as_recorded()
    if folder.has_model:
        # Measured, since the checkpoint may be older than the model, and know nothing of it.
        _load(folder, parts["model"], exported_weights(folder))
        exported_loss = validate()
        folder.model_loss = exported_loss if math.isfinite(exported_loss) else math.inf
        if is_corrected and best_step < history.step:
            history.validation.append((best_step, folder.model_loss))
    if not (is_same_data or _best_is_as_recorded(folder, history, tolerance)):
        raise _other_data(folder, "the validation set no longer gives the recorded losses")

    for name in ("model", "optimizer", "scaler"):
        if checkpoint.states[name]:  # a run that began without fp16 has no scaler state
            _load(folder, parts[name], checkpoint.states[name])
    _take_rests(parts["optimizer"], checkpoint.states["optimizer"])
    loss = validate()
    if not math.isfinite(loss):
        raise ValueError(f"the model in {folder.path / CHECKPOINT} gives a loss of {loss}; {folder.recovery}")
    folder.saved_step = history.step
    folder.checkpoint_loss = loss
    if is_corrected and history.superseded[-1][0] == history.step:
        history.validation.append((history.step, loss))
    if is_corrected or folder.would_export(history, loss):  # or the exported model is gone, or damaged
        folder.save(parts, history, loss)
    else:
        folder.write_settings()
    return history


def _take_rests(optimizer: torch.optim.Optimizer, saved: dict[str, Any]) -> None:
    """A run that held its weights in bf16 goes on in fp32 where there is no bf16, with the bits that they lacked."""
    weights = [weight for group in optimizer.param_groups for weight in group["params"]]
    for at, state in saved["state"].items():
        if "rest" in state and weights[at].dtype == torch.float32:
            weights[at].data = joined(weights[at].detach().bfloat16(), state["rest"].to(weights[at].device))


def restore_feed(folder: RunFolder, feed: Any, checkpoint: Checkpoint) -> bool:
    """Returns whether the run's release misread its data, so that the position had to move to the corrected data."""
    state, data = checkpoint.states["feed"], feed.state_dict()["data"]
    is_corrected = state["data"]["seq_len"] == data["seq_len"] and migrations.explains(
        folder.misread, state["data"], data
    )
    if is_corrected:
        state = migrations.on_corrected_data(state, data, feed.next_pass().samples)
    try:
        feed.load_state_dict(state)
    except ValueError as error:
        raise _other_data(folder, error.changes if isinstance(error, OtherData) else str(error)) from error
    return is_corrected


def _best_is_as_recorded(folder: RunFolder, history: History, tolerance: float) -> bool:
    if history.best is None:  # with the first model trained in place, no recorded loss is left to compare
        return Path(folder.settings.model).resolve() == folder.path.resolve()
    return math.isclose(folder.model_loss, history.best[1], rel_tol=tolerance)


def _names_another_model(folder: RunFolder) -> bool:
    """The run's own folder is no other: it has the same configuration and tokenizer."""
    assert folder.saved_settings is not None
    known = (Path(folder.saved_settings.model).resolve(), folder.path.resolve())
    return Path(folder.settings.model).resolve() not in known


def exported_weights(folder: RunFolder) -> dict[str, Any]:
    try:
        if folder.settings.lora:
            return lora.read_adapters(folder.path)
        return dict(pretrained.model(AutoModelForCausalLM, str(folder.path)).state_dict())
    except OSError as error:
        name = lora.ADAPTER_WEIGHTS if folder.settings.lora else MODEL
        raise OSError(
            f"the model in {folder.path} does not load; put back a copy, or move {name} away to go on without it"
        ) from error


def _load(folder: RunFolder, part: Any, state: dict[str, Any]) -> None:
    try:
        part.load_state_dict(state)
    except (RuntimeError, ValueError) as error:
        raise _other_model(folder) from error


def _other_model(folder: RunFolder) -> ValueError:
    if folder.settings.lora:
        return ValueError(
            f"the adapters in {folder.path} were trained on another model than {folder.settings.model} now is; "
            "put that one back, or name its new place with --model"
        )
    return ValueError(
        f"the run in {folder.path} began with another model than {folder.settings.model}; leave --model out or, "
        f"if that model has changed or is gone, pass --model {shlex.quote(str(folder.path))}"
    )


def _other_data(folder: RunFolder, evidence: str) -> ValueError:
    return ValueError(
        f"the run in {folder.path} began with other data ({evidence}); resume with the data, the tokenizer, "
        f"--seq-len, --pack, --me and --validation as they were, or {folder.recovery}"
    )
