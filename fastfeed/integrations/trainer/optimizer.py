"""Put fastfeed's AdamW in the place of Trainer's default optimizer, and let it clip inside its step."""

from typing import Any

from accelerate import DistributedType
from transformers import TrainerCallback, TrainingArguments

from fastfeed.integrations.trainer.base import BaseTrainer, replaced
from fastfeed.optim.adamw import SKIPPED, AdamW

BACKENDS_WITH_OPTIMIZERS = (DistributedType.DEEPSPEED, DistributedType.MEGATRON_LM, DistributedType.XLA)
GRADIENT_EVENTS = ("on_pre_optimizer_step", "on_optimizer_step")


class DefaultAdamW(BaseTrainer):
    _adamw: Any = None  # the optimizer, if fastfeed's has replaced the default

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        if self._has_other_optimizer():
            return super().create_optimizer(*args, **kwargs)
        given = self.args
        options = {"lr": given.learning_rate, "betas": (given.adam_beta1, given.adam_beta2), "eps": given.adam_epsilon}
        with replaced(self, "optimizer_cls_and_kwargs", (AdamW, options)):
            self._adamw = super().create_optimizer(*args, **kwargs)
        return self._adamw

    def _has_other_optimizer(self) -> bool:
        """Returns whether the user has chosen an optimizer, or the backend has its own."""
        if self.optimizer or self.optimizer_cls_and_kwargs or self._overrides("get_optimizer_cls_and_kwargs"):
            return True
        is_fsdp1 = self.is_fsdp_enabled and not self.accelerator.is_fsdp2
        of_backend = is_fsdp1 or self.accelerator.distributed_type in BACKENDS_WITH_OPTIMIZERS
        return of_backend or self.args.optim != TrainingArguments.default_optim

    def _has_gradient_callback(self) -> bool:
        """Returns whether a callback may look at the gradients, which Trainer promises it unscaled and clipped."""
        return any(
            getattr(getattr(callback, event), "__func__", None) is not getattr(TrainerCallback, event)
            for callback in self.callback_handler.callbacks
            for event in GRADIENT_EVENTS
        )

    def _clips_in_step(self) -> bool:
        """Returns whether fastfeed's AdamW clips inside its step, and sets its `max_grad_norm` to match."""
        in_use = getattr(self.optimizer, "optimizer", self.optimizer)  # inside accelerate's wrapper
        if in_use is not self._adamw or self._adamw is None:
            return False
        in_step = not (self._overrides("_clip_grad_norm", "_get_grad_norm") or self._has_gradient_callback())
        self._adamw.max_grad_norm = self.args.max_grad_norm if in_step and self.args.max_grad_norm > 0 else None
        return in_step

    def _clip_grad_norm(self, model: Any) -> Any:
        return None if self._clips_in_step() else super()._clip_grad_norm(model)

    def _get_grad_norm(self, model: Any, grad_norm: Any = None) -> Any:
        return None if self._clips_in_step() else super()._get_grad_norm(model, grad_norm)

    def _maybe_log_save_evaluate(self, loss: Any, grad_norm: Any, *args: Any, **kwargs: Any) -> Any:
        if grad_norm is None and self._adamw is not None:
            grad_norm = self._adamw.grad_norm
            may_skip = self._adamw.max_grad_norm and not self.args.fp16  # in fp16, overflows are usual
            if may_skip and self.control.should_log and grad_norm is not None and not grad_norm.isfinite():
                self._warn(SKIPPED)
        return super()._maybe_log_save_evaluate(loss, grad_norm, *args, **kwargs)
