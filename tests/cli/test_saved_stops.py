"""A run on chats is saved with the tokens that end its answers, so that `generate` stops."""

import json

import pytest
import torch
from transformers import AutoModelForCausalLM, GenerationConfig

from tests.support import exports, runs
from tests.support.chat_samples import chat_tokenizer
from tests.support.exports import END, END_OF_TEXT
from tests.support.runs import as_version, files

pytestmark = pytest.mark.model

no_plot_or_sample = runs.no_plot_or_sample
train = exports.train


def saved_stops(folder="run"):
    return GenerationConfig.from_pretrained(folder).eos_token_id


def test_generate_stops_at_the_end_of_an_answer(train):
    train("--steps", 40, "--lr", 0.02)
    tokenizer = chat_tokenizer()
    asked = [{"role": "user", "content": "Q7"}]
    prompt = tokenizer.apply_chat_template(asked, add_generation_prompt=True, return_tensors="pt")["input_ids"]
    model = AutoModelForCausalLM.from_pretrained("run")
    reply = model.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=20)[0, prompt.shape[1] :]
    assert tokenizer.decode(reply) == "Yes.<|end|>"
    assert model.generation_config.eos_token_id == [END_OF_TEXT, END]
    assert model.generation_config.pad_token_id == END_OF_TEXT


def test_adapters_have_the_stops_too_and_hand_them_to_the_next_run(train):
    train("--lora", 2)
    train(data="text.txt", model="run", out="next")
    assert saved_stops() == saved_stops("next") == [END_OF_TEXT, END]


def test_a_run_on_plain_text_keeps_its_stops(train):
    train(data="text.txt")
    assert saved_stops() == END_OF_TEXT


def test_prepared_chats_are_known_as_chats(train, command):
    assert command("prepare", "chats.json", "--model", "base")[0] == 0
    train(data="chats.safetensors")
    assert saved_stops() == [END_OF_TEXT, END]


@pytest.mark.parametrize("options", [(), ("--lora", 2)], ids=["whole", "adapters"])
def test_an_older_run_gains_the_stops_even_if_its_model_is_not_replaced(train, command, tmp_path, options):
    run = train(*options)
    as_version(run, 4)
    (run / "generation_config.json").write_text(json.dumps({"eos_token_id": END_OF_TEXT}))
    weights = files(run, "model.safetensors", "adapter_model.safetensors")
    assert command("train", "--resume", "--out", run, "--device", "cpu")[0] == 0
    assert saved_stops() == [END_OF_TEXT, END] and files(run, *weights) == weights
