"""The `measure` fixture, and the table of targets that ends a run."""

import gc
import json
import os
import statistics
import time
from pathlib import Path

import pytest

from bench import machine, report

RESULTS = []


def pytest_collection_modifyitems(config, items):
    if not config.getoption("benchmark_only"):
        for item in items:
            if "benchmark" in item.fixturenames:
                item.add_marker(pytest.mark.skip(reason="benchmarks run with --benchmark-only"))


def _save(record):
    """At once, so that a crash in a later benchmark loses nothing."""
    RESULTS.append(record)
    if path := os.environ.get("FASTFEED_RESULTS"):
        with Path(path).open("a", encoding="utf-8") as file:
            print(json.dumps(record), file=file)


@pytest.fixture
def measure(benchmark):
    """Time `function`, which does `count` units of work.

    Given `memory`, which frees what the last call left, it also finds torch's peak.
    `peak`, for memory that is measured in another way, and `error` are called after the last round.
    """

    def run(
        group,
        name,
        function,
        *,
        count=1,
        unit="call",
        rounds=5,
        warm=True,
        memory=None,
        peak=None,
        error=None,
        wait=True,
        **extra,
    ):
        def timed():
            function()
            if wait:
                machine.synchronize()

        if warm:
            function()
        if memory:
            memory()
            extra["peak_bytes"] = machine.peak_bytes(function)
        gc.collect()
        benchmark.group, benchmark.name = group, name
        benchmark.pedantic(timed, setup=machine.synchronize, rounds=machine.sized(rounds, 1))
        stats = benchmark.stats.stats
        record = {"group": group, "name": name, "unit": unit, "seconds": stats.median / count, **extra}
        record["spread"] = (stats.max - stats.min) / stats.median
        if peak:
            record["peak_bytes"] = peak()
        record["error"] = error and error()
        benchmark.extra_info.update(record)
        _save(record)

    return run


@pytest.fixture
def measure_in_turn(benchmark):
    """Time each of `functions` once a round, so that a busy spell of the machine hits them all alike.

    For ratios near 1. `counts` has the units of work in a call, by name, and `extras` has each name's other figures.
    """

    def run(group, functions, *, counts=None, extras=None, unit="call", rounds=5, **extra):
        times = {name: [] for name in functions}

        def each():
            for name, function in functions.items():
                machine.synchronize()
                start = time.perf_counter()
                function()
                machine.synchronize()
                times[name].append(time.perf_counter() - start)

        each()
        gc.collect()
        benchmark.group = benchmark.name = group
        benchmark.pedantic(each, rounds=machine.sized(rounds, 1))
        for name, (_, *seconds) in times.items():
            median = statistics.median(seconds)
            record = {"group": group, "name": name, "unit": unit, "seconds": median / (counts or {}).get(name, 1)}
            _save(record | {"spread": (max(seconds) - min(seconds)) / median, **extra, **(extras or {}).get(name, {})})

    return run


@pytest.hookimpl(optionalhook=True)
def pytest_benchmark_update_json(output_json):
    output_json["fastfeed"] = {"machine": machine.describe(), "results": RESULTS}


def pytest_terminal_summary(terminalreporter):
    if RESULTS:
        terminalreporter.section("fastfeed")
        terminalreporter.write_line(report.markdown({"machine": machine.describe(), "results": RESULTS}))
