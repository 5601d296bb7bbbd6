"""What `fastfeed train` works out before it loads any weight: the settings, the data and the model's sizes."""

import datetime
import math
import reprlib
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any

import torch

from fastfeed import pretrained
from fastfeed.backends.devices import precision_for
from fastfeed.cli import extras, hub
from fastfeed.cli.fit.machine import machine_for
from fastfeed.cli.fit.plan import Planner
from fastfeed.cli.fit.sizes import sizes_of
from fastfeed.cli.run import resuming
from fastfeed.cli.run.folder import RunFolder
from fastfeed.cli.train import data, held_out, lora, quantized
from fastfeed.cli.train.distributed import Ranks
from fastfeed.cli.train.model import config_by_name
from fastfeed.cli.train.settings import Settings
from fastfeed.models.context import context_in
from fastfeed.notices import notice, tentatively
from fastfeed.source.values.flat import Tokens

HELD_OUT_TOKENS = {"cuda": 1 << 18}  # at most: a validation should take seconds
HELD_OUT_TOKENS_ELSEWHERE = 1 << 11


@dataclass(frozen=True)
class Job:
    """All that is known before the weights are loaded."""

    settings: Settings  # before they are fitted to the memory
    planner: Planner
    is_asked_to_resume: bool
    tokenizer: Any
    training: data.Data
    validation: data.Data  # `training` itself, unless --validation names other data
    parts: tuple[Tokens, Tokens]  # that are trained on, and held out
    device: torch.device
    folder: RunFolder
    ranks: Ranks

    def checksum(self) -> int:
        of_training = resuming.checksum(self.training.tokens)
        return resuming.checksum(self.validation.tokens, of_training) if self.settings.validation else of_training


def prepare(given: dict[str, Any], device: torch.device, folder: RunFolder, ranks: Ranks) -> Job:
    machine = machine_for(device, given.get("memory"), ranks)
    saved = asdict(folder.saved_settings) if folder.saved_settings else {}
    settings = _resolve_settings(given, saved, machine.device, ranks.on_rank_zero(datetime.date.today))
    if settings.lora:
        lora.check_base(settings.model, folder.path)
    if settings.tensorboard:
        extras.require("tensorboard", "tensorboard", "--tensorboard")
    pretrained.hush()
    tokenizer = pretrained.tokenizer(settings.model)
    config = config_by_name(settings.model)
    quantized.check(settings, config)
    sizes, context = sizes_of(config), context_in(config)
    if settings.four_bit and sizes.expert_weights:
        share = sizes.expert_weights / sizes.parameters
        notice(f"--4bit leaves the experts unquantized, and they are {share:.0%} of this model")
    stated = given | saved
    training = data.read(settings, tokenizer, settings.data, settings.seq_len if "seq_len" in stated else None, context)
    data.warn_of_unused_plain(settings, training)
    settings = _fit_to_data(settings, stated, training, machine.device, context)
    training = data.with_overflow(training, settings.overflow, settings.seq_len)
    if training.prompting and not saved:
        settings = replace(settings, system=training.prompting.system, reasoning=training.prompting.reasoning)
    if any(name in settings.data and not hub.is_name(name) for name in settings.validation):
        notice(
            "--validation names training data, so its loss cannot show overfitting; leave it out, or name other data"
        )
    if settings.validation:
        validation = data.read(settings, tokenizer, settings.validation, settings.seq_len, context)
        with tentatively(prefix="in --validation, "):
            validation = data.with_overflow(validation, settings.overflow, settings.seq_len)
        parts = training.tokens, validation.tokens
    else:
        validation = training
        is_corrected = folder.has_checkpoint and folder.misread & training.traits
        trained_documents = folder.read_checkpoint().states["feed"]["data"]["documents"] if is_corrected else None
        train, held, count = held_out.split(training, settings, trained_documents)
        parts = train, held
        settings = replace(settings, held_out_count=count)
    folder.misread &= training.traits | validation.traits

    if not folder.has_checkpoint:
        settings = replace(settings, first_precision=str(precision_for(device)))
    began_in_bf16 = settings.bf16_weights if folder.has_checkpoint else config.dtype == torch.bfloat16
    holds_bf16 = began_in_bf16 and not settings.lora and machine.precision == torch.bfloat16
    is_only_planned = machine.device.type != device.type and not given["dry_run"]  # --memory on a CPU
    settings = replace(settings, bf16_weights=holds_bf16 and not is_only_planned)
    if settings.checkpointing and not sizes.can_checkpoint:
        notice(f"--checkpointing has no effect, since {settings.model} does not support it")
        settings = replace(settings, checkpointing=False)
    planner = Planner(sizes, machine, stated.keys(), is_resumed=bool(saved))
    return Job(
        settings,
        planner,
        given["resume"],
        tokenizer,
        training,
        validation,
        parts,
        device,
        folder,
        ranks,
    )


def _resolve_settings(
    given: dict[str, Any], saved: dict[str, Any], device: torch.device, today: datetime.date
) -> Settings:
    """The command line wins over a resumed run's settings, and those over the defaults."""
    chosen = {field.name: given[field.name] for field in fields(Settings) if field.name in given}
    for name in ("data", "validation"):
        if paths := [str(path if hub.is_name(path) else path.absolute()) for path in chosen.pop(name, [])]:
            chosen[name] = paths
    if "model" in chosen and Path(chosen["model"]).is_dir():
        chosen["model"] = str(Path(chosen["model"]).absolute())
    if saved and chosen.get("seed", saved["seed"]) != saved["seed"]:
        raise ValueError(f"the run began with --seed {saved['seed']}, and its order depends on that; leave --seed out")
    if saved and chosen.get("lora", saved["lora"]) != saved["lora"]:
        began = f"with --lora {saved['lora']}" if saved["lora"] else "without --lora"
        raise ValueError(f"the run began {began}, and its checkpoint depends on that; leave --lora out")
    if saved and chosen.get("four_bit") and not saved["four_bit"]:
        raise ValueError("the run began without --4bit, and its checkpoint depends on that; leave --4bit out")
    if "fields" in chosen:
        chosen["fields"] = sorted(set(chosen["fields"]))
    for name, option in (("system", "--system"), ("fields", "--field"), ("overflow", "--overflow")):
        if saved and chosen.get(name, saved[name]) != saved[name]:
            began = f"without {option}" if saved[name] in (None, []) else f"with {option} {reprlib.repr(saved[name])}"
            raise ValueError(f"the run began {began}, and its data depends on that; leave {option} out")
    if "epochs" in chosen:
        chosen.setdefault("steps", None)
    batch_size, seq_len = data.default_batch_shape(device)
    usual: dict[str, Any] = {"batch_size": batch_size, "seq_len": seq_len, "began": today.isoformat()}
    if "lora" in chosen:
        usual["lr"] = lora.LEARNING_RATE
    return Settings(**usual | saved | chosen)


def _fit_to_data(
    settings: Settings, stated: dict[str, Any], training: data.Data, device: torch.device, context: int | None
) -> Settings:
    """Longer rows for conversations get fewer of them a batch, so that a step takes about the usual memory."""
    seq_len = settings.seq_len if "seq_len" in stated else data.row_length(training, device, context)
    if context and seq_len > context:
        raise ValueError(
            f"rows of {seq_len} tokens are longer than the model's context; pass --seq-len {context} or less"
        )
    batch_size = settings.batch_size
    if training.chats and "batch_size" not in stated:
        batch_size = min(max(math.prod(data.default_batch_shape(device)) // seq_len, 1), batch_size)
    most_held_out = settings.most_held_out or HELD_OUT_TOKENS.get(device.type, HELD_OUT_TOKENS_ELSEWHERE)
    return replace(settings, seq_len=seq_len, batch_size=batch_size, most_held_out=most_held_out)
