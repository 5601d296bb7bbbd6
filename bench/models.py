"""The shapes that are timed and counted. All have random weights, so nothing is downloaded."""

from typing import Any

import torch
from transformers import (
    AutoModelForCausalLM,
    Gemma4TextConfig,
    GPT2Config,
    LlamaConfig,
    MistralConfig,
    Qwen2Config,
    Qwen3_5TextConfig,
    Qwen3Config,
    Qwen3MoeConfig,
)

GPT2 = "GPT-2 small"
SMOLLM2 = "SmolLM2-135M"
QWEN3 = "Qwen3-0.6B"
LLAMA_1B = "Llama 3.2 1B"
LLAMA_8B = "Llama 3.1 8B"
QWEN2 = "Qwen2.5-0.5B"
MISTRAL = "Mistral 7B, with 49,152 tokens"
MIXTURE = "four layers of Qwen3-30B-A3B"
HYBRID = "eight layers of Qwen3.5, 1,024 wide"
GEMMA4 = "twelve layers of Gemma 4, 1,536 wide"

FP32 = "fp32 weights"
BF16 = "bf16 weights"
LORA = "LoRA"  # fp32 adapters of rank 16 on every linear layer of a bf16 base
LORA_DROPOUT = "LoRA with dropout 0.05"
LORA_4_BITS = "LoRA in 4 bits"
WEIGHTS = (FP32, BF16, LORA)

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
LLAMA_3 = {"vocab_size": 128_256, "num_attention_heads": 32, "num_key_value_heads": 8}
SEVEN_BILLION = {"hidden_size": 4096, "intermediate_size": 14_336, "num_hidden_layers": 32}
OTHER_SHAPES: dict[str, tuple[Any, dict[str, Any]]] = {  # which only some benchmarks take
    LLAMA_1B: (LlamaConfig, LLAMA_3 | {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16}),
    LLAMA_8B: (LlamaConfig, LLAMA_3 | SEVEN_BILLION),
    MISTRAL: (MistralConfig, LLAMA_3 | SEVEN_BILLION | {"vocab_size": 49_152, "sliding_window": None}),
    MIXTURE: (
        Qwen3MoeConfig,
        {
            "vocab_size": 151_936,
            "hidden_size": 2048,
            "moe_intermediate_size": 768,
            "num_experts": 128,
            "num_experts_per_tok": 8,
            "norm_topk_prob": True,
            "output_router_logits": True,
            "num_hidden_layers": 4,
            "num_attention_heads": 32,
            "num_key_value_heads": 4,
            "head_dim": 128,
        },
    ),
    HYBRID: (
        Qwen3_5TextConfig,
        {
            "hidden_size": 1024,
            "intermediate_size": 3584,
            "num_hidden_layers": 8,
            "num_attention_heads": 8,
            "num_key_value_heads": 2,
            "linear_num_value_heads": 16,
        },
    ),
    GEMMA4: (
        Gemma4TextConfig,
        {
            "hidden_size": 1536,
            "intermediate_size": 6144,
            "num_hidden_layers": 12,
            "num_kv_shared_layers": 6,
            "num_key_value_heads": 1,
            "final_logit_softcapping": 30.0,
        },
    ),
    QWEN2: (
        Qwen2Config,
        {
            "vocab_size": 151_936,
            "hidden_size": 896,
            "intermediate_size": 4864,
            "num_hidden_layers": 24,
            "num_attention_heads": 14,
            "num_key_value_heads": 2,
        },
    ),
}


def config(name: str, **changes: Any) -> Any:
    kind, sizes = (SHAPES | OTHER_SHAPES)[name]
    return kind(**sizes | changes, tie_word_embeddings=name not in (LLAMA_8B, MISTRAL), bos_token_id=0, eos_token_id=0)


def build(name: str, dtype: torch.dtype = torch.float32, **changes: Any) -> Any:
    return AutoModelForCausalLM.from_config(config(name, **changes), dtype=dtype).train()


def in_4_bits(model: Any, device: torch.device) -> Any:
    """Fills a bf16 model on the meta device one layer at a time, as loading it in NF4 would."""
    from bitsandbytes.nn import Linear4bit, Params4bit

    for name, layer in list(model.model.layers.named_modules()):
        if isinstance(layer, torch.nn.Linear):
            packed = Linear4bit(layer.in_features, layer.out_features, False, torch.bfloat16, device="meta")
            values = torch.empty_like(layer.weight, device=device).normal_(0, 0.02)
            packed.weight = Params4bit(values, False, quant_type="nf4", module=packed).to(device)
            model.model.layers.set_submodule(name, packed)
    for module in model.modules():
        if any(each.is_meta for each in (*module.parameters(False), *module.buffers(False))):
            for each in (*module.to_empty(device=device, recurse=False).parameters(False), *module.buffers(False)):
                each.detach().normal_(0, 0.02)
    model.is_loaded_in_4bit = True
    return model


def with_weights(model: Any, weights: str) -> Any:
    if weights not in (FP32, LORA_4_BITS):
        model = model.to(torch.bfloat16)
    if weights in (FP32, BF16):
        return model
    from peft import LoraConfig, get_peft_model

    transposed = model.config.model_type == "gpt2"
    dropout = 0.05 if weights == LORA_DROPOUT else 0.0
    adapters = LoraConfig(r=16, target_modules="all-linear", lora_dropout=dropout, fan_in_fan_out=transposed)
    return get_peft_model(model, adapters).train()


def thin(name: str) -> Any:
    """At its real depth, and so narrow that its arithmetic takes no time."""
    sizes = {"vocab_size": 16, "hidden_size": 16, "num_attention_heads": 2, "use_cache": False}
    if name == GPT2:
        return build(name, **sizes, attn_pdrop=0.0)  # on a CPU, that dropout would turn one op into a chain
    return build(name, **sizes, intermediate_size=16, num_key_value_heads=1, head_dim=8)
