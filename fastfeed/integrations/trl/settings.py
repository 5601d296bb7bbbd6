"""Validate SFTConfig against a feed, which is already tokenized, masked, cut and packed."""

from typing import Any

from trl import SFTConfig

from fastfeed.constants import IGNORE_INDEX
from fastfeed.feed import Feed
from fastfeed.integrations.trainer.batches import Batch, real_tokens
from fastfeed.notices import notice

# The options that only prepare a dataset, each with the way to do the same for a feed.
DATASET_OPTIONS = {
    "dataset_num_proc": "the feed tokenizes in threads of its own",
    "dataset_text_field": "build the feed on that column alone",
    "eos_token": "set tokenizer.eos_token before you build the feed",
    "packing_strategy": "choose what becomes of long documents with the feed's `overflow`",
    "truncation_mode": "cut the documents before you build the feed",
}


def check(feed: Feed, args: SFTConfig, is_training: bool) -> None:
    contents = feed.contents()
    if not contents.causal:
        raise ValueError(
            "SFTTrainer needs a language model's batches, and this feed serves columns; "
            "build it on token ids, on text with a tokenizer, or on chats(data, tokenizer)"
        )
    if args.chat_template_path is not None:
        raise ValueError(
            f"chat_template_path={args.chat_template_path!r} comes too late for a feed, which is already tokenized; "
            "leave it out, and set tokenizer.chat_template before you build the feed"
        )
    for name, cure in DATASET_OPTIONS.items():
        if (value := getattr(args, name)) != getattr(SFTConfig, name):
            notice(f"{name}={value!r} has no effect on a feed; leave it out: {cure}")
    if args.shuffle_dataset and is_training and not feed.sampling().shuffle:
        notice("shuffle_dataset=True has no effect on a feed; build the feed with shuffle=True")
    batch = feed.first_batch()
    _check_packing(contents.packed, args, is_training)
    _check_length(batch["input_ids"].shape[1], args)
    _check_masks(batch, contents.pad_id, args)


def _check_packing(is_packed: bool, args: SFTConfig, is_training: bool) -> None:
    packing = "packing" if is_training or args.eval_packing is None else "eval_packing"
    for name in (packing, "padding_free"):
        if getattr(args, name) and not is_packed:
            notice(f"{name}=True has no effect on a feed; build the feed with pack=True")
    if is_packed and packing == "eval_packing" and not args.eval_packing:
        notice("eval_packing=False has no effect on a feed; build the feed with pack=False")


def _check_length(seq_len: int, args: SFTConfig) -> None:
    """TRL's default `max_length` counts as not given, unless it would have cut these rows."""
    length = args.max_length
    if length is not None and length != seq_len and (length != SFTConfig.max_length or length < seq_len):
        notice(
            f"max_length={length} has no effect on a feed, whose rows have {seq_len} tokens; "
            f"pass max_length=None, or build the feed with seq_len={length}"
        )
    multiple = args.pad_to_multiple_of
    if isinstance(multiple, int) and seq_len % multiple:
        notice(
            f"pad_to_multiple_of={multiple} has no effect on a feed, whose rows have {seq_len} tokens; "
            f"pass pad_to_multiple_of=None, or build the feed with seq_len={seq_len - seq_len % -multiple}"
        )


def _check_masks(batch: Batch, pad_id: int, args: SFTConfig) -> None:
    """A feed's labels say what is learnt. Its first batch shows whether they leave prompts out."""
    asked = [name for name in ("assistant_only_loss", "completion_only_loss") if getattr(args, name)]
    if asked and not _has_prompts(batch, pad_id):
        raise ValueError(
            f"{asked[0]}=True cannot mask a feed, and this one learns every token of its first batch; "
            f"build it on chats(data, tokenizer) or on ids with their `labels`, or leave out {asked[0]}"
        )
    if not asked and args.completion_only_loss is False and _has_prompts(batch, pad_id):
        notice(
            "completion_only_loss=False has no effect on a feed, whose labels leave the prompts out; "
            "to learn every token, build the feed on text or on ids alone"
        )


def _has_prompts(batch: Any, pad_id: int) -> bool:
    is_unlearnt = (batch["labels"] == IGNORE_INDEX) & real_tokens(batch, pad_id)
    if "position_ids" in batch:  # a packed document's first token is never learnt
        is_unlearnt &= batch["position_ids"] != 0
    return bool(is_unlearnt.any())
