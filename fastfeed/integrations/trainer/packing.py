"""Keep packed documents apart under Trainer, or refuse them. A fused model sees to most of that by itself."""

from typing import Any

import torch

from fastfeed.backends import toolchain
from fastfeed.integrations.trainer.batches import Batch
from fastfeed.models import inside_peft, is_fused
from fastfeed.models.attention import varlen
from fastfeed.models.packing import probe
from fastfeed.notices import notice


def check_adapters(model: Any) -> None:
    if fault := probe.adapter_fault(model):
        raise ValueError(probe.refusal(inside_peft(model), fault))


class KeepApart:
    """An edit of each packed batch. The first one probes the model, which by then is sharded and on its device."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._passed: tuple[int, str | None] | None = None  # the model, and its attention implementation

    def __call__(self, batch: Batch) -> Batch:
        model = self._trainer.accelerator.unwrap_model(self._trainer.model, keep_torch_compile=False)
        inner = inside_peft(model)
        if is_fused(inner):
            return batch
        config = getattr(inner, "config", None)
        subject = id(inner), getattr(config, "_attn_implementation", None)
        if subject != self._passed:
            self._probe(self._trainer.model if self._trainer.is_fsdp_enabled else model, inner)
            self._passed = subject
        return batch | varlen.flash_arguments(batch["position_ids"]) if varlen.is_flash(config) else batch

    def _probe(self, model: Any, inner: torch.nn.Module) -> None:
        try:
            with self._trainer.accelerator.autocast():
                fault = probe.fault_of_stock(model, self._trainer.args.device)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # a model of the user's own may need other arguments, or return no logits
            notice(
                f"fastfeed could not check that this {type(inner).__name__} keeps packed documents apart "
                f"({toolchain.describe(error)}); see that it attends by `position_ids`, or pass pack=False"
            )
            return
        if fault:
            raise ValueError(probe.refusal(inner, fault))
