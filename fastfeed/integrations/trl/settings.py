"""Validate SFTConfig against a feed, which is already tokenized, masked, cut and packed."""

from collections.abc import Iterator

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
    batch = feed.first_batch()
    has_prompts = _has_prompts(batch, contents.pad_id)
    for name in ("assistant_only_loss", "completion_only_loss"):
        if getattr(args, name) and not has_prompts:
            raise ValueError(
                f"{name}=True cannot mask a feed, and this one learns every token of its first batch; "
                f"build it on chats(data, tokenizer) or on ids with their `labels`, or leave out {name}"
            )
    for name, cure in _ignored(feed, args, is_training, batch["input_ids"].shape[1], has_prompts):
        notice(f"{name}={getattr(args, name)!r} has no effect on a feed; {cure}")


def _ignored(
    feed: Feed, args: SFTConfig, is_training: bool, seq_len: int, has_prompts: bool
) -> Iterator[tuple[str, str]]:
    """Yields each option that asks for other batches than the feed's, with its cure."""
    for name, cure in DATASET_OPTIONS.items():
        if getattr(args, name) != getattr(SFTConfig, name):
            yield name, cure
    if args.shuffle_dataset and is_training and not feed.sampling().shuffle:
        yield "shuffle_dataset", "build the feed with shuffle=True"
    if args.completion_only_loss is False and not args.assistant_only_loss and has_prompts:
        yield "completion_only_loss", "to learn the prompts too, build the feed on text or on ids alone"

    is_packed = feed.contents().packed
    packing = "packing" if is_training or args.eval_packing is None else "eval_packing"
    for name in (packing, "padding_free"):
        if getattr(args, name) and not is_packed:
            yield name, "build the feed with pack=True"
    if is_packed and packing == "eval_packing" and not args.eval_packing:
        yield packing, "build the feed with pack=False"

    other_length = f"pass None, or change the feed's seq_len from {seq_len}"
    length = args.max_length or seq_len
    if length < seq_len or length not in (seq_len, SFTConfig.max_length):  # the default counts only if it cuts rows
        yield "max_length", other_length
    if isinstance(args.pad_to_multiple_of, int) and seq_len % args.pad_to_multiple_of:
        yield "pad_to_multiple_of", other_length


def _has_prompts(batch: Batch, pad_id: int) -> bool:
    is_unlearnt = (batch["labels"] == IGNORE_INDEX) & real_tokens(batch, pad_id)
    if "position_ids" in batch:  # a packed document's first token is never learnt
        is_unlearnt &= batch["position_ids"] != 0
    return bool(is_unlearnt.any())
