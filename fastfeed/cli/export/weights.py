"""A run's weights as one ordinary model, with any adapters added into their base. All of it happens on the CPU."""

import math
import shutil
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, PreTrainedModel

from fastfeed import pretrained
from fastfeed.cli.export.saved_run import SavedRun, reading, resume_command
from fastfeed.cli.run import base
from fastfeed.cli.run.formats import DamagedError
from fastfeed.cli.train import lora, quantized
from fastfeed.cli.train.model import config_by_name, save_model
from fastfeed.notices import notice

HARMLESS_ROUNDING = 0.05  # of the norm of what the adapters add
MOST_IN_FP32 = 2 * 10**9  # weights, which then take 8 GB
SHARD_SIZE = "5GB"


def load(run: SavedRun, say: Callable[[str], None]) -> PreTrainedModel:
    if run.settings.lora:
        return _merged(run, say)
    with reading(run.path):
        return _whole(str(run.path), "auto")


def save(model: PreTrainedModel, folder: Path) -> None:
    save_model(model, folder, SHARD_SIZE)
    for shard in folder.glob("*.safetensors"):  # only their owner could read them, and a server is often another user
        shutil.copymode(folder / lora.GENERATION_CONFIG, shard)


def name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _merged(run: SavedRun, say: Callable[[str], None]) -> PreTrainedModel:
    """Each sum is taken in fp32 and rounded once, a layer at a time, so the base is in memory only once."""
    with reading(run.path):
        recorded = base.read_checksum(run.path)
        adapters = lora.read_adapters(run.path)
        if not all(tensor.isfinite().all() for tensor in adapters.values()):
            raise DamagedError("its adapters hold NaN or infinity")
    frozen = _open_base(run, "auto")
    if recorded is None:
        say(f"the run has no checksum of {run.base}, so that is taken to be unchanged")
    elif recorded != base.checksum(run.base):
        raise _other_base(run)

    adapted = _adapted(run, frozen, adapters)
    dtype, error = frozen.dtype, _rounding_error(adapted)
    if error > HARMLESS_ROUNDING and dtype != torch.float32:
        loss = f"rounding to {name_of(dtype)} changes what the adapters add by {error:.0%}"
        if frozen.num_parameters() > MOST_IN_FP32:
            notice(f"{loss}, so replies can differ; train for longer or with a higher --lr, to outgrow the rounding")
        else:
            say(f"{loss}, so the model is saved in float32")
            del adapted, frozen
            adapted = _adapted(run, _open_base(run, torch.float32), adapters)
    if run.settings.four_bit:
        say("the adapters were trained over 4 bits and are merged into the full base, so replies can differ a little")
    return adapted.merge_and_unload()


def _whole(name: str, dtype: torch.dtype | str, **options: Any) -> PreTrainedModel:
    model, report = pretrained.model(AutoModelForCausalLM, name, dtype=dtype, output_loading_info=True, **options)
    if missing := sorted(report["missing_keys"]):  # transformers has filled them at random
        raise OSError(f"its weights lack {missing[0]}")
    return model


def _open_base(run: SavedRun, dtype: torch.dtype | str) -> PreTrainedModel:
    try:
        if Path(run.base).is_absolute() and not Path(run.base).is_dir():
            raise FileNotFoundError("the folder is gone")
        options = quantized.load_options(config_by_name(run.base), False, torch.float32, torch.device("cpu"))
        model = _whole(run.base, dtype, **options)
    except OSError as error:
        reason = str(error.__cause__ or error).strip().partition("\n")[0]
        raise OSError(f"cannot load the run's base, {run.base} ({reason}); {_cure(run)}") from error
    if not getattr(model, "is_quantized", False):
        return model
    try:
        model = model.dequantize()
    except NotImplementedError as error:
        raise ValueError(
            f"adapters cannot be merged into the quantized weights of {run.base}; train on its 16-bit form, with --4bit"
        ) from error
    # transformers 5.17 cannot save a model that it has dequantized, so the weights go into a new one.
    plain = type(model).from_pretrained(None, config=model.config, state_dict=model.state_dict(), dtype=model.dtype)
    plain.generation_config = model.generation_config
    return plain


def _adapted(run: SavedRun, frozen: PreTrainedModel, adapters: dict[str, torch.Tensor]) -> Any:
    try:
        with warnings.catch_warnings(action="ignore"):  # peft only warns of missing layers, which are refused below
            adapted = lora.beside(frozen, str(run.path))
    except OSError as error:
        raise _other_base(run) from error
    if lora.Adapters(adapted).state_dict().keys() != adapters.keys():
        raise _other_base(run)
    return adapted


@torch.no_grad()
def _rounding_error(adapted: Any) -> float:
    """The norm of what merging would round away, over the norm of what the adapters add."""
    import peft

    lost = added = 0.0
    for layer in adapted.modules():
        if isinstance(layer, peft.tuners.lora.Linear):
            weight, delta = layer.get_base_layer().weight, layer.get_delta_weight(adapted.active_adapter)
            exact = weight.float() + delta
            lost += float((exact.to(weight.dtype) - exact).square().sum())
            added += float(delta.square().sum())
    return math.sqrt(lost / added) if added else 0.0


def _other_base(run: SavedRun) -> ValueError:
    return ValueError(f"the adapters in {run.path} were trained on another model than {run.base} now is; {_cure(run)}")


def _cure(run: SavedRun) -> str:
    return f"put it back or, if it has moved, {resume_command(run.path)} --model NEW_PLACE"
