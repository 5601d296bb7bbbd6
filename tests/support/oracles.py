"""What the tests compare with: plain Python and float64, sharing no code with fastfeed."""

import contextlib
import hashlib
import warnings
from fractions import Fraction
from unittest import mock

import torch

IGNORE = -100


def shuffled(position, count, seed, epoch):
    """The order, as docs/formats.md specifies it."""
    return keyed(position, count, key_of(f"{seed},{epoch}"))


def mixed(sizes, phases, seed, count):
    """The first (source, row) of a mixture, as docs/formats.md specifies them. `phases` has weights by their starts."""
    drawn, out = [0] * len(sizes), []
    for position in range(count):
        if position in phases:
            weights = list(map(Fraction, phases[position]))
            shares = [round(w / sum(weights[at:]) * 2**60) if w else 0 for at, w in enumerate(weights)]
            credit = [2**59] * len(sizes)
        for source, share in enumerate(shares):
            has_turn, credit[source] = divmod(credit[source] + share, 2**60)
            if has_turn:
                break
        passes, place = divmod(drawn[source], sizes[source])
        drawn[source] += 1
        key = key_of(f"source,{seed},{source}")
        low = mix((key ^ passes) % 2**32)
        out.append((source, keyed(place, sizes[source], mix(low ^ key >> 32) // 2 * 2**32 + low)))
    return out


def key_of(text):
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little") // 2


def mix(x):
    x = (x ^ x >> 16) * 0x21F0AAAD % 2**32
    x = (x ^ x >> 15) * 0x735A2D97 % 2**32
    return x ^ x >> 15


def keyed(x, count, key):
    bits = max(8, (count - 1).bit_length())
    sizes = 2 ** (bits - bits // 2), 2 ** (bits // 2)
    while True:
        halves = list(divmod(x, sizes[1]))
        for index in range(8):
            round_key = mix(mix((key + index) % 2**32) ^ key // 2**32)
            halves[index % 2] ^= mix(halves[1 - index % 2] ^ round_key) % sizes[index % 2]
        x = halves[0] * sizes[1] + halves[1]
        if x < count:
            return x


def plain(batches):
    """Batches as nested lists."""
    if isinstance(batches, torch.Tensor):
        return batches.tolist()
    if isinstance(batches, dict):
        return {name: plain(value) for name, value in batches.items()}
    return batches if isinstance(batches, bool | int | float) else [plain(batch) for batch in batches]


def column(batches, name="input_ids"):
    return [row for batch in batches for row in batch[name].tolist()]


def numbered(count, width=4):
    """Rows that each start with their own number."""
    return torch.arange(count)[:, None] + torch.arange(width)


def numbers(batches):
    return [row[0] for row in column(batches)]


def error(actual, expected):
    """The relative error in norm, or the absolute one against zero. NaN compares as too large."""
    actual, expected = actual.detach().cpu().double(), expected.detach().cpu().double()
    assert actual.shape == expected.shape
    return float((actual - expected).norm() / (expected.norm() or 1))


def gap(actual, expected):
    """The largest error among pairs of results."""
    return max(error(*each) for each in zip(actual, expected, strict=True))


def byte_tokenizer():
    """One token a byte, and an end-of-text token: it needs no download."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(alphabet)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<|endoftext|>")


def spacing_tokenizer():
    """Like Llama 2's: it begins with beginning-of-text, and puts a space before whatever it is given."""
    from tokenizers import Tokenizer, models, normalizers, processors
    from transformers import PreTrainedTokenizerFast

    pieces = ["<unk>", "<s>", "</s>", "_", "\n", *"abcdefghijklmnopqrstuvwxyz:", "_y"]
    core = Tokenizer(models.BPE({piece: at for at, piece in enumerate(pieces)}, [("_", "y")], unk_token="<unk>"))
    core.normalizer = normalizers.Sequence([normalizers.Prepend("_"), normalizers.Replace(" ", "_")])
    core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    return PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="</s>", unk_token="<unk>")


def bert_tokenizer(**options):
    from transformers import BertTokenizer

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"abcdefghij"]
    return BertTokenizer(vocab={word: at for at, word in enumerate(words)}, **options)


@contextlib.contextmanager
def no_warnings():
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        yield


def tiny_gpt2(attention="sdpa", **config):
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = {"vocab_size": 101, "n_positions": 32, "n_embd": 16, "n_layer": 2, "n_head": 2, "initializer_range": 0.2}
    quiet = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0, "bos_token_id": 100, "eos_token_id": 100}
    return GPT2LMHeadModel(GPT2Config(**sizes | quiet | config, attn_implementation=attention))


def tiny_llama(attention="sdpa", **config):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"vocab_size": 101, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.2}
    return LlamaForCausalLM(LlamaConfig(**sizes | heads | config, attn_implementation=attention))


def gradients(model):
    return torch.cat([p.grad.flatten() for p in model.parameters() if p.requires_grad])


def weights(model):
    return torch.cat([p.detach().flatten() for p in model.parameters()])


@contextlib.contextmanager
def no_waits(device=None):
    if device == torch.device("cpu"):
        yield
        return
    with warnings.catch_warnings(action="ignore"):  # torch says once that the mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@contextlib.contextmanager
def swapped_layers_on_the_cpu():
    """They run as they do on a GPU, with each kernel's reference in its place."""
    from fastfeed.models.ops import running

    with mock.patch.multiple(running, suits=lambda device: True, is_trusted=lambda kernel, device: True):
        yield
