"""`--lora`: train small adapters beside a frozen model, with peft."""

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from transformers import GenerationConfig, PreTrainedModel

from fastfeed import pretrained

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
GENERATION_CONFIG = "generation_config.json"
LEARNING_RATE = 5e-4  # adapters start from nothing, and take a higher rate than a whole model


def holds_adapters(name: str) -> bool:
    return (Path(name) / ADAPTER_CONFIG).exists()


def base_of(name: str) -> str:
    """The model that holds the frozen weights, which is `name` itself unless that holds adapters."""
    if not holds_adapters(name):
        return name
    import peft

    return pretrained.load(peft.PeftConfig, name).base_model_name_or_path


def check_base(name: str, out: Path) -> None:
    """Adapters are saved without their base, so that must be a whole model which stays where it is."""
    if holds_adapters(name):
        raise ValueError(f"{name} holds adapters, which cannot be the base of others; leave out --lora, or --model")
    if Path(name).resolve() == out.resolve():
        raise ValueError(f"--lora needs the model in {name} to stay as it is; pass another --out")


def add_adapters(model: PreTrainedModel, rank: int, seed: int, rows: Sequence[int] = ()) -> Any:
    """On every linear layer but the head, of which only `rows` are trained. All is in fp32, whatever the base is in."""
    import peft

    torch.manual_seed(seed)
    config = peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear", task_type="CAUSAL_LM")
    if rows:
        config.trainable_token_indices = {_holder_of_rows(model): list(rows)}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fan_in_fan_out")  # peft sets it right for GPT-2, and says so
        adapted = peft.get_peft_model(model, config)
    for parameter in adapted.parameters():
        if parameter.requires_grad:
            parameter.data = parameter.data.float()
    return adapted


def _holder_of_rows(model: PreTrainedModel) -> str:
    """The name of the head, or of the embedding that it is tied to, since peft then changes both."""
    head, embedding = model.get_output_embeddings(), model.get_input_embeddings()
    holder = embedding if head.weight is embedding.weight else head
    return next(name for name, module in model.named_modules() if module is holder)


def trained_rows(model: Any) -> list[int]:
    return next(iter((model.active_peft_config.trainable_token_indices or {}).values()), [])


def beside(base: PreTrainedModel, name: str) -> Any:
    """A run's adapters, not merged: rounding the sums to 4 bits would lose most of what they have learnt."""
    import peft

    _take_generation_config(base, name)
    with pretrained.loading(name):
        return peft.PeftModel.from_pretrained(base, name, torch_device=str(base.device))


def merged(name: str, dtype: torch.dtype | str) -> Any:
    """The base model with a run's adapters added into its weights."""
    import peft

    model = pretrained.model(peft.AutoPeftModelForCausalLM, name, dtype=dtype).merge_and_unload()
    _take_generation_config(model, name)
    return model.requires_grad_()


def _take_generation_config(model: PreTrainedModel, name: str) -> None:
    """Both peft and transformers read only the base's, which may lack the run's stops."""
    if (Path(name) / GENERATION_CONFIG).exists():
        model.generation_config = pretrained.load(GenerationConfig, name)


class Adapters:
    """Stands for the model in a checkpoint and in the run's folder, which then hold no frozen weight."""

    def __init__(self, model: PreTrainedModel) -> None:
        self._model = model

    def state_dict(self) -> dict[str, torch.Tensor]:
        import peft

        return peft.get_peft_model_state_dict(self._model, save_embedding_layers=False)

    def load_state_dict(self, state: dict[str, torch.Tensor]) -> None:
        import peft

        if state.keys() != self.state_dict().keys():
            raise ValueError("the adapters are for other layers")
        peft.set_peft_model_state_dict(self._model, state)

    def save_pretrained(self, folder: Path) -> None:
        self._model.save_pretrained(folder, save_embedding_layers=False)
        (folder / "README.md").unlink(missing_ok=True)  # an empty model card, which might replace the user's own


def read_adapters(folder: Path) -> dict[str, torch.Tensor]:
    try:
        return load_file(folder / ADAPTER_WEIGHTS)
    except SafetensorError as error:
        raise OSError(str(error)) from error
