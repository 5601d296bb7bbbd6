"""The shapes that are timed and counted. All have random weights, so nothing is downloaded."""

from typing import Any

from transformers import AutoModelForCausalLM, GPT2Config, LlamaConfig, Qwen3Config

GPT2 = "GPT-2 small"
SMOLLM2 = "SmolLM2-135M"
QWEN3 = "Qwen3-0.6B"

SHAPES: dict[str, tuple[Any, dict[str, Any]]] = {
    GPT2: (GPT2Config, {}),
    SMOLLM2: (
        LlamaConfig,
        {
            "vocab_size": 49_152,
            "hidden_size": 576,
            "intermediate_size": 1536,
            "num_hidden_layers": 30,
            "num_attention_heads": 9,
            "num_key_value_heads": 3,
            "max_position_embeddings": 8192,
        },
    ),
    QWEN3: (
        Qwen3Config,
        {
            "vocab_size": 151_936,
            "hidden_size": 1024,
            "intermediate_size": 3072,
            "num_hidden_layers": 28,
            "num_attention_heads": 16,
            "num_key_value_heads": 8,
            "head_dim": 128,
        },
    ),
}


def build(name: str, **changes: Any) -> Any:
    kind, sizes = SHAPES[name]
    config = kind(**sizes | changes, tie_word_embeddings=True, bos_token_id=0, eos_token_id=0)
    return AutoModelForCausalLM.from_config(config).train()
