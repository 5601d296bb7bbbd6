"""Everything around the loop in `fastfeed train`: plan the run, build its parts, report the result."""

import gc
import shlex
from dataclasses import replace
from typing import Any

import torch
from transformers import PreTrainedModel

from fastfeed.backends import is_switched_to_torch
from fastfeed.backends.devices import choose_device, precision_for
from fastfeed.cli import chat
from fastfeed.cli.fit.plan import USABLE, flags_of
from fastfeed.cli.run import resuming
from fastfeed.cli.run.folder import RunFolder
from fastfeed.cli.train import board, data, dry_run, loop, lora, report, stops, summary
from fastfeed.cli.train.distributed import joined
from fastfeed.cli.train.job import Job, prepare
from fastfeed.cli.train.model import load_model, save_memory
from fastfeed.cli.train.settings import Settings
from fastfeed.models import inside_peft, is_fused
from fastfeed.models.fusion import graphs_in
from fastfeed.notices import notice

PROMPT_TOKENS = 8
INTERRUPTED = 130  # the exit status that shells give to Ctrl-C


def run(given: dict[str, Any]) -> int:
    """`given` holds the options on the command line. Returns the exit status."""
    device = choose_device(given.get("device"))
    if device.type == "meta":
        raise ValueError("the meta device holds no values to train; leave --device out")
    is_switched_to_torch()  # refuses a misspelt value before any work is done
    with (
        joined(device) as ranks,
        RunFolder(given["out"], given["resume"], given["overwrite"], ranks, given["dry_run"]) as folder,
    ):
        job = prepare(given, device, folder, ranks)
        display = report.Display(shown=ranks.rank == 0)
        plan = job.planner.choose(job.settings)
        if given["dry_run"]:
            steps = dry_run.length(job.training.tokens, job.parts[0], plan, job.planner.sizes.vocab, folder)
            display.say(f"{job.planner.describe(plan)}\n{steps}")
        if not job.planner.fits(plan):
            if given["dry_run"] or "memory" in given or not folder.has_checkpoint:
                raise ValueError(job.planner.shortage(plan))
            notice(job.planner.shortage(plan))  # it has run before, which counts for more than a prediction
        if given["dry_run"]:
            return 0
        if job.planner.machine.device.type != device.type:
            notice(f"--memory gives this run a GPU's default batch and plan; leave it out to plan for {device}")
        model, outcome = _train_within_memory(job, plan, display)
        return _conclude(job, model, outcome, display)


def _train_within_memory(job: Job, plan: Settings, display: report.Display) -> tuple[PreTrainedModel, loop.Outcome]:
    """A run that has saved nothing starts again with a smaller plan. Under torchrun, the other ranks could not know."""
    folder = job.folder
    while True:
        display.say(job.planner.describe(plan))
        try:
            return _train(job, plan, display)
        except torch.OutOfMemoryError as error:
            has_save = folder.has_checkpoint or folder.saved_step > 0
            smaller = None if has_save or job.ranks.world_size > 1 else job.planner.smaller(job.settings, plan)
            if smaller is None:
                advice = replace(job.planner, is_resumed=has_save).advice(plan)
                again = "--resume" if has_save else "--overwrite"
                raise ValueError(
                    f"{job.device} ran out of memory with {flags_of(plan)}; run it again with {again}, and {advice}"
                ) from error
        notice(f"{job.device} ran out of memory with {flags_of(plan)}, so it starts again with {flags_of(smaller)}")
        plan = smaller
        gc.collect()  # the failed start's model and optimizer
        torch.cuda.empty_cache()


def _train(job: Job, settings: Settings, display: report.Display) -> tuple[PreTrainedModel, loop.Outcome]:
    folder, tokenizer = job.folder, job.tokenizer

    def rows_to_train(base: PreTrainedModel) -> list[int]:
        is_settled = folder.has_checkpoint
        names = settings.trained_tokens if is_settled else stops.untrained(base, tokenizer, job.training.tokens)
        return tokenizer.convert_tokens_to_ids(names)

    try:
        model = load_model(settings, job.device, rows_to_train)
    except torch.OutOfMemoryError as error:
        advice = job.planner.advice_on_weights(settings)
        raise ValueError(f"the weights of {settings.model} do not fit {job.device}; {advice}") from error
    if settings.lora:
        settings = replace(settings, trained_tokens=tokenizer.convert_ids_to_tokens(lora.trained_rows(model)))
    if settings.checkpointing:
        save_memory(model)
    room = int(USABLE * job.planner.machine.free) - job.planner.need(settings).peak
    feed, validation_feed = data.feeds(job.training.tokens, job.parts, settings, model, room)

    if stop_ids := stops.taught(tokenizer, job.training.tokens, bool(job.training.chats)):
        stops.add(model.generation_config, stop_ids, tokenizer)
    generation = model.generation_config if stop_ids else None
    folder.begin(settings, tokenizer, generation, job.ranks.on_rank_zero(job.checksum))
    curves = folder.path if settings.tensorboard and job.ranks.rank == 0 else None
    with display, board.recording(curves, lambda: folder.saved_step) as record:
        display.say(f"{_headline(settings, model, job.device)}\n{feed}")
        if settings.trained_tokens:
            display.say(f"the model never learnt {', '.join(settings.trained_tokens)}, so those rows are trained too")
        display.say(f"validating on {len(job.parts[1].ids):,} held-out tokens")
        if job.is_asked_to_resume and not folder.has_checkpoint:
            display.say(f"{folder.path} holds no checkpoint yet, so the run starts from the beginning")
        return model, loop.train(model, feed, validation_feed, settings, folder, display, job.ranks, record)


def _conclude(job: Job, model: PreTrainedModel, outcome: loop.Outcome, display: report.Display) -> int:
    folder, tokenizer, held = job.folder, job.tokenizer, job.parts[1]
    if outcome.divergence and not folder.saved_step:
        raise ValueError(outcome.divergence)
    if folder.holds_this_run:
        folder.write_plot(outcome.history)
    if job.ranks.rank:
        return 0

    for graphs in graphs_in(model) if job.device.type == "cuda" else ():
        display.say(f"CUDA graphs: {graphs.describe()}")
    if not summary.tell(outcome, folder, display):
        return INTERRUPTED
    if summary.exported_step(outcome.history, folder) != outcome.history.step:
        best = lora.Adapters(model) if job.settings.lora else model
        best.load_state_dict(resuming.exported_weights(folder))  # in place, since a second model may not fit
    if chats := job.validation.chats:
        last = held.numbering.numbers[-1] if held.numbering else max(chats.conversations)
        display.say(f"sample:\n{chat.sample(model, tokenizer, chats.conversations[last])}")
        display.say(f"to use it elsewhere: fastfeed export {shlex.quote(str(folder.path))} OUT")
        display.say(f"to talk to it: fastfeed chat {shlex.quote(str(folder.path))}")
    else:
        prompt = job.training.tokens.ids[: min(PROMPT_TOKENS, job.settings.seq_len // 2)].astype(int).tolist()
        display.say(f"sample:\n{report.sample(model, tokenizer, torch.tensor([prompt], device=job.device))}")
    return 0


def _headline(settings: Settings, model: PreTrainedModel, device: torch.device) -> str:
    gpu = f" ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else ""
    facts = [f"training {settings.model} on {device}{gpu} in {str(precision_for(device)).removeprefix('torch.')}"]
    if settings.lora:
        facts.append(f"with LoRA of rank {settings.lora} ({model.get_nb_trainable_parameters()[0]:,} weights)")
    if settings.four_bit:
        facts.append("over a base in 4 bits")
    if not is_fused(inside_peft(model)):
        facts.append("unfused, since its loss is not a plain cross-entropy of its output layer")
    return ", ".join(facts)
