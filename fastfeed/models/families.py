"""The models that `fuse` knows."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Family:
    """A model whose logits are exactly `lm_head(backbone(...).last_hidden_state)`."""

    attention: str  # the class of its attention layers
    output: str  # the class in transformers.modeling_outputs that it returns


FAMILIES = {
    "GPT2LMHeadModel": Family("GPT2Attention", "CausalLMOutputWithCrossAttentions"),
    "LlamaForCausalLM": Family("LlamaAttention", "CausalLMOutputWithPast"),
}


def family_of(kind: type) -> Family:
    """A subclass is as good as its parent, unless it has a forward or a loss of its own."""
    owner = next((base for base in kind.__mro__ if {"forward", "loss_function"} & vars(base).keys()), kind)
    if owner.__name__ not in FAMILIES or not owner.__module__.startswith("transformers.models."):
        raise TypeError(
            f"fuse() cannot fuse a {kind.__name__} exactly; it knows {' and '.join(FAMILIES)}. "
            "For another model, call linear_cross_entropy on its last hidden state"
        )
    return FAMILIES[owner.__name__]
