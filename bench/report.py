"""Turn benchmark results into Markdown tables."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from bench.targets import MEMORY, OURS, RESERVED, TARGETS, Target

Row = dict[str, Any]
Run = dict[str, Any]

RESULTS = Path(__file__).parent / "results"  # where the generated pages go
NEARLY_LEVEL = 0.9  # a goal below this allows for more time, and reads better as that
UNMEASURED = "unmeasured"
MOST_NAMED = 15  # tests of one outcome in a brief report


def duration(seconds: float) -> str:
    scale, unit = next((pair for pair in ((1, "s"), (1e-3, "ms"), (1e-6, "us")) if seconds >= pair[0]), (1e-9, "ns"))
    return f"{seconds / scale:.3g} {unit}" if seconds / scale < 999 else f"{seconds / scale:.0f} {unit}"


def megabytes(size: float) -> str:
    return f"{size / 1e6:,.0f} MB"


def table(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [header, ["---"] * len(header), *rows]) + "\n"


def is_loading(group: str) -> bool:
    """Building a feed has a page of its own."""
    return group.startswith("loading ")


def groups(results: list[Row]) -> dict[str, list[Row]]:
    """A row's figures may come in several records."""
    merged: dict[str, dict[str, Row]] = {}
    for record in results:
        merged.setdefault(record["group"], {}).setdefault(record["name"], {}).update(record)
    return {group: list(rows.values()) for group, rows in merged.items()}


def _wording(target: Target) -> tuple[str, Callable[[float], str]]:
    """A goal's bound, and how its figures read. A ratio comes as the peer's over ours."""
    if target.peer is None:
        return "at most", megabytes if target.metric in (MEMORY, RESERVED) else duration
    if target.metric == MEMORY:
        return "at most", lambda ratio: f"{1 / ratio:.3g}x the memory"
    if target.as_time or target.goal < NEARLY_LEVEL:
        return "at most", lambda ratio: f"{1 / ratio:.3g}x the time"
    return "at least", lambda ratio: f"{ratio:.3g}x the speed"


def _target_row(target: Target, run: Run) -> list[str]:
    here = target.device == run["machine"]["device"] and not run["machine"]["rehearsal"]
    verdict = target.judge(run["results"]) if here else None
    bound, show = _wording(target)
    outcome = ["", UNMEASURED] if verdict is None else [show(verdict[0]), "met" if verdict[1] else "**missed**"]
    return [target.title, f"{bound} {show(target.goal)}", *outcome]


def _group_table(rows: list[Row]) -> str:
    timed = [row for row in rows if row.get("seconds")]
    base = next((row for row in timed if row["name"] == OURS), timed[0] if timed else rows[0])
    against = f"against {OURS}'s" if base["name"] == OURS else "against the first"
    columns = {
        f"time a {rows[0]['unit']}": ("seconds", duration),
        against: ("seconds", lambda seconds: f"{seconds / base['seconds']:.2f}x"),
        "spread": ("spread", "{:.0%}".format),
        "host": ("host_seconds", duration),
        "device": ("device_seconds", duration),
        "before the charge": ("uncharged_seconds", duration),
        "launches": ("launches", "{:,}".format),
        "compiling": ("compile_seconds", duration),
        "peak memory": ("peak_bytes", megabytes),
        "reserved": (RESERVED, megabytes),
        "tokens a second": ("tokens_a_second", "{:,.0f}".format),
        "loses updates": ("loses_updates", str),
        "gradient error": ("error", "{:.1e}".format),
        "cells that are targets": ("fill", "{:.1%}".format),
        "note": ("note", str),
    }
    shown = {title: column for title, column in columns.items() if any(row.get(column[0]) for row in rows)}
    cells = [[row["name"], *("" if row.get(k) is None else show(row[k]) for k, show in shown.values())] for row in rows]
    return table([rows[0].get("shape", ""), *shown], cells)


def _heading(run: Run) -> list[str]:
    machine = run["machine"]
    versions = ", ".join(f"{name} {version}" for name, version in machine["versions"].items())
    parts = [f"Measured on {machine['name']}, with {versions}.\n"]
    return parts + ["**A rehearsal at toy sizes: these times mean nothing.**\n"] * machine["rehearsal"]


def _group_tables(run: Run) -> list[str]:
    return [f"### {name[0].upper()}{name[1:]}\n\n{_group_table(rows)}" for name, rows in groups(run["results"]).items()]


def _target_tables(run: Run, with_unmeasured: bool) -> list[str]:
    topics = {is_loading(row["group"]) for row in run["results"]} or {False}
    targets = [target for target in TARGETS if is_loading(target.group) in topics]
    tables = []
    titles = {"cpu": "Target on a CPU"} if run["machine"]["device"] != "cuda" else {}
    for device, title in (titles | {"cuda": "Target on an H100 or H200"}).items():
        rows = [_target_row(target, run) for target in targets if target.device == device]
        if rows := [row for row in rows if with_unmeasured or row[-1] != UNMEASURED]:
            tables.append(table([title, "Goal", "Measured", ""], rows))
    return tables


def markdown(run: Run) -> str:
    return "\n".join([*_heading(run), *_target_tables(run, with_unmeasured=True), *_group_tables(run)])


def for_a_terminal(run: Run) -> str:
    """The targets that were measured come last, where they stay in sight."""
    return "\n".join([*_group_tables(run), *_heading(run), *_target_tables(run, with_unmeasured=False)])


def _overview(run: Run) -> list[str]:
    """A line for each group: fastfeed, and the fastest of its peers."""
    lines = []
    for group, rows in groups(run["results"]).items():
        ours = next((row for row in rows if row["name"] == OURS), {})
        times = [duration(ours[key]) if ours.get(key) else "" for key in ("seconds", "host_seconds", "device_seconds")]
        peers = [row for row in rows if row.get("seconds") and not row["name"].startswith(OURS)]
        best = ["", ""]
        if peer := min(peers, key=lambda row: row["seconds"], default=None):
            ratio = f", {peer['seconds'] / ours['seconds']:.2f}x" if ours.get("seconds") else ""
            best = [peer["name"], duration(peer["seconds"]) + ratio]
        lines.append([group, *times, *best])
    return [table(["", OURS, "its host", "its device", "fastest other", "its time"], lines)] if lines else []


def _cause(traceback: str) -> str:
    """pytest starts an exception's lines with an E."""
    lines = traceback.strip().splitlines() or [""]
    return next((line[1:].strip() for line in lines if line.startswith("E ")), lines[-1])[:200]


def _listed(title: str, items: list[str]) -> list[str]:
    more = [f"and {len(items) - MOST_NAMED} more"] * (len(items) > MOST_NAMED)
    return [f"{title}:\n\n" + "".join(f"- {item}\n" for item in items[:MOST_NAMED] + more)] if items else []


def brief(run: Run) -> str:
    """The short report of one part of the GPU command."""
    stages, kinds = run["stages"], ["passed", "failed", "skipped"]
    rows = [[s["name"], s["status"], str(s["seconds"]), *(str(len(s[kind])) for kind in kinds)] for s in stages]
    parts = [
        f"# {run['part'].capitalize()}\n",
        *_heading(run),
        table(["stage", "status", "seconds", *kinds], rows),
        *_listed("Failed", [f"`{test}`: {_cause(text)}" for s in stages for test, text in s["failed"].items()]),
        *_listed("Unfinished", [f"`{test}`" for s in stages for test in s["unfinished"]]),
        *_listed("Skipped", sorted({why.removeprefix("Skipped: ") for s in stages for why in s["skipped"].values()})),
        *_listed("Taken from wheels", run["wheels"]),
        *_overview(run),
        *_target_tables(run, with_unmeasured=False),
        f"`{run['part']}.zip` has every figure, traceback and log.\n",
    ]
    return "\n".join(parts)


def tracebacks(run: Run) -> str:
    return "".join(f"==== {test}\n{text}\n\n" for stage in run["stages"] for test, text in stage["failed"].items())
