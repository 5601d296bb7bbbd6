"""Run the user's code without moving the global random generators, and tell whether it drew from them."""

import contextlib
import pickle
import random
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch


@contextlib.contextmanager
def preserved() -> Iterator[None]:
    """Python's, numpy's and torch's generators are afterwards as they were before."""
    of_python = random.getstate()
    of_numpy = np.random.get_state()
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
    try:
        with torch.random.fork_rng(gpus, device_type="cuda"):
            yield
    finally:
        random.setstate(of_python)
        np.random.set_state(of_numpy)


def watch() -> Callable[[], bool]:
    """Returns a function that tells whether one of the host's generators has moved since this call."""
    before = _states()
    return lambda: _states() != before


def _states() -> tuple[Any, ...]:
    return random.getstate(), pickle.dumps(np.random.get_state()), torch.get_rng_state().numpy().tobytes()
