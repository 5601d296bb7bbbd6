"""Turn benchmark results into Markdown tables."""

from collections.abc import Callable
from typing import Any

from bench.targets import MEMORY, OURS, TARGETS, Target

Row = dict[str, Any]

NEARLY_LEVEL = 0.9  # a goal below this allows for more time, and reads better as that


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
    return {name: [row for row in results if row["group"] == name] for name in (row["group"] for row in results)}


def _wording(target: Target) -> tuple[str, Callable[[float], str]]:
    """A goal's bound, and how its figures read. A ratio comes as the peer's over ours."""
    if target.peer is None:
        return "at most", megabytes if target.metric == MEMORY else duration
    if target.metric == MEMORY:
        return "at most", lambda ratio: f"{1 / ratio:.3g}x the memory"
    if target.goal < NEARLY_LEVEL:
        return "at most", lambda ratio: f"{1 / ratio:.3g}x the time"
    return "at least", lambda ratio: f"{ratio:.3g}x the speed"


def _target_row(target: Target, run: dict[str, Any]) -> list[str]:
    here = target.device == run["machine"]["device"] and not run["machine"]["rehearsal"]
    verdict = target.judge(run["results"]) if here else None
    bound, show = _wording(target)
    outcome = ["", "unmeasured"] if verdict is None else [show(verdict[0]), "met" if verdict[1] else "**missed**"]
    return [target.title, f"{bound} {show(target.goal)}", *outcome]


def _group_table(rows: list[Row]) -> str:
    ours = next((row["seconds"] for row in rows if row["name"] == OURS), rows[0]["seconds"])
    columns = {
        f"time a {rows[0]['unit']}": ("seconds", duration),
        "against fastfeed's": ("seconds", lambda seconds: f"{seconds / ours:.2f}x"),
        "spread": ("spread", "{:.0%}".format),
        "peak memory": ("peak_bytes", megabytes),
        "gradient error": ("error", "{:.1e}".format),
        "cells that are targets": ("fill", "{:.1%}".format),
    }
    shown = {title: column for title, column in columns.items() if any(row.get(column[0]) for row in rows)}
    cells = [[row["name"], *("" if row.get(k) is None else show(row[k]) for k, show in shown.values())] for row in rows]
    return table([rows[0].get("shape", ""), *shown], cells)


def markdown(run: dict[str, Any]) -> str:
    machine = run["machine"]
    versions = ", ".join(f"{name} {version}" for name, version in machine["versions"].items())
    parts = [f"Measured on {machine['name']}, with {versions}.\n"]
    if machine["rehearsal"]:
        parts.append("**A rehearsal at toy sizes: these times mean nothing.**\n")
    topics = {is_loading(row["group"]) for row in run["results"]} or {False}
    targets = [target for target in TARGETS if is_loading(target.group) in topics]
    for device, title in (("cpu", "Target on a CPU"), ("cuda", "Target on an H100")):
        if rows := [_target_row(target, run) for target in targets if target.device == device]:
            parts.append(table([title, "Goal", "Measured", ""], rows))
    for group, rows in groups(run["results"]).items():
        parts += [f"### {group[0].upper()}{group[1:]}\n", _group_table(rows)]
    return "\n".join(parts)
