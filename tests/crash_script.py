"""Kills `fastfeed train` again and again, for tests/test_crashes.py. Each run is a fork, which spares the imports."""

import os
import random
import resource
import signal
import sys
from pathlib import Path

import torch

from fastfeed.cli import main

WATCHED = ("cli/loop.py", "cli/folder.py", "fastfeed/atomic.py")


def train(out, *options):
    usual = ["--seq-len", "16", "--steps", "8", "--eval-every", "2", "--lr", "0.01", "--device", "cpu"]
    sys.argv = ["fastfeed", "train", DATA, "--model", MODEL, "--out", str(out), *usual, *options]
    try:
        main()
    except SystemExit as stop:
        return stop.code or 0


def forked(out, *options, before=lambda: None):
    """The exit status, or minus the signal."""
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


def limit_files(size, fatal):
    """Past this size a write fails as on a full disk, or kills the process in the middle of the file."""
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL if fatal else signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))


def result(out):
    last = torch.load(out / "checkpoint.pt")["model"]
    return [tensor.tolist() for tensor in last.values()], (out / "model.safetensors").read_bytes()


if __name__ == "__main__":
    DATA, MODEL, folder = sys.argv[1], sys.argv[2], Path(sys.argv[3])
    assert train(folder / "whole") == 0
    size, seeded = (folder / "whole/checkpoint.pt").stat().st_size, random.Random(0)
    for attempt in range(20):
        out, line, byte = folder / str(attempt), seeded.randrange(1, 700), seeded.randrange(1000, size)
        assert forked(out, before=lambda line=line: kill_at_line(line)) == -signal.SIGKILL, line
        if attempt % 2:  # and once more, in the middle of a write, if there is one left to do
            assert forked(out, "--resume", before=lambda byte=byte: limit_files(byte, True)) in (-signal.SIGXFSZ, 0)
        assert forked(out, "--resume") == 0 and result(out) == result(folder / "whole"), (line, byte)

    for room in (size // 10, size - 100):  # full during the model, and during the checkpoint
        out = folder / f"full{room}"
        assert forked(out, before=lambda: kill_at_line(400)) == -signal.SIGKILL
        before = (out / "checkpoint.pt").read_bytes()
        assert forked(out, "--resume", before=lambda room=room: limit_files(room, False)) == 1
        assert (out / "checkpoint.pt").read_bytes() == before and not list(out.glob(".partial*"))
        assert forked(out, "--resume") == 0 and result(out) == result(folder / "whole")
