import json
import subprocess
import sys

import pytest

from bench import publish, report
from bench.targets import Target
from tests.support.processes import ROOT, environment

pytestmark = pytest.mark.slow


def test_a_target_is_held_against_the_best_peer():
    times = {"fastfeed": 1.0, "peer, slow": 9.0, "peer, fast": 3.0}
    results = [{"group": "g", "name": name, "seconds": seconds} for name, seconds in times.items()]
    assert Target("", "g", "peer", 4).judge(results) == (3.0, False)
    assert Target("", "g", None, 2).judge(results) == (1.0, True)
    assert Target("", "g", "absent", 1).judge(results) is None


def test_publishing_shows_a_loss_as_a_loss_and_no_gpu_figure_from_a_cpu(tmp_path):
    machine = {"device": "cpu", "name": "Some CPU", "versions": {}, "rehearsal": False}
    results = [{"group": "loss", "name": n, "unit": "call", "seconds": s} for n, s in (("fastfeed", 2), ("eager", 1))]
    (tmp_path / "a.json").write_text(json.dumps({"fastfeed": {"machine": machine, "results": results}}))
    lines = publish.publish([tmp_path / "a.json"], tmp_path)[0].read_text().splitlines()
    assert "| The loss, against eager | at least 1.15x the speed | 0.5x the speed | **missed** |" in lines
    on_a_card = lines[
        lines.index("| Target on an H100 or H200 | Goal | Measured |  |") + 2 : lines.index("### Loss") - 1
    ]
    assert {line.split("|")[-2] for line in on_a_card} == {" unmeasured "}
    assert (tmp_path / "results-cpu.png").stat().st_size > 1000
    (tmp_path / "a.json").write_text(json.dumps({"machine": machine | {"rehearsal": True}, "results": results}))
    with pytest.raises(SystemExit, match="rehearsal"):
        publish.publish([tmp_path / "a.json"], report.RESULTS)


def collected(*arguments, **variables):
    command = [sys.executable, "-m", "pytest", "--benchmark-only", "--collect-only", "-q", *arguments]
    done = subprocess.run(command, cwd=ROOT, env=environment(**variables), capture_output=True, text=True, check=True)
    return {line for line in done.stdout.splitlines() if "::" in line}


def test_a_plain_run_takes_the_headline_benchmarks_and_no_test():
    plain, everything = collected(FASTFEED_BENCH=""), collected(FASTFEED_BENCH="all")
    assert plain == collected("-m", "headline", FASTFEED_BENCH="") and plain < everything
    assert all(test.startswith("bench/") for test in everything)
    assert {"bench/test_feed.py", "bench/test_loss.py"} < {test.split("::")[0] for test in plain}
