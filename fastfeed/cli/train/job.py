"""Works out all that `fastfeed train` can know before it loads any weight: the settings, the data and the planner."""

import datetime
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch

from fastfeed import pretrained
from fastfeed.backends.devices import precision_for
from fastfeed.chat.rendering import plain_template
from fastfeed.cli import data, sharding, weights
from fastfeed.cli.distributed import Ranks
from fastfeed.cli.run.folder import RunFolder, has_model
from fastfeed.cli.run.opening import SavedModel
from fastfeed.cli.settings import Settings, from_options, require, target_names
from fastfeed.cli.train import held_out
from fastfeed.cli.train.memory import ModelSizes, machine_for
from fastfeed.cli.train.plan import Planner
from fastfeed.models.linear import fp8
from fastfeed.models.traits import context_in
from fastfeed.notices import notice, tentatively
from fastfeed.source.tokens import Tokens

# The most tokens that are held out unasked, so that a validation takes seconds.
HELD_OUT_TOKENS_ON_CUDA = 1 << 18
HELD_OUT_TOKENS_ELSEWHERE = 1 << 11


@dataclass(frozen=True)
class Job:
    settings: Settings  # not yet fitted to the memory
    planner: Planner
    tokenizer: Any
    trained_before: SavedModel | None  # the best model of a resumed run, or else the adapters that a run trains on
    training_data: data.Data  # before any of it is held out
    validation_data: data.Data  # `training_data` itself, unless --validation names other data
    trained: Tokens
    held_out: Tokens
    device: torch.device
    folder: RunFolder
    ranks: Ranks


def prepare(options: dict[str, Any], device: torch.device, folder: RunFolder, ranks: Ranks) -> Job:
    machine = machine_for(device, options.get("memory"), ranks)
    saved = folder.saved_settings
    pretrained.hush()
    reads_weights = not options["dry_run"]
    if "model" in options and (saved is None or saved.first_adapters):
        options = _going_on_from(SavedModel(options["model"], reads_weights=reads_weights), options, saved)
    settings = from_options(_with_absolute_paths(options), saved)
    if saved is None:
        settings = replace(settings, began=ranks.on_rank_zero(datetime.date.today).isoformat())
    elif _names_of_inputs(settings) != _names_of_inputs(saved):  # so a difference in the data is no correction
        folder.misread = frozenset()

    # The model's config and tokenizer.
    model = SavedModel(settings.model, reads_weights=reads_weights)
    before = str(folder.path) if folder.has_checkpoint and has_model(folder.path) else settings.first_adapters
    trained_before = SavedModel(before, settings.model if settings.lora else None, reads_weights) if before else None
    if settings.lora and model.has_adapters:
        cure = (
            "leave --model out, or name their base" if saved else "leave --lora out, to merge them and train it whole"
        )
        raise ValueError(f"{model.name} holds adapters, which cannot be the base of others; {cure}")
    if trained_before and settings.first_adapters:
        model = trained_before
    if (settings.lora or model.has_adapters) and folder.is_at(model.base):
        raise ValueError(f"adapters need the model in {model.base} to stay as it is; pass another --out")
    if settings.tensorboard:
        require("tensorboard", "tensorboard", "--tensorboard")
    tokenizer = model.tokenizer()
    config = model.config()
    weights.check_trainable(settings, config)
    sizes, context = ModelSizes(config, settings), context_in(config)
    if settings.shard and ranks.world_size == 1 and "shard" not in options:  # a sharded run goes on in one process
        settings = replace(settings, shard=None)
    if settings.shard and (obstacle := sharding.obstacle(settings, sizes.is_quantized)):
        raise ValueError(f"--shard does not work with {obstacle}; do without that, or pass --no-shard")
    if settings.fp8 and not fp8.suits(device) and not (options["dry_run"] and "memory" in options):
        needed = "fastfeed's Triton kernels on an NVIDIA GPU of compute capability 8.9 or more"
        raise ValueError(f"--fp8 needs {needed}, which {device} lacks; pass --no-fp8")
    if settings.first_adapters and settings.lora:
        sizes.adapter_weights = sum(each.numel() for each in model.adapter_weights().values()) // settings.lora
    if settings.four_bit and sizes.expert_weights:
        share = sizes.expert_weights / sizes.parameters
        notice(f"--4bit leaves the experts unquantized, and they are {share:.0%} of this model")
    if settings.checkpointing and not sizes.can_checkpoint:
        notice(f"--checkpointing has no effect, since {settings.model} does not support it")
        settings = replace(settings, checkpointing=False)

    # The training data, and the defaults that depend on it.
    training, settings = data.fit_to_batches(data.read(settings, tokenizer, context), settings, machine.device, context)
    if training.prompting:  # prepared chats bring their template
        tokenizer.chat_template = training.prompting.template or tokenizer.chat_template or plain_template(tokenizer)
    if training.prompting and saved is None:
        settings = replace(settings, system=training.prompting.system, reasoning=training.prompting.reasoning)

    # The held-out data.
    most_held_out = HELD_OUT_TOKENS_ON_CUDA if machine.device.type == "cuda" else HELD_OUT_TOKENS_ELSEWHERE
    settings = replace(settings, most_held_out=settings.most_held_out or most_held_out)
    if settings.validation:
        if any(name in settings.data and not data.hub_dataset(name) for name in settings.validation):
            notice("--validation names training data, so its loss cannot show overfitting; name other data")
        validation = data.read(settings, tokenizer, context, held_out=True)
        with tentatively(prefix="in --validation, "):
            validation, _ = data.fit_to_rows(validation, settings, machine.device, context)
        trained, held = training.tokens, validation.tokens
    else:
        validation = training
        trained, held, count = _split(training, settings, folder)
        settings = replace(settings, held_out_count=count)
    folder.misread &= training.traits | validation.traits

    # The dtypes. A bf16 checkpoint stays in bf16 for as long as the run is on GPUs that have it.
    if not folder.has_checkpoint:
        is_bf16 = config.dtype == torch.bfloat16 and not settings.lora
        settings = replace(settings, first_precision=str(precision_for(device)), bf16_weights=is_bf16)
    if (machine.precision if options["dry_run"] else precision_for(device)) != torch.bfloat16:
        settings = replace(settings, bf16_weights=False)

    planner = Planner(sizes, machine, asdict(saved) if saved else options, is_resumed=saved is not None)
    return Job(settings, planner, tokenizer, trained_before, training, validation, trained, held, device, folder, ranks)


def _going_on_from(first: SavedModel, options: dict[str, Any], saved: Settings | None) -> dict[str, Any]:
    """If --model holds LoRA adapters, returns the options that train them on, over their own base."""
    if not first.has_adapters or (config := first.adapter_config()).peft_type != "LORA":
        return options
    if saved:
        return options | {"model": saved.model, "first_adapters": first.name}
    run = first.settings or Settings()
    given = options | {"lora_targets": target_names(options.get("lora_targets", run.lora_targets))}
    own = {"lora": config.r, "lora_alpha": config.lora_alpha, "lora_targets": run.lora_targets}
    for name, value in own.items():
        if given.get(name, value) != value:
            flag = f"--{name.replace('_', '-')}"
            cure = f"leave {flag} out, or merge them with `fastfeed export` and train new ones on that"
            raise ValueError(f"the adapters in {first.name} go on as they are, and {flag} would change them; {cure}")
    inherited = {"lora_dropout": config.lora_dropout, "four_bit": run.four_bit}
    return inherited | options | own | {"model": first.base, "first_adapters": first.name}


def _with_absolute_paths(options: dict[str, Any]) -> dict[str, Any]:
    """Lets the run be resumed from any working directory."""
    options = dict(options)
    for key in options.keys() & {"data", "validation"}:
        options[key] = [name if data.hub_dataset(name) else str(Path(name).absolute()) for name in options[key]]
    for key in options.keys() & {"model", "first_adapters"}:
        if Path(options[key]).is_dir():
            options[key] = str(Path(options[key]).absolute())
    return options


def _names_of_inputs(settings: Settings) -> tuple[Any, ...]:
    """Returns what a resumed run keeps even if its files have moved."""
    names = [Path(path).name for path in (settings.model, *settings.data, *settings.validation)]
    return names, settings.me, settings.column, settings.plain, settings.pad_id


def _split(training: data.Data, settings: Settings, folder: RunFolder) -> held_out.Split:
    if not folder.has_checkpoint:
        return held_out.split(training, replace(settings, held_out_count=None))
    if not folder.misread & training.traits:
        return held_out.split(training, settings)
    # Corrected documents have other lengths, which could change how many of them are held out.
    return held_out.split(training, settings, folder.read_checkpoint().states["feed"]["data"]["documents"])
