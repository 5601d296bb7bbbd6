"""Kills `fastfeed train` again and again, for test_crashes.py. Each run is a fork, which spares the imports."""

import itertools
import os
import random
import resource
import shutil
import signal
import sys
from pathlib import Path

import torch

from fastfeed import atomic
from fastfeed.cli import chat, main
from fastfeed.cli.train import report

WATCHED = ("cli/train/loop.py", "cli/run/folder.py", "fastfeed/atomic.py")


def train(out, *options):
    usual = ["--seq-len", "16", "--steps", "8", "--eval-every", "2", "--lr", "0.01", "--device", "cpu"]
    sys.argv = ["fastfeed", "train", DATA, "--model", MODEL, "--out", str(out), *usual, *options]
    try:
        main()
    except SystemExit as stop:
        return stop.code or 0


def forked(out, *options, before=lambda: None):
    """Trains in a child process. Returns its exit status, or minus the signal."""
    if not (child := os.fork()):
        status = 99
        try:
            before()
            status = train(out, *options)
        finally:
            os._exit(status)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def kill_at_line(count):
    def trace(frame, event, argument):
        nonlocal count
        if not frame.f_code.co_filename.endswith(WATCHED) or frame.f_code.co_name.startswith("<"):
            return None
        if (count := count - 1) == 0:
            os.kill(os.getpid(), signal.SIGKILL)
        return trace

    sys.settrace(trace)


def kill_at_rename(count, to=""):
    def audit(event, arguments):
        nonlocal count
        if event == "os.rename" and str(arguments[1]).endswith(to) and (count := count - 1) == 0:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(audit)


def limit_files(size, fatal):
    """Past this size a write fails as on a full disk, or kills the process in the middle of the file."""
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL if fatal else signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))


def result(out):
    last = torch.load(out / "checkpoint.pt")["model"]
    return [tensor.tolist() for tensor in last.values()], (out / "model.safetensors").read_bytes()


def files(out):
    return {path.name: path.read_bytes() for path in out.iterdir() if path.is_file() and path.name[0] != "."}


def kill_and_resume(folder):
    assert train(folder / "whole") == 0
    size, seeded = (folder / "whole/checkpoint.pt").stat().st_size, random.Random(0)
    for attempt in range(8):
        out, line, byte = folder / str(attempt), seeded.randrange(1, 1200), seeded.randrange(1000, size)
        assert forked(out, before=lambda line=line: kill_at_line(line)) == -signal.SIGKILL, line
        if attempt % 2:  # and once more, in the middle of a write, if there is one left to do
            assert forked(out, "--resume", before=lambda byte=byte: limit_files(byte, True)) in (-signal.SIGXFSZ, 0)
        assert forked(out, "--resume") == 0 and result(out) == result(folder / "whole"), (line, byte)
        assert not list(out.glob(".*"))

    for room in (size // 10, size - 100):  # full during the model, and during the checkpoint
        out = folder / f"full{room}"
        assert forked(out, before=lambda: kill_at_line(700)) == -signal.SIGKILL
        atomic.finish_update(out)  # in case the kill came in the middle of a save
        before = (out / "checkpoint.pt").read_bytes()
        assert forked(out, "--resume", before=lambda room=room: limit_files(room, False)) == 1
        assert (out / "checkpoint.pt").read_bytes() == before and not list(out.glob(".partial*"))
        assert forked(out, "--resume") == 0 and result(out) == result(folder / "whole")


def kill_an_overwrite(folder):
    """At each rename in turn. The folder never mixes the runs, and the next command finds one of them whole."""
    options = ("--steps", "2", "--seed", "1", "--overwrite")
    assert train(folder / "old") == train(folder / "new", *options) == 0
    old, new = files(folder / "old"), files(folder / "new")
    survivors = []
    for rename in itertools.count(1):
        out = shutil.copytree(folder / "old", folder / str(rename))
        if forked(out, *options, before=lambda rename=rename: kill_at_rename(rename)) == 0:
            break
        assert files(out).items() <= old.items() or files(out).items() <= new.items(), rename
        assert train(out, "--resume", "--steps", "2") == 0 and not list(out.glob(".*"))
        survivors.append([result(folder / "old"), result(folder / "new")].index(result(out)))
    assert survivors == sorted(survivors) and set(survivors) == {0, 1}


if __name__ == "__main__":
    DATA, MODEL, folder = sys.argv[1:]
    report.plot, chat.SAMPLE_TOKENS = lambda history, path: path.write_text(str(history)), 1  # to save time
    kill_and_resume(Path(folder) / "resumed")
    kill_an_overwrite(Path(folder) / "overwritten")
