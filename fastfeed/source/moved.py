"""The module paths that released pickles of feeds and builders name, kept importable."""

import functools
import importlib
import sys
from types import ModuleType
from typing import Any

# By the folder of fastfeed.source that now holds them.
MOVED = {
    "compose": ("builders", "mix", "split", "stacking"),
    "documents": ("language",),
    "files": ("formats", "formats.prepared", "formats.stored"),
    "memory": ("arrays", "arrow", "lists"),
    "tables": ("as_table", "columns", "table"),
    "values": ("flat", "picked", "stamps"),
}


def _member(module: str, name: str) -> Any:
    """Imported on demand, since one of the modules needs pyarrow. Tools probe every module for names like __file__."""
    if name.startswith("__"):
        raise AttributeError(name)
    return getattr(importlib.import_module(module), name)


def register() -> None:
    for folder, names in MOVED.items():
        for name in names:
            alias = ModuleType(f"fastfeed.source.{name}")
            vars(alias)["__getattr__"] = functools.partial(_member, f"fastfeed.source.{folder}.{name}")
            sys.modules[alias.__name__] = alias
    revisions = sys.modules["fastfeed.source.revisions"] = ModuleType("fastfeed.source.revisions")
    vars(revisions)["Revision"] = str
