"""Every shell block in the README and docs/, as it is written, in a folder that holds the files which it names."""

import argparse
import json
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest
import torch

from tests.support.chat_samples import chat_tokenizer, made_up_export, turns
from tests.support.oracles import tiny_llama
from tests.support.pages import PAGES
from tests.support.processes import ROOT, environment, python

pytestmark = [pytest.mark.slow, pytest.mark.skipif(os.name != "posix", reason="needs bash")]

MODELS = ["distilbert/distilgpt2", "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"]
# These would install packages, or start the tests from within the tests, so they run on stand-ins for their tools.
BY_CI = ("pip ", "make test", ".ci/run", "pytest", "FASTFEED_BENCH=all pytest", "python -m bench.")
TOOLS = ["pip", "python", "pytest", "ruff", "mypy", "coverage", "fastfeed", "ip"]
# What a command must print. The first of these that its line holds counts.
OUTPUTS = {
    "--dry-run": r"\d",
    "--resume": r"resuming after step \d+",
    "fastfeed train": r"validation loss \d\S* -> \d",
    "fastfeed show": r"[1-9][\d,]* tokens",
    "fastfeed prepare": r"wrote [1-9][\d,]* tokens",
    "fastfeed export": r"wrote [1-9][\d,]* weights",
    "fastfeed doctor": r'linear_cross_entropy"?: "?ok',
    "train.py": r"'input_ids': tensor\(\[\[1, 2, 3\]\]",
}
PREAMBLE = 'torchrun() { command torchrun --standalone --local-addr 127.0.0.1 "$@"; }\n'  # it stays on this machine
# Stand-ins for Ollama and llama.cpp, which only check that the file which they are to read is there.
PREAMBLE += 'ollama() { if [ "$1" = create ]; then cat "$4"; else echo "$3"; fi; }\nllama-cli() { cat "$2"; }\n'
CONVERTER = "import shutil, sys\nprint(shutil.copy(f'{sys.argv[1]}/config.json', sys.argv[3]))"


def commands(page):
    blocks = re.findall(r"```sh\n(.*?)```", page.read_text("utf-8"), re.DOTALL)
    return [line for block in blocks for line in block.splitlines() if line]


def is_by_ci(line):
    return line.startswith(BY_CI)


@pytest.fixture
def folder(tmp_path):
    """A folder by a hub model's name is found before the hub is asked, so each model here is a toy."""
    tokenizer = chat_tokenizer()
    for name in MODELS:
        tiny_llama(vocab_size=len(tokenizer), num_hidden_layers=1, eos_token_id=256).save_pretrained(tmp_path / name)
        tokenizer.save_pretrained(tmp_path / name)
    with zipfile.ZipFile(tmp_path / "Chat WhatsApp con A.zip", "w") as archive:
        archive.writestr("Chat WhatsApp con A.txt", "".join(made_up_export(200)))
    records = "".join(json.dumps({"messages": turns(f"Q{at}", f"A{at}")}) + "\n" for at in range(9))
    text = "It was a dark and stormy night. " * 200
    script = "from fastfeed import FastFeed\nprint(list(FastFeed([[1, 2, 3]], 1)))"
    files = {"book.txt": text, "shards/1.txt": text, "chat.jsonl": records, "more/1.jsonl": records, "train.py": script}
    files["llama.cpp/convert_hf_to_gguf.py"] = CONVERTER
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(content)
    return tmp_path


@pytest.mark.parametrize(
    "page", [page for page in PAGES if not all(map(is_by_ci, commands(page)))], ids=lambda p: p.name
)
def test_a_pages_commands_succeed_from_top_to_bottom(page, folder):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    hidden = {"CUDA_VISIBLE_DEVICES": ""} if torch.cuda.device_count() < 4 else {}  # one command starts four ranks
    settings = environment(PATH=path, HF_HUB_OFFLINE=1, GLOO_SOCKET_IFNAME="lo", TORCHDYNAMO_DISABLE=1, **hidden)
    for line in commands(page):
        if not is_by_ci(line):
            options = {"cwd": folder, "env": settings, "capture_output": True, "text": True, "timeout": 600}
            done = subprocess.run(["bash", "-eo", "pipefail", "-c", PREAMBLE + line], input="Ciao\n", **options)
            assert done.returncode == 0 and done.stdout, f"{line}\n{done.stdout[-2000:]}{done.stderr[-3000:]}"
            assert_it_did_its_job(shlex.split(line, comments=True), done.stdout, folder)


def assert_it_did_its_job(words, output, folder):
    line = " ".join(words)
    expected = next((pattern for part, pattern in OUTPUTS.items() if part in line), r"\S")
    assert re.search(expected, output), f"{line}\n{output[-2000:]}"
    for before, after in re.findall(r"validation loss ([\d.]+) -> ([\d.]+)", output):
        assert float(after) < float(before), line
    if "--out" in words and "--dry-run" not in words:
        written = folder / words[words.index("--out") + 1]
        assert written.is_file() or any(written.rglob("*.safetensors")), line


@pytest.fixture
def calls_of(tmp_path):
    """Runs a line in the checkout, with tools that only note their arguments, and returns each call."""
    if not shutil.which("make"):
        pytest.skip("needs make")
    log = tmp_path / "calls"
    (tmp_path / "bin").mkdir()
    (tmp_path / ".installed").touch()
    for tool in TOOLS:
        (tmp_path / "bin" / tool).write_text(f'#!/bin/sh\n{{ printf "%s\\t" {tool} "$@"; echo; }} >>"$CALLS"\n')
        (tmp_path / "bin" / tool).chmod(0o755)
    path = f"{tmp_path / 'bin'}{os.pathsep}{os.environ['PATH']}"
    settings = {"PATH": path, "VENV": str(tmp_path), "CALLS": str(log)}  # and no variable of a make that runs this test

    def run(line):
        log.write_text("")
        subprocess.run(["bash", "-ec", line], cwd=ROOT, env=settings, check=True, timeout=60)
        return [call.split("\t")[:-1] for call in log.read_text().splitlines()]

    return run


def job(call):
    """A call without the arguments that only say how."""
    if call[0] == "pytest":
        return ["pytest", "--benchmark-only" in call]
    return call[:3] if call[0] == "python" else call[:2]


def assert_its_parser_accepts(module, arguments, monkeypatch):
    def parse_and_stop(parser, parse=argparse.ArgumentParser.parse_args):
        parse(parser, arguments)
        raise SystemExit("accepted")

    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="accepted"):
        patch.setattr(argparse.ArgumentParser, "parse_args", parse_and_stop)
        runpy.run_module(module, run_name="__main__")


LINES_BY_CI = {line.split(" #")[0].strip() for page in PAGES for line in commands(page) if is_by_ci(line)}
each_line_by_ci = pytest.mark.parametrize("line", sorted(LINES_BY_CI - {".ci/run"}))


@each_line_by_ci
def test_ci_runs_the_rest(line, calls_of):
    calls = calls_of(line)
    jobs = [job(call) for call in calls_of(".ci/run")]
    assert calls and [call for call in calls if job(call) not in jobs] == []


@pytest.mark.filterwarnings("ignore:.*found in sys.modules")
@each_line_by_ci
def test_the_rest_have_arguments_that_their_tools_take(line, calls_of, tmp_path, monkeypatch):
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    for tool, *arguments in calls_of(line):
        if tool == "pytest":
            files = ROOT / "tests/project/test_imports.py", ROOT / "bench/test_feed.py"
            assert "::test_" in python("-m", "pytest", "--collect-only", "-q", *arguments, *files, cwd=tmp_path)
        elif tool == "python":
            assert_its_parser_accepts(arguments[1], arguments[2:], monkeypatch)
        else:
            assert "Usage" in python("-m", tool, *arguments, "--help", cwd=tmp_path)
            asked = [name for names in re.findall(r"\.\[(.*?)\]", " ".join(arguments)) for name in names.split(",")]
            assert set(asked) <= set(extras)
