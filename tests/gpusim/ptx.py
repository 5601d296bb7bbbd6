"""Run a launch's sm_90 PTX on CPU tensors, checking the bounds and alignment of every access."""

import ctypes
import functools
import hashlib
import math
import os
import struct
import subprocess
from pathlib import Path

import torch
import triton

from tests.gpusim.driver import TensorMap
from tests.gpusim.translate import translate

FAULTS = {-1: "illegal address", -2: "misaligned address", -3: "endless loop"}
SIMULATOR = {name: Path(__file__).with_name(name).read_text() for name in ("runtime.c", "hopper.c", "translate.py")}
FLAGS = ["-O0", "-w", "-fwrapv", "-ffp-contract=off", "-shared", "-fPIC"]


class Fault(RuntimeError):
    pass


@functools.cache
def _build(ptx, shared_bytes):
    """The library is kept beside Triton's own cache, so that other processes and later runs find it."""
    key = hashlib.sha256(repr((ptx, shared_bytes, SIMULATOR, FLAGS)).encode()).hexdigest()
    library = Path(triton.knobs.cache.dir, "gpusim", f"{key}.so")
    if not library.exists():
        step, registers = translate(ptx)
        source = f"#define REGISTERS {registers}\n#define SHARED_BYTES {shared_bytes}\n"
        source += SIMULATOR["runtime.c"] + SIMULATOR["hopper.c"] * ("cp.async.bulk.tensor" in ptx) + step
        library.parent.mkdir(parents=True, exist_ok=True)
        partial = library.with_suffix(f".{os.getpid()}")
        subprocess.run(["gcc", *FLAGS, "-xc", "-", "-lm", "-o", partial], input=source, text=True, check=True)
        partial.replace(library)
    return ctypes.CDLL(library)


def _tensor_map(kind, tensor, is_null):
    base = 0 if is_null else tensor.data_ptr()
    return (ctypes.c_uint64 * 7)(base, *tensor.shape, tensor.stride(0) * tensor.itemsize, *kind.box, kind.swizzle)


def _parameter(kind, value):
    if isinstance(kind, TensorMap):
        return ctypes.addressof(value)
    if isinstance(value, torch.Tensor):
        return value.data_ptr()
    if kind == "fp32":
        return struct.unpack("I", struct.pack("f", value))[0]
    if type(value) not in (int, bool):
        raise TypeError(f"Triton's launcher takes no {type(value).__name__} for an {kind}")
    return value % 2**64


def _span(tensor):
    """The first address, the end, and room for the bytes loaded and stored."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    low = max(tensor.data_ptr(), 16)
    return [low, low + (tensor.itemsize * (last + 1) if tensor.numel() else 0), 0, 0]


def reaches_a_tensor_copy(launch):
    """Whether its first program gets that far. It is stopped there, by descriptors that point nowhere."""
    try:
        execute(launch, programs=range(1), has_null_maps=True)
    except Fault:
        return True
    return False


def execute(launch, reverse=False, programs=None, reachable=(), has_null_maps=False):
    """Returns (tensor, bytes loaded, bytes stored) for each tensor. `reverse` turns programs and warps around.

    `programs` is a range of them to run, counted along the grid's first axis first. `reachable` are the tensors
    that it may find through a table of addresses.
    """
    tensors = [value for _, value in launch.arguments if isinstance(value, torch.Tensor)] + list(reachable)
    arguments = [
        (kind, _tensor_map(kind, value, has_null_maps) if isinstance(kind, TensorMap) else value)
        for kind, value in launch.arguments
    ]
    values = [_parameter(*argument) for argument in arguments] + [0, 0]  # and Triton's two scratch pointers
    spans = (ctypes.c_uint64 * (4 * len(tensors)))(*(number for tensor in tensors for number in _span(tensor)))
    programs = programs or range(math.prod(launch.grid))
    status = _build(launch.kernel.asm["ptx"], launch.kernel.metadata.shared).run(
        (ctypes.c_uint64 * len(values))(*values),
        spans,
        len(tensors),
        (ctypes.c_int * 3)(*launch.grid),
        launch.threads // 32,
        int(reverse),
        ctypes.c_int64(programs.start),
        ctypes.c_int64(programs.stop),
    )
    if status:
        raise Fault(f"{FAULTS[status]} in {launch.kernel.name}")
    return [(tensor, spans[4 * i + 2], spans[4 * i + 3]) for i, tensor in enumerate(tensors)]
