"""transformers' Trainer and Seq2SeqTrainer, which here take a feed wherever they take a dataset."""

from fastfeed.integrations.trainer.trainer import Seq2SeqTrainer, Trainer

__all__ = ["Seq2SeqTrainer", "Trainer"]
