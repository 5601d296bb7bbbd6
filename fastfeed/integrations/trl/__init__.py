"""TRL's SFTTrainer, which here takes a feed as a dataset. TRL's other trainers need only `fuse(model)`."""

from fastfeed.integrations.trl.trainer import SFTTrainer

__all__ = ["SFTTrainer"]
