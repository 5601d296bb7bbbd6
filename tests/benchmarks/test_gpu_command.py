"""`python -m bench.check`, on stages that are made to go wrong. `.ci/run` rehearses the real ones."""

import contextlib
import json
import signal
import subprocess
import sys
import time
import zipfile

import psutil
import pytest

from bench import check, compilers, models, outcomes, publish, step, variants

pytestmark = pytest.mark.slow

PASSES = "def test_passes(): pass\n"
FAILS = "def test_fails(): raise ValueError('the ' + 'cause')\n"
RECORD = {"group": "loss", "name": "fastfeed", "unit": "call", "seconds": 0.25}


def stage(folder, name, body, *arguments):
    file = folder / f"test_{name}.py"
    file.write_text(f"import json, os, pathlib, subprocess, time, zipfile, pytest\n{body}")
    return check.Stage(name, 1, [str(file), *arguments])


def run(folder, *plan, wheels=None):
    """Whether it passed, the short report, and the archive's files."""
    passed = check.check(folder / "out", "part", list(plan), 300, rehearse=True, wheels=wheels)
    assert sorted(file.name for file in (folder / "out").iterdir()) == ["part.md", "part.zip"]
    with zipfile.ZipFile(folder / "out/part.zip") as archive:
        files = {name: archive.read(name).decode() for name in archive.namelist()}
    return passed, (folder / "out/part.md").read_text(), files


def names(tests):
    return [test.split("::")[-1] for test in tests]


def test_a_crash_or_a_failure_costs_its_own_stage_alone(tmp_path):
    timing = (
        f"def test_times(): print(json.dumps({RECORD}), file=open(os.environ['FASTFEED_RESULTS'], 'a'), flush=True)\n"
    )
    passed, brief, files = run(
        tmp_path,
        stage(tmp_path, "crash", timing + "def test_crashes(): os.abort()"),
        stage(tmp_path, "wrong", FAILS),
        stage(tmp_path, "peer", PASSES + "def test_peer(): pytest.skip('no Liger')"),
    )
    report = json.loads(files["report.json"])
    assert not passed and [each["status"] for each in report["stages"]] == ["failed", "failed", "ok"]
    assert names(report["stages"][0]["unfinished"]) == ["test_crashes"] and report["results"] == [RECORD]
    assert "test_fails`: ValueError: the cause" in brief and "no Liger" in brief and "torch 2." in brief
    assert "raise ValueError" in files["tracebacks.txt"] and "Aborted" in files["crash.log"]

    (page,) = publish.publish([tmp_path / "out/part.zip"], tmp_path)
    assert "| fastfeed | 250 ms |" in page.read_text()


def test_a_stage_that_runs_out_of_time_keeps_what_finished_and_leaves_no_process(tmp_path, monkeypatch):
    """Time runs out once the last test has seen the others' results in the report, however slow the machine is."""
    child, report = tmp_path / "child", tmp_path / "out/part.md"
    hangs = f"""def test_hangs():
    sleeper = subprocess.Popen(['sleep', '600'])
    while 'test_hangs' not in pathlib.Path({str(report)!r}).read_text():
        time.sleep(0.1)
    pathlib.Path({str(child)!r}).write_text(str(sleeper.pid))
    sleeper.wait()"""
    monkeypatch.setattr(check, "SAVE_EVERY", 0.2)
    monkeypatch.setattr(time, "time", lambda now=time.time: now() + 1000 * (child.exists() and child.stat().st_size))
    passed, brief, files = run(tmp_path, stage(tmp_path, "slow", PASSES + FAILS + hangs))
    (slow,) = json.loads(files["report.json"])["stages"]
    assert not passed and slow["status"] == "out of time" and "the cause" in brief
    found = [names(slow[outcome]) for outcome in ("passed", "failed", "unfinished")]
    assert found == [["test_passes"], ["test_fails"], ["test_hangs"]]
    with contextlib.suppress(psutil.NoSuchProcess):  # a container may have no process that collects an orphan
        assert psutil.Process(int(child.read_text())).status() == psutil.STATUS_ZOMBIE


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGHUP"])
def test_a_signal_ends_the_stage_too_and_the_report_says_so(tmp_path, name):
    command = [sys.executable, "-m", "bench.check", tmp_path, "--part", "step", "--rehearse"]
    process = psutil.Popen(command, cwd=check.ROOT, stderr=subprocess.PIPE)
    stages = []
    while not stages:
        assert process.poll() is None
        time.sleep(0.1)
        with contextlib.suppress(psutil.NoSuchProcess):  # a short-lived child has ended since it was listed
            stages = [child for child in process.children() if "pytest" in child.cmdline()]
    time.sleep(1)
    process.send_signal(getattr(signal, name))
    assert b"Traceback" not in process.communicate()[1] and process.returncode == 128 + getattr(signal, name)
    assert "| usual | interrupted |" in (tmp_path / "step.md").read_text()
    with contextlib.suppress(psutil.NoSuchProcess):
        assert stages[0].status() == psutil.STATUS_ZOMBIE


def test_tests_after_one_that_ends_the_cuda_context_get_a_new_process(tmp_path):
    body = """import torch
def lost(): raise RuntimeError('an illegal memory access')
def test_loses_the_context():
    torch.cuda.is_initialized, torch.cuda.synchronize = lambda: True, lost
    lost()
def test_after(): assert torch.cuda.synchronize is not lost
"""
    _, brief, files = run(tmp_path, stage(tmp_path, "context", body, "-n", "1"))
    (context,) = json.loads(files["report.json"])["stages"]
    assert names(context["passed"]) == ["test_after"] and names(context["failed"]) == ["test_loses_the_context"]
    assert "an illegal memory access" in brief


def test_a_wheel_is_used_only_if_its_package_is_not_installed(tmp_path):
    for package in ("some_peer", "psutil"):
        with zipfile.ZipFile(tmp_path / f"{package}-1.0-py3-none-any.whl", "w") as wheel:
            wheel.writestr(f"{package}/__init__.py", "FROM_A_WHEEL = True")
    body = "def test_it():\n import some_peer, psutil\n assert some_peer.FROM_A_WHEEL and psutil.Process"
    passed, brief, _ = run(tmp_path, stage(tmp_path, "wheels", body), wheels=tmp_path)
    assert passed and "some_peer-1.0" in brief and "psutil" not in brief


def test_a_line_that_is_still_being_written_is_left_out(tmp_path):
    (tmp_path / "lines").write_text('{"a": 1}\n{"a"')
    assert outcomes.json_lines(tmp_path / "lines") == [{"a": 1}]


def test_each_parts_stages_fit_its_limit():
    assert list(check.parts(False)) == ["tests", "step", "scripts", "pieces"]
    assert all(sum(stage.share for stage in plan) <= check.LIMIT < 8 * 60 for plan in check.parts(False).values())


def test_a_step_that_is_not_compiled_by_the_deadline_is_given_up():
    case = step.Case(models.GPT2, models.FP32, 1, variants.COMPILED)
    processes = compilers.Compilers([case], deadline=time.time())
    with pytest.raises(compilers.NotCompiledInTime):
        processes.time(case)
    assert not processes.started


def test_an_error_while_compiling_comes_back_with_its_traceback():
    case = step.Case("no such model", models.FP32, 1, variants.COMPILED)
    with pytest.raises(RuntimeError, match=r"(?s)Traceback.*KeyError: 'no such model'"):
        compilers.Compilers([case], deadline=None).time(case)
