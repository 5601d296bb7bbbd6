"""Validate TrainingArguments and the model against a feed. Each setting takes effect, or gets a warning or an error."""

import functools
from typing import Any

from transformers import TrainingArguments
from transformers.trainer_utils import seed_worker

from fastfeed.constants import IGNORE_INDEX
from fastfeed.feed.interface import Contents, Sampling
from fastfeed.integrations.trainer.batches import forward_parameters
from fastfeed.notices import notice
from fastfeed.upstream.transformers import use_one_gpu

# A setting at its default counts as not given.
FEED_SEED = 0
TRAINER_SEED = TrainingArguments.seed
TRAINER_BATCH_SIZE = TrainingArguments.per_device_train_batch_size

NOT_CAUSAL_HEADS = (
    "ForMaskedLM",
    "ForMultipleChoice",
    "ForNextSentencePrediction",
    "ForPreTraining",
    "ForQuestionAnswering",
    "ForSequenceClassification",
    "ForTokenClassification",
)


# Order and batch size


def training_sampling(own: Sampling, contents: Contents, args: TrainingArguments) -> Sampling:
    """Returns the feed's `own` sampling, changed as the arguments ask."""
    strategy = args.train_sampling_strategy
    grouped = strategy == "group_by_length" and (contents.by_length or contents.packed)
    if strategy not in ("random", "sequential") and not grouped:
        notice(
            f"train_sampling_strategy={strategy!r} has no effect on a feed; leave it out, and to save padding "
            f"build the feed {'with pack=True' if contents.causal else 'on by_length(data)'}"
        )
    return own._replace(
        seed=_seed(own.seed, args),
        shuffle=own.shuffle and strategy != "sequential",
        drop_last=own.drop_last or args.dataloader_drop_last,
    )


def _seed(own: int, args: TrainingArguments) -> int:
    name = "seed" if args.data_seed is None else "data_seed"
    given = getattr(args, name)
    if name == "seed" and given == TRAINER_SEED:
        return own
    if own == FEED_SEED:
        # Trainer's default gives the feed's default order, so the two trade places and all seeds still differ.
        return TRAINER_SEED if name == "seed" and given == FEED_SEED else given
    if own != given:
        notice(f"the feed's seed={own} orders the data, and {name}={given} does not; leave out the feed's seed")
    return own


def adopt_batch_size(args: TrainingArguments, name: str, size: int) -> None:
    """Writes the feed's batch size into the arguments, where Trainer reads it for its logs and to weigh losses."""
    adopted = vars(args).setdefault("_sizes_of_feeds", {})  # on the arguments, since trainers may share them
    given = getattr(args, name)
    if given not in (size, TRAINER_BATCH_SIZE, adopted.get(name)):
        notice(f"the feed's batch_size={size} replaces {name}={given}; build the feed with batch_size={given}")
    setattr(args, name, size)
    adopted[name] = size


def rows_a_rank(batch_size: int, world_size: int, args: TrainingArguments) -> int:
    if not args.accelerator_config.split_batches:
        return batch_size
    if batch_size % world_size:
        raise ValueError(
            f"split_batches=True cannot share batch_size={batch_size} among {world_size} ranks; "
            f"give the feed a multiple of {world_size}"
        )
    return batch_size // world_size


def check_whole_batches(args: TrainingArguments) -> None:
    resizing = {
        "auto_find_batch_size": args.auto_find_batch_size,
        "dataloader_drop_last": args.dataloader_drop_last,
        "split_batches": args.accelerator_config.split_batches,
    }
    if names := [name for name, is_set in resizing.items() if is_set]:
        raise ValueError(f"{names[0]}=True cannot change the batches of a batch sampler or an iterable; leave it out")


def workers(args: TrainingArguments) -> dict[str, Any]:
    """Returns the arguments of Trainer's own DataLoader, for a collator whose batches cannot be stored."""
    if not (count := args.dataloader_num_workers):
        return {}
    names = ("num_workers", "pin_memory", "persistent_workers", "prefetch_factor", "multiprocessing_context")
    seed = functools.partial(seed_worker, num_workers=count, rank=args.process_index)
    return {name: getattr(args, f"dataloader_{name}") for name in names} | {"worker_init_fn": seed}


# The model


def check_model(model: Any, contents: Contents) -> None:
    if contents.ignore_index != IGNORE_INDEX:
        raise ValueError(
            f"the feed has ignore_index={contents.ignore_index}, and Trainer and its models ignore only -100; "
            "leave out ignore_index"
        )
    if not contents.causal:
        return
    heads = [kind.__name__ for kind in type(model).__mro__]
    encoder_decoder = getattr(getattr(model, "config", None), "is_encoder_decoder", False)
    if encoder_decoder or any(head.endswith(NOT_CAUSAL_HEADS) for head in heads):
        raise ValueError(
            f"the feed took its data for a causal language model's, so its batches have no attention mask or token "
            f"types, and their labels are the inputs, which is wrong for a {heads[0]}; build it on as_columns(data), "
            "or for masked language modelling on masked(data, tokenizer)"
        )
    # Without its images, a vision-language model would train on the text alone, and nothing would fail.
    if lost := [name for name in forward_parameters(model) if name in contents.left_out]:
        raise ValueError(
            f"the feed took its data for a causal language model's, so its batches lack the columns {lost}, which "
            f"{type(model).__name__} takes; build it on as_columns(data), or give the feed your collate_fn"
        )


def check_generation(contents: Contents) -> None:
    if contents.causal:
        raise ValueError(
            "predict_with_generate=True would continue the padding of language-model batches, which have no attention "
            "mask; pad the prompts on the left, and build the feed on as_columns(data)"
        )


# Several GPUs


def check_parallelism(config: Any, tp_size: int, feeds_ranks: int, args: TrainingArguments) -> None:
    """Refuses context and sequence parallelism, which cut rows up and drop the mask that keeps documents apart."""
    for name in ("cp_size", "sp_size"):
        if (size := getattr(config, name, 1) or 1) > 1:
            raise ValueError(
                f"Trainer cannot split a feed's rows among ranks, as parallelism_config's {name}={size} asks; "
                f"leave out {name}, or pass a dataset in place of the feed"
            )
    if tp_size > 1 and feeds_ranks * tp_size > args.world_size:  # the feed knows only what accelerate knows
        raise ValueError(
            f"groups of {tp_size} tensor parallel ranks need the same batch, and the feed has {feeds_ranks} shares; "
            f"build it with rank=args.process_index // {tp_size}, world_size=args.world_size // {tp_size}"
        )


def leave_data_parallel(args: TrainingArguments, trains_on_dataset: bool) -> None:
    """Keeps Trainer to one GPU, since DataParallel scales the loss of a batch with too few rows to reach every GPU."""
    gpus = args.n_gpu
    if gpus <= 1:
        return
    cure = f"start the script with `torchrun --nproc-per-node {gpus}`, or name one GPU in CUDA_VISIBLE_DEVICES"
    if trains_on_dataset:
        raise ValueError(f"a feed does not work under DataParallel, which Trainer uses on {gpus} GPUs; {cure}")
    notice(f"a feed does not use DataParallel, so only 1 of the {gpus} GPUs works; {cure}")
    use_one_gpu(args)
