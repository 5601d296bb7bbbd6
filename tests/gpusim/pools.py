"""The private memory of CUDA graphs.

A block that one tensor of a capture has freed goes to a later one, in any graph of the pool. The pool keeps all its
memory from other uses until its last graph has gone and `empty_cache` is called.
"""

import weakref
from typing import NamedTuple

import torch
from torch.utils._python_dispatch import _disable_current_modes

from tests.gpusim.ptx import Fault
from tests.gpusim.streams import Memory

POISON = 0xFF  # NaN in every float, and -1 in every signed integer
WORKSPACE = 32 << 20  # bytes, on an H100 or H200
empty = torch._C._VariableFunctions.empty  # `torch.empty` has a stand-in


def over(storage, dtype, offset, shape, strides):
    with _disable_current_modes():
        return empty(0, dtype=dtype).set_(storage, offset, shape, strides)


class Pool:
    def __init__(self, card):
        self.card, self.graphs, self.free = card, weakref.WeakSet(), []
        self.live = self.reserved = 0  # bytes. As elsewhere on this card, fragmentation is not counted
        self.capture = None
        self.has_workspace = False
        self.is_recording = False  # in torch 2.11, a capture that fails leaves it so
        self.memory = Memory(None)  # to the race checker, all of it is one allocation
        self.blocks = {}  # of the storages that are alive

    def allocate(self, like):
        """A tensor laid out as `like`, which is on the meta device."""
        size = like.untyped_storage().nbytes()
        fitting = [at for at, block in enumerate(self.free) if size <= len(block) <= 2 * size]
        block = self.free.pop(fitting[-1]) if fitting else empty(size, dtype=torch.uint8)
        storage = block.untyped_storage()[:]  # another storage on the same memory, which can die by itself
        self.blocks[storage._cdata] = block
        weakref.finalize(storage, self._release, storage._cdata, size).atexit = False
        self.live += size
        self._reserve(max(self.live, self.reserved))
        self.card.poison(block)
        if self.capture.steps:  # what is allocated before a graph's first op can be filled before its replay
            self.capture.note_poison(block)
        return over(storage, like.dtype, like.storage_offset(), like.shape, like.stride())

    def borrow(self, address, size):
        """A storage on the pool's memory that does not keep it allocated, or None if the address is not the pool's."""
        for block in list(self.blocks.values()):
            if 0 <= (start := address - block.data_ptr()) <= len(block) - size:
                part = over(block.untyped_storage()[start : start + size], torch.uint8, 0, (size,), (1,))
                storage = part.untyped_storage()[:]
                self.blocks[storage._cdata] = part
                weakref.finalize(storage, self.blocks.pop, storage._cdata).atexit = False
                return storage
        return None

    def take_workspace(self):
        """cuBLAS takes one at the first product on a stream. In a capture, it comes from the pool."""
        if not self.has_workspace:
            self.has_workspace = True
            self.live += WORKSPACE
            self._reserve(max(self.live, self.reserved))

    def _release(self, key, size):
        self.free.append(block := self.blocks.pop(key))
        self.live -= size
        if self.capture:
            self.capture.note_poison(block)

    def _reserve(self, size):
        self.card.allocate(size - self.reserved)
        self.reserved = size

    def empty_cache(self):
        if not self.graphs:
            for block in self.free:  # a borrowed storage may still point at it
                self.card.poison(block)
            self.free.clear()
            self.live -= WORKSPACE * self.has_workspace
            self.has_workspace = False
            self._reserve(self.live)


class Address(NamedTuple):
    """Where a captured op finds a tensor. It does not keep a card's memory alive, as a graph does not."""

    storage: object  # a function that returns it, or None once it has been freed
    pointer: int
    layout: tuple
    is_conj: bool

    @classmethod
    def of(cls, tensor, card):
        storage = tensor.untyped_storage()
        if pool := card.pool_of(storage):
            storage = pool.blocks[storage._cdata].untyped_storage()
        elif tensor.ndim == 0 and not card.tensors.on_card(tensor):  # a host scalar is a kernel's argument
            storage = storage.clone()
        is_kept = pool or not card.tensors.on_card(tensor)
        layout = tensor.dtype, tensor.storage_offset(), tensor.shape, tensor.stride()
        return cls((lambda: storage) if is_kept else weakref.ref(storage), storage.data_ptr(), layout, tensor.is_conj())

    def tensor(self):
        storage = self.storage()
        if storage is None or storage.data_ptr() != self.pointer:
            raise Fault("a replayed graph uses memory that has been freed since its capture")
        tensor = over(storage, *self.layout)
        return tensor.conj() if self.is_conj else tensor
