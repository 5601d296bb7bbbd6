"""A card that counts instead of computing, so that production sizes take seconds."""

import contextlib
import ctypes
import itertools
import math
from dataclasses import dataclass
from unittest import mock

import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_map_only

from fastfeed.backends import fast_paths
from fastfeed.models.graphs import check
from fastfeed.models.packing import verdict
from tests.gpusim import flash, ptx
from tests.gpusim.cuda import Card, table_of
from tests.gpusim.driver import TensorMap
from tests.gpusim.tensors import blank, is_view, on_meta, tensors_in, written_by

SMALL = 1 << 16  # values; ops on no more floats than this are computed, since code may branch on their results
TILE = 128
H100_BYTES_A_SECOND = 3.35e12  # NVIDIA's figures for the SXM card, the second for dense bf16
H100_FLOPS = 989e12
OVERWRITE = ("copy_", "_foreach_copy_", "zero_", "fill_", "normal_", "uniform_")
GATHERS = ("embedding", "index", "index_select", "gather", "nll_loss_forward")  # read about what they write
ONLY_WRITE = ("zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full", "nll_loss_backward")


@dataclass
class Counts:
    launches: int = 0  # that the host makes. A graph's replay is one
    replayed: int = 0  # the kernels inside those replays
    bytes: int = 0  # each launch reads each operand once and writes each result once; caches are not modelled
    bytes_outside_matmuls: int = 0  # of the launches with no FLOPs
    flops: int = 0  # of matrix products and attention
    peak: int = 0  # beyond what was held before
    waits: int = 0
    masked_tiles: int = 0  # of attention scores in forward, 128 x 128 for one head. With a mask, none is skipped
    unmasked_tiles: int = 0
    largest_square: int = 0  # the largest n for which a launch wrote a tensor that ends in n x n
    h100_seconds: float = 0.0  # a prediction: each launch at whichever of the card's two ceilings it meets first

    def launch(self, moved, flops=0):
        self.launches += 1
        self.bytes += moved
        self.bytes_outside_matmuls += 0 if flops else moved
        self.flops += flops
        self.h100_seconds += max(moved / H100_BYTES_A_SECOND, flops / H100_FLOPS)

    @property
    def tiles(self):
        return self.masked_tiles + self.unmasked_tiles


def size_of(tensor):
    return tensor.itemsize * math.prod(size for size, step in zip(tensor.shape, tensor.stride(), strict=True) if step)


def _uncomputed(result):
    """Indices, such as a router's choices, have to be in range."""
    tensor = blank(result, "cpu")
    return tensor.zero_() if tensor.dtype == torch.int64 else tensor


def _bytes(moved):
    return sum(loaded + stored for _, loaded, stored in moved)


def _flops(name, inputs):
    if name.rstrip("_") in ("mm", "addmm", "bmm", "_scaled_mm", "_grouped_mm"):
        left, right = inputs[name.startswith("add") :][:2]
        return 2 * left.numel() * right.shape[-1]
    return 0


def attention_flops(name, pairs, width):
    return (10 if "backward" in name else 4) * pairs * width  # five products, or two


def _attention_work(func, args, kwargs):
    """(tiles, pairs of a query and a key, whether there is a mask). Half of a causal square is skipped."""
    given = dict(zip((argument.name for argument in func._schema.arguments), args, strict=False)) | kwargs
    query = given["query"]
    if func in flash.OPS:
        heads = query.shape[1]
        shapes = [
            (end - start,) * 2 for start, end in itertools.pairwise(torch._C.TensorBase.tolist(given["cum_seq_q"]))
        ]
    else:
        heads = query.shape[0] * query.shape[1]
        shapes = [(query.shape[2], given["key"].shape[2])]
    causal = given.get("is_causal", False)
    sides = [(-(-queries // TILE), -(-keys // TILE)) for queries, keys in shapes]
    tiles = sum(rows * (rows + 1) // 2 if causal else rows * columns for rows, columns in sides)
    pairs = sum(queries * keys for queries, keys in shapes) // (2 if causal else 1)
    return heads * tiles, heads * pairs, given.get("attn_mask") is not None


def attention(query, key, value, attn_mask=None, dropout_p=0.0, **options):
    """On a card, dropout is inside the one attention kernel. On a CPU it would turn that into a chain of ops."""
    return torch._C._nn.scaled_dot_product_attention(query, key, value, attn_mask, **options)


def dropout(x, p=0.5, training=True, inplace=False):
    return torch.native_dropout(x, p, True)[0] if training and p else x


def _uses_sdpa(model):
    return model.config._attn_implementation == "sdpa"


class Ledger(Card):
    counts = Counts()

    def stand_ins(self):
        return [
            *super().stand_ins(),
            (F, "scaled_dot_product_attention", attention),
            (F, "dropout", dropout),
            (fast_paths.FastPath, "check", lambda path, device: None),  # nothing is computed, and no first use counted
            (fast_paths, "is_capturing", lambda device: False),  # which would make it distrust the unchecked
            (check, "agree", lambda *_: True),
            (verdict, "judge", lambda model, *_: verdict.Verdict(None, _uses_sdpa(model))),
        ]

    @contextlib.contextmanager
    def counting(self):
        self.peak, held, waits = self.allocated, self.allocated, len(self.waits)
        with mock.patch.object(self, "counts", Counts()) as counts:
            yield counts
            counts.peak, counts.waits = self.peak - held, len(self.waits) - waits

    def compute(self, work, func, args, kwargs, place):
        large = any(t.is_floating_point() and t.numel() > SMALL for t in tensors_in(args, kwargs))
        if not large or is_view(func):
            return work()
        if func is torch.ops.aten.index.Tensor and any(t.dtype == torch.bool for t in tensors_in(args[1])):
            return work()  # the mask's values decide the result's shape
        if written := written_by(func, args, kwargs):
            return written[0] if func._schema.returns else None
        return tree_map_only(torch.Tensor, _uncomputed, on_meta(func, args, kwargs))

    def poison(self, block):
        if len(block) <= SMALL:
            super().poison(block)

    def store(self, result, values):
        if not result.is_floating_point() or result.numel() <= SMALL:
            super().store(result, values)

    @contextlib.contextmanager
    def replaying(self):
        before = self.counts.launches
        with super().replaying():
            yield
        self.counts.replayed += self.counts.launches - before
        self.counts.launches = before + 1

    def ran(self, func, args, kwargs, place, reads, writes):
        name = func.overloadpacket.__name__
        if not isinstance(place, int) or not any(tensor.numel() for tensor in writes):
            return
        reads = tensors_in(args[name in OVERWRITE :], {key: value for key, value in kwargs.items() if key != "out"})
        written = sum(map(size_of, writes))
        sides = [tensor.shape[-1] for tensor in writes if tensor.ndim > 1 and tensor.shape[-2] == tensor.shape[-1]]
        self.counts.largest_square = max([self.counts.largest_square, *sides])
        if name == "_fused_adamw_":  # it writes the gradients only to unscale them
            written -= sum(map(size_of, args[1]))
        read = written if name in GATHERS else 0 if name in ONLY_WRITE else sum(map(size_of, reads))
        flops = _flops(name, reads)
        if "flash_attention" in name:
            tiles, pairs, is_masked = _attention_work(func, args, kwargs)
            is_backward = "backward" in name
            flops += attention_flops(name, pairs, reads[0].shape[-1])
            self.counts.masked_tiles += tiles * (is_masked and not is_backward)
            self.counts.unmasked_tiles += tiles * (not is_masked and not is_backward)
        self.counts.launch(read + written, flops)

    def run_kernel(self, launch):
        """Along the grid's first axis, the first program's PTX stands for all but the last, which may have less to do.

        The feed's kernels run whole: later work depends on their ids.
        """
        if any(isinstance(kind, TensorMap) for kind, _ in launch.arguments):
            return self._count_product(launch)
        if launch.follows_addresses and launch.grid[0] > 1:
            return self._count_chunks(launch)
        on_floats = any(tensor.is_floating_point() for tensor in tensors_in([value for _, value in launch.arguments]))
        length = launch.grid[0]

        def moved(programs=None):
            return _bytes(ptx.execute(launch, programs=programs, reachable=self.reachable(launch)))

        def along(first):
            last = first + length - 1
            return (length - 1) * moved(range(first, first + 1)) + moved(range(last, last + 1))

        is_sampled = on_floats and math.prod(launch.grid) > 1
        self.counts.launch(sum(map(along, range(0, math.prod(launch.grid), length))) if is_sampled else moved())

    def _count_product(self, launch):
        """As one of torch's, which moves each tensor once, unless it returns before it has read a tile."""
        tensors = tensors_in([value for _, value in launch.arguments])
        runs = ptx.reaches_a_tensor_copy(launch)
        self.counts.launch(runs * sum(map(size_of, tensors)), runs * 2 * tensors[0].numel() * len(tensors[1]))

    def _count_chunks(self, launch):
        """For each kind of tensor in the table, its first program stands for all but its last."""
        table = table_of(launch)
        arguments = tensors_in([value for _, value in launch.arguments])
        ends = [*table["first_chunk"][1:].tolist(), launch.grid[0]]
        kinds, total = {}, sum(map(size_of, arguments))
        for at, (row, end) in enumerate(zip(table, ends, strict=True)):
            if (kind := (row["size"], row["rest"] != 0, row["has_bf16_gradient"])) not in kinds:
                reachable = self.reachable(launch, slice(at, at + 1))
                first, last = (
                    _bytes(ptx.execute(launch, programs=range(each, each + 1), reachable=reachable)[len(arguments) :])
                    for each in (int(row["first_chunk"]), end - 1)
                )
                kinds[kind] = (end - 1 - int(row["first_chunk"])) * first + last
            total += kinds[kind]
        ctypes.memset(arguments[-1].data_ptr(), 0, arguments[-1].nbytes)  # the norms of garbage would skip the step
        self.counts.launch(total)
