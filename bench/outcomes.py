"""A pytest plugin that writes down each test as it starts and ends, so that a run which is killed loses nothing."""

import json
import os
import sys
from pathlib import Path
from typing import Any

FILE = "FASTFEED_OUTCOMES"  # the variable that names the file
UNFINISHED = "unfinished"


def pytest_configure(config: Any) -> None:
    if hasattr(config, "workerinput"):  # an xdist worker, whose reports reach the main process
        os.environ.pop(FILE)


def _write(test: str, outcome: str, detail: str = "") -> None:
    if FILE in os.environ:
        with Path(os.environ[FILE]).open("a", encoding="utf-8") as file:
            print(json.dumps({"test": test, "outcome": outcome, "detail": detail}), file=file)


def pytest_runtest_logstart(nodeid: str) -> None:
    _write(nodeid, UNFINISHED)


def pytest_runtest_logreport(report: Any) -> None:
    if report.when == "call" or not report.passed:
        _write(report.nodeid, report.outcome, report.longrepr[2] if report.skipped else report.longreprtext)


def pytest_collectreport(report: Any) -> None:
    if not report.passed:
        pytest_runtest_logreport(report)


def pytest_runtest_logfinish() -> None:
    """After a fault such as a bad address, every CUDA call of the process fails. xdist replaces a worker that dies."""
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        try:
            torch.cuda.synchronize()
        except RuntimeError:
            os._exit(1)


def read(path: Path) -> dict[str, dict[str, str]]:
    """For each outcome, its tests and their details. A test's first failure stands."""
    last: dict[str, dict[str, str]] = {}
    for entry in json_lines(path):
        if last.get(entry["test"], {}).get("outcome") != "failed":
            last[entry["test"]] = entry
    return {
        outcome: {test: entry["detail"] for test, entry in last.items() if entry["outcome"] == outcome}
        for outcome in ("passed", "failed", "skipped", UNFINISHED)
    }


def json_lines(path: Path) -> list[Any]:
    """Without a last line that is still being written."""
    return [json.loads(line) for line in path.read_text("utf-8").split("\n")[:-1]]
