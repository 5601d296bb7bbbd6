import json

import pytest

from bench import check, publish
from bench.targets import Target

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
    on_a_card = lines[lines.index("| Target on an H100 | Goal | Measured |  |") + 2 : lines.index("### Loss") - 1]
    assert {line.split("|")[-2] for line in on_a_card} == {" unmeasured "}
    assert (tmp_path / "results-cpu.png").stat().st_size > 1000
    (tmp_path / "a.json").write_text(json.dumps({"machine": machine | {"rehearsal": True}, "results": results}))
    with pytest.raises(SystemExit, match="rehearsal"):
        publish.publish([tmp_path / "a.json"], publish.DOCS)


def test_the_gpu_command_carries_on_past_a_crash_a_hang_and_a_failure(tmp_path):
    bodies = {"crash": "os.abort()", "hang": "time.sleep(99)", "wrong": "assert 0", "peer": "pytest.skip('no liger')"}
    for name, body in bodies.items():
        (tmp_path / f"test_{name}.py").write_text(f"import os, time, pytest\ndef test_{name}(): {body}")
    plan = [(name, 0.01 if name == "hang" else 1, [str(tmp_path / f"test_{name}.py")]) for name in bodies]
    assert not check.check(tmp_path / "out", plan, 200, rehearse=True)
    stages = json.loads((tmp_path / "out/report.json").read_text())["stages"]
    assert [stage["status"] for stage in stages] == ["failed", "out of time", "failed", "ok"]
    text = (tmp_path / "out/report.md").read_text()
    assert "test_wrong" in text and "no liger" in text and "torch 2." in text
