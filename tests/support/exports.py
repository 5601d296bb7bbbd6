"""A tiny base model, its data and runs, for tests of what leaves fastfeed."""

import json
from pathlib import Path

import pytest
import torch

from tests.support.chat_samples import chat_tokenizer, turns
from tests.support.oracles import tiny_llama
from tests.support.runs import TEXT

END_OF_TEXT, END = 256, 258
IDS = {"vocab_size": 320, "eos_token_id": END_OF_TEXT, "bos_token_id": END_OF_TEXT}


def llama(seed=0, **options):
    torch.manual_seed(seed)
    return tiny_llama(hidden_size=64, intermediate_size=64, num_hidden_layers=1, **IDS, **options)


def save_base(model, template="tags", **options):
    model.save_pretrained("base", **options)
    chat_tokenizer(template).save_pretrained("base")


@pytest.fixture
def train(command, tmp_path, monkeypatch):
    """Runs in a folder that holds `base`, `chats.json` and `text.txt`, and returns the run's folder."""
    monkeypatch.chdir(tmp_path)
    save_base(llama())
    Path("chats.json").write_text(json.dumps([{"messages": turns(f"Q{n}", "Yes.")} for n in range(40)]))
    Path("text.txt").write_text(TEXT)

    def run(*options, data="chats.json", model="base", out="run"):
        usual = ("--device", "cpu", "--lr", 0.01, "--seq-len", 32, "--steps", 2, "--patience", 0)
        status, _, err = command("train", data, *usual, "--model", model, "--out", out, *options)
        assert status == 0, err
        return Path(out)

    return run


def tree(folder):
    """Every path below it, with each file's bytes."""
    return {path: path.is_file() and path.read_bytes() for path in Path(folder).rglob("*")}
