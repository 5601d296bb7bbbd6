"""Everything around the loop in `fastfeed train`: settle the settings, build the parts, report the result."""

from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from fastfeed import pretrained
from fastfeed.backends import is_switched_to_torch
from fastfeed.backends.devices import choose_device, precision_for
from fastfeed.cli import data, loop, report, resuming, summary
from fastfeed.cli.distributed import Ranks, joined
from fastfeed.cli.folder import RunFolder
from fastfeed.cli.model import load_model
from fastfeed.cli.settings import Settings
from fastfeed.feed.tokens.samples import MAX_SEQ_LEN
from fastfeed.models import is_fused
from fastfeed.models.context import context_of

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
    with joined(device) as ranks, RunFolder(given["out"], given["resume"], given["overwrite"], ranks) as folder:
        return _run(given, device, folder, ranks)


def _run(given: dict[str, Any], device: torch.device, folder: RunFolder, ranks: Ranks) -> int:
    saved = asdict(folder.saved_settings) if folder.saved_settings else {}
    settings = _settle(given, saved, device)
    pretrained.hush()
    tokenizer = pretrained.tokenizer(settings.model)
    tokens = data.read(settings, tokenizer)
    model = load_model(settings.model, device)

    context = context_of(model) or MAX_SEQ_LEN
    if "seq_len" not in given and "seq_len" not in saved:
        settings = replace(settings, seq_len=tokens.width or min(settings.seq_len, context))
    if settings.seq_len > context:
        raise ValueError(
            f"rows of {settings.seq_len} tokens are longer than the model's context; pass --seq-len {context} or less"
        )
    most_held_out = settings.most_held_out or HELD_OUT_TOKENS.get(device.type, HELD_OUT_TOKENS_ELSEWHERE)
    settings = replace(settings, most_held_out=most_held_out)
    feed, held_out = data.feeds(tokens, settings, most_held_out, model)
    folder.begin(settings, tokenizer, ranks.on_first(lambda: resuming.checksum(tokens)))

    with report.Display(shown=ranks.rank == 0) as display:
        card = f" ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else ""
        precision = str(precision_for(device)).removeprefix("torch.")
        unfused = (
            "" if is_fused(model) else ", unfused, since its loss is not a plain cross-entropy of its output layer"
        )
        display.say(f"training {settings.model} on {device}{card} in {precision}{unfused}\n{feed}")
        if given["resume"] and not folder.has_checkpoint:
            display.say(f"{folder.path} holds no checkpoint yet, so the run starts from the beginning")
        outcome = loop.train(model, feed, held_out, settings, folder, display, ranks)
    if outcome.divergence and not folder.saved_step:
        raise ValueError(outcome.divergence)
    if folder.holds_this_run:
        folder.write_plot(outcome.history)
    if ranks.rank:
        return 0

    if not summary.tell(outcome, folder, display):
        return INTERRUPTED
    if summary.exported_step(outcome.history, folder) != outcome.history.step:
        model = pretrained.load(AutoModelForCausalLM, str(folder.path)).to(device)
    prompt = tokens.ids[: min(PROMPT_TOKENS, settings.seq_len // 2)].astype(int).tolist()
    display.say(f"sample:\n{report.sample(model, tokenizer, torch.tensor([prompt], device=device))}")
    return 0


def _settle(given: dict[str, Any], saved: dict[str, Any], device: torch.device) -> Settings:
    """The command line wins over a resumed run's settings, and those over the defaults."""
    chosen = {field.name: given[field.name] for field in fields(Settings) if field.name in given}
    if paths := [str(path.absolute()) for path in chosen.pop("data", [])]:
        chosen["data"] = paths
    if "model" in chosen and Path(chosen["model"]).is_dir():
        chosen["model"] = str(Path(chosen["model"]).absolute())
    if saved and chosen.get("seed", saved["seed"]) != saved["seed"]:
        raise ValueError(f"the run began with --seed {saved['seed']}, and its order depends on that; leave --seed out")
    if "epochs" in chosen:
        chosen.setdefault("steps", None)
    shape = {"batch_size": 16, "seq_len": 512} if device.type == "cuda" else {"batch_size": 4, "seq_len": 128}
    return Settings(**{**shape, **saved, **chosen})
