"""Runs `fastfeed` commands on two ranks. torchrun's own launcher forks them, so that all share one set of imports."""

import contextlib
import io
import json
import sys
from pathlib import Path

from tests.support.processes import python


def on_two_ranks(folder, *commands, precision="float32"):
    """Returns, for each command, the exit status and the stderr of each rank."""
    words = json.dumps([list(map(str, command)) for command in commands])
    results = folder / "results.json"
    python("-m", __name__, words, precision, results, CUDA_VISIBLE_DEVICES="", GLOO_SOCKET_IFNAME="lo")
    return json.loads(results.read_text())


def _rank(words):
    from fastfeed.cli import main

    sys.argv = ["fastfeed", *words]
    with contextlib.redirect_stderr(io.StringIO()) as stderr:
        try:
            main()
        except SystemExit as stop:
            return stop.code or 0, stderr.getvalue()


if __name__ == "__main__":
    import torch
    from torch.distributed.launcher import LaunchConfig, elastic_launch

    from fastfeed.backends import devices

    commands, precision, results = sys.argv[1:]
    devices.precision_for = lambda device: getattr(torch, precision)
    from fastfeed.cli import chat
    from fastfeed.cli.train import command, report  # noqa: F401, since the forks then need not import it

    report.plot, chat.SAMPLE_TOKENS = lambda history, path: path.write_text(str(history)), 1  # to save time
    local = {"rdzv_backend": "c10d", "rdzv_endpoint": "127.0.0.1:0", "local_addr": "127.0.0.1"}
    config = LaunchConfig(1, 1, 2, run_id="test", max_restarts=0, start_method="fork", **local)
    by_rank = [elastic_launch(config, _rank)(words) for words in json.loads(commands)]
    Path(results).write_text(json.dumps([[each[0], each[1]] for each in by_rank]))
