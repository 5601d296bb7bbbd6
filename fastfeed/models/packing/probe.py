"""Finds out whether a model keeps packed documents apart, by running it on a few short rows.

No list of families could say: it depends on the layers, the attention implementation, adapters and versions.
"""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F

from fastfeed.backends.fast_paths import checking, keeping_random_state, without_kept_casts
from fastfeed.models.attention import varlen
from fastfeed.models.fusion import inside_peft
from fastfeed.upstream.transformers import implementation_of

LENGTHS = (5, 4, 7)  # each row holds three documents of these lengths
# The gaps that summing in another order can leave in the logits, after many layers.
ROUNDING = {torch.bfloat16: 0.1, torch.float16: 0.03}
TF32_ROUNDING = 0.01
FP32_ROUNDING = 1e-3
MOST_COARSENESS = 0.2  # the most that is allowed for the logits' last bit. Wrong positions move GPT-2's by 2.9
LEAST_LEAK = 1e-5
LEAKS = "lets packed documents see each other"
MISPLACES = "does not treat a packed document as it would treat it alone"
LOOKS_AHEAD = "looks at later tokens, which a mask for packed documents would hide"

Run = Callable[..., torch.Tensor]  # takes the arguments of a model, and returns its logits


def fault(model: torch.nn.Module, run: Run, device: torch.device) -> str | None:
    """Returns what goes wrong with packed rows, or None. The model's modes stay as they were.

    Each call has two rows, since transformers treats a single one differently, and all have one shape, so that they
    round alike. For that too, a hybrid's last document starts a new chunk of its recurrent layers.
    """
    from fastfeed.models.layers import recurrent  # it imports transformers, which `import fastfeed` must not

    first, middle, last = LENGTHS
    if chunk := recurrent.chunk_of(model):
        middle = chunk - first
    with checking(device), _undisturbed(model, device):
        ids = _ids(model, device, first + middle + last)
        positions = torch.cat([torch.arange(length, device=device) for length in (first, middle, last)]).repeat(2, 1)
        changed = ids.clone()
        changed[:, first : first + middle] = ids[:, :middle]
        packed = run(input_ids=ids, position_ids=positions)
        other = run(input_ids=changed, position_ids=positions)
        # With no mask, a GPU would take another attention kernel than for packed rows, which rounds in its own way.
        mask = F.pad(torch.ones_like(ids[:, 1:]), (0, 1))
        alone = run(input_ids=ids.roll(last, 1), attention_mask=mask)[:, :last]
        if not packed.shape[:2] == other.shape[:2] == ids.shape:
            return MISPLACES
        rounding = _rounding(packed.dtype, device)
        noise = _gap(packed[:, :first], other[:, :first])  # no causal model moves what comes before a change
        has_experts = any("expert" in name for name, _ in model.named_modules())  # their matmuls change shape
        if _gap(packed[:, -last:], other[:, -last:]) > max(4 * noise, LEAST_LEAK, has_experts * rounding / 10):
            return LEAKS
        if _gap(packed[:, -last:], alone) > rounding + _coarseness(alone):
            return MISPLACES
        return LOOKS_AHEAD if _looks_ahead(run, ids) else None


def _looks_ahead(run: Run, ids: torch.Tensor) -> bool:
    changed = torch.cat([ids[:, : LENGTHS[0]], ids[:, LENGTHS[0] :].flip(0)], 1)
    logits, other = (run(input_ids=each)[:, : LENGTHS[0]] for each in (ids, changed))
    return _gap(logits, other) > _rounding(logits.dtype, ids.device)


def fault_of_unmodified(model: Any, device: torch.device, **overrides: Any) -> str | None:
    """Probes a model that is not fused. An override of None leaves that argument out."""
    inner = inside_peft(model)

    def run(**rows: torch.Tensor) -> torch.Tensor:
        given = arguments(type(inner).forward, getattr(inner, "config", None), rows) | overrides
        output = model(**{name: value for name, value in given.items() if value is not None})
        return output if isinstance(output, torch.Tensor) else output["logits"]

    return fault(model, run, device)


def adapter_fault(model: Any) -> str | None:
    """Returns the fault of a PEFT method that treats a row as one sequence, in a way that the probe cannot see."""
    for config in getattr(model, "peft_config", {}).values():
        if config.is_prompt_learning:
            return "under prompt or prefix tuning puts virtual tokens before each row, not before each document"
        if getattr(config, "alora_invocation_tokens", None):
            return "under activated LoRA switches the adapter on for a row, not for each document"
    return None


def sees_the_future(model: Any, device: torch.device) -> bool:
    """True if a later token moves an earlier one's logits, as in an encoder that was loaded as a causal model."""
    with checking(device), _undisturbed(model, device):
        return _looks_ahead(lambda **rows: model(**rows).logits, _ids(model, device, sum(LENGTHS)))


def arguments(forward: Any, config: Any, rows: dict[str, Any]) -> dict[str, Any]:
    """Returns the keywords for one call of the probe, less those that `forward` does not take."""
    given = {"use_cache": False} | rows
    if "position_ids" in rows and varlen.is_flash(config):
        given |= varlen.flash_arguments(rows["position_ids"])
    if not getattr(config, "return_dict", True):
        given["return_dict"] = True
    parameters = inspect.signature(forward).parameters
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return given
    return {name: value for name, value in given.items() if name in parameters}


def refusal(model: Any, fault: str) -> str:
    """Returns the error message for a model with this fault."""
    implementation = implementation_of(getattr(model, "config", None))
    attention = f" with {implementation} attention" if implementation not in (None, "sdpa", "eager") else ""
    other = ', or load the model with attn_implementation="sdpa"' if attention else ""
    return f"this {type(model).__name__}{attention} {fault}; build the feed with pack=False{other}"


def _ids(model: Any, device: torch.device, length: int) -> torch.Tensor:
    """Returns two rows of low ids, which are in every vocabulary and stand for no image or sound."""
    sizes = [module.num_embeddings for module in model.modules() if isinstance(module, torch.nn.Embedding)]
    config = getattr(model, "config", None)
    vocab = getattr(config, "vocab_size", None) or max(sizes, default=2)
    return (torch.arange(2 * length, device=device).view(2, -1) * 5 + 3) % min(vocab, 61)


def _gap(logits: torch.Tensor, expected: torch.Tensor) -> float:
    """Returns the distance between the two, relative to how much the logits differ from token to token."""
    usable = expected.isfinite() & (expected > torch.finfo(expected.dtype).min / 2)  # some models rule ids out
    logits = _centred(logits, usable)
    expected = _centred(expected, usable)
    spread = (expected - expected.mean((0, 1))).norm()
    return float((logits - expected).norm() / spread.clamp(min=torch.finfo(spread.dtype).tiny))


def _coarseness(logits: torch.Tensor) -> float:
    """Returns the gap that the logits' last bit can make. GPT-2's logits lie near -100, where bf16 steps by 0.5."""
    signs = torch.arange(logits.shape[-1], device=logits.device) % 2 * 2 - 1
    return min(_gap(logits.float() * (1 + signs * torch.finfo(logits.dtype).eps / 4), logits), MOST_COARSENESS)


def _centred(logits: torch.Tensor, usable: torch.Tensor) -> torch.Tensor:
    logits = logits.float().where(usable, 0)
    return logits - logits.mean(-1, keepdim=True)


def _rounding(dtype: torch.dtype, device: torch.device) -> float:
    if torch.is_autocast_enabled(device.type):
        dtype = torch.get_autocast_dtype(device.type)
    return ROUNDING.get(dtype, FP32_ROUNDING if device.type == "cpu" else TF32_ROUNDING)


@contextlib.contextmanager
def _undisturbed(model: torch.nn.Module, device: torch.device) -> Iterator[None]:
    """Runs the block in eval mode with no gradients, and then restores the modes and a GPU's random state.

    Autocast must not cache its casts here: the training step would get them, and they have no gradient.
    """
    training = [module for module in model.modules() if module.training]
    for module in training:
        module.training = False  # not by `eval()`, in which some adapters merge their weights
    try:
        with torch.no_grad(), without_kept_casts(), keeping_random_state(device):
            yield
    finally:
        for module in training:
            module.training = True
