"""Check each fast path against its reference before its first use on a device.

A *fast path* is a Triton kernel, or an op that torch keeps private or has on some devices only. Each has a reference in
plain torch. The check runs both on a tiny input. If the fast path fails to build, to launch or to agree, the reference
takes over, with one warning.
"""

import contextlib
import pkgutil
import threading
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from fastfeed.backends import SWITCH, Backend, toolchain
from fastfeed.backends.devices import CPU, is_capturing
from fastfeed.backends.toolchain import Obstacle
from fastfeed.notices import notice
from fastfeed.upstream.torch import outside_selective_checkpoint

Function = Callable[..., Any]
Trial = Callable[[Function, torch.device], list[torch.Tensor]]  # runs one version on a tiny input, on this device

# A few units in the last place: a GPU approximates exp, and adds in another order.
TOLERANCE = {torch.float32: 1e-4, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}
UNCHECKED = Obstacle("cannot be checked during a graph capture", "run one step before the capture, as torch advises")
SYNC_WARNING = "called a synchronizing CUDA operation"  # torch's words in sync debug mode

ALL: list["FastPath"] = []

_told: set[str] = set()  # the cures that warnings have given. A missing header fails every kernel, but warns once
_lock = threading.RLock()
_thread = threading.local()


class FastPath:
    """`fast` and `reference` take the same arguments. `suits` says on which devices `fast` is worth trying."""

    def __init__(
        self, name: str, fast: Function, reference: Function, trial: Trial, suits: Callable[[torch.device], bool]
    ) -> None:
        self.name = name
        self.fast = fast
        self.reference = reference
        self.trial = trial
        self.suits = suits
        self.verdicts: dict[torch.device, Obstacle | None] = {}
        ALL.append(self)

    def run(self, backend: Backend, device: torch.device, *arguments: Any) -> Any:
        if not self.is_trusted(backend, device):
            # Triton that is asked for by name is not checked, and its errors are the caller's to see.
            return (self.fast if backend is Backend.TRITON else self.reference)(*arguments)
        try:
            return self.fast(*arguments)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # each new shape is a new build, which may fail too. Nothing has been written yet
            failure = self._explain(error)
        result = self.reference(*arguments)  # if this raises as well, the fault was not the fast path's
        self.verdicts[device] = failure
        self._warn_once(device, failure)
        return result

    def is_trusted(self, backend: Backend, device: torch.device) -> bool:
        """Whether to take the fast path. Only the first call for a device synchronizes."""
        if backend is not Backend.AUTO or not self.suits(device):
            return False
        if self.verdicts.get(device, UNCHECKED) is None:
            return True
        if device not in self.verdicts and is_capturing(device):
            failure: Obstacle | None = UNCHECKED
        else:
            failure = self.check(device)
        if failure:
            self._warn_once(device, failure)
        return failure is None

    def check(self, device: torch.device) -> Obstacle | None:
        """Returns what is wrong with the fast path on `device`, if anything. Each process tries it once."""
        if device not in self.verdicts:
            with _lock, checking(device), torch.autocast("cpu", enabled=False):  # the reference runs there
                self.verdicts[device] = self._try(device)
        return self.verdicts[device]

    def _try(self, device: torch.device) -> Obstacle | None:
        expected = self.trial(self.reference, CPU)
        try:
            actual = [tensor.cpu() for tensor in self.trial(self.fast, device)]
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            return self._explain(error)
        if all(_agrees(*pair) for pair in zip(actual, expected, strict=True)):
            return None
        return Obstacle("gives other results than its reference", self._general_cure())

    def _explain(self, error: Exception) -> Obstacle:
        return Obstacle(f"failed to run ({toolchain.describe(error)})", self._general_cure())

    def _general_cure(self) -> str:
        return "try another release of torch"

    def _warn_once(self, device: torch.device, failure: Obstacle) -> None:
        if failure.cure not in _told:
            _told.add(failure.cure)
            notice(
                f"fastfeed's {self.name} {failure.cause} on {device}, so plain torch takes over from it, and from any "
                f"other that fails in this way. That is as exact, but slower. To fix it, {failure.cure}. "
                f"`fastfeed doctor` checks them all, and {SWITCH}=torch uses plain torch from the start"
            )


class Kernel(FastPath):
    """A Triton kernel, named as "module:function" so that Triton is imported only where it is used."""

    def __init__(
        self,
        name: str,
        launcher: str,
        reference: Function,
        trial: Trial,
        suits: Callable[[torch.device], bool] = toolchain.suits,
    ) -> None:
        def first_launch(*arguments: Any) -> Any:
            self.fast = pkgutil.resolve_name(launcher)
            return self.fast(*arguments)

        super().__init__(f"{name} kernel", first_launch, reference, trial, suits)

    def _try(self, device: torch.device) -> Obstacle | None:
        if obstacle := toolchain.obstacle(device):
            return Obstacle(f"cannot be built ({obstacle.cause})", obstacle.cure)
        return super()._try(device)

    def _explain(self, error: Exception) -> Obstacle:
        return Obstacle(f"failed to build or launch ({toolchain.describe(error)})", toolchain.cure_for(error))

    def _general_cure(self) -> str:
        return toolchain.matching_triton()


class FeedKernel(Kernel):
    """A kernel of the feed, which also has a numba version for the CPU."""

    def __init__(self, name: str, launcher: str, reference: Function, trial: Trial, with_numba: Function) -> None:
        super().__init__(name, launcher, reference, trial)
        self.with_numba = with_numba


def is_checking() -> bool:
    """Whether this thread is inside a check, whose synchronizations are not the user's fault."""
    return getattr(_thread, "checking", False)


@contextlib.contextmanager
def checking(device: torch.device) -> Iterator[None]:
    """Marks the block as a check before first use, and allows it to synchronize."""
    with outside_selective_checkpoint(), contextlib.ExitStack() as undo:
        undo.callback(setattr, _thread, "checking", is_checking())
        _thread.checking = True
        if device.type == "cuda":
            if mode := torch.cuda.get_sync_debug_mode():  # or the check's own sync would count as a failure
                undo.callback(torch.cuda.set_sync_debug_mode, mode)
                torch.cuda.set_sync_debug_mode(0)
            torch.cuda.current_stream(device).synchronize()  # so that an earlier error is not blamed on the check
        yield


@contextlib.contextmanager
def differentiating(device: torch.device) -> Iterator[None]:
    """Lets the block take gradients whatever modes the caller is in, and restores a GPU's random state afterwards."""
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast(device.type, enabled=False),
        torch.autograd.graph.saved_tensors_hooks(lambda tensor: tensor.detach(), lambda tensor: tensor),
        keeping_random_state(device),
    ):
        yield


@contextlib.contextmanager
def keeping_random_state(device: torch.device) -> Iterator[None]:
    """Restores a GPU's generator after the block. Rewinding the CPU's would repeat what a loader's thread has drawn."""
    with contextlib.ExitStack() as undo:
        if device.type == "cuda":
            undo.callback(torch.cuda.set_rng_state, torch.cuda.get_rng_state(device), device)
        yield


@contextlib.contextmanager
def without_kept_casts() -> Iterator[None]:
    """Keeps autocast from holding the block's copies of weights until its own block ends."""
    before = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(before)


def _agrees(actual: torch.Tensor, expected: torch.Tensor) -> bool:
    if actual.shape != expected.shape or actual.dtype != expected.dtype:
        return False
    if not expected.is_floating_point():
        return torch.equal(actual, expected)
    tolerance = TOLERANCE[expected.dtype]
    typical = float(expected.double().abs().mean())
    return torch.allclose(actual.double(), expected.double(), rtol=tolerance, atol=tolerance * typical)


def sample(device: torch.device, seed: int, *shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    """Returns normal values for a trial or a probe, without using torch's random numbers."""
    return torch.from_numpy(np.random.default_rng(seed).standard_normal(shape)).to(dtype).to(device)
