"""Checks a batch before a model's forward: finds how its documents are marked, and refuses what would go wrong.

Most checks read the batch's hints. They synchronize only if the model is known to mix documents. Hints belong to real
tensors, so under torch.compile the checks are an op, which runs at every step.
"""

from typing import Any

import torch

from fastfeed import hints
from fastfeed.backends.devices import is_capturing
from fastfeed.models import fusion
from fastfeed.models.attention import documents, varlen
from fastfeed.models.fusion import Call, has_any, this_thread, untraced, warn_once
from fastfeed.models.packing import verdict
from fastfeed.models.traits import Traits, context_of, has_position_table

NO_OFFSETS = (
    "this batch is packed, and flash attention finds documents only in a batch of one row; "
    "pass the whole batch to the model, or pass pack=False"
)
IDS_AS_LABELS = (
    "this batch is packed, so with labels=input_ids the model would learn its padding, and each document's "
    "start from the one before; pass the batch's own `labels`, as model(**batch) does"
)
REPLACED_LABELS = (
    "this packed batch has new `labels` and no `shift_labels`, so each document's start is learnt from the one before "
    "unless `labels` is -100 wherever `position_ids` is 0; mask those, or keep `shift_labels` in the batch"
)

_context_of = untraced(context_of)


def prepare(model: Any, traits: Traits, kwargs: dict[str, Any]) -> Call:
    """Checks the outermost call of a fused model, and returns what it decided. It edits `kwargs`."""
    call = Call(model._fusion.owner)
    if fusion.is_generation(kwargs):
        return call
    name = fusion.input_name(kwargs)
    if name == "input_ids":
        this_thread.embedded = None  # whatever was embedded before, it is not this call's input
    if name is None or not traits.is_causal(model):
        _drop_unread_cache(model, traits, kwargs, call)
        return call

    takes_use_cache = traits.takes("use_cache")
    error, call.boundary = verdict.of_arguments(model, kwargs, takes_use_cache)
    mask = kwargs.get("attention_mask")
    may_look = call.boundary == "restart" and kwargs["position_ids"].is_cpu and not torch.compiler.is_compiling()
    if may_look and not documents.starts(kwargs["position_ids"], "restart", mask).any():
        call.boundary = None  # so that an ordinary call needs no probe
    _drop_unread_cache(model, traits, kwargs, call)
    if call.boundary and error is None:
        caches = takes_use_cache and verdict.builds_cache(model, kwargs)
        error, call.takes_stand_in = verdict.of_model(model, kwargs[name].device, mask is not None, caches)
    _guard(model, kwargs, name, error, call.boundary)

    if error:  # it was not raised, so each row holds one document
        call.boundary = None
    elif call.boundary and varlen.is_flash(model.config) and traits.takes("cu_seq_lens_q"):
        kwargs |= varlen.flash_arguments(kwargs["position_ids"].expand(kwargs[name].shape[:2]))
    elif not call.boundary:
        _take_over_documents(model, kwargs, call, kwargs[name].device, takes_use_cache)
    return call


def check_unmodified(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Refuses a feed's packed batch if a model that is not fused would mix its documents."""
    error, boundary = verdict.of_arguments(model, kwargs, takes_use_cache=True)
    if boundary == "restart":
        error = verdict.BUILDS_CACHE if kwargs.get("attention_mask") is None else verdict.HAS_MASK
    elif boundary and varlen.is_flash(model.config) and len(kwargs["position_ids"]) > 1:
        error = NO_OFFSETS
    if error and _is_packed([*args[:1], *kwargs.values()]):
        raise ValueError(error)


def _take_over_documents(
    model: Any, kwargs: dict[str, Any], call: Call, device: torch.device, takes_use_cache: bool
) -> None:
    """Spares the T x T mask that sdpa gets from a collator which passes the documents' offsets, as TRL's does.

    Such a batch is never refused, since a model that fails the probe may keep its documents apart by those offsets.
    """
    if torch.compiler.is_compiling() or not verdict.is_masked_by_positions(model, kwargs, takes_use_cache):
        return
    _, call.takes_stand_in = verdict.of_model(model, device, False, False)
    if call.takes_stand_in:
        call.boundary = "jump"
        call.may_read_positions = True


def _drop_unread_cache(model: Any, traits: Traits, kwargs: dict[str, Any], call: Call) -> None:
    """Passes `use_cache=False` where no one will read the key-value cache.

    Training never reads it. An evaluation on `labels` alone may carry it to the next call.
    """
    takes_use_cache = "use_cache" in traits.keywords or (traits.takes_any and traits.is_causal(model))
    if not takes_use_cache or kwargs.get("use_cache") is not None or has_any(kwargs, fusion.CACHES):
        return
    is_training = model.training or torch.is_grad_enabled()
    has_targets = has_any(kwargs, fusion.TARGETS if is_training else ("shift_labels",))
    if call.boundary:
        is_unread = has_targets or (not torch.compiler.is_compiling() and hints.served(kwargs["position_ids"]))
    else:  # with neither a cache nor a mask, transformers would begin to take jumps in positions for documents
        has_positions = has_any(kwargs, ("position_ids", "decoder_position_ids"))
        is_safe = not has_positions or kwargs.get("attention_mask") is not None
        is_unread = has_targets and is_safe and (traits.parent or traits).has_transformers_forward
    if is_unread:
        kwargs["use_cache"] = False


def _guard(model: Any, kwargs: dict[str, Any], name: str, error: str | None, boundary: str | None) -> None:
    """Runs `_check` now, or puts it into the graph that is being compiled."""
    inputs = kwargs[name]
    context = _context_of(model)
    if context is not None and inputs.shape[1] <= context:
        context = None
    padding = kwargs.get("attention_mask") if boundary else None
    positions = kwargs.get("position_ids")
    tensors = kwargs.get("input_ids"), kwargs.get("labels"), kwargs.get("shift_labels"), positions, padding
    arguments = model._fusion.key, *tensors, inputs.shape[1], error, boundary, context
    if not torch.compiler.is_compiling():
        if _check(*arguments):
            kwargs["position_ids"] = kwargs["position_ids"] % context
    else:  # pragma: no cover, since Dynamo traces these lines and Python never runs them
        checks_labels = kwargs.get("labels") is not None and boundary and kwargs.get("shift_labels") is None
        if error or context or checks_labels:
            kwargs[name] = inputs + _traced_check(inputs.device, *arguments)


def _check(
    key: str,
    ids: torch.Tensor | None,
    labels: torch.Tensor | None,
    shift_labels: torch.Tensor | None,
    positions: torch.Tensor | None,
    padding: torch.Tensor | None,
    length: int,
    error: str | None,
    boundary: str | None,
    context: int | None,
) -> bool:
    """Raises `error` if the batch is packed, and checks its labels and the length of its documents.

    `context` is None unless the rows are longer than it. Returns whether a row's padding, which counts its positions
    from 0 as a document does, would run past the end of the model's table of positions.
    """
    if error:
        if _is_packed([ids, labels, shift_labels, positions, this_thread.embedded]):
            raise ValueError(error)
        if boundary and positions is not None and _shows_documents(positions, boundary, padding):
            raise ValueError(error)
    if labels is not None and shift_labels is None and positions is not None and boundary:
        _check_packed_labels(key, labels, positions)
    if context is None:
        return False
    has_table = has_position_table(fusion.model_of(key))
    if (longest := _longest(positions, length)) > context:
        what = f"rows of {length} tokens are" if positions is None else f"a document of {longest} tokens is"
        message = f"{what} longer than the model's context; pass seq_len={context}"
        if has_table:  # on a GPU, the unmodified model ends in a device-side assert
            raise ValueError(message)
        warn_once(fusion.model_of(key), "context", f"{message}, unless you mean to extend it")
    served = hints.of_positions(positions) if has_table and positions is not None else None
    return bool(served and served.documents().padding.max() > context)


@torch.library.custom_op(
    "fastfeed::check_batch",
    mutates_args=(),
    schema="(Device device, str key, Tensor? ids, Tensor? labels, Tensor? shift_labels, Tensor? positions, "
    "Tensor? padding, SymInt length, str? error, str? boundary, SymInt? context) -> Tensor",
)
def _traced_check(device: torch.device, *arguments: Any) -> torch.Tensor:
    """Returns 0, to be added to the inputs: the compiler removes an op whose result is not used."""
    if _check(*arguments):
        *_, context = arguments
        raise ValueError(f"a row's padding is longer than the model's context; to compile it, pass seq_len={context}")
    return torch.zeros((), dtype=torch.int64, device=device)


_traced_check.register_fake(lambda device, *_: torch.empty((), dtype=torch.int64, device=device))


def _is_packed(values: list[Any]) -> bool:
    """True if any of these is a feed's tensor with more than one document in a row."""
    return any(served and served.joins_documents() for served in map(hints.served, values))


def _check_packed_labels(key: str, labels: torch.Tensor, positions: torch.Tensor) -> None:
    """A document's first token must not be a target, since the token before it is another document's."""
    served = hints.served(labels)
    if (served and served.key == "labels") or labels.shape != positions.shape or not _is_packed([positions]):
        return
    if served and served.key == "input_ids":
        raise ValueError(IDS_AS_LABELS)
    if not (labels.is_cpu and positions.is_cpu) or (labels[documents.starts(positions)] >= 0).any():
        warn_once(fusion.model_of(key), "replaced labels", REPLACED_LABELS)


def _shows_documents(positions: torch.Tensor, boundary: str, padding: torch.Tensor | None) -> bool:
    """True if positions that have no usable hint start a second document in a row. It synchronizes."""
    served = hints.served(positions)
    if (served and not served.is_edited) or is_capturing(positions.device):
        return False
    return bool(documents.starts(positions, boundary, padding).any())


def _longest(positions: torch.Tensor | None, length: int) -> int:
    """Returns the length of the longest document, or 0 if finding it would synchronize."""
    if positions is None:
        return length
    if served := hints.of_positions(positions):
        return int(served.documents().lengths.max(initial=0))
    return int(positions.max()) + 1 if positions.device.type == "cpu" else 0
