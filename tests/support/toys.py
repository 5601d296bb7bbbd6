"""Any class in transformers' language-model mappings, at toy size, with inputs that it takes."""

import inspect

import torch
import transformers
from transformers.models.auto import modeling_auto

KINDS = {
    "causal": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "masked": modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    "seq2seq": modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
}
VOCAB = 131
MOST_PARAMETERS = 30_000_000

# A size, and the settings that take it wherever a config has them
SIZES = [
    (VOCAB, "vocab_size src_vocab_size tgt_vocab_size decoder_vocab_size vocab_size_per_layer_input"),
    (32, "hidden_size d_model n_embd embed_dim emb_dim dim word_embed_proj_dim embedding_size embedding_dim lru_width"),
    (32, "attention_hidden_size input_embedding_size output_embedding_size d_latents true_hidden_size"),
    (48, "intermediate_size ffn_dim d_ff n_inner d_inner dff encoder_ffn_dim decoder_ffn_dim ffn_hidden_size dim_ff"),
    (48, "hidden_dim feed_forward_size intermediate_size_mlp dense_intermediate_size mlp_dim"),
    (16, "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size expert_ffn_hidden_size"),
    (16, "moe_shared_expert_intermediate_size q_lora_rank kv_lora_rank o_lora_rank hidden_size_per_layer_input"),
    (2, "num_attention_heads n_head n_heads num_heads attention_heads encoder_attention_heads decoder_attention_heads"),
    (2, "num_key_value_heads num_kv_heads num_encoder_attention_heads num_decoder_attention_heads index_n_heads"),
    (2, "linear_num_key_heads linear_num_value_heads linear_num_heads o_groups num_global_key_value_heads"),
    (16, "head_dim d_kv d_head dim_head kv_channels v_head_dim qk_head_dim global_head_dim index_head_dim"),
    (16, "linear_key_head_dim linear_value_head_dim linear_head_dim attention_head_size"),
    (8, "qk_rope_head_dim qk_nope_head_dim rotary_dim mamba_d_state state_size ssm_state_size mamba_chunk_size"),
    (4, "num_experts num_local_experts n_routed_experts moe_num_experts zero_expert_num mamba_n_heads mamba_num_heads"),
    (2, "num_experts_per_tok moe_topk moe_k top_k_experts experts_per_token moe_top_k num_experts_per_token"),
    (1, "n_group topk_group n_groups mamba_n_groups first_k_dense_replace"),
    (16, "mamba_d_head mamba_head_dim"),
    (64, "mamba_d_ssm max_position_embeddings n_positions max_seq_len max_target_positions"),
    (5, "sliding_window attention_chunk_size"),
    (0, "num_kv_shared_layers"),
]
SIZE_OF = {name: size for size, names in SIZES for name in names.split()}
DEPTHS = "num_hidden_layers n_layer n_layers num_layers encoder_layers decoder_layers num_decoder_layers depth"
DEPTHS += " num_encoder_layers num_blocks"
MAY_BE_NONE = ("num_key_value_heads", "head_dim", "num_experts_per_tok", "n_routed_experts", "n_group", "topk_group")
SWITCHED_ON = {"output_router_logits": True, "initializer_range": 0.1}

# What the rules above cannot guess, by model type
MIXED = {"layer_types": ["linear_attention", "full_attention"]}
# Its attention is not scaled. With larger values, the unmodified toy's own gradients are up to 7e-4 from float64's.
GEMMA4 = {"rms_norm_eps": 1e-2, "initializer_range": 0.02}
REFORMER = {
    "axial_pos_embds": False,
    "attn_layers": ["local", "local"],
    "local_attn_chunk_length": 4,
    "max_position_embeddings": 64,
}
EXCEPTIONS = {
    "bailing_hybrid": {"num_group": 1},
    "bamba": {"attn_layer_indices": [1]},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}, "ffn_config": {"hidden_size": 32}},
    "dots1": {"n_shared_experts": 1},
    "esm": {"vocab_size": VOCAB, "mask_token_id": 1},
    "flint": {"output_router_logits": False},
    "gemma4": {"text_config": GEMMA4},
    "gemma4_text": GEMMA4,
    "granitemoehybrid": MIXED,
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "luke": {"entity_vocab_size": 10},
    "mamba2": {"num_heads": 4, "chunk_size": 8},
    "mimo_v2_flash": {"num_attention_heads": 4},
    "mobilebert": {"intra_bottleneck_size": 32, "embedding_size": 16},
    "nllb-moe": {"encoder_sparse_step": 2, "decoder_sparse_step": 2},
    "perceiver": {"max_position_embeddings": 12},
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
    "reformer": REFORMER,
    "xlstm": {"hidden_size": 128, "embedding_dim": 128},
    "xmod": {"default_language": "en_XX"},
    "zaya": {"num_experts_per_tok": 1},
}


def _shrunk(settings, depth):
    layers = next((settings[name] for name in DEPTHS.split() if isinstance(settings.get(name), int)), None)
    small = {}
    for name, value in settings.items():
        if name == "per_layer_config":  # it names layers of the full depth
            continue
        if isinstance(value, dict) and name.endswith(("config", "encoder", "decoder")):
            value = _shrunk(value, depth)
        elif name in SIZE_OF and (type(value) is int or (value is None and name in MAY_BE_NONE)):
            value = SIZE_OF[name]
        elif name in DEPTHS.split() and isinstance(value, int):
            value = depth
        elif isinstance(value, list) and len(value) == layers and name != "architectures":  # one entry a layer
            kinds = [entry for at, entry in enumerate(value) if entry not in value[:at]]
            value = [SIZE_OF.get(name, entry) for entry in (kinds * depth)[:depth]]
        elif name.endswith(("_token_id", "_token_index")) and isinstance(value, int | list) and value not in (0, 1, 2):
            value = {"pad": 0, "bos": 1, "eos": 2}.get(name[:3], VOCAB - 1 - len(name) % 20)
        elif name in ("pad_token_id", "decoder_start_token_id") and value is None:
            value = 0
        elif ("drop" in name or "jitter" in name) and isinstance(value, float):
            value = 0.0
        small[name] = SWITCHED_ON.get(name, value)
    if "qk_rope_head_dim" in small and "head_dim" in small:
        small["head_dim"] = small["qk_rope_head_dim"]
    return small


def toy(name, attention=None, **overrides):
    """A model of the class `name`, with seeded weights. No bias is 0, so that a lost one shows."""
    kind = getattr(transformers, name)
    overrides = EXCEPTIONS.get(kind.config_class.model_type, {}) | overrides
    defaults = _defaults(kind)
    settings = _merged(_shrunk(defaults, overrides.pop("depth", 2)), overrides)
    if name in KINDS["causal"].values() and not defaults.get("is_encoder_decoder") and "is_decoder" in settings:
        settings["is_decoder"] = True
    if defaults.get("is_encoder_decoder"):
        settings.setdefault("decoder_start_token_id", 0)
    config = kind.config_class(**settings, **({"attn_implementation": attention} if attention else {}))
    with torch.device("meta"):
        if (size := kind(config).num_parameters()) > MOST_PARAMETERS:
            raise ValueError(f"{size:,} parameters")
    torch.manual_seed(0)
    model = kind(config)
    for part, tensor in [*model.named_parameters(), *model.named_buffers()]:
        if part.endswith("bias") and tensor.is_floating_point() and not tensor.any():
            tensor.detach().normal_(std=0.1)
    return model


def _defaults(kind):
    settings = kind.config_class().to_dict()
    return {name: value for name, value in settings.items() if name not in ("model_type", "transformers_version")}


def _merged(settings, overrides):
    for name, value in overrides.items():
        is_nested = isinstance(value, dict) and isinstance(settings.get(name), dict)
        settings[name] = _merged(settings[name], value) if is_nested else value
    return settings


def inputs(model, padded=False, device="cpu"):
    """Two rows of 12 tokens, with some labels ignored."""
    ids = torch.randint(3, 100, (2, 12), generator=torch.Generator().manual_seed(0))
    labels = ids.flip(1).masked_fill(torch.arange(12) >= torch.tensor([[12], [8]]), -100)
    arguments = {"input_ids": ids, "labels": labels}
    if "WhisperForCond" in type(model).__name__:
        frames = 2 * model.config.max_source_positions
        features = torch.linspace(0, 999, 2 * model.config.num_mel_bins * frames).sin().view(2, -1, frames)
        arguments = {"input_features": features, "labels": labels}
    elif padded and "attention_mask" in inspect.signature(model.forward).parameters:
        arguments["attention_mask"] = (labels != -100).long()
    return {name: value.to(device) for name, value in arguments.items()}
