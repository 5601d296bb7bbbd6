"""A card that records its work and does it again, as a CUDA graph does.

A replay runs no Python of the code under test. It repeats each op and launch on the same memory with the same scalar
arguments, so whatever was decided on the host during capture stays as it was.
"""

import contextlib
import functools

import torch
from torch.utils._python_dispatch import _disable_current_modes

from tests.gpusim import ptx
from tests.gpusim.cuda import Card
from tests.gpusim.tensors import CPU, tensors_in, written_by


def _again(work, results, in_place):
    fresh = tensors_in(work())
    for old, new in () if in_place else zip(results, fresh, strict=True):
        old.data.copy_(new)


class Replaying(Card):
    _recording = None

    @contextlib.contextmanager
    def capture(self):
        """Yields the function that replays. As in a real capture, a wait is an error."""
        self._recording = steps = []
        self.capturing = True
        torch.cuda.set_sync_debug_mode("error")

        def replay():
            with _disable_current_modes(), torch.no_grad():
                for step in steps:
                    step()

        try:
            yield replay
        finally:
            self._recording = None
            self.capturing = False
            torch.cuda.set_sync_debug_mode("default")

    def compute(self, work, func, args, kwargs, place):
        result = work()
        idle = func.is_view or "empty" in func.overloadpacket.__name__ or not tensors_in(args, result)
        if self._recording is not None and place != CPU and not idle and func.namespace == "aten":
            self._recording.append(functools.partial(_again, work, tensors_in(result), written_by(func, args, kwargs)))
        return result

    def run_kernel(self, launch):
        super().run_kernel(launch)
        if self._recording is not None:
            self._recording.append(functools.partial(ptx.execute, launch))
