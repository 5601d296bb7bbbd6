"""The private names of accelerate that fastfeed uses. tests/upstream/test_accelerate.py fails when one moves."""

from typing import Any


def prepared_schedulers(accelerator: Any) -> list[Any]:
    return accelerator._schedulers
