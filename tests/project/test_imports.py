"""docs/contributing.md's floors: a module imports only from its own floor and those below."""

import ast
import graphlib
import re

from tests.support.processes import ROOT

FLOORS = [
    {
        "arguments",
        "atomic",
        "backends",
        "constants",
        "hints",
        "kernels",
        "labels",
        "launcher",
        "migrations",
        "notices",
        "pretrained",
        "progress",
        "upstream",
    },
    {"source", "loss", "optim"},
    {"chat"},
    {"feed", "models"},
    {"integrations", "watching"},
    {"cli", "__init__", "__main__"},
]


def floor(name):
    """Any other name comes from `fastfeed/__init__.py`."""
    return next((number for number, names in enumerate(FLOORS) if name in names), len(FLOORS) - 1)


def imported_parts(path):
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            names = [f"{prefix}{alias.name}.__init__".split(".") for alias in node.names]
            yield from (name[1] for name in names if name[0] == "fastfeed")


def test_nothing_imports_from_above():
    package = ROOT / "fastfeed"
    owners = {path: path.relative_to(package).parts[0].removesuffix(".py") for path in package.rglob("*.py")}
    owners |= dict.fromkeys((ROOT / "kernels").glob("*.py"), "kernels")
    assert set(owners.values()) == set().union(*FLOORS)
    upward = [
        (path, part) for path, owner in owners.items() for part in imported_parts(path) if floor(part) > floor(owner)
    ]
    assert upward == []


def test_no_modules_import_each_other_in_a_circle():
    """Imports inside functions, and by name at run time, count too."""
    paths = {
        ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
        for path in ROOT.glob("fastfeed/**/*.py")
    }
    graph = {}
    for name, path in paths.items():
        nodes = list(ast.walk(ast.parse(path.read_text("utf-8"))))
        froms = [node for node in nodes if isinstance(node, ast.ImportFrom)]
        named = {node.module for node in froms} | {
            f"{node.module}.{each.name}" for node in froms for each in node.names
        }
        named |= {node.value for node in nodes if isinstance(node, ast.Constant)}
        graph[name] = paths.keys() & named - {name.rsplit(".", up)[0] for up in range(name.count(".") + 1)}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(paths)


def test_nothing_imports_a_test_module():
    """What tests share belongs in tests/support/. The text is searched, since some tests hold scripts in strings."""
    statement = re.compile(r"^\s*(?:from \S+ import \([^)]*\)|from \S+ import .*|import .*)", re.MULTILINE)
    paths = [*(ROOT / "tests").rglob("*.py"), *(ROOT / "bench").rglob("*.py")]
    imports = [(path.name, found) for path in paths for found in statement.findall(path.read_text("utf-8"))]
    assert ("test_imports.py", "import re") in imports
    assert [(name, found) for name, found in imports if re.search(r"\btest_", found)] == []
