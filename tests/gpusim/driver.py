"""A Triton driver with no card behind it: launches compile for a chosen target and are handed to a callback."""

import contextlib
import re
import subprocess
import tempfile
from dataclasses import dataclass
from types import SimpleNamespace

import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.driver import driver

SHARED_MEMORY = {75: 65536, 80: 166912, 86: 101376, 89: 101376, 90: 232448, 100: 232448, 120: 101376, "gfx942": 65536}
TARGETS = list(SHARED_MEMORY)


@dataclass(frozen=True)
class TensorMap:
    """In place of Triton's type, for a tensor that is passed as a descriptor."""

    box: tuple
    swizzle: int


def _with_descriptors_expanded(arguments, metadata):
    """As Triton's launcher passes them: a map, the shape and the strides."""
    maps = iter(getattr(metadata, "tensordesc_meta", None) or ())
    for kind, value in arguments:
        if not str(kind).startswith("tensordesc"):
            yield kind, value
            continue
        meta = next(maps)
        yield TensorMap(tuple(meta["block_size"]), meta["swizzle"]), value.base
        yield from [*(("i32", size) for size in value.shape), *(("i64", stride) for stride in value.strides)]


@dataclass(frozen=True)
class Launch:
    kernel: object  # a triton CompiledKernel
    grid: tuple
    arguments: list  # (Triton's type, value) for each one that reaches the kernel

    @property
    def threads(self):
        return self.kernel.metadata.num_warps * 32

    @property
    def follows_addresses(self):
        """Whether it finds tensors through a table, which is then its first argument."""
        return "tt.int_to_ptr" in self.kernel.asm["ttir"]


class Driver:
    def __init__(self, target, on_launch):
        self.target, self.on_launch, self.launches = target, on_launch, []
        self.utils = SimpleNamespace(
            get_device_properties=lambda device: {"max_shared_mem": SHARED_MEMORY[device]},
            load_binary=lambda name, binary, shared, device: (None, binary, 0, 0, 1024),
            unload_module=lambda module: None,
        )

    def get_current_target(self):
        return GPUTarget("hip", self.target, 64) if isinstance(self.target, str) else GPUTarget("cuda", self.target, 32)

    def get_current_device(self):
        return self.target  # Triton keeps one cache of kernels for each device

    def get_current_stream(self, device):
        return 0

    def launcher_cls(self, source, metadata):
        def launch(x, y, z, stream, function, packed, launch_metadata, enter, leave, *values):
            cache = source.fn.device_caches[self.target][0]
            kernel = next(kernel for kernel in cache.values() if kernel.metadata is metadata)
            if x >= 2**31 or max(y, z) > 65535:
                raise RuntimeError(f"invalid launch grid {(x, y, z)}")
            arguments = [pair for pair in zip(source.signature.values(), values, strict=True) if pair[0] != "constexpr"]
            active = driver.active  # a kernel keeps its launcher after the driver that made it has gone
            active.launches.append(Launch(kernel, (x, y, z), []))  # without arguments, so that their memory is freed
            active.on_launch(Launch(kernel, (x, y, z), list(_with_descriptors_expanded(arguments, metadata))))

        return launch


@contextlib.contextmanager
def compiling_for(target, on_launch=lambda launch: None):
    """Yields the list of launches made in the block."""
    before, stand_in = driver._active, Driver(target, on_launch)
    driver.set_active(stand_in)
    try:
        yield stand_in.launches
    finally:
        driver._active = before  # reset_active() would look for a card


def _disassemble(kernel, tool, flag):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        return subprocess.run([tool.path, flag, file.name], capture_output=True, text=True, check=True).stdout


def spilled_bytes(kernel):
    if "amdgcn" in kernel.asm:
        return int(re.search(r"\.private_segment_fixed_size:\s*(\d+)", kernel.asm["amdgcn"])[1])
    usage = _disassemble(kernel, triton.knobs.nvidia.cuobjdump, "-res-usage")
    return int(re.search(r"STACK:(\d+)", usage)[1]) + int(re.search(r"LOCAL:(\d+)", usage)[1])


def access_widths(kernel, kind, in_loops=False):
    """The bits that each global load ("ld") or store ("st") in the PTX moves."""
    text = kernel.asm["ptx"]
    if in_loops:  # from a label to the last branch back to it
        loops = re.finditer(r"^(\$L\w+):.*bra(?:\.uni)?\s+\1;", text, re.MULTILINE | re.DOTALL)
        text = "".join(loop[0] for loop in loops)
    accesses = re.findall(rf"\b{kind}\.global(?:\.nc)?(?:\.v(\d))?\.[bsuf](\d+)", text)
    return [int(lanes or 1) * int(bits) for lanes, bits in accesses]
