"""Find mistakes in what the model is called with: devices, padding, targets and packed documents."""

import contextlib
from typing import Any, TypeGuard

import torch
import torch.nn.functional as F
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from fastfeed import hints
from fastfeed.backends.devices import choose_device
from fastfeed.loss import functional
from fastfeed.models import inside_peft, is_fused
from fastfeed.models.attention import varlen
from fastfeed.models.packing import probe
from fastfeed.source.language import SHIFTED_SHARE
from fastfeed.upstream.torch import forget_global_hook, uncompiled
from fastfeed.watching.calls import observed
from fastfeed.watching.timeline import Timeline

MUCH_PADDING = 0.25  # the share of the tokens from which padding is reported
LARGE_STORAGE = 256  # in batches. A feed's batches are slices of a block, which is smaller than this
TARGET_NAMES = ("targets", "target", "y")  # arguments of models like nanoGPT, which do not shift their targets


class Share:
    """A fraction whose counts stay on the device until it is read, so that counting never synchronizes."""

    def __init__(self) -> None:
        self.counts: list[tuple[Any, Any]] = []  # the part and the whole, for each call

    def add_matches(self, ids: torch.Tensor, targets: Any, shift: int) -> None:
        """Counts the targets that equal the input `shift` places later. A repeated token fits either shift."""
        if isinstance(targets, torch.Tensor) and targets.dtype == ids.dtype and targets.numel() == ids.numel():
            targets = targets.reshape(ids.shape)[:, :-1].to(ids.device)
            is_telling = (targets >= 0) & (ids[:, 1:] != ids[:, :-1])
            matches = targets == (ids[:, 1:] if shift else ids[:, :-1])
            self.counts.append(((is_telling & matches).sum(), is_telling.sum()))

    def read(self) -> float:
        return sum(int(part) for part, _ in self.counts) / max(sum(int(whole) for _, whole in self.counts), 1)


class ModelProbe:
    """Hooks every module and both cross-entropies until `hooks` closes."""

    def __init__(self, hooks: contextlib.ExitStack, timeline: Timeline) -> None:
        self.device: torch.device | None = None
        self.calls = 0
        self.trains_transformers = False
        self.has_graphs = False
        self.padding = Share()
        self._timeline = timeline
        self._depth = 0  # of module calls
        self._ids: torch.Tensor | None = None  # the latest token ids that a model was given
        self._awaits_ids = False  # whether the current call has embedded nothing yet
        self._call: tuple[Any, torch.Tensor, dict[str, Any]] | None = None  # the one to check for leaks
        self._is_packed = False  # whether a feed packed that call's batch
        self._shifted_labels = Share()
        self._unshifted_at_model = Share()
        self._unshifted_at_loss: Share | None = None  # None until a cross-entropy is called
        self._found: dict[str, str] = {}
        hooks.enter_context(register_module_forward_pre_hook(self._enter))
        handle = hooks.enter_context(register_module_forward_hook(self._leave, with_kwargs=True, always_call=True))
        hooks.callback(forget_global_hook, handle)
        hooks.enter_context(observed(F, "cross_entropy", self._before_torchs_loss))
        hooks.enter_context(observed(functional, "flat_targets", self._before_loss))

    def _enter(self, module: torch.nn.Module, args: tuple[Any, ...]) -> None:
        if torch.compiler.is_compiling():
            return
        is_embedding = isinstance(module, torch.nn.Embedding)
        if (self._depth == 0 or is_embedding) and (device := _device_of(module)):
            if self._depth == 0:
                self.device = device
                self.calls += 1
                self._awaits_ids = True
            if args and isinstance(args[0], torch.Tensor) and args[0].device != device:
                self._found["batch_device"] = (
                    f"The batch is on {args[0].device} and the model is on {device}. Put both on one device."
                )
        if is_embedding and self._depth and self._awaits_ids and args and _are_ids(args[0]):
            self._ids = args[0]  # a pre-hook sees no keyword arguments, but the first embedding gets the token ids
            self._awaits_ids = False
        if hasattr(type(module), "save_pretrained") and torch.is_grad_enabled():
            self.trains_transformers = True
            self.has_graphs |= is_fused(module) and module._fusion.graphs is not None  # type: ignore[union-attr]
        self._depth += 1

    def _leave(self, module: torch.nn.Module, args: tuple[Any, ...], *rest: Any) -> None:
        if torch.compiler.is_compiling():
            return
        self._depth = max(self._depth - 1, 0)
        kwargs = rest[0] if len(rest) == 2 else {}  # after an exception, torch passes no keyword arguments
        ids = kwargs.get("input_ids", args[0] if args else None)
        if _are_ids(ids):
            if self._awaits_ids and self.has_graphs:  # a graph's replay calls no embedding
                self._ids = ids
                self._awaits_ids = False
            if type(module).__name__.endswith(("LMHeadModel", "ForCausalLM")) and "shift_labels" not in kwargs:
                self._shifted_labels.add_matches(ids, kwargs.get("labels"), shift=1)
        if self._depth == 0 and (device := _device_of(module)):
            if _are_ids(ids):
                self._after_model(module, ids, args, kwargs)
            self._timeline.after_forward(module, device)

    def _after_model(self, model: Any, ids: torch.Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.padding.counts.append((_padding(ids, kwargs.get("attention_mask")), ids.numel()))
        if not hasattr(model, "save_pretrained"):
            given = [*args[1:2], *(kwargs[name] for name in TARGET_NAMES if name in kwargs), None]
            self._unshifted_at_model.add_matches(ids, given[0], shift=0)
        if not self._is_packed:
            served = hints.served(ids)
            self._is_packed = bool(served and served.joins_documents())
            self._call = model, ids, kwargs
        if (size := ids.untyped_storage().nbytes()) > LARGE_STORAGE * ids.nbytes:
            self._found["wide_corpus"] = (
                f"Batches are slices of a {size / 1e6:,.1f} MB int64 tensor, which a shuffle has to copy whole. "
                "FastFeed holds the ids once, at 2 bytes each, and shuffles without a copy."
            )

    def _before_torchs_loss(self, input: Any, target: Any, *_: Any, **__: Any) -> None:
        if isinstance(input, torch.Tensor):  # a fused model's stand-in for the logits goes on to fastfeed's loss
            self._before_loss(target)

    def _before_loss(self, targets: Any, *_: Any, **__: Any) -> None:
        if self._ids is not None:
            self._unshifted_at_loss = self._unshifted_at_loss or Share()
            self._unshifted_at_loss.add_matches(self._ids, targets, shift=0)

    def findings(self) -> list[tuple[str, str]]:
        found = dict(self._found)
        if self.device == torch.device("cpu") and (best := choose_device(None)).type != "cpu":
            found["model_device"] = f"The model is on the CPU, and {best} is idle. Call model.to('{best}')."
        if self._shifted_labels.read() >= SHIFTED_SHARE:
            found["double_shift"] = (
                "The labels are shifted twice: they are the next tokens already, and the model shifts them again, so "
                "it learns to skip a token. Pass labels=input_ids."
            )
        # What reaches a cross-entropy decides. With any other loss, only the model's arguments are known.
        if (self._unshifted_at_loss or self._unshifted_at_model).read() >= SHIFTED_SHARE:
            found["unshifted"] = (
                "The targets are the inputs themselves, and nothing shifts them, so the model learns to copy. "
                "Give the loss the next tokens: batch['shift_labels'], or the second half of output='pair'."
            )
        if self._call and (cause := _cause_of_leak(*self._call, self._is_packed)):
            found["packed_leak"] = f"Packed documents are not kept apart: {cause}."
        if (padding := self.padding.read()) >= MUCH_PADDING:
            found["padding"] = (
                f"Padding makes the model do {1 / max(1 - padding, 1e-3):.1f} times the work. "
                "Pass pack=True to FastFeed, or use by_length() for other models."
            )
        return list(found.items())


def _device_of(module: torch.nn.Module) -> torch.device | None:
    return next((weight.device for weight in module.parameters()), None)


def _are_ids(ids: Any) -> TypeGuard[torch.Tensor]:
    return isinstance(ids, torch.Tensor) and ids.ndim == 2 and ids.dtype == torch.int64 and ids.numel() > 0


def _padding(ids: torch.Tensor, mask: Any) -> torch.Tensor:
    """Counts the padding. Without a mask, that is a run of one id at either end of a row."""
    if isinstance(mask, torch.Tensor) and mask.shape == ids.shape:
        return (mask == 0).sum()
    repeats = (ids[:, 1:] == ids[:, :-1]).long()
    return torch.maximum(repeats.cumprod(1).sum(1), repeats.flip(1).cumprod(1).sum(1)).sum()


def _cause_of_leak(model: Any, ids: torch.Tensor, kwargs: dict[str, Any], is_packed: bool) -> str | None:
    """Says why packed documents see each other in this call, if they do. It may run the model on a few short rows."""
    model = uncompiled(model)
    if isinstance(model, torch.nn.parallel.DistributedDataParallel):
        model = uncompiled(model.module)
    inner = inside_peft(model)
    config = getattr(inner, "config", None)
    positions = kwargs.get("position_ids")
    mask = kwargs.get("attention_mask")
    if is_fused(inner):  # it keeps the documents apart, or refuses them
        return None
    if getattr(mask, "ndim", 2) != 2 or "seq_idx" in kwargs:  # the caller states the boundaries
        return None
    if not (is_packed or _has_documents(positions, mask)):
        return None
    if positions is None:
        return "the model is not given the batch's position_ids. Call model(**batch), or pass pack=False"
    if fault := probe.adapter_fault(model):
        return probe.refusal(inner, fault)
    if config is not None and mask is not None:
        return "with an attention_mask, transformers ignores where positions restart. Leave the mask out"
    if varlen.is_flash(config) and len(ids) > 1 and "cu_seq_lens_q" not in kwargs:
        return "flash attention finds documents only in a batch of one row. Call fuse(model), which tells it"
    if any(type(module).__module__.startswith("torch.distributed") for module in model.modules()):
        return None  # a sharded model's forward would wait for ranks that are not being watched
    with contextlib.suppress(Exception):  # the user's own model may not take the probe's arguments
        if fault := probe.fault_of_unmodified(model, ids.device):
            return probe.refusal(inner, fault)
        is_checkpointed = any(
            getattr(each, "gradient_checkpointing", False) and each.training for each in inner.modules()
        )
        if not is_checkpointed and probe.fault_of_unmodified(model, ids.device, use_cache=kwargs.get("use_cache")):
            return "the model builds a key-value cache, and then ignores where positions restart. Pass use_cache=False"
    return None


def _has_documents(positions: Any, mask: torch.Tensor | None) -> bool:
    """Returns whether positions restart between two tokens that are not padding."""
    if not isinstance(positions, torch.Tensor) or positions.ndim != 2:
        return False
    restarts = (positions[:, 1:] == 0) & (positions[:, :-1] > 0)
    if mask is not None and mask.shape == positions.shape:
        restarts &= (mask[:, 1:] * mask[:, :-1]).bool().to(restarts.device)
    return bool(restarts.any())
