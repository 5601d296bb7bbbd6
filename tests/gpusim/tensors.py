"""CPU tensors that answer as CUDA tensors.

A table says which card each storage is "on". A dispatch mode carries that from inputs to outputs, refuses to mix
devices, and reports every access, copy and host wait. torch's C++ side sees only CPU tensors, so autograd just works.
"""

import contextlib
import functools
import operator
import weakref
from bisect import bisect_left
from traceback import walk_stack

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

from tests.gpusim import flash, generators
from tests.gpusim.pools import over
from tests.gpusim.streams import Memory

aten = torch.ops.aten
CPU, PINNED, UNKNOWN = "cpu", "pinned", "unknown"  # UNKNOWN: made inside torch, for a device that it could not see
NEEDS_A_VALUE = {"_local_scalar_dense", "nonzero", "masked_select", "equal", "_unique2", "unique_dim", "bincount"}
FACTORIES = ("empty", "zeros", "ones", "full", "arange", "rand", "randn", "randint", "randperm", "empty_strided")
FACTORIES += tuple(f"{name}_like" for name in ("empty", "zeros", "ones", "full", "randn"))
METHODS = ("new_empty", "new_zeros", "new_ones", "new_full")
COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
real_device = torch._C.TensorBase.device.__get__


def tensors_in(*values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]


def written_by(func, args, kwargs):
    given = dict(zip((argument.name for argument in func._schema.arguments), args, strict=False)) | kwargs
    return tensors_in([given.get(a.name) for a in func._schema.arguments if a.alias_info and a.alias_info.is_write])


def blank(tensor, device):
    """Of the same layout, and untouched, so that it takes no memory."""
    return torch._C._VariableFunctions.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)


def on_meta(func, args, kwargs):
    args, kwargs = tree_map_only(torch.Tensor, lambda tensor: blank(tensor, "meta"), (args, kwargs))
    return func(*args, **kwargs | {"device": "meta"} if "device" in kwargs else kwargs)


def is_view(func):
    """Including the views that autograd is not told of."""
    return func.is_view or func in (aten._unsafe_view.default, aten.unsafe_split_with_sizes.default)


def touches_no_values(func):
    returns_tensors = any("Tensor" in str(each.type) for each in func._schema.returns)
    return is_view(func) or torch.Tag.inplace_view in func.tags or not (returns_tensors or func._schema.is_mutable)


@functools.cache
def _is_made_of_other_ops(func):
    """On CUDA. Some ops, such as SiLU's backward, have a formula in other ops and also a kernel, which wins."""
    has = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, func.name())
    return has(COMPOSITE) and not (has(torch._C.DispatchKey.CUDA) or has(torch._C.DispatchKey.CPU))


def _reads_its_offsets(card, left, right):
    """`_grouped_mm` is one kernel only in bf16 on sm_90 and sm_100. Elsewhere it loops over the groups, on the host."""
    return not (left.dtype == right.dtype == torch.bfloat16 and card.capability[0] in (9, 10))


def wide_product(card, func, args, out_dtype, out):
    """`mm` and `addmm` with `out_dtype`. The refusals, and their words, are those of torch 2.11's CUDA build."""
    *addend, left, right = args
    if left.dtype != right.dtype:
        raise RuntimeError("input dtypes must be the same")
    if out_dtype != left.dtype and not (out_dtype == torch.float32 and left.dtype in (torch.float16, torch.bfloat16)):
        raise RuntimeError("out_dtype must be the same as input dtype or fp32 for fp16/bf16 inputs")
    if out is not None and out.dtype != out_dtype:
        raise RuntimeError("out_dtype must be the same as the dtype of the provided out tensor")
    if addend and addend[0].dtype not in (out_dtype, left.dtype):
        raise RuntimeError("self dtype must match either out_dtype or mat1 dtype")
    if left.dtype == torch.bfloat16 and out_dtype == torch.float32 and card.capability < (8, 0):
        raise RuntimeError(
            "gemm input type at::BFloat16 and output type float is only supported for CUDA devices "
            "with compute capability 8.0 or higher"
        )
    with torch.autocast("cpu", enabled=False):
        result = func.overloadpacket(*(tensor.to(out_dtype) for tensor in args))
    return result if out is None else out.copy_(result)


def scaled_product(card, left, right, row_scales, column_scales, bias=None, _=None, out_dtype=None, is_fast=False):
    """`_scaled_mm` with a scale for each row and column, and the demands of CUDA's."""
    assert card.capability >= (8, 9) and left.dtype == right.dtype == torch.float8_e4m3fn
    assert left.is_contiguous() and right.T.is_contiguous() and right.shape[0] % 16 == right.shape[1] % 16 == 0
    assert (row_scales.shape, column_scales.shape) == ((len(left), 1), (1, right.shape[1]))
    assert out_dtype == torch.bfloat16 and (bias is None or bias.dtype == out_dtype)
    with torch.autocast("cpu", enabled=False):
        result = left.float() @ right.float() * row_scales * column_scales
    return (result if bias is None else result + bias).to(out_dtype)


def _is_short(value):
    return isinstance(value, torch.Tensor) and value.dtype in (torch.float16, torch.bfloat16)


def _rounds_before_adding(addend, left, right):
    """Whether cuBLAS is known to round a 16-bit product before `addmm` adds a matrix to it, as it did on an H200."""
    return addend.ndim == 2 and addend.itemsize == 2 and left.shape[1] % 64 == right.shape[1] % 64 == 0


def short_sum(addend, left, right, beta=1, alpha=1, out=None):
    with torch.autocast("cpu", enabled=False):
        result = torch.addmm(addend, left, right, beta=0, alpha=alpha)
        result = result.add_(addend, alpha=beta) if beta else result
    return result if out is None else out.copy_(result)


class Tensors(TorchDispatchMode):
    def __init__(self, card):
        super().__init__()
        self.card, self._places, self._memory, self._making = card, {}, {}, None
        self._storages = weakref.WeakValueDictionary()
        self.leaves = WeakIdKeyDictionary()  # that take a gradient, with the stream that last used each

    def place_of(self, tensor):
        """A card's index, CPU, PINNED or UNKNOWN."""
        return self._places.get(tensor.untyped_storage()._cdata, CPU) if torch._C._has_storage(tensor) else CPU

    def on_card(self, tensor):
        return isinstance(self.place_of(tensor), int)

    def memory_of(self, tensors):
        keys = (tensor.untyped_storage()._cdata for tensor in tensors)
        return [self._memory[key] for key in keys if key in self._memory]

    def holding(self, addresses, place):
        """The bytes of each allocation there that holds one of these addresses."""
        addresses = sorted(addresses)
        storages = [storage for key, storage in self._storages.items() if self._places.get(key) == place]
        spans = ((each, each.data_ptr(), each.data_ptr() + each.nbytes()) for each in storages)
        found = [each for each, low, high in spans if bisect_left(addresses, low) < bisect_left(addresses, high)]
        return [over(storage, torch.uint8, 0, (storage.nbytes(),), (1,)) for storage in found]

    def place(self, tensor, place):
        storage = tensor.untyped_storage()
        pool = self.card.pool_of(storage)
        if storage._cdata not in self._places:
            weakref.finalize(storage, self._free, storage._cdata, None if pool else storage.nbytes()).atexit = False
        self._places[storage._cdata] = place
        self._storages[storage._cdata] = storage
        if pool:
            self._memory[storage._cdata] = pool.memory
        elif place == PINNED:
            self._memory[storage._cdata] = Memory(self.card.checker.host)
        elif isinstance(place, int):
            self._memory[storage._cdata] = Memory(self.card.current_stream(place))
            self.card.allocate(storage.nbytes())

    def _free(self, key, size):
        """torch guards freed pinned memory by itself. A pool's, which has no `size` here, stays the pool's."""
        if isinstance(self._places.pop(key), int) and size is not None:
            self.card.checker.free(self._memory[key])
            self.card.allocate(-size)
        self._memory.pop(key, None)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, func.overloadpacket.__name__
        if func.namespace in ("fastfeed", "torch_nn"):  # step into ops that are written in Python
            with self:
                return func.redispatch(torch._C.DispatchKeySet(torch._C.DispatchKey.CPU), *args, **kwargs)
        if func.namespace == "aten" and _is_made_of_other_ops(func):
            with self:  # inside such an op, `item` and `to` arrive whole instead of as their parts
                return func._op_dk(COMPOSITE, *args, **kwargs)
        if func is aten.index.Tensor and self.on_card(args[0]):  # CUDA uploads indices that are on the host
            with self:
                args = args[0], [self._uploaded(index, args[0]) for index in args[1]]
        inputs = tensors_in(args, kwargs)
        place = self._copy(*args, **kwargs) if func is aten.copy_.default else self._common_place(func, inputs)
        on_card = isinstance(place, int)
        masks = name.startswith("index") and any(t.dtype == torch.bool for t in tensors_in(args[1:2]))
        if on_card and (name in NEEDS_A_VALUE or masks or func is aten.repeat_interleave.Tensor):
            self.card.wait(name, place)
        if on_card and name == "_grouped_mm" and _reads_its_offsets(self.card, *args[:2]):
            self.card.wait(name, place)

        for tensor in inputs if on_card else ():
            if tensor.requires_grad and tensor.is_leaf:
                self.leaves[tensor] = self.card.current_stream(place)

        work = self.work_of(func, args, kwargs, place)
        place = place if self._making is None else self._making
        capture = self.card.capture_on(place) if self.card.capture and not touches_no_values(func) else None
        if capture:
            result = capture.note_op(func, args, kwargs, place)
        else:
            with self._drawing(func, args, kwargs, place):
                result = self.card.compute(work, func, args, kwargs, place)
        known = {tensor.untyped_storage()._cdata for tensor in inputs}
        fresh = [tensor for tensor in tensors_in(result) if tensor.untyped_storage()._cdata not in known]
        for tensor in fresh if place != CPU else ():
            self.place(tensor, place)
        writes = written_by(func, args, kwargs) + fresh
        if writes and "empty" not in name and name != "set_" and not capture:  # `set_` only points at other memory
            self.card.ran(func, args, kwargs, place, inputs, writes)
        return result

    def _uploaded(self, index, tensor):
        return index.to(tensor.device) if index is not None and index.ndim and self.place_of(index) == CPU else index

    def work_of(self, func, args, kwargs, place):
        name, on_card = func.overloadpacket.__name__, isinstance(place, int)

        def work():
            if on_card and name in ("mm", "addmm") and "dtype" in func._overloadname:
                return wide_product(self.card, func, args[:-1], args[-1], kwargs.get("out"))
            if on_card and name in ("addmm", "addmm_") and _rounds_before_adding(*args):
                return short_sum(*args, **kwargs | {"out": args[0]} if name == "addmm_" else kwargs)
            if on_card and name == "_scaled_mm":
                return scaled_product(self.card, *args, **kwargs)
            if on_card and name == "histc":  # only CUDA's takes integers
                return func(args[0].float(), *args[1:], **kwargs).to(args[0].dtype)
            if on_card and name == "native_layer_norm_backward":  # only CUDA's takes 16 bits with fp32 statistics
                wide = [each.float() if _is_short(each) else each for each in args]
                results = zip(func(*wide, **kwargs), (args[1], args[5], args[6]), strict=True)
                return tuple(None if each is None else each.to(like.dtype) for each, like in results)
            if on_card and func in flash.OPS:
                return flash.run(self.card, func, args, kwargs)
            return func(*args, **kwargs)

        return work

    def _drawing(self, func, args, kwargs, place):
        if not isinstance(place, int) or not generators.draws(func, args, kwargs):
            return contextlib.nullcontext()
        generator = self.card.generators[place]
        return generators.drawing_at(generator.seed, generator.advance())

    def _common_place(self, func, inputs):
        places = {self.place_of(t) for t in inputs if t.ndim or self.place_of(t) != CPU}  # host scalars mix freely
        cards = [place for place in places if isinstance(place, int)]
        if not cards:
            return UNKNOWN if places == {UNKNOWN} or not inputs else CPU
        if len(places - {UNKNOWN}) > 1:
            raise RuntimeError(f"Expected all tensors to be on the same device, but {func} found {places}")
        for tensor in inputs:
            if self.place_of(tensor) == UNKNOWN:
                self.place(tensor, cards[0])
        return cards[0]

    def _copy(self, to, source, non_blocking=False):
        if self.on_card(to) == self.on_card(source) or UNKNOWN in (self.place_of(to), self.place_of(source)):
            return self._common_place(aten.copy_, [to, source])
        device, host = (to, source) if self.on_card(to) else (source, to)
        if source.numel() == 0:
            return self.place_of(device)
        self.card.transfers.append(("upload" if device is to else "download", source.nbytes))
        if not (non_blocking and self.place_of(host) == PINNED):
            self.card.wait("a copy from or to pageable memory", self.place_of(device))
        return self.place_of(device)

    @contextlib.contextmanager
    def _making_on(self, place):
        before, self._making = self._making, place
        try:
            yield
        finally:
            self._making = before

    def _parse(self, device):
        device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
        return self.card.index(device) if device.type == "cuda" else CPU if device.type == "cpu" else None

    def _factory(self, real, inherits):
        def make(*args, device=None, pin_memory=False, **kwargs):
            if device is None and not pin_memory and inherits:
                return real(*args, **kwargs)
            place = PINNED if pin_memory else self._parse(device if device is not None else torch.get_default_device())
            with self._making_on(place):
                return real(*args, device=device if place is None else "cpu", **kwargs)

        return make

    def _from_data(self, real):
        return lambda data, *args, device=None, **kwargs: real(data, *args, **kwargs).to(device=device)

    def _device(self, tensor):
        return torch.device("cuda", self.place_of(tensor)) if self.on_card(tensor) else real_device(tensor)

    def _to(self, tensor, *args, copy=False, **kwargs):
        args = [arg.device if isinstance(arg, torch.Tensor) else arg for arg in args] + [
            arg.dtype for arg in args if isinstance(arg, torch.Tensor)
        ]
        device, dtype, non_blocking, layout = torch._C._nn._parse_to(*args, **kwargs)
        here = self.place_of(tensor) if self.on_card(tensor) else CPU
        place = here if device is None else self._parse(device)
        if place in (here, None):
            device = None if place == here else device
            return torch._C.TensorBase.to(tensor, device=device, dtype=dtype, copy=copy, memory_format=layout)
        moved = torch.empty_like(tensor, dtype=dtype, device=device)
        if isinstance(place, int) and isinstance(here, int):
            raise NotImplementedError("a copy between cards")
        return moved.copy_(tensor, non_blocking)

    def _numpy(self, tensor, **kwargs):
        if self.on_card(tensor):
            raise TypeError("can't convert cuda device type tensor to numpy. Use Tensor.cpu() first.")
        self.card.checker.access(self.card.checker.host, "numpy", [], self.memory_of([tensor]))
        return torch._C.TensorBase.numpy(tensor, **kwargs)

    def _record_stream(self, tensor, stream):
        if not self.on_card(tensor):
            raise NotImplementedError("Could not run 'aten::record_stream' with arguments from the 'CPU' backend")
        self.memory_of([tensor])[0].recorded.add(stream)

    def _slicing(self, real):
        """A slice of a storage is another storage on the same allocation, which it keeps alive."""

        def sliced(storage, index):
            part = real(storage, index)
            if isinstance(index, slice) and (key := storage._cdata) in self._memory:
                self._places[part._cdata], self._memory[part._cdata] = self._places[key], self._memory[key]
                weakref.finalize(part, self._free, part._cdata, None).atexit = False
            return part

        return sliced

    def _deepcopy(self, real):
        def deepcopy(tensor, memo):
            if not self.on_card(tensor) or tensor.requires_grad:
                return real(tensor, memo)
            return memo.setdefault(id(tensor), tensor.clone())

        return deepcopy

    def _reduce(self, real):
        """A pickle comes back on its card. What torch.save writes stays on the host, for tests to read later."""

        def reduce(tensor, protocol):
            saving = any(frame.f_globals.get("__name__") == "torch.serialization" for frame, _ in walk_stack(None))
            if saving or not self.on_card(tensor):
                return real(tensor, protocol)
            return operator.call, (operator.methodcaller("to", tensor.device), tensor.cpu())

        return reduce

    def _group(self, real):
        def group(lists, with_indices=False):
            groups = real(lists, with_indices)
            return {(value[0][0][0].device, dtype): value for (_, dtype), value in groups.items()}

        return group

    def stand_ins(self):
        """(owner, name, replacement) for everything through which Python can see or choose a tensor's device."""
        tensor, on_card = torch.Tensor, self.on_card
        return [
            *((torch, name, self._factory(getattr(torch, name), name.endswith("_like"))) for name in FACTORIES),
            *((tensor, name, self._factory(getattr(tensor, name), True)) for name in METHODS),
            *((torch, name, self._from_data(getattr(torch, name))) for name in ("tensor", "as_tensor")),
            (tensor, "device", property(self._device)),
            (tensor, "__deepcopy__", self._deepcopy(tensor.__deepcopy__)),
            (tensor, "__reduce_ex__", self._reduce(tensor.__reduce_ex__)),
            (torch.UntypedStorage, "__getitem__", self._slicing(torch.UntypedStorage.__getitem__)),
            (tensor, "is_cuda", property(on_card)),
            (tensor, "get_device", lambda t: self.place_of(t) if on_card(t) else -1),
            (tensor, "is_cpu", property(lambda t: t.device.type == "cpu")),
            (tensor, "to", lambda t, *args, **kwargs: self._to(t, *args, **kwargs)),
            (tensor, "cpu", lambda t: t.to("cpu")),
            (tensor, "cuda", lambda t, device="cuda", non_blocking=False: t.to(device, non_blocking=non_blocking)),
            (tensor, "tolist", lambda t: torch._C.TensorBase.tolist(t.cpu())),
            (tensor, "numpy", lambda t, **kwargs: self._numpy(t, **kwargs)),
            (tensor, "is_pinned", lambda t: self.place_of(t) == PINNED),
            (tensor, "pin_memory", lambda t: torch.empty_like(t, pin_memory=True).copy_(t)),
            (tensor, "record_stream", lambda t, stream: self._record_stream(t, stream)),
            (torch._C, "_group_tensors_by_device_and_dtype", self._group(torch._C._group_tensors_by_device_and_dtype)),
        ]
