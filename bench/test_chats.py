"""Rendering, masking and tokenizing conversations, in SmolLM2's tokens and template."""

import warnings

import pytest
import transformers

from bench.machine import sized
from fastfeed import chats, source
from fastfeed.source.options import ReadOptions
from tests.support.chat_samples import EXCHANGES, turns
from tests.support.real_templates import calling, result

CONVERSATIONS = sized(5000, 50)
ROUNDS = sized(4000, 40)


@pytest.fixture(scope="module")
def tokenizer():
    return transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")


def reader(records, tokenizer, **options):
    def read():
        with warnings.catch_warnings(action="ignore"):
            return source.read(chats(records, tokenizer), ReadOptions(**options))

    return read


@pytest.mark.parametrize("name", ["fastfeed", "apply_chat_template, with no masks"])
def test_ordinary_chats(measure, tokenizer, name):
    """Short turns are the hardest case, since tokenizing hides little of the rest."""
    texts = [text for exchange in EXCHANGES for text in exchange]
    records = [turns(*texts[: 2 * (1 + number % len(EXCHANGES))]) for number in range(CONVERSATIONS)]
    read = reader(records, tokenizer) if name == "fastfeed" else lambda: tokenizer.apply_chat_template(records)
    measure("loading chats", name, read, rounds=5, shape=f"{CONVERSATIONS:,} conversations of 2 to 10 short turns")


@pytest.mark.parametrize(("name", "rounds"), [("fastfeed", ROUNDS), ("fastfeed, a tenth of the turns", ROUNDS // 10)])
def test_one_long_chat(measure, tokenizer, name, rounds):
    question, answer = turns(*EXCHANGES[0])
    read = reader([[question, calling(1), result(1), answer | {"name": "B"}] * rounds], tokenizer, seq_len=512)
    measure("loading a long chat with calls", name, read, rounds=3, shape=f"{4 * ROUNDS:,} turns in rows of 512")
