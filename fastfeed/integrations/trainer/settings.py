"""Settle a feed with TrainingArguments and the model: what takes effect, what is warned of, and what is refused."""

from collections.abc import Callable
from typing import Any

from transformers import TrainingArguments

from fastfeed.feed.interface import Contents, Sampling

Warn = Callable[[str], None]

FEED_SEED = 0  # the defaults, which stand for "not given"
TRAINER_SEED = TrainingArguments.seed
TRAINER_BATCH_SIZE = TrainingArguments.per_device_train_batch_size

NOT_CAUSAL = (
    "ForMaskedLM",
    "ForMultipleChoice",
    "ForNextSentencePrediction",
    "ForPreTraining",
    "ForQuestionAnswering",
    "ForSequenceClassification",
    "ForTokenClassification",
)


def for_training(own: Sampling, contents: Contents, args: TrainingArguments, warn: Warn) -> Sampling:
    strategy = args.train_sampling_strategy
    grouped = strategy == "group_by_length" and (contents.by_length or contents.packed)
    if strategy not in ("random", "sequential") and not grouped:
        warn(
            f"train_sampling_strategy={strategy!r} has no effect on a feed; leave it out, and to save padding "
            f"build the feed {'with pack=True' if contents.causal else 'on by_length(data)'}"
        )
    return own._replace(
        seed=_seed(own.seed, args, warn),
        shuffle=own.shuffle and strategy != "sequential",
        drop_last=own.drop_last or args.dataloader_drop_last,
    )


def _seed(own: int, args: TrainingArguments, warn: Warn) -> int:
    name = "seed" if args.data_seed is None else "data_seed"
    given = getattr(args, name)
    if name == "seed" and given == TRAINER_SEED:
        return own
    if own == FEED_SEED:
        # Trainer's default gives the feed's default order, so the two trade places and all seeds still differ.
        return TRAINER_SEED if name == "seed" and given == FEED_SEED else given
    if own != given:
        warn(f"the feed's seed={own} orders the data, and {name}={given} does not; leave out the feed's seed")
    return own


def adopt_batch_size(args: TrainingArguments, name: str, size: int, warn: Warn) -> None:
    """Trainer reads the batch size from its arguments, for its logs and to weigh losses."""
    adopted = vars(args).setdefault("_sizes_of_feeds", {})  # on the arguments, since trainers may share them
    given = getattr(args, name)
    if given not in (size, TRAINER_BATCH_SIZE, adopted.get(name)):
        warn(f"the feed's batch_size={size} replaces {name}={given}; build the feed with batch_size={given}")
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


def check_model(model: Any, contents: Contents) -> None:
    if contents.ignore_index != -100:
        raise ValueError(
            f"the feed has ignore_index={contents.ignore_index}, and Trainer and its models ignore only -100; "
            "leave out ignore_index"
        )
    if not contents.causal:
        return
    heads = [kind.__name__ for kind in type(model).__mro__]
    encoder_decoder = getattr(getattr(model, "config", None), "is_encoder_decoder", False)
    if encoder_decoder or any(head.endswith(NOT_CAUSAL) for head in heads):
        raise ValueError(
            f"the feed took its data for a causal language model's, so its batches have no attention mask or token "
            f"types, and their labels are the inputs, which is wrong for a {heads[0]}; build it on as_columns(data), "
            "or for masked language modelling on masked(data, tokenizer)"
        )


def check_generation(contents: Contents) -> None:
    if contents.causal:
        raise ValueError(
            "predict_with_generate=True would continue the padding of language-model batches, which have no attention "
            "mask; pad the prompts on the left, and build the feed on as_columns(data)"
        )


def check_layout(layout: Any, tp_size: int, feeds_ranks: int, args: TrainingArguments) -> None:
    """Context and sequence parallelism cut rows up, and drop the mask that keeps packed documents apart."""
    for name in ("cp_size", "sp_size"):
        if (size := getattr(layout, name, 1) or 1) > 1:
            raise ValueError(
                f"Trainer cannot split a feed's rows among ranks, as parallelism_config's {name}={size} asks; "
                f"leave out {name}, or pass a dataset in place of the feed"
            )
    if tp_size > 1 and feeds_ranks * tp_size > args.world_size:  # accelerate was not told, so nor was the feed
        raise ValueError(
            f"groups of {tp_size} tensor parallel ranks need the same batch, and the feed has {feeds_ranks} shares; "
            f"build it with rank=args.process_index // {tp_size}, world_size=args.world_size // {tp_size}"
        )
