"""Everything that only a card can answer, in parts of under 8 minutes each: `python -m bench.check FOLDER`.

It needs no network, no install and no pretrained weights. A part leaves a short report, PART.md, and all the rest in
PART.zip, and rewrites both as it goes. Each of its stages is a process, so a crash or a hang costs that stage alone.
"""

import argparse
import contextlib
import importlib.metadata
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from bench import STARTED, machine, outcomes, report

ROOT = Path(__file__).parent.parent
LIMIT = 460  # seconds for a part; with its report, under 8 minutes
OVERRUN = 1.5  # a stage may take this many times its share, since the first are the most wanted
SAVE_EVERY = 15  # seconds
STACKS_AFTER = 120  # seconds in one test, after which the log gets each thread's stack
MOST_WORKERS = 12


class Stage(NamedTuple):
    name: str
    share: float  # the seconds that it should take, of LIMIT; docs/contributing.md has their grounds
    arguments: list[str]  # for pytest


def _benchmarks(name: str, share: float, file: str, only: str = "") -> Stage:
    return Stage(name, share, [f"bench/test_{file}.py", "--benchmark-only", "-k", only])


def parts(rehearse: bool) -> dict[str, list[Stage]]:
    """A rehearsal's tests are those of the whole command, which also run on the simulated card."""
    chosen = ["-k", "every_kernel_and_no_fallback"] if rehearse else ["-m", "gpu and not pretrained"]
    workers = str(min(os.cpu_count() or 1, MOST_WORKERS))
    return {
        "tests": [Stage("tests", 460, ["tests", *chosen, "-n", workers, "--dist", "worksteal"])],
        "step": [
            _benchmarks("usual", 130, "card_step", "usual_batch"),
            _benchmarks("kernels", 40, "card_step", "device_time"),
            _benchmarks("compiled", 200, "card_step", "test_compiled"),
            _benchmarks("others", 90, "card_step", "other_cases"),
        ],
        "scripts": [
            _benchmarks("bert", 70, "scripts", "bert"),
            _benchmarks("trl", 170, "scripts", "trl"),
            _benchmarks("jobs", 220, "jobs"),
        ],
        "pieces": [
            _benchmarks("optimizer", 55, "optimizer"),
            _benchmarks("loss-paths", 35, "loss_paths"),
            _benchmarks("loss", 55, "loss", "not compile"),
            _benchmarks("feed", 55, "feed"),
            _benchmarks("packing", 60, "packing"),
            _benchmarks("attention", 30, "attention"),
            _benchmarks("compiled-loss", 60, "loss", "compile"),
            _benchmarks("sweep", 40, "sweep"),
            _benchmarks("mixing", 25, "mixing"),
            _benchmarks("columns", 45, "columns"),
        ],
    }


def unpack_wheels(wheels: Path, into: Path) -> list[str]:
    """Unpacks those whose package is not installed, and returns their names. They must suit this Python."""
    files = sorted(wheels.glob("*.whl"))
    absent = [file for file in files if not any(importlib.metadata.distributions(name=file.name.split("-")[0]))]
    for file in absent:
        with zipfile.ZipFile(file) as wheel:
            wheel.extractall(into)
    return [file.name for file in absent]


def run_stage(stage: Stage, seconds: float, work: Path, env: dict[str, str], save: Callable[[], None]) -> str:
    """Returns its status."""
    plugins = ["-p", "no:cacheprovider", "-p", outcomes.__name__, "-o", f"faulthandler_timeout={STACKS_AFTER}"]
    command = [sys.executable, "-u", "-m", "pytest", "-v", "--durations=20", *plugins, *stage.arguments]
    deadline = time.time() + seconds
    env = env | {outcomes.FILE: str(work / f"{stage.name}.jsonl"), "FASTFEED_DEADLINE": str(deadline)}
    with (work / f"{stage.name}.log").open("w") as log:
        process = psutil.Popen(command, cwd=ROOT, env=env, stdout=log, stderr=subprocess.STDOUT)
    try:
        while (left := deadline - time.time()) > 0:
            with contextlib.suppress(psutil.TimeoutExpired):
                return "ok" if process.wait(min(left, SAVE_EVERY)) == 0 else "failed"
            save()
        return "out of time"
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            for member in [process, *process.children(recursive=True)]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    member.kill()


def _save(out: Path, run: dict[str, Any], work: Path) -> None:
    """Each file is replaced whole."""
    stages = [stage | outcomes.read(work / f"{stage['name']}.jsonl") for stage in run["stages"]]
    run = run | {"stages": stages, "results": outcomes.json_lines(work / "results.jsonl")}
    unfinished = out / f"{run['part']}.tmp"
    with zipfile.ZipFile(unfinished, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("report.json", json.dumps(run, indent=1))
        archive.writestr("tables.md", report.markdown(run))
        archive.writestr("tracebacks.txt", report.tracebacks(run))
        for log in work.glob("*.log"):
            archive.write(log, log.name)
    unfinished.replace(unfinished.with_suffix(".zip"))
    unfinished.write_text(report.brief(run), encoding="utf-8")
    unfinished.replace(unfinished.with_suffix(".md"))


def check(out: Path, part: str, plan: list[Stage], limit: float, rehearse: bool, wheels: Path | None = None) -> bool:
    deadline = time.monotonic() + limit
    out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        work = Path(folder)
        for name in ["results", *(stage.name for stage in plan)]:
            (work / f"{name}.jsonl").touch()
        env = os.environ | {
            "HF_HUB_OFFLINE": "1",
            "FASTFEED_RESULTS": str(work / "results.jsonl"),
            "FASTFEED_REHEARSAL": "1" * rehearse,
            "PYTHONPATH": os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(work / "wheels")])),
        }
        run = {
            "part": part,
            "machine": machine.describe() | {"rehearsal": rehearse},
            "wheels": unpack_wheels(wheels, work / "wheels") if wheels else [],
            "stages": [{"name": stage.name, "status": "not begun", "seconds": 0} for stage in plan],
        }
        for index, (stage, entry) in enumerate(zip(plan, run["stages"], strict=True)):
            began = time.monotonic()
            share = stage.share / sum(later.share for later in plan[index:])
            entry["status"] = "running"
            _save(out, run, work)
            seconds = (deadline - began) * min(OVERRUN * share, 1)
            status = "interrupted"
            try:
                status = run_stage(stage, seconds, work, env, lambda: _save(out, run, work))
            finally:
                entry.update(status=status, seconds=round(time.monotonic() - began))
                _save(out, run, work)
                print(f"{part}, {stage.name}: {status} after {entry['seconds']} s", flush=True)
    print((out / f"{part}.md").read_text("utf-8"), flush=True)
    return all(entry["status"] == "ok" for entry in run["stages"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--part", choices=list(parts(False)), action="append", help="by default, all in turn")
    parser.add_argument(
        "--wheels", type=Path, help="a folder with the wheels of peers and dependencies that are not installed"
    )
    parser.add_argument("--rehearse", action="store_true", help="toy sizes; the default where there is no card")
    parser.add_argument("--seconds", type=float, default=LIMIT, help="each part's time limit")
    given = parser.parse_args()
    if given.wheels and not any(given.wheels.glob("*.whl")):
        parser.error(f"{given.wheels} holds no wheel; `pip download --no-deps liger-kernel` fetches one")
    rehearse = given.rehearse or not machine.ON_GPU
    plans = parts(rehearse)
    for name in ("SIGINT", "SIGTERM", "SIGHUP"):  # so that the stage is ended too, and the report says so
        signal.signal(getattr(signal, name), lambda number, _: sys.exit(128 + number))
    passed, began = [], STARTED
    for part in given.part or plans:
        left = given.seconds - (time.monotonic() - began)
        passed.append(check(given.folder, part, plans[part], left, rehearse, given.wheels))
        began = time.monotonic()
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
