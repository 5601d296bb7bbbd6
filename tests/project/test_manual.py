"""Run the Python and shell snippets of the README and docs/, and check that the reference is complete."""

import argparse
import inspect
import io
import json
import re
import runpy
import shlex
import tomllib
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import AutoTokenizer

import fastfeed
from tests.support.chat_samples import chat_tokenizer, made_up_export, turns
from tests.support.oracles import tiny_gpt2, tiny_llama
from tests.support.processes import ROOT, python

PAGES = {path.name: path.read_text("utf-8") for path in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]}
MODELS = ["distilbert/distilgpt2", "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"]
# These would install packages or start the tests, so only their arguments are checked.
DEVELOPER_TOOLS = ("pip ", "make ", ".ci/run", "pytest ", "FASTFEED_BENCH=all pytest ", "python -m bench.")
# These are not installed, so only the files that they would read are checked.
MODEL_SERVERS = ("ollama ", "llama-cli ", "python llama.cpp/")
# A command must print the pattern of the first key that its line holds.
OUTPUTS = {
    "--dry-run": r"\d+ steps",
    "--resume": r"resuming after step \d+",
    "fastfeed train": r"validation loss \d\S* -> \d",
    "fastfeed eval": r'"bits_per_byte": \d',
    "fastfeed show": r"[1-9][\d,]* tokens",
    "fastfeed chat": r"\S",
    "fastfeed prepare": r"wrote [1-9][\d,]* tokens",
    "fastfeed export": r"wrote [1-9][\d,]* weights",
    "fastfeed doctor": r'linear_cross_entropy"?: "?ok',
}


def snippets(page, language):
    return re.findall(rf"```{language}\n(.*?)```", PAGES[page], re.DOTALL)


def shell_lines(page):
    return [line for snippet in snippets(page, "sh") for line in snippet.splitlines()]


def user_lines(page):
    return [line for line in shell_lines(page) if not line.startswith(DEVELOPER_TOOLS)]


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


# Python snippets


@pytest.mark.slow
@pytest.mark.pretrained
@pytest.mark.parametrize("page", [page for page in PAGES if snippets(page, "python")])
def test_a_pages_code_runs_from_top_to_bottom(page, monkeypatch):
    monkeypatch.setenv("CI", "1")  # or TRL would report its runs to the hub
    if MODELS[0] in PAGES[page]:  # a folder by a hub model's name takes its place
        tokenizer = AutoTokenizer.from_pretrained(MODELS[0])
        tokenizer.save_pretrained(MODELS[0])
        tiny_gpt2(vocab_size=len(tokenizer)).save_pretrained(MODELS[0])
    names = {"__name__": "__main__"}
    for snippet in snippets(page, "python"):
        exec(compile(snippet, page, "exec"), names)


def get_batches(path, batch_size, seq_len):
    """Yields slices of a memory map. Only their starts come from a feed, so that both loops see the same rows."""
    data = np.memmap(path, np.uint16, "r")
    feed = fastfeed.FastFeed(path, batch_size, seq_len=seq_len)
    for step in range(len(feed)):
        starts = [index * seq_len for [(_, index)] in feed.origins(step)]
        rows = torch.from_numpy(np.stack([data[start : start + seq_len + 1] for start in starts]).astype(np.int64))
        rows = rows.to("cuda" if torch.cuda.is_available() else "cpu")
        yield rows[:, :-1], rows[:, 1:]


def losses_of(code):
    names = {"get_batches": get_batches}
    exec(code, names)
    return torch.stack(names["losses"])


def test_the_converted_loop_gives_the_unconverted_loops_loss_at_every_step():
    [converted] = [snippet for snippet in snippets("quickstart.md", "python") if "# was: " in snippet]
    unconverted, changes = re.subn(r"# was: (.*\n).*\n", r"\1", converted)
    unconverted = re.sub(r"from fastfeed import .*", "", unconverted)
    actual, expected = losses_of(converted), losses_of(unconverted)
    assert changes == 3 and actual[-1] < actual[0] / 2
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=0)


# Shell snippets


def write_the_files_that_commands_name():
    """A folder by a hub model's name takes its place, so each model is a toy."""
    tokenizer = chat_tokenizer()
    for name in MODELS:
        tiny_llama(vocab_size=len(tokenizer), num_hidden_layers=1, eos_token_id=256).save_pretrained(name)
        tokenizer.save_pretrained(name)
    with zipfile.ZipFile("Chat WhatsApp con A.zip", "w") as archive:
        archive.writestr("Chat WhatsApp con A.txt", "".join(made_up_export(200)))
    records = "".join(json.dumps({"messages": turns(f"Q{at}", f"A{at}")}) + "\n" for at in range(9))
    text = "It was a dark and stormy night. " * 200
    files = {"book.txt": text, "shards/1.txt": text, "chat.jsonl": records, "more/1.jsonl": records}
    for name, content in files.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(content)


def output_of(words, command):
    """Runs `fastfeed` in this process, and `torchrun` on the loopback interface without compiling the model."""
    if words[0] == "torchrun":
        launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
        settings = {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo", "TORCHDYNAMO_DISABLE": 1}
        return python(*launcher, *words[1:], cwd=Path.cwd(), HF_HUB_OFFLINE=1, **settings)
    assert words[0] == "fastfeed"
    status, output, errors = command(*words[1:])
    assert status == 0, f"{words}\n{errors}"
    return output


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if user_lines(page)])
def test_a_pages_commands_succeed_from_top_to_bottom(page, command, monkeypatch):
    write_the_files_that_commands_name()
    monkeypatch.setattr("sys.stdin", io.StringIO("Ciao\n"))
    for line in user_lines(page):
        words = shlex.split(line, comments=True)
        if line.startswith(MODEL_SERVERS):
            inputs = [word for word in words if word.startswith("models/") and not word.endswith(".gguf")]
            assert all(Path(name).exists() for name in inputs), line
            continue
        output = output_of(words, command)
        expected = next(pattern for part, pattern in OUTPUTS.items() if part in line)
        assert re.search(expected, output), f"{line}\n{output[-2000:]}"
        for before, after in re.findall(r"validation loss ([\d.]+) -> ([\d.]+)", output):
            assert float(after) < float(before), line
        if "--out" in words:
            written = Path(words[words.index("--out") + 1])
            assert written.is_file() or any(written.rglob("*.safetensors")), line


def arguments_after(start):
    """Returns the words that follow `start`, for each shell line that has it."""
    lines = [line for page in PAGES for line in shell_lines(page) if start in line]
    assert lines
    return [shlex.split(line.partition(start)[2], comments=True) for line in lines]


@pytest.mark.filterwarnings("ignore:.*found in sys.modules")
@pytest.mark.parametrize("words", arguments_after("python -m bench."), ids=" ".join)
def test_a_benchmark_command_takes_its_arguments(words, monkeypatch):
    def parse_and_stop(parser, parse=argparse.ArgumentParser.parse_args):
        parse(parser, words[1:])
        raise SystemExit("accepted")

    monkeypatch.setattr(argparse.ArgumentParser, "parse_args", parse_and_stop)
    with pytest.raises(SystemExit, match="accepted"):
        runpy.run_module(f"bench.{words[0]}", run_name="__main__")


def test_pytest_has_the_options_that_the_manual_passes(pytestconfig):
    for option in {word for words in arguments_after("pytest ") for word in words if word.startswith("--")}:
        pytestconfig.getoption(option)  # raises for an unknown one


def test_the_extras_and_make_targets_that_the_manual_names_exist():
    manual = "".join(PAGES.values())
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert {name for names in re.findall(r"'\.\[(.*?)\]'", manual) for name in names.split(",")} <= set(extras)
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    assert set(re.findall(r"(?:^|`)make ([\w-]+)", manual, re.MULTILINE)) <= set(targets)


# The reference


def test_the_reference_names_every_public_name_and_each_argument_of_a_feed():
    arguments = inspect.signature(fastfeed.FastFeed).parameters.values()
    names = [f"{name}(" for name in fastfeed.__all__]
    names += [f"`{argument.name}" for argument in arguments if argument.kind is argument.KEYWORD_ONLY]
    assert [name for name in names if name not in PAGES["api.md"]] == []


@pytest.mark.parametrize("name", ["train", "eval", "show", "chat", "export", "prepare", "doctor"])
def test_the_reference_names_every_option_of_a_command(name, command):
    status, usage, _ = command(name, "--help")
    options = set(re.findall(r"--[\w-]+", usage))
    assert status == 0 and options - set(re.findall(r"--[\w-]+", PAGES["commands.md"])) == {"--help"}
