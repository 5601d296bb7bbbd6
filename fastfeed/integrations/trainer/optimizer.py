"""fastfeed's AdamW in place of Trainer's default optimizer."""

from typing import Any

import transformers
from accelerate import DistributedType

from fastfeed.optim import AdamW

WITH_OWN_OPTIMIZERS = (DistributedType.DEEPSPEED, DistributedType.MEGATRON_LM, DistributedType.XLA)
SEE_GRADIENTS = ("on_pre_optimizer_step", "on_optimizer_step")


def in_place_of_default(trainer: Any) -> tuple[type, dict[str, Any]] | None:
    """The class and its options, unless the user has chosen an optimizer or the backend manages its own."""
    args, accelerator = trainer.args, trainer.accelerator
    if (
        trainer.optimizer
        or trainer.optimizer_cls_and_kwargs
        or args.optim != transformers.TrainingArguments.default_optim
    ):
        return None
    if accelerator.distributed_type in WITH_OWN_OPTIMIZERS or (trainer.is_fsdp_enabled and not accelerator.is_fsdp2):
        return None
    return AdamW, {"lr": args.learning_rate, "betas": (args.adam_beta1, args.adam_beta2), "eps": args.adam_epsilon}


def has_gradient_callback(trainer: Any) -> bool:
    """Trainer promises such a callback gradients that are unscaled and clipped already."""
    callbacks = trainer.callback_handler.callbacks
    return any(
        getattr(getattr(callback, event), "__func__", None) is not getattr(transformers.TrainerCallback, event)
        for callback in callbacks
        for event in SEE_GRADIENTS
    )
