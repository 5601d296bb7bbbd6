"""Everything that only a card can answer, in one command: `python -m bench.check FOLDER`.

It needs no network, no install and no pretrained weights. Each stage is a process of its own with a share of the
time, so a failure, a crash or a hang costs that stage alone. It writes report.json, report.md and each stage's log.
"""

import argparse
import contextlib
import json
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import psutil

from bench import machine, report

ROOT = Path(__file__).parent.parent
LIMIT = 460  # seconds; with start-up and the report, under 8 minutes

# (name, share of the time, arguments to pytest), most wanted first. What a stage leaves goes to the later ones.
Stage = tuple[str, float, list[str]]
BENCHMARKS: list[Stage] = [
    ("loss", 4, ["bench/test_loss.py"]),
    ("step", 3, ["bench/test_step.py", "-k", "not compiled"]),
    ("feed", 1.5, ["bench/test_feed.py"]),
    ("mixing", 0.5, ["bench/test_mixing.py"]),
    ("sweep", 1, ["bench/test_sweep.py"]),
    ("packing", 1, ["bench/test_packing.py"]),
    ("columns", 1, ["bench/test_columns.py"]),
    ("compiled", 6, ["bench/test_step.py", "-k", "compiled"]),
]


def stages() -> list[Stage]:
    workers = ["-n", "4"] if machine.ON_GPU and (os.cpu_count() or 1) >= 8 else []
    tests: Stage = ("tests", 4, ["tests", "-m", "gpu and not pretrained", *workers])
    return [tests, *((name, share, [*arguments, "--benchmark-only"]) for name, share, arguments in BENCHMARKS)]


def run_stage(name: str, arguments: list[str], seconds: float, out: Path, env: dict[str, str]) -> dict[str, Any]:
    junit, began = out / f"{name}.xml", time.monotonic()
    junit.unlink(missing_ok=True)
    command = [sys.executable, "-m", "pytest", "-v", "-p", "no:cacheprovider", f"--junitxml={junit}", *arguments]
    with (out / f"{name}.log").open("w") as log:
        process = psutil.Popen(command, cwd=ROOT, env=env, stdout=log, stderr=subprocess.STDOUT)
        try:
            status = "ok" if process.wait(seconds) == 0 else "failed"
        except psutil.TimeoutExpired:
            status = "out of time"
            for member in [*process.children(recursive=True), process]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    member.kill()
            process.wait()
    cases = list(ElementTree.parse(junit).iter("testcase")) if junit.exists() else []
    failed = [case.get("name") for case in cases if case.find("failure") is not None or case.find("error") is not None]
    skips = [skip.get("message", "") for case in cases for skip in case.findall("skipped")]
    counts = {"passed": len(cases) - len(failed) - len(skips), "failed": failed, "skipped": sorted(set(skips))}
    return {"name": name, "status": status, "seconds": round(time.monotonic() - began), **counts}


def check(out: Path, plan: list[Stage], limit: float, rehearse: bool) -> bool:
    out.mkdir(parents=True, exist_ok=True)
    lines, deadline, done = out / "results.jsonl", time.monotonic() + limit, []
    lines.write_text("")
    env = {**os.environ, "HF_HUB_OFFLINE": "1", "FASTFEED_RESULTS": str(lines), "FASTFEED_REHEARSAL": "1" * rehearse}
    described = machine.describe() | {"rehearsal": rehearse}
    for index, (name, share, arguments) in enumerate(plan):
        seconds = max(deadline - time.monotonic(), 0) * share / sum(stage[1] for stage in plan[index:])
        done.append(run_stage(name, arguments, seconds, out, env))
        print(f"{name}: {done[-1]['status']} after {done[-1]['seconds']} s", flush=True)
        run = {"machine": described, "stages": done, "results": list(map(json.loads, lines.read_text().splitlines()))}
        rows = [
            [s["name"], s["status"], str(s["passed"]), ", ".join(s["failed"]), "; ".join(s["skipped"])] for s in done
        ]
        summary = report.table(["stage", "status", "passed", "failed", "skipped"], rows)
        (out / "report.json").write_text(json.dumps(run, indent=1), encoding="utf-8")
        (out / "report.md").write_text(f"{report.markdown(run)}\n### Stages\n\n{summary}", encoding="utf-8")
    print(f"the report is in {out / 'report.md'}")
    return all(stage["status"] == "ok" for stage in done)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rehearse", action="store_true", help="toy sizes; the default where there is no card")
    parser.add_argument("--seconds", type=float, default=LIMIT, help="the time limit")
    given = parser.parse_args()
    sys.exit(not check(given.folder.absolute(), stages(), given.seconds, given.rehearse or not machine.ON_GPU))
