"""`fastfeed eval` gives the loss that the unmodified model has on each document, and writes nothing."""

import json
import math
from pathlib import Path

import peft
import pytest
import tokenizers
import torch
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

from fastfeed.cli import evaluate
from fastfeed.cli.distributed import Ranks
from fastfeed.cli.train import model as training
from tests.support import census, exports, runs
from tests.support.chat_samples import chat_tokenizer
from tests.support.exports import END_OF_TEXT, tree
from tests.support.runs import checkpoint, refusal

pytestmark = pytest.mark.model

no_plot_or_sample = runs.no_plot_or_sample
train = exports.train

TEXTS = [f"A café, {'且' * (number % 4)} for {number}." for number in range(9)]


@pytest.fixture
def measure(train, command):
    Path("texts.json").write_text(json.dumps([{"text": text} for text in TEXTS]))

    def run(*options, data="texts.json", model="base", device="cpu"):
        status, out, err = command("eval", data, "--model", model, "--device", device, "--json", *options)
        assert (status, err) == (0, "")
        return json.loads(out)

    return run


def loss_on_texts(model):
    return census.one_by_one(model, [[*ids, END_OF_TEXT] for ids in chat_tokenizer()(TEXTS)["input_ids"]]).item()


@pytest.mark.slow_when_simulated
def test_it_gives_the_unmodified_models_loss_with_no_logits_and_writes_nothing(measure, device, monkeypatch):
    loss, before = loss_on_texts(AutoModelForCausalLM.from_pretrained("base")), tree(".")
    rows, linear = [], torch.nn.functional.linear

    def watched(hidden, weight, bias=None):
        rows.extend([hidden.shape[-2]] if len(weight) == 320 else [])
        return linear(hidden, weight, bias)

    monkeypatch.setattr(torch.nn.functional, "linear", watched)
    found = measure("--seq-len", 56, "--batch-size", 2, device=device)
    size = sum(len(text.encode()) - 1 for text in TEXTS)  # nothing predicts a document's first byte
    assert (found["bytes"], found["tokens"]) == (size, size + len(TEXTS)) and tree(".") == before and 56 not in rows
    expected = [loss, math.exp(loss), loss * found["tokens"] / size / math.log(2)]
    tolerance = 1e-5 if device.type == "cpu" else 2e-2
    assert [found[name] for name in ("loss", "perplexity", "bits_per_byte")] == pytest.approx(expected, rel=tolerance)


@pytest.mark.slow
@pytest.mark.parametrize("options", [(), ("--lora", 2), ("--lora", 2, "--4bit")], ids=["whole", "LoRA", "4 bits"])
def test_a_run_has_the_loss_that_it_validated_with_its_own_system_prompt(measure, train, options):
    run = train("--validation", "chats.json", "--system", "Hi.", "--seq-len", 64, *options)
    expected = checkpoint(run)["history"]["validation"][-1][1]
    assert measure(data="chats.json", model=run)["loss"] == pytest.approx(expected, abs=1e-5)


def test_adapters_are_measured_on_text_and_only_over_their_own_base(measure, train, command):
    train("--lora", 2, "--system", "Hi.", "--seq-len", 64)
    loss = loss_on_texts(peft.PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained("base"), "run"))
    arguments = ("eval", "texts.json", "--model", "run", "--device", "cpu")
    status, out, err = command(*arguments)
    assert (status, err) == (0, "") and out.startswith(f"loss {loss:.4f}, perplexity {math.exp(loss):,.2f}, bits per")
    exports.save_base(exports.llama(seed=1))
    assert "trained on another model" in refusal(command(*arguments))


def test_data_with_nothing_to_predict_is_refused(train, command):
    torch.save([[4]] * 9, "a.pt")
    assert "no target" in refusal(command("eval", "a.pt", "--model", "base", "--device", "cpu"))


def test_4_bits_are_refused_for_a_model_that_is_quantized_otherwise(train, command):
    config = json.loads(Path("base/config.json").read_text())
    config["quantization_config"] = {"quant_method": "bitsandbytes", "load_in_8bit": True}
    Path("base/config.json").write_text(json.dumps(config))
    assert "leave --4bit out" in refusal(command("eval", "text.txt", "--model", "base", "--4bit", "--device", "cpu"))


def test_the_mean_loss_does_not_drift_over_many_tokens(monkeypatch):
    """In fp32, a sum of 2^25 takes in no more ones."""
    monkeypatch.setattr(training, "count_targets", lambda batch: torch.tensor(batch[1]))
    monkeypatch.setattr(training, "batch_loss", lambda _, __, batch, items: torch.tensor(batch[0]))
    batches = [(0.0, 2**25), *[(1.0, 1)] * 100]
    assert training.mean_loss(exports.llama(), batches, torch.autocast("cpu"), Ranks()) == 100 / (2**25 + 100)


def test_the_bytes_of_sentencepiece_tokens_add_up_to_their_text():
    pieces = ["▁", "▁a", "é", "a", *(f"<0x{byte:02X}>" for byte in range(256))]
    bare = tokenizers.Tokenizer(
        tokenizers.models.BPE({p: n for n, p in enumerate(pieces)}, [("▁", "a")], byte_fallback=True)
    )
    bare.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    parts = tokenizers.decoders
    bare.decoder = parts.Sequence([parts.Replace("▁", " "), parts.ByteFallback(), parts.Fuse(), parts.Strip(" ", 1)])
    tokenizer, text = PreTrainedTokenizerFast(tokenizer_object=bare), " a é且 aa\n"
    assert sum(evaluate._bytes_of(token, tokenizer) for token in tokenizer.encode(text)) == len(text.encode())
