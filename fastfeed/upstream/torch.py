"""The private names of torch that fastfeed uses. tests/upstream/test_torch.py fails when one moves."""

import contextlib
import operator
import re
import sys
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import torch
from torch.nn.modules import module as every_module
from torch.utils import _python_dispatch, _pytree
from torch.utils._device import DeviceContext

pytree = _pytree  # flattens nested containers, and builds them again
TorchDispatchMode = _python_dispatch.TorchDispatchMode  # sees every op, also those of backward

# Keys of a module's `__dict__`, which is quicker to read than its attributes.
CHILDREN = "_modules"
PARAMETERS = "_parameters"
BUFFERS = "_buffers"
MOVE = "_apply"  # the method of a module that `to`, `cpu`, `half` and the like all call

# Each "module:name" that the pickled metadata of a distributed checkpoint needs, if that holds only tensors.
IN_CHECKPOINT_METADATA = re.compile(
    r"torch\.distributed\.checkpoint\.(metadata:(?!Bytes)[A-Z_]\w+|filesystem:_StorageInfo)"
    r"|torch\.serialization:_get_layout|torch:(Size|bool|(b?float|u?int)\d+)|pathlib(\._local)?:\w*Path"
)


def parameter(module: torch.nn.Module, name: str) -> Any:
    """Returns `getattr(module, name)`, in a fraction of the time if that is a parameter."""
    parameters = module._parameters
    return parameters[name] if name in parameters else getattr(module, name)


def hooks_of(module: torch.nn.Module) -> list[Any]:
    """Returns the module's own hooks, and those that run for every module."""
    kinds = module._forward_hooks, module._forward_pre_hooks, module._backward_hooks, module._backward_pre_hooks
    return [hook for kind in kinds for hook in kind.values()] + global_hooks()


def global_hooks() -> list[Any]:
    kinds = (
        every_module._global_forward_hooks,
        every_module._global_forward_pre_hooks,
        every_module._global_backward_hooks,
        every_module._global_backward_pre_hooks,
    )
    return [hook for kind in kinds for hook in kind.values()]


def calls_only_forward(module: Any) -> bool:
    """Returns whether a call runs the class's forward, with no hook, patch or compiler around it."""
    if type(module).__call__ is not torch.nn.Module.__call__:
        return False
    state = module.__dict__
    return not (
        "forward" in state  # as Liger and device maps set it
        or state["_forward_hooks"]
        or state["_forward_pre_hooks"]
        or state["_backward_hooks"]
        or state["_backward_pre_hooks"]
        or state.get("_compiled_call_impl")
        or every_module._has_any_global_hook()
    )


def remove_pre_hook(module: torch.nn.Module, hook: object) -> None:
    """Removes a hook by its identity, since a copy or a pickle of a model has the hooks but not their handles."""
    for key in [key for key, each in module._forward_pre_hooks.items() if each is hook]:
        del module._forward_pre_hooks[key]
        module._forward_pre_hooks_with_kwargs.pop(key, None)


def forget_global_hook(handle: torch.utils.hooks.RemovableHandle) -> None:
    """Deletes the entry that torch leaves behind for a global hook with keywords, and still counts as a hook."""
    every_module._global_forward_hooks_with_kwargs.pop(handle.id, None)


def uncompiled(model: Any) -> Any:
    """Returns the module that `torch.compile` has wrapped, or else `model`."""
    return getattr(model, "_orig_mod", model)


def was_edited(tensor: torch.Tensor) -> bool:
    """Returns whether an op has written to it in place. Writes through `.data` or numpy are not counted."""
    return tensor._version > 0


def edits_of(tensor: Any) -> int | None:
    """Returns how often ops have written to it, or None for a trace, an inference tensor or what is no tensor."""
    try:
        return None if torch.compiler.is_compiling() else tensor._version
    except (AttributeError, RuntimeError):
        return None


def is_sole_owner(tensor: torch.Tensor) -> bool:
    """Returns whether no other tensor is on this one's storage."""
    storage = tensor.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata) == 2  # the other is `storage` itself


def with_own_storage(view: torch.Tensor) -> torch.Tensor:
    """Returns a tensor on the memory of a contiguous view. Its storage covers only that, and keeps the view's alive."""
    start = view.storage_offset() * view.itemsize
    return view.new_empty(0).set_(view.untyped_storage()[start : start + view.nbytes], 0, view.shape, view.stride())


def backward_id() -> int:
    """Returns a number that is new in each backward, or -1 outside of one."""
    return torch._C._current_graph_task_id()


def is_in_backward() -> bool:
    return backward_id() != -1


def has_saved_tensors_hooks() -> bool:
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def is_in_selective_checkpoint() -> bool:
    """Returns whether a checkpoint is counting this thread's ops, to keep the results of some for its second run."""
    return has_saved_tensors_hooks() and any(map(_is_a_checkpoints, active_modes()))


@contextlib.contextmanager
def outside_selective_checkpoint() -> Iterator[None]:
    """Hides the block's ops from such a checkpoint. Work that only its first run does would upset the count."""
    with contextlib.ExitStack() as undo:
        while _is_a_checkpoints(_python_dispatch._get_current_dispatch_mode()):
            undo.enter_context(_python_dispatch._pop_mode_temporarily())
        yield


def _is_a_checkpoints(mode: Any) -> bool:
    return type(mode).__module__ == "torch.utils.checkpoint"


def active_modes() -> list[Any]:
    """Returns this thread's function modes and dispatch modes, except that of `with torch.device(...)`."""
    modes = [*torch.overrides._get_current_function_mode_stack(), *_python_dispatch._get_current_dispatch_mode_stack()]
    return [mode for mode in modes if not isinstance(mode, DeviceContext)]


def copy_all(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    """Copies each source to its target. It takes few launches if each list has one dtype and each pair one layout."""
    if targets:
        torch._foreach_copy_(targets, sources)


def add_all(targets: list[Any], sources: list[Any]) -> None:
    torch._foreach_add_(targets, sources)


def is_plain_backward() -> bool:
    """Returns whether the running backward adds to every leaf's `.grad`, unlike `grad` and `backward(inputs=...)`."""
    return torch.autograd._is_checkpoint_valid()


def has_gradient_hooks(weights: Any) -> bool:
    kinds = "_backward_hooks", "_post_accumulate_grad_hooks"
    return any(any(map(operator.attrgetter(kind), weights)) for kind in kinds)


def has_pre_hook(node: Any) -> bool:
    return bool(_hooks_from(node.register_prehook))


def future_hooks(tensor: Any) -> list[Any]:
    """Returns the dicts that will hold each hook that sees this result's gradient. They do not keep it alive."""
    node = tensor.grad_fn
    return list(map(_hooks_from, (tensor.register_hook, node.register_prehook, node.register_hook)))


def _hooks_from(register: Any) -> Any:
    """Autograd shows its hooks only to the handle of a new one."""
    with register(print) as handle:
        return handle.hooks_dict_ref()


def borrowed(tensor: torch.Tensor, owner: Any = None) -> torch.Tensor:
    """Returns an alias of the tensor that does not keep its memory allocated. Its storage keeps `owner` alive."""
    storage = torch._C._construct_storage_from_data_pointer(tensor.data_ptr(), tensor.device, _span(tensor))
    vars(storage)["_fastfeed_owner"] = owner
    return tensor.new_empty(0).set_(storage, 0, tensor.shape, tensor.stride())


def _span(tensor: torch.Tensor) -> int:
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.itemsize if tensor.numel() else 0


def storage_id(tensor: torch.Tensor) -> int:
    """Returns 0 for a tensor that has no storage."""
    return torch._C._storage_id(tensor)  # type: ignore[attr-defined]


def uses_of(storages: list[int]) -> list[int]:
    """Returns the number of references to each storage, by its id. The caller must keep them alive."""
    return list(map(torch._C._storage_Use_Count, storages))


def abandon_capture(device: torch.device, pool: Any) -> None:
    """Tells the allocator that a failed capture is over. Until then, torch 2.11 frees no cached memory."""
    with contextlib.suppress(RuntimeError):  # later releases have ended it themselves
        torch._C._cuda_endAllocateToPool(device.index, pool)
        torch._C._cuda_releasePool(device.index, pool)


def is_in_func_transform() -> bool:
    return torch._C._are_functorch_transforms_active()


def is_unused(scaler: torch.amp.GradScaler) -> bool:
    """Returns whether it has neither scaled a loss nor loaded a state."""
    return scaler._scale is None and not scaler._init_growth_tracker


class UnscalesInStep:
    """Makes a GradScaler hand an optimizer its scale and overflow flag as tensors, so that nothing synchronizes."""

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """Is False for Lightning, which would refuse to clip. It then unscales before the step, which works too."""
        return not sys._getframe(1).f_globals.get("__name__", "").startswith(("lightning", "pytorch_lightning"))

    def scaling_on(self, device: torch.device) -> list[torch.Tensor | None]:
        """Returns the loss scale and the overflow flag, which a scaler sets for the length of a step."""
        given = [getattr(self, name, None) for name in ("grad_scale", "found_inf")]
        return [None if each is None else each.to(device).reshape(()) for each in given]


def is_flattened_by_fsdp1(weight: torch.Tensor) -> bool:
    """Returns whether FSDP1 has made the weight a plain tensor that holds one rank's part."""
    return getattr(weight, "_fsdp_flattened", False) or getattr(weight, "_is_flat_param", False)


def timeout_of(group: Any) -> timedelta:
    """Returns how long a process group's collectives wait, or torch's default if its backend does not say."""
    try:
        return max(group._get_backend(device).options._timeout for device in group._device_types)
    except (AttributeError, RuntimeError, ValueError):
        return torch.distributed.default_pg_timeout


def flash_attention(*operands: Any, **options: Any) -> Any:
    """Calls the op beneath `torch.nn.attention.varlen`, since that public function offers no dropout."""
    return torch.ops.aten._flash_attention_forward.default(*operands, **options)


def flash_attention_backward(*operands: Any, **options: Any) -> Any:
    return torch.ops.aten._flash_attention_backward(*operands, **options)


def scaled_matmul(
    left: torch.Tensor,
    right: torch.Tensor,
    row_scales: torch.Tensor,
    column_scales: torch.Tensor,
    bias: torch.Tensor | None,
    sums_short: bool,
) -> torch.Tensor:
    """Multiplies fp8 matrices into bf16. With `sums_short`, partial sums are never moved to full fp32."""
    return torch._scaled_mm(left, right, row_scales, column_scales, bias, None, torch.bfloat16, sums_short)


def has_onednn_linear() -> bool:
    return hasattr(torch.ops.mkldnn, "_linear_pointwise")


def onednn_linear(inputs: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return torch.ops.mkldnn._linear_pointwise(inputs, weight, None, "none", [], "")
