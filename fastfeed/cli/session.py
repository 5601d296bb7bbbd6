"""Everything around the loop in `fastfeed train`: settle the settings, build the parts, report the result."""

from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from fastfeed import fuse, pretrained
from fastfeed.backends import is_switched_to_torch
from fastfeed.backends.devices import choose_device, precision_for
from fastfeed.cli import data, loop, report
from fastfeed.cli.distributed import Ranks, joined
from fastfeed.cli.folder import RunFolder
from fastfeed.cli.settings import Settings

HELD_OUT_TOKENS = {"cuda": 1 << 18}  # at most: a validation should take seconds
HELD_OUT_TOKENS_ELSEWHERE = 1 << 11
PROMPT_TOKENS = 8
INTERRUPTED = 130  # the exit status that shells give to Ctrl-C


def run(given: dict[str, Any]) -> int:
    """`given` holds the options on the command line. Returns the exit status."""
    device = choose_device(given.get("device"))
    if device.type == "meta":
        raise ValueError("the meta device holds no values to train; leave --device out")
    is_switched_to_torch()  # refuses a misspelt value before any work is done
    with joined(device) as ranks:
        return _run(given, device, ranks)


def _run(given: dict[str, Any], device: torch.device, ranks: Ranks) -> int:
    folder = RunFolder(given["out"], given["resume"], given["overwrite"], writes=ranks.rank == 0)
    saved = folder.saved_settings()
    ranks.any(False)  # every rank has looked at the folder before the first one writes to it
    settings = _settle(given, saved, device)
    pretrained.hush()
    tokenizer = pretrained.tokenizer(settings.model)
    tokens = data.read(settings, tokenizer)
    model = fuse(pretrained.load(AutoModelForCausalLM, settings.model, dtype=torch.float32)).to(device)

    context = model.config.max_position_embeddings
    if "seq_len" not in given and "seq_len" not in saved:
        settings = replace(settings, seq_len=tokens.width or min(settings.seq_len, context))
    if settings.seq_len > context:
        raise ValueError(
            f"rows of {settings.seq_len} tokens are longer than the model's context; pass --seq-len {context} or less"
        )
    most_held_out = HELD_OUT_TOKENS.get(device.type, HELD_OUT_TOKENS_ELSEWHERE)
    feed, held_out = data.feeds(tokens, settings, most_held_out, device, model.config.vocab_size)

    with report.Display(shown=ranks.rank == 0) as display:
        card = f" ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else ""
        precision = str(precision_for(device)).removeprefix("torch.")
        display.say(f"training {settings.model} on {device}{card} in {precision}\n{feed}")
        if given["resume"] and not folder.has_checkpoint:
            display.say(f"{folder.path} holds no checkpoint yet, so the run starts from the beginning")
        folder.begin(settings, tokenizer)
        history = loop.train(model, feed, held_out, settings, folder, display, ranks)
    if ranks.rank:
        return 0

    report.plot(history, folder.path / "loss.png")
    stopped_early = history.out_of_patience(settings.patience)
    if history.best is None or not (stopped_early or history.step >= settings.total_steps(len(feed))):
        display.say(
            f"stopped and saved after step {history.step}; to go on: fastfeed train --resume --out {folder.path}"
        )
        return INTERRUPTED
    if stopped_early:
        display.say(f"stopped early: {settings.patience} validations brought no gain")
    step, loss = history.best
    before = history.validation[0][1]
    display.say(
        f"validation loss {before:.4f} -> {loss:.4f}; the model of step {step} and loss.png are in {folder.path}"
    )
    if step != history.step:
        model = pretrained.load(AutoModelForCausalLM, str(folder.path)).to(device)
    prompt = torch.tensor([tokens.ids[: min(PROMPT_TOKENS, settings.seq_len // 2)].astype(int).tolist()], device=device)
    display.say(f"sample:\n{report.sample(model, tokenizer, prompt)}")
    return 0


def _settle(given: dict[str, Any], saved: dict[str, Any], device: torch.device) -> Settings:
    """The command line wins over a resumed run's settings, and those over the defaults."""
    chosen = {field.name: given[field.name] for field in fields(Settings) if field.name in given}
    if paths := [str(path.absolute()) for path in chosen.pop("data", [])]:
        chosen["data"] = paths
    if Path(chosen.get("model", "")).is_dir() and "model" in chosen:
        chosen["model"] = str(Path(chosen["model"]).absolute())
    if saved and chosen.get("seed", saved["seed"]) != saved["seed"]:
        raise ValueError(f"the run began with --seed {saved['seed']}, and its order depends on that; leave --seed out")
    if "epochs" in chosen:
        chosen.setdefault("steps", None)
    shape = {"batch_size": 16, "seq_len": 512} if device.type == "cuda" else {"batch_size": 4, "seq_len": 128}
    return Settings(**{**shape, **saved, **chosen})
