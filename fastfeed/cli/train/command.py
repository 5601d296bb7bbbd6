"""`fastfeed train` around its loop: plans the run, builds the model and the feeds, and reports the result."""

import gc
import math
from dataclasses import replace
from typing import Any

import torch
from transformers import PreTrainedModel

from fastfeed import FastFeed
from fastfeed.backends import is_switched_to_torch
from fastfeed.backends.devices import CPU, precision_for
from fastfeed.cli import chat, data, lora, stops, weights
from fastfeed.cli.distributed import joined, own_device
from fastfeed.cli.run import resuming
from fastfeed.cli.run.folder import PLOT, RunFolder
from fastfeed.cli.run.opening import resume_command
from fastfeed.cli.settings import Settings
from fastfeed.cli.train import loop, report
from fastfeed.cli.train.job import Job, prepare
from fastfeed.cli.train.model import (
    enable_checkpointing,
    enable_fp8,
    fuse_and_shard,
    keeps_documents_apart,
    load_model,
    with_trained_adapters,
)
from fastfeed.cli.train.plan import flags_of
from fastfeed.models import inside_peft, is_fused
from fastfeed.models.fusion import graphs_in
from fastfeed.notices import notice, quoted
from fastfeed.source.slices import chunks

INTERRUPTED = 130  # the exit status that shells give to Ctrl-C
PROMPT_TOKENS = 8  # of the text that the closing sample continues
WIDEST_TOKEN = 5  # bytes on the device: an id and its loss mask
NEGLIGIBLE = 16 << 20  # bytes of data that always go onto the GPU, since the host's batches in flight take as many


def run(options: dict[str, Any]) -> int:
    """Runs the command with the options that were given, and returns its exit status."""
    device = own_device(options.get("device"))
    is_switched_to_torch()  # refuses a misspelt value before any work is done
    is_dry = options["dry_run"]
    with (
        joined(device, even_alone=options.get("shard", False)) as ranks,
        RunFolder(
            options["out"], options.get("resume", False), options.get("overwrite", False), ranks, is_dry
        ) as folder,
    ):
        job = prepare(options, device, folder, ranks)
        display = report.Display(shown=ranks.rank == 0)
        plan = job.planner.choose(job.settings)
        if is_dry:
            display.say(job.planner.describe(plan))
        saved = folder.saved_settings if folder.has_checkpoint else None
        has_fitted_before = saved and plan.batch_size <= saved.batch_size and not is_dry and "memory" not in options
        if job.planner.cannot_fit(plan) and not has_fitted_before:
            raise ValueError(job.planner.shortage(plan))
        if not job.planner.fits(plan):
            notice(job.planner.shortage(plan))
        if is_dry:
            display.say(_predict_length(job, plan))
            return 0
        if job.planner.machine.device.type != device.type:
            notice(f"--memory gives this run a GPU's default batch and plan; leave it out to plan for {device}")
        if options.get("resume") and not folder.has_checkpoint:
            display.say(f"{folder.path} holds no checkpoint yet, so the run starts from the beginning")
        model, outcome = _train_within_memory(job, plan, display)
        return _conclude(job, model, outcome, display)


def _predict_length(job: Job, plan: Settings) -> str:
    """Counts the steps for --dry-run. With no weights to try, it assumes that a new run's model can be packed."""
    vocab = job.planner.sizes.vocab
    if (largest := max(int(ids.max()) for _, ids in chunks(job.training_data.tokens.ids))) >= vocab:
        notice(f"token {largest} is outside the model's vocabulary (size {vocab}), so a real run would be refused")
    checkpoint = job.folder.read_checkpoint() if job.folder.has_checkpoint else None
    pack = data.should_pack(job.training_data.tokens, plan) and (
        not checkpoint or checkpoint.states["feed"]["data"]["pack"]
    )
    feed = data.feed_of(job.trained, plan, seed=plan.seed, pack=pack, device=CPU, residency="host")
    if checkpoint is None:
        return f"{loop.planned_steps(plan, feed, 0):,} steps"
    resuming.restore_position(job.folder, feed, checkpoint)
    taken = checkpoint.history.step
    return f"{loop.planned_steps(plan, feed, taken):,} steps, of which {taken:,} are done"


def _train_within_memory(job: Job, plan: Settings, display: report.Display) -> tuple[PreTrainedModel, loop.Outcome]:
    """Starts again with a smaller plan if memory runs out before the first save. Ranks could not agree to do so."""
    while True:
        display.say(job.planner.describe(plan))
        try:
            return _train(job, plan, display)
        except torch.OutOfMemoryError as error:
            failure = f"{job.device} ran out of memory with {flags_of(plan)}"
            has_save = job.folder.has_checkpoint or job.folder.saved_step > 0
            smaller = None if has_save or job.ranks.world_size > 1 else job.planner.smaller(plan)
            if smaller is None:
                again = "--resume" if has_save else "--overwrite"
                advice = replace(job.planner, is_resumed=has_save).advice(plan)
                raise ValueError(f"{failure}; run it again with {again}, and {advice}") from error
        notice(f"{failure}, so it starts again with {flags_of(smaller)}")
        plan = smaller
        gc.collect()  # frees the model and the optimizer of the failed start
        torch.cuda.empty_cache()


def _train(job: Job, settings: Settings, display: report.Display) -> tuple[PreTrainedModel, loop.Outcome]:
    folder, tokenizer, tokens = job.folder, job.tokenizer, job.training_data.tokens
    try:
        model, settings = _build(job, settings)
    except torch.OutOfMemoryError as error:
        advice = job.planner.advice(settings, in_loading=True)
        raise ValueError(f"the weights of {settings.model} do not fit {job.device}; {advice}") from error
    feed, held_out = _feeds(job, settings, model)

    if stop_ids := stops.taught(tokenizer, tokens, bool(job.training_data.prompting)):
        stops.add(model.generation_config, stop_ids, tokenizer)
    hashed = (tokens, job.held_out) if settings.validation else (tokens,)
    checksum = job.ranks.on_rank_zero(lambda: resuming.data_checksum(*hashed))
    folder.begin(
        settings, tokenizer, model.generation_config if stop_ids or settings.first_adapters else None, checksum
    )
    with display:
        display.say(f"{_headline(settings, model, job.device)}\n{feed}")
        if settings.trained_tokens:
            display.say(f"the model never learnt {', '.join(settings.trained_tokens)}, so those rows are trained too")
        display.say(f"validating on {len(job.held_out.ids):,} held-out tokens")
        return model, loop.train(model, feed, held_out, folder, display, job.ranks)


def _build(job: Job, settings: Settings, may_fuse: bool = True) -> tuple[PreTrainedModel, Settings]:
    model = load_model(settings, job.device, job.trained_before)
    if settings.lora:
        model, settings = _with_adapters(job, settings, model)
    if not fuse_and_shard(model, settings, job.device, may_fuse):
        del model
        gc.collect()
        return _build(job, settings, may_fuse=False)
    if settings.fp8:
        enable_fp8(model, settings)
    if settings.checkpointing:
        enable_checkpointing(model)
    return model, settings


def _with_adapters(job: Job, settings: Settings, base: PreTrainedModel) -> tuple[PreTrainedModel, Settings]:
    """Adapters that were saved keep their own layers. The settings gain the tokens whose rows are trained too."""
    if saved := job.trained_before:
        saved.check_base()
        config = saved.adapter_config()
        config.base_model_name_or_path = settings.model
        lora.set_dropout(config, settings.lora_dropout)
    else:
        config = lora.config_for(base, settings)
    if not job.folder.has_checkpoint and lora.can_train_rows(base, config):
        settings = replace(settings, trained_tokens=stops.untrained(base, job.tokenizer, job.training_data.tokens))
    token_ids = job.tokenizer.convert_tokens_to_ids(settings.trained_tokens)
    if saved and settings.first_adapters:
        return with_trained_adapters(base, saved, config, token_ids), settings
    return lora.add(base, config, settings.seed, token_ids), settings


def _feeds(job: Job, settings: Settings, model: PreTrainedModel) -> tuple[FastFeed, FastFeed]:
    """Returns the feeds for training and for validation. Data goes onto a GPU only if it fits beside a step."""
    tokens = job.training_data.tokens
    pack = data.should_pack(tokens, settings)
    if pack and not keeps_documents_apart(model, settings):
        notice(f"{settings.model} would mix packed documents, so each gets a row of its own; --no-pack says so too")
        pack = False
    data.warn_of_parted_answers(tokens, settings)
    vocab = model.config.get_text_config(decoder=True).vocab_size
    options: dict[str, Any] = {"pack": pack, "device": job.device, "vocab_size": vocab}
    if job.device.type == "cuda" and WIDEST_TOKEN * len(tokens.ids) > max(job.planner.room(settings), NEGLIGIBLE):
        options["residency"] = "host"
    return (
        data.feed_of(job.trained, settings, seed=settings.seed, **options),
        data.feed_of(job.held_out, settings, shuffle=False, **options),
    )


def _headline(settings: Settings, model: PreTrainedModel, device: torch.device) -> str:
    gpu = f" ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else ""
    facts = [f"training {settings.model} on {device}{gpu} in {str(precision_for(device)).removeprefix('torch.')}"]
    if settings.lora:
        facts.append(f"with LoRA of rank {settings.lora} ({model.get_nb_trainable_parameters()[0]:,} weights)")
    if settings.first_adapters:
        facts.append(f"going on from {settings.first_adapters}")
    if settings.four_bit:
        facts.append("over a base in 4 bits")
    if settings.fp8:
        facts.append("with the frozen matmuls in fp8")
    if not is_fused(inside_peft(model)):
        facts.append("unfused, since its loss is not a plain cross-entropy of its output layer")
    return ", ".join(facts)


def _conclude(job: Job, model: PreTrainedModel, outcome: loop.Outcome, display: report.Display) -> int:
    """Says why the run stopped and what it leaves, and returns the exit status."""
    folder, history, patience = job.folder, outcome.history, job.settings.patience
    if outcome.divergence and not folder.saved_step:
        raise ValueError(outcome.divergence)
    if folder.holds_this_run:
        folder.update(lambda staged: report.plot(history, staged / PLOT))
    if job.ranks.rank:
        return 0
    for graphs in graphs_in(model) if job.device.type == "cuda" else ():
        display.say(f"CUDA graphs: {graphs.describe()}")
    if outcome.divergence:
        notice(outcome.divergence)

    stopped_early = history.is_out_of_patience(patience)
    if history.step < outcome.steps and not stopped_early:
        if not folder.holds_this_run:
            display.say(f"stopped before the first step; {folder.path} is as it was")
        elif not outcome.divergence:
            display.say(f"stopped and saved after step {history.step}; to go on: {resume_command(folder.path)}")
        return INTERRUPTED
    if history.step == outcome.first_step and (changed := _changed_flags(folder)):
        cure = "pass --patience 0" if stopped_early else "raise --steps or --epochs"
        notice(f"the run had ended at step {history.step}, so {changed} changed nothing; to train on, {cure}")
    if stopped_early:
        display.say(f"stopped early: {patience} validations brought no gain")

    # The saved model is not the history's best if it was saved between two validations.
    before, after = history.validation[0][1], folder.best_loss
    best_step = history.best[0] if history.best and math.isclose(history.best[1], after, rel_tol=1e-5) else None
    saved = "the best model" if best_step is None else f"the model of step {best_step}"
    if folder.is_in_place and best_step is None and math.isclose(before, after, rel_tol=1e-5):
        saved = "no step did better, so the first model"
    display.say(f"validation loss {before:.4f} -> {after:.4f}; {saved} and {PLOT} are in {folder.path}")
    display.say(f"perplexity {report.perplexity(before):,.1f} -> {report.perplexity(after):,.1f}")
    if not folder.settings.shard:  # one rank cannot run a sharded model alone
        if best_step != history.step:
            best = weights.Adapters(model) if job.settings.lora else model
            best.load_state_dict(resuming.best_weights(folder))  # in place, since a second model may not fit
        display.say(f"sample:\n{_sample(job, model)}")
    place = quoted(folder.path)
    if job.training_data.prompting:
        display.say(f"to talk to it: fastfeed chat {place}")
    if job.training_data.prompting or job.settings.lora:  # for adapters, transformers reads only the base's stops
        use = "to open it with from_pretrained, or serve it" if job.settings.lora else "to use it elsewhere"
        display.say(f"{use}: fastfeed export {place} OUT")
    return 0


def _changed_flags(folder: RunFolder) -> str:
    """Names the options by which a resumed run was told to train otherwise than before."""
    names = ("steps", "epochs", "lr", "warmup", "weight_decay", "batch_size", "accumulate")
    changed = [
        name for name in names if getattr(folder.settings, name) not in (None, getattr(folder.saved_settings, name))
    ]
    return ", ".join(f"--{name.replace('_', '-')}" for name in changed)


def _sample(job: Job, model: PreTrainedModel) -> str:
    if chats := job.validation_data.chats:
        held_out = job.held_out.numbering.numbers if job.held_out.numbering else chats.conversations
        if spoken := [number for number in held_out if number in chats.conversations]:  # the others are plain texts
            return chat.sample_answer(model, job.tokenizer, chats.conversations[spoken[-1]])
    prompt = job.training_data.tokens.ids[: min(PROMPT_TOKENS, job.settings.seq_len // 2)].astype(int).tolist()
    return chat.sample_text(model, job.tokenizer, prompt)
