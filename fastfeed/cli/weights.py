"""Loads and saves a model's weights: whole, with the linear layers in 4 bits, or as LoRA adapters alone."""

import collections
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import BitsAndBytesConfig, GenerationConfig, PreTrainedConfig, PreTrainedModel

from fastfeed import pretrained
from fastfeed.cli.settings import Settings, require

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
GENERATION_CONFIG = "generation_config.json"
BITSANDBYTES = "bitsandbytes"
HAS_ADAPTERS_EMBEDDINGS = "has_adapters_embeddings"  # marks a base whose embeddings came with its adapters


def _quantization(config: PreTrainedConfig) -> dict[str, Any]:
    return dict(getattr(config, "quantization_config", None) or {})


def stored_bits(config: PreTrainedConfig) -> int | None:
    """Returns the bits of a quantized checkpoint. FP8 gives None, since transformers may dequantize it on loading."""
    stored = _quantization(config)
    if stored.get("quant_method") == BITSANDBYTES:
        return 4 if stored.get("load_in_4bit") else 8
    return stored.get("bits")


def check_trainable(settings: Settings, config: PreTrainedConfig) -> None:
    """Refuses a use of quantized weights that could not be loaded, trained or saved."""
    if settings.four_bit and not settings.lora:
        raise ValueError("--4bit freezes the model, so only adapters can be trained; add --lora 16")
    if stored_bits(config) and not settings.lora:
        raise needs_adapters(settings.model)
    if settings.fp8 and not settings.lora:
        raise ValueError("--fp8 is for frozen weights; add --lora 16, or pass --no-fp8")
    if settings.fp8 and (settings.four_bit or stored_bits(config) or settings.compile):
        raise ValueError("--fp8 works neither on quantized weights nor with --compile; pass --no-fp8")
    _check_loadable(settings.model, config, settings.four_bit)


def needs_adapters(name: str) -> ValueError:
    return ValueError(f"the weights of {name} are quantized, and cannot be trained; pass --lora 16 with such a model")


def _check_loadable(name: str, config: PreTrainedConfig, four_bit: bool) -> None:
    method = _quantization(config).get("quant_method")
    if four_bit and method and (method, stored_bits(config)) != (BITSANDBYTES, 4):
        raise ValueError(f"{name} is quantized already, in another way; leave --4bit out")
    if four_bit or method == BITSANDBYTES:
        require(BITSANDBYTES, "4bit", "--4bit" if four_bit else "a quantized model")


def auto_class(config: PreTrainedConfig, text_only: bool = False) -> Any:
    """Returns the class that loads a model. A vision-language model keeps its vision tower, unless `text_only`."""
    is_causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or hasattr(config, "auto_map")
    has_vision = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and not config.is_encoder_decoder
    if has_vision and not (is_causal and text_only):
        return transformers.AutoModelForImageTextToText
    if not is_causal:
        raise ValueError(f"{config.name_or_path} is a {config.model_type}, which is no causal language model; name one")
    return transformers.AutoModelForCausalLM


def load(
    kind: Any, name: str, config: PreTrainedConfig, dtype: torch.dtype | str, device: torch.device, four_bit: bool
) -> tuple[PreTrainedModel, list[str]]:
    """Loads a whole model with an `auto_class`. Also names the weights that its files lack, which are left random."""
    _check_loadable(name, config, four_bit)
    options: dict[str, Any] = {"device_map": {"": device}} if four_bit or stored_bits(config) else {}
    if four_bit and not stored_bits(config):
        options["quantization_config"] = BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype=dtype
        )
    model, report = pretrained.model(kind, name, dtype=dtype, output_loading_info=True, **options)
    for module in model.modules():
        # On a CPU with AVX-512, bitsandbytes would repack a weight in eval mode, in a layout that cannot be trained.
        if hasattr(module, "support_avx512bf16_for_cpu"):
            vars(module)["support_avx512bf16_for_cpu"] = False
    return model if options else model.to(device), sorted(report["missing_keys"])


def merged(adapted: Any) -> PreTrainedModel:
    """Adds adapters into their base. A tied layer that has one is untied first, or its twin would change with it."""
    from peft.tuners.trainable_tokens import TrainableTokensLayer
    from peft.tuners.tuners_utils import BaseTunerLayer

    users = collections.Counter(id(weight) for _, weight in adapted.named_parameters(remove_duplicate=False))
    for layer in adapted.modules():
        if isinstance(layer, BaseTunerLayer) and not isinstance(layer, TrainableTokensLayer):  # twins share those rows
            base: Any = layer.get_base_layer()
            if users[id(getattr(base, "weight", None))] > 1:
                base.weight = torch.nn.Parameter(base.weight.detach().clone(), requires_grad=False)
                adapted.config.tie_word_embeddings = adapted.config.get_text_config().tie_word_embeddings = False
    return adapted.merge_and_unload()


class Adapters:
    """Stands in for a model with adapters when it is saved or restored, so that no frozen weight is stored."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self.with_embeddings = getattr(model, HAS_ADAPTERS_EMBEDDINGS, False)

    def state_dict(self) -> dict[str, torch.Tensor]:
        import peft

        return peft.get_peft_model_state_dict(self.model, save_embedding_layers=self.with_embeddings)

    def load_state_dict(self, state: dict[str, torch.Tensor]) -> None:
        import peft

        if state.keys() != self.state_dict().keys():
            raise ValueError("the adapters are for other layers")
        peft.set_peft_model_state_dict(self.model, state)


def save(model: PreTrainedModel | Adapters, folder: Path, shard_size: int | str, state: Any = None) -> None:
    """`state` takes the place of a sharded model's own weights."""
    if isinstance(model, Adapters):
        model.model.save_pretrained(folder, save_embedding_layers=model.with_embeddings)
        (folder / "README.md").unlink(missing_ok=True)  # an empty model card, which might replace the user's own
        return
    # `save_pretrained` refuses some generation configs that load well, such as a temperature with no sampling.
    generation, model.generation_config = model.generation_config, GenerationConfig()
    try:
        model.save_pretrained(folder, state_dict=state, max_shard_size=shard_size)
    finally:
        model.generation_config = generation
    generation.to_json_file(folder / GENERATION_CONFIG)
