"""Whether a fused model may take packed rows, and through which kind of mask. It is probed once, at first use."""

from typing import Any, NamedTuple

import torch

from fastfeed.backends import toolchain
from fastfeed.backends.devices import is_capturing
from fastfeed.models.attention import masks
from fastfeed.models.attention.document_mask import Plan
from fastfeed.models.fusion import untraced
from fastfeed.models.packing import probe


class Verdict(NamedTuple):
    fault: str | None
    takes_stand_in: bool  # whether the mask goes to sdpa and nowhere else


@untraced
def obstacle(model: Any, device: torch.device, builds_masks: bool) -> str | None:
    """Why packed rows are refused, if they are."""
    fault = probe.adapter_fault(model) or _verdict(model, device, builds_masks).fault
    return fault and probe.refusal(model, fault)


@untraced
def takes_stand_in(model: Any, device: torch.device) -> bool:
    return _verdict(model, device, True).takes_stand_in


def _verdict(model: Any, device: torch.device, builds_masks: bool) -> Verdict:
    verdicts = model._fusion.verdicts
    key = model.config._attn_implementation, builds_masks
    if key not in verdicts:
        if device.type == "meta" or is_capturing(device):  # no value can be read
            return Verdict(None, takes_stand_in=False)
        verdicts[key] = judge(model, device, builds_masks)
    return verdicts[key]


def judge(model: Any, device: torch.device, builds_masks: bool) -> Verdict:
    plans: list[Plan] = []

    def fault(stands_in: bool) -> str | None:
        def run(ids: torch.Tensor, positions: torch.Tensor | None) -> torch.Tensor:
            arguments = probe.arguments(model._stock_class.forward, model.config, ids, positions)
            plans.append(Plan(positions, stands_in=stands_in))
            with masks.following(plans[-1] if builds_masks else None):
                return model._stock_class.forward(model, **arguments).logits

        try:
            return probe.fault(model, run, device)
        except Exception as error:
            if isinstance(error, torch.OutOfMemoryError) or "same device" in str(error):  # not a matter of packing
                raise
            return f"could not be tried on packed rows ({toolchain.describe(error)})"

    if builds_masks and model.config._attn_implementation == "sdpa" and fault(stands_in=True) is None:
        return Verdict(None, takes_stand_in=not any(plan.unknown_uses for plan in plans))
    return Verdict(fault(stands_in=False), takes_stand_in=False)
