"""Pin a release: `python -m tests.released.write FOLDER`, with that release's fastfeed first on the path.

A pickle holds transformers' own classes too, so run it again with `--pickles` under each version that is tested.
"""

import itertools
import json
import os
import shutil
import signal
import sys
import tempfile
from pathlib import Path
from unittest import mock

import torch
import transformers

from fastfeed import FastFeed, LinearCrossEntropyLoss, fuse
from fastfeed.cli.app import app
from fastfeed.cli.train import report
from tests.released import cases, pickles
from tests.support.chat_samples import chat_tokenizer, made_up_export
from tests.support.oracles import byte_tokenizer, plain, tiny_gpt2, tiny_llama

TRAIN = ["--steps", "6", "--eval-every", "2", "--lr", "0.01", "--device", "cpu"]
RUNS = {
    "": ["text.txt", "--model", "model", "--seq-len", "16"],
    "_with_lora": ["export.txt", "--me", "B", "--model", "chat_model", "--seq-len", "96", "--lora", "2"],
}


def save_json(name, entries):
    lines = (f"{json.dumps(key)}: {json.dumps(value, separators=(',', ':'))}" for key, value in entries.items())
    Path(name).write_text("{\n" + ",\n".join(lines) + "\n}\n")


def write_inputs():
    torch.manual_seed(0)
    tiny_gpt2(vocab_size=257, n_embd=8, n_layer=1, eos_token_id=256, bos_token_id=256).save_pretrained("model")
    byte_tokenizer().save_pretrained("model")
    Path("text.txt").write_text(cases.TEXT)
    ends = {"vocab_size": 259, "eos_token_id": 256, "bos_token_id": 256, "max_position_embeddings": 128}
    tiny_llama(hidden_size=8, num_hidden_layers=1, **ends).save_pretrained("chat_model")
    chat_tokenizer().save_pretrained("chat_model")
    Path("export.txt").write_text("".join(made_up_export(40)), "utf-8")
    Path("records.jsonl").write_text("".join(json.dumps(record) + "\n" for record in cases.RECORDS))
    app(["prepare", "records.jsonl", "--model", "model", "--out", "prepared.safetensors"], standalone_mode=False)


def write_states():
    """Each state is from two steps into the second epoch. The batches run on into the third."""
    pinned = {}
    for name, build in cases.feeds(Path()).items():
        feed = build(seed=7, device="cpu")
        feed.set_epoch(1)
        batches = iter(feed)
        list(itertools.islice(batches, 2))
        state = feed.state_dict()
        pinned[name] = {"state": state, "batches": plain([*batches, next(iter(feed))])}
    save_json("states.json", pinned)


def write_streams():
    """Each state is from three steps in. The batches are the rest of that epoch."""
    pinned = {}
    for name, build in cases.streams().items():
        batches = iter(feed := build())
        list(itertools.islice(batches, 3))
        pinned[name] = {"state": feed.state_dict(), "batches": plain(list(batches))}
    save_json("streams.json", pinned)


def write_readings():
    with tempfile.TemporaryDirectory() as folder:
        inputs = cases.misread_inputs(Path(folder)).items()
        states = {name: FastFeed(path, 1, seed=7, **options).state_dict() for name, (path, options) in inputs}
        save_json("encodings.json", cases.encoded_texts(Path(folder)))
    save_json("revised_states.json", states)


def write_run(arguments, run, history):
    """A run that was stopped after its third step, and the losses of the same run left alone."""
    app(["train", *arguments, *TRAIN, "--out", "whole"], standalone_mode=False)
    save_json(history, torch.load("whole/checkpoint.pt")["history"])
    shutil.rmtree("whole")

    steps = itertools.count(1)
    with mock.patch.object(
        report.Display, "advance", lambda _: next(steps) == 3 and signal.raise_signal(signal.SIGINT)
    ):
        app(["train", *arguments, *TRAIN, "--out", run], standalone_mode=False)
    Path(run, "loss.png").unlink()
    for settings in [Path(run, "run.json"), *Path(run).glob("adapter_config.json")]:
        settings.write_text(settings.read_text().replace(f"{Path.cwd()}{os.sep}", ""))  # so that the folder can move


def write_trainer():
    """A checkpoint under a mixture's second weights, and the rows that follow it under a third."""
    cases.trainer_run("trainer", [3, 1], 2)
    cases.trainer_run("trainer", [1, 3], 7, resume=True)
    shutil.rmtree("trainer/checkpoint-2")
    save_json("trainer_rows.json", {"rows": cases.trainer_run("trainer", [1, 1], 12, resume=True)})
    for folder in Path("trainer").iterdir():
        if folder.name != "checkpoint-7":
            shutil.rmtree(folder)
    save_json("trainer_chat_rows.json", {"rows": cases.chats_under_trainer("trainer_on_chats", 4)[4:]})
    shutil.rmtree("trainer_on_chats/checkpoint-4")
    for name in ("training_args.bin", "rng_state.pth"):  # transformers' own, which a resume does without
        for path in Path().glob(f"trainer*/*/{name}"):
            path.unlink()


def write_pickles():
    torch.manual_seed(0)
    folder = Path(f"transformers-{transformers.__version__}")
    folder.mkdir(exist_ok=True)
    models = {"gpt2": tiny_gpt2(n_layer=1, n_embd=8), "llama": tiny_llama(num_hidden_layers=1, hidden_size=8)}
    torch.save(models, folder / "stock.pt")
    torch.save({name: fuse(model) for name, model in models.items()}, folder / "fused.pt")


if __name__ == "__main__":
    Path(sys.argv[1]).mkdir(exist_ok=True)
    os.chdir(sys.argv[1])
    write_pickles()
    if "--pickles" not in sys.argv:
        write_inputs()
        write_states()
        write_streams()
        write_readings()
        pickles.write(Path.cwd())
        for variant, arguments in RUNS.items():
            write_run(arguments, f"run{variant}", f"history{variant}.json")
        app(["export", "run_with_lora", "export"], standalone_mode=False)
        write_trainer()
        torch.save(LinearCrossEntropyLoss(ignore_index=0, reduction="sum"), "loss_module.pt")
        save_json("signatures.json", {name: cases.signature(name) for name in cases.PUBLIC})
        save_json("flags.json", cases.flags())
