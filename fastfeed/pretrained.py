"""Load models and tokenizers by name, with one-line errors."""

import contextlib
from collections.abc import Iterator
from typing import Any

import tokenizers
import torch
import transformers

# A tokenizer of the `tokenizers` library does not say what its special tokens are for.
USUAL_TOKENS = {
    "eos_token": ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[EOS]"),
    "bos_token": ("<|begin_of_text|>", "<s>", "<bos>", "[BOS]"),
    "pad_token": ("<pad>", "[PAD]"),
    "mask_token": ("<mask>", "[MASK]"),
}


def hush() -> None:
    """Turns off transformers' warnings and progress bars."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()


@contextlib.contextmanager
def loading(name: str) -> Iterator[None]:
    """Turns an error in the block into a one-line OSError that names what was being loaded."""
    try:
        yield
    except torch.OutOfMemoryError:  # the name is not at fault
        raise
    except Exception as error:  # the hub's client, the tokenizers and safetensors each raise their own types
        reason = next(iter(str(error).strip().splitlines()), type(error).__name__)
        raise OSError(f"cannot load {name!r}; check the name or folder, and the network ({reason})") from error


def load(auto_class: Any, name: str, **options: Any) -> Any:
    with loading(name):
        return auto_class.from_pretrained(name, **options)


def model(auto_class: Any, name: str, **options: Any) -> Any:
    """Loads a model without the hub's kernels, which transformers would fetch on a GPU and run in place of ours."""
    return load(auto_class, name, use_kernels=False, **options)


def tokenizer(name: str) -> Any:
    loaded = load(transformers.AutoTokenizer, name)
    if len(loaded) <= len(loaded.all_special_ids):  # a folder with no tokenizer files gives an empty one
        raise OSError(f"{name!r} has no tokenizer; save one beside the model with save_pretrained")
    return loaded


def wrapped(bare: Any) -> Any:
    """Returns a transformers tokenizer around a copy of one from the `tokenizers` library."""
    copy = tokenizers.Tokenizer.from_str(bare.to_str())
    special = {token.content for token in copy.get_added_tokens_decoder().values() if token.special}
    roles = {role: token for role, usual in USUAL_TOKENS.items() for token in reversed(usual) if token in special}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=copy, **roles)
