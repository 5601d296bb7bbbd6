"""TRL's SFTTrainer, taking feeds where it takes datasets. TRL's other trainers need only `fuse(model)`."""

from fastfeed.integrations.trl.trainer import SFTTrainer

__all__ = ["SFTTrainer"]
