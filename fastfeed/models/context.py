"""How many positions a model has."""

from typing import Any

import torch

NAMES = ("max_position_embeddings", "max_target_positions", "max_seq_len")


def context_of(model: Any) -> int | None:
    """Recurrent models and those with ALiBi may have none."""
    return context_in(model.config)


def context_in(config: Any) -> int | None:
    config = config.get_text_config(decoder=True) if config.sub_configs else config
    sizes = (getattr(config, name, None) for name in NAMES)
    return next((size for size in sizes if isinstance(size, int) and size > 0), None)


def has_position_table(model: Any) -> bool:
    """Whether positions index a table that ends with the context. Some tables keep two more rows, for padding."""
    context = context_of(model) or 0
    embeddings = [module for module in model.modules() if isinstance(module, torch.nn.Embedding)]
    sizes = [module.num_embeddings for module in embeddings if module is not model.get_input_embeddings()]
    is_learnt = any(context <= size <= context + 2 for size in sizes)
    return is_learnt or any(buffer.ndim == 2 and len(buffer) == context for buffer in model.buffers())
