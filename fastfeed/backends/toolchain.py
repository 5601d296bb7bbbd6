"""Tell whether Triton can build kernels for a device, and what to do where it cannot."""

import functools
import importlib
import importlib.metadata
import os
import platform
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path
from typing import NamedTuple

import torch

OLDEST_GPU = (7, 5)  # Turing: the oldest target that the kernels are compiled for in the tests
BUNDLED_COMPILER = "runtime/tcc/tcc.exe"  # inside the package that triton-windows installs


class Obstacle(NamedTuple):
    cause: str
    cure: str


@functools.cache  # each launch asks, and reading a GPU's capability takes microseconds
def suits(device: torch.device) -> bool:
    """Whether the kernels are meant for this device. They may still fail to build."""
    return device.type == "cuda" and is_installed() and not _is_too_old(device)


def obstacle(device: torch.device) -> Obstacle | None:
    """Returns why Triton cannot run on `device`, or None. CPU and meta tensors pass, for its interpreter."""
    if device.type not in ("cuda", "cpu", "meta"):
        return Obstacle(f"Triton has no backend for {device.type}", "use an NVIDIA or AMD GPU")
    if device.type == "cuda" and _is_too_old(device):
        major, minor = torch.cuda.get_device_capability(device)
        cause = f"this GPU has compute capability {major}.{minor}, and the kernels need 7.5"
        return Obstacle(cause, "use a GPU from the T4 or RTX 20 series on; no setting helps this one")
    if not is_installed():
        return Obstacle("Triton is not installed", matching_triton())
    if device.type == "cuda" and not has_c_compiler():
        return Obstacle("Triton builds its launcher with a C compiler, and none is on the PATH", _install_compiler())
    return None


def _is_too_old(device: torch.device) -> bool:
    return not torch.version.hip and torch.cuda.get_device_capability(device) < OLDEST_GPU


@functools.cache
def is_installed() -> bool:
    try:
        importlib.import_module("triton")
    except ImportError:
        return False
    return True


def has_c_compiler() -> bool:
    if "CC" in os.environ:
        return True
    packages = [Path(sysconfig.get_paths()["platlib"], "triton"), *map(Path, sys.modules["triton"].__path__)]
    is_bundled = any((package / BUNDLED_COMPILER).exists() for package in packages)
    return is_bundled or any(shutil.which(name) for name in ("gcc", "clang", "cl"))


def describe(error: Exception) -> str:
    """Returns the error in one line. It keeps the last line of a long message, where Triton says what is wrong."""
    if isinstance(error, subprocess.CalledProcessError):
        program = error.cmd if isinstance(error.cmd, str) else error.cmd[0]
        return f"{program} exited with status {error.returncode}"
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    ends = lines if len(lines) < 2 else [lines[0], lines[-1]]
    return f"{type(error).__name__}: {' ... '.join(line[:160] for line in ends)}"


def cure_for(error: Exception) -> str:
    """Returns what to do about an error from building or launching a kernel."""
    message = str(error)
    compiler_failed = isinstance(error, subprocess.CalledProcessError)
    if "Python.h" in message or (compiler_failed and not _has_python_headers()):
        return f"install Python's headers, since Triton needs Python.h: {_header_packages()}"
    if "libcuda" in message:
        return "let the linker find the driver: set TRITON_LIBCUDA_PATH to the folder that holds libcuda.so.1"
    compiler = os.environ.get("CC")
    if compiler is not None and (compiler_failed or not shutil.which(compiler)):
        return f"unset CC, which is {compiler!r}, or set it to a C compiler that works"
    if compiler_failed or "C compiler" in message:
        return _install_compiler()
    if isinstance(error, OSError):
        return "set TRITON_CACHE_DIR and TMPDIR to folders that have room, and can be written and run from"
    return matching_triton()


def matching_triton() -> str:
    """Returns advice to install the release of Triton that this torch names among its requirements."""
    if platform.system() == "Windows":
        return (
            "install the release of triton-windows that its README lists for your torch (`pip install triton-windows`)"
        )
    required = [line.partition(";")[0].strip() for line in importlib.metadata.requires("torch") or []]
    triton = next((line for line in required if line.startswith("triton")), "triton")
    return f"install the Triton that this torch was made for (`pip install --force-reinstall '{triton}'`)"


def _has_python_headers() -> bool:
    scheme = sysconfig.get_default_scheme().replace("posix_local", "posix_prefix")  # as Triton does on Debian
    return Path(sysconfig.get_paths(scheme)["include"], "Python.h").exists()


def _header_packages() -> str:
    if platform.system() == "Windows":
        return "copy the folders `include` and `libs` of a full install of this Python beside python.exe"
    version = sysconfig.get_python_version()
    return f"`apt install python{version}-dev`, or `dnf install python{version}-devel`"


def _install_compiler() -> str:
    if platform.system() == "Windows":
        return "run `pip install --upgrade triton-windows`, which brings its own compiler"
    return f"install gcc and Python's headers (`apt install gcc python{sysconfig.get_python_version()}-dev`)"
