"""The optimizer: its options, its state, and the sorting of weights into batches that one launch can step."""

import functools
import itertools
import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import ParamsT

from fastfeed.backends.devices import is_capturing
from fastfeed.backends.updates import LASTING_PLACES, Update, Updates, places_of
from fastfeed.optim import stepping
from fastfeed.optim.sharded import Sharding, is_sharded, local, norm_over_ranks, sharding_of
from fastfeed.upstream.torch import UnscalesInStep, is_flattened_by_fsdp1

KERNEL_DTYPES = (torch.float32, torch.bfloat16)
PLAIN = (torch.Tensor, torch.nn.Parameter)
REST_DTYPES = {torch.bfloat16: torch.int16, torch.float16: torch.float32}
STATE = ("step", "exp_avg", "exp_avg_sq", "rest")  # torch's names, and one more
IMPLEMENTATIONS = ("fused", "foreach", "capturable")  # torch's options that do not change the result
OTHER_ALGORITHMS = ("amsgrad", "maximize", "differentiable")
FOR_ALL_GROUPS = ("max_grad_norm", "moments")
SKIPPED = (
    "a gradient was not finite, so fastfeed's AdamW skipped that step; if the loss stalls, lower the learning rate"
)

Batches = dict[tuple[torch.device, bool, Sharding | None], Updates]


class AdamW(UnscalesInStep, torch.optim.Optimizer):
    """`torch.optim.AdamW`, in at most four launches, and with no update lost to a bf16 or fp16 weight's rounding.

    The state of such a weight holds the bits that it lacks, so it follows the fp32 weight that torch would reach.

    `max_grad_norm` clips all of this optimizer's gradients together, as `clip_grad_norm_` does, and leaves `.grad` as
    it is. A step whose norm is not finite then changes nothing. `moments=torch.bfloat16` halves the moments' memory.

    `grad_norm` is the last step's norm before clipping, as a tensor on the device, or None before the first.

    It takes torch's `fused`, `foreach` and `capturable` too. They change nothing: a step is always fused, and a CUDA
    graph can always capture it.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | torch.Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        *,
        max_grad_norm: float | None = None,
        moments: torch.dtype = torch.float32,
        **torch_options: bool | None,
    ) -> None:
        if unknown := torch_options.keys() - {*IMPLEMENTATIONS, *OTHER_ALGORITHMS}:
            raise TypeError(f"AdamW() got an unexpected keyword argument {min(unknown)!r}")
        if max_grad_norm is not None and not max_grad_norm > 0:
            raise ValueError(f"max_grad_norm={max_grad_norm} would allow no step; pass a positive number, or None")
        if moments not in KERNEL_DTYPES:
            raise ValueError(f"moments={moments!r} is not supported; pass torch.float32 or torch.bfloat16")
        self.max_grad_norm = max_grad_norm
        self.moments = moments
        self.grad_norm: torch.Tensor | None = None
        self._conformed: dict[int, Any] = {}  # by a weight's id: its dtype and addresses when it was last checked
        self._usual: Any = None  # if the last step took one flat batch: its `_facts` and its table
        self._captured: list[torch.Tensor] = []  # the tables that CUDA graphs upload
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        _check_group(defaults | torch_options)
        super().__init__(params, defaults)

    def __getstate__(self) -> dict[str, Any]:
        own = {name: getattr(self, name) for name in (*FOR_ALL_GROUPS, "grad_norm")}
        return super().__getstate__() | own | {"_conformed": {}, "_usual": None, "_captured": []}

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        _check_group(self.defaults | param_group)
        super().add_param_group(param_group)
        weights = self.param_groups[-1]["params"]
        if len(set(weights)) < len(weights):
            self.param_groups.pop()
            raise ValueError("a parameter is in this group twice, as a tied weight can be; pass each one once")

    def state_dict(self) -> dict[str, Any]:
        saved = super().state_dict()
        for key, state in saved["state"].items():
            if is_sharded(rest := state.get("rest")) and rest.dtype == torch.int16:
                saved["state"][key] = state | {"rest": rest.int()}  # neither NCCL nor gloo can gather int16
        return saved

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Also takes the state of torch's AdamW. `max_grad_norm` and `moments` stay as they were given here."""
        states: dict[torch.Tensor, dict[str, Any]] = {}

        def set_aside(_: Any, saved: dict[str, Any]) -> dict[str, Any]:
            """Takes the state out before torch sees it, since torch would cast it to each weight's dtype."""
            for group in saved["param_groups"]:
                _check_group(group)
            if _sizes(saved["param_groups"]) == _sizes(self.param_groups):  # otherwise torch raises
                for key, weight in zip(_params(saved["param_groups"]), _params(self.param_groups), strict=True):
                    if state := saved["state"].get(key):
                        _check_keys(state, STATE[:3])
                        states[weight] = self._state_for(weight, state, copy=True)
            return saved | {"state": {}}

        with (
            self.register_load_state_dict_pre_hook(set_aside),
            self.register_load_state_dict_post_hook(lambda _: self.state.update(states), prepend=True),
        ):
            super().load_state_dict(state_dict)

    @torch.compiler.disable
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        with torch.no_grad():
            if batches := self._batches():
                self.grad_norm = self._step(batches)
        return loss

    def _step(self, batches: Batches) -> torch.Tensor:
        if self.max_grad_norm is None:
            norm = _total_norm(batches, stepping.step)
        else:
            norms = _total_norm(batches, stepping.norms).reshape(-1)
            limit = float(self.max_grad_norm)
            norm, *_ = [stepping.step(each, norms.to(each.device), limit) for each in batches.values()]
        for each in batches.values():
            torch.autograd.graph.increment_version(each.columns[0])
            if each.is_flat and is_capturing(each.device):
                self._captured.append(each.staged)
        return norm

    def _batches(self) -> Batches:
        """A step nearly always finds its tensors as the last one did. That is seen with little Python for each."""
        groups: list[dict[str, Any]] = []
        weights: list[Any] = []
        for group in self.param_groups:
            weights += [weight for weight in group["params"] if weight.grad is not None]
            groups += [group] * (len(weights) - len(groups))
        columns = self._columns(weights)
        if self._usual and self._usual[0] == _facts(columns):
            device = weights[0].device
            scale, overflow = self.scaling_on(device)
            batch = Updates(device, True, self.moments, scale, overflow, columns, groups, earlier=self._usual[1])
            return {(device, True, None): batch}

        batches = self._sorted(weights, groups)
        self._usual = None
        if [key[1:] for key in batches] == [(True, None)] and (facts := _facts(self._columns(weights))):
            [batch] = batches.values()
            self._usual = facts, batch.table
        return batches

    def _columns(self, weights: list[Any]) -> list[list[Any]]:
        """Returns a list for each field of an `Update`."""
        by_id = dict(zip(map(id, self.state), self.state.values(), strict=True))  # a tensor's own hash runs Python
        states = list(map(by_id.get, map(id, weights), itertools.repeat({})))
        of_state = [list(map(operator.methodcaller("get", name), states)) for name in STATE]
        return [weights, list(map(operator.attrgetter("grad"), weights)), *of_state]

    def _sorted(self, weights: list[Any], groups: list[dict[str, Any]]) -> Batches:
        batches: Batches = {}
        for weight, group in zip(weights, groups, strict=True):
            if weight.grad.layout is not torch.strided:
                raise RuntimeError(
                    "fastfeed.AdamW takes no sparse gradients; build the embedding with sparse=False, "
                    "or give its weight to torch.optim.SparseAdam"
                )
            update, places = self._update_of(weight, weight.grad)
            key = update.weight.device, bool(places) and _is_flat(update), sharding_of(weight)
            if key not in batches:
                loss_scale, overflow = self.scaling_on(key[0])
                batches[key] = Updates(*key[:2], self.moments, loss_scale, overflow)
            batches[key].add(update, group, places)
        return batches

    def _update_of(self, weight: torch.Tensor, gradient: torch.Tensor) -> tuple[Update, tuple[int, ...]]:
        """Returns the update and its PLACES. The kernels trust addresses, so the state is checked if one changes."""
        update, places = _located(weight, gradient, self.state[weight])
        if update.step is None or self._conformed.get(id(weight)) != (weight.dtype, places[:LASTING_PLACES]):
            self.state[weight] = self._state_for(weight, self.state[weight], copy=False)
            update, places = _located(weight, gradient, self.state[weight])
            self._conformed[id(weight)] = weight.dtype, places[:LASTING_PLACES]
        return update, places

    def _state_for(self, weight: torch.Tensor, given: dict[str, Any], copy: bool) -> dict[str, Any]:
        """Returns `given` in the dtypes and strides that a step needs, with zeros for what it lacks."""
        if self.max_grad_norm is not None and is_flattened_by_fsdp1(weight):
            raise ValueError(
                "under FullyShardedDataParallel, max_grad_norm would see one rank's gradients alone; "
                "leave it out and call model.clip_grad_norm_, or shard with fully_shard"
            )
        if not given and is_capturing(weight.device):
            raise RuntimeError("each replay would clear the optimizer's new state; take one step before the capture")
        moments = self.moments if weight.itemsize <= 4 else weight.dtype
        dtypes = {"exp_avg": moments, "exp_avg_sq": moments}
        state = dict(given)
        if weight.dtype in REST_DTYPES:
            dtypes["rest"] = REST_DTYPES[weight.dtype]
        if "rest" in state and weight.dtype != (torch.float16 if state["rest"].is_floating_point() else torch.bfloat16):
            del state["rest"]  # it was saved for a weight of another dtype

        for name, dtype in dtypes.items():
            value = state.get(name)
            if value is None:
                state[name] = torch.zeros_like(weight, dtype=dtype)
            elif value.shape != weight.shape:
                raise ValueError(
                    f"the optimizer's {name} is {list(value.shape)} for a weight of {list(weight.shape)}; "
                    "load the state that was saved for these parameters, in this order"
                )
            elif copy or not _is_like(value, weight, dtype):
                state[name] = torch.empty_like(weight, dtype=dtype).copy_(value)
        count = torch.empty((), dtype=torch.float32, device=weight.device)
        saved = state.get("step", 0)
        if copy or not _is_like(saved, count, count.dtype):
            state["step"] = count.copy_(saved.reshape(())) if isinstance(saved, torch.Tensor) else count.fill_(saved)
        return state


def _facts(columns: list[list[Any]]) -> list[Any] | None:
    """Returns all that decides the PLACES of contiguous tensors, but the gradients' addresses. None for any others."""
    weights, gradients, *state = columns
    tensor, both = torch.Tensor, weights + gradients
    try:
        if not (set(map(type, both)) <= set(PLAIN) and all(map(tensor.is_contiguous, both))):
            return None
        lasting = filter(functools.partial(operator.is_not, None), itertools.chain(weights, *state))
        kinds = [list(map(fact, both)) for fact in (tensor.numel, tensor.get_device, operator.attrgetter("dtype"))]
        return [list(map(tensor.data_ptr, lasting)), kinds]
    except RuntimeError:  # a compressed sparse gradient
        return None


def _located(weight: torch.Tensor, gradient: torch.Tensor, state: dict[str, Any]) -> tuple[Update, tuple[int, ...]]:
    """Returns the update and its PLACES. A subclass of Tensor gets none, since it may have no memory of its own."""
    tensors: Any = weight, gradient, *map(state.get, STATE)
    if type(weight) not in PLAIN:
        tensors = [local(each, weight) for each in tensors]
    update = Update(*tensors)
    return update, places_of(update) if type(update.weight) in PLAIN and type(update.gradient) in PLAIN else ()


def _is_like(value: Any, model: torch.Tensor, dtype: torch.dtype) -> bool:
    if not isinstance(value, torch.Tensor) or (value.dtype, value.device) != (dtype, model.device):
        return False
    return value.stride() == torch.empty_like(model, device="meta").stride()


def _is_flat(update: Update) -> bool:
    """Whether the kernels can treat its tensors as flat arrays whose values correspond."""
    weight, gradient = update[:2]
    if weight.dtype not in KERNEL_DTYPES or gradient.dtype not in KERNEL_DTYPES:
        return False
    if not weight.is_same_size(gradient) or weight.get_device() != gradient.get_device():  # `.data` was replaced since
        return False
    if weight.is_contiguous():
        return gradient.is_contiguous()
    return weight.stride() == gradient.stride() == update.mean.stride()  # the state is dense, whatever the weight is


def _total_norm(batches: Batches, norms_of: Callable[[Updates], torch.Tensor]) -> torch.Tensor:
    """Returns the norm over all batches and ranks. For one batch on one rank, it returns what `norms_of` does."""
    parts = [(norms_of(each), spread) for (*_, spread), each in batches.items()]
    if len(parts) == 1 and parts[0][1] is None:
        return parts[0][0]
    norms = [norm_over_ranks(*part) for part in parts]
    return torch.linalg.vector_norm(torch.stack([norm.to(norms[0].device) for norm in norms]))


def _check_group(group: dict[str, Any]) -> None:
    """Checks the known options. Other keys are allowed, since schedulers and frameworks keep their own there."""
    for name in OTHER_ALGORITHMS:
        if group.get(name):
            raise ValueError(f"fastfeed.AdamW has no {name}={group[name]!r}; leave it out, or use torch.optim.AdamW")
    if not group.get("decoupled_weight_decay", True) and group["weight_decay"]:
        raise ValueError("these options are those of Adam with an L2 penalty, not of AdamW; use torch.optim.Adam")
    for name in FOR_ALL_GROUPS:
        if name in group:
            raise ValueError(f"{name} holds for all parameter groups; pass it to AdamW itself")
    _check_keys(group, ("lr", "betas", "eps", "weight_decay"))
    for name in ("lr", "eps", "weight_decay"):
        if not isinstance(group[name], torch.Tensor) and not 0 <= group[name] < math.inf:
            raise ValueError(f"{name}={group[name]} is out of range; pass 0 or more")
    if len(group["betas"]) != 2 or not all(0 <= beta < 1 for beta in group["betas"]):
        raise ValueError(f"betas={group['betas']} is out of range; pass two numbers from 0 to below 1")


def _check_keys(saved: dict[str, Any], names: tuple[str, ...]) -> None:
    for name in names:
        if name not in saved:
            raise ValueError(f"this state has no {name}, so it is another optimizer's; load it into that one")


def _sizes(groups: list[dict[str, Any]]) -> list[int]:
    return [len(group["params"]) for group in groups]


def _params(groups: list[dict[str, Any]]) -> list[Any]:
    return list(itertools.chain.from_iterable(group["params"] for group in groups))
