"""Runs `fastfeed` commands on several ranks. torchrun's own launcher forks them, so that they share their imports."""

import contextlib
import gc
import io
import json
import pkgutil
import sys
from pathlib import Path

from tests.support.processes import python


def on_two_ranks(folder, *commands, precision="float32"):
    """Returns, for each command, the exit status and the stderr of each rank."""
    return on_ranks(folder, *((2, command, *words) for words in commands), precision=precision)


def on_ranks(folder, *jobs, precision="float32"):
    """A job is the number of ranks, a function and its words. Returns each rank's result, or None if one was killed."""
    named = [[size, f"{function.__module__}:{function.__name__}", *map(str, words)] for size, function, *words in jobs]
    results = folder / "results.json"
    python("-m", __name__, json.dumps(named), precision, results, CUDA_VISIBLE_DEVICES="", GLOO_SOCKET_IFNAME="lo")
    return json.loads(results.read_text())


def command(*words):
    from fastfeed.cli import main

    sys.argv = ["fastfeed", *words]
    with contextlib.redirect_stderr(io.StringIO()) as stderr:
        try:
            main()
        except SystemExit as stop:
            return stop.code or 0, stderr.getvalue()


def _launch(size, function, *words):
    local = {"rdzv_backend": "c10d", "rdzv_endpoint": "127.0.0.1:0", "local_addr": "127.0.0.1"}
    config = LaunchConfig(1, 1, size, run_id="test", max_restarts=0, start_method="fork", **local)
    entry = pkgutil.resolve_name(function)
    gc.freeze()  # or each fork would scan all that is imported
    try:
        by_rank = elastic_launch(config, entry)(*words)
    except ChildFailedError as error:
        if any(each.signal_name() == "SIGKILL" for each in error.failures.values()):
            return None
        raise
    return [by_rank[rank] for rank in range(size)]


if __name__ == "__main__":
    import numba
    import torch
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from torch.distributed.launcher import LaunchConfig, elastic_launch

    from fastfeed.backends import devices

    jobs, precision, results = sys.argv[1:]
    devices.precision_for = lambda device: getattr(torch, precision)
    import fastfeed.cli.train.command  # noqa: F401, since the forks then need not import it
    from fastfeed.cli import chat
    from fastfeed.cli.train import report

    report.plot, chat.SAMPLE_TOKENS = lambda history, path: path.write_text(str(history)), 1  # to save time
    numba.njit(lambda: 0)()  # loads the compiler
    Path(results).write_text(json.dumps([_launch(*job) for job in json.loads(jobs)]))
