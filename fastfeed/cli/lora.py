"""Chooses the layers that `--lora` adapts, and gives them peft's adapters."""

import re
import warnings
from collections.abc import Collection, Sequence
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from fastfeed.cli.settings import Settings

# The parts that choose among experts, keys or streams. Their choices should stay as they were trained.
ROUTER = re.compile(r"(^|\.)(\w*router\w*|gate|\w*expert_gate|indexer|altup)(\.|$)")
UNREACHED = re.compile(r"vision|visual|image|audio|(encoder|cross)_attn")  # by text, though inside a language model
GATE_AND_UP = "gate_up_proj"  # the experts' two input projections, in one tensor


def language_model(model: PreTrainedModel) -> torch.nn.Module:
    """Returns the part of a model that text passes, which leaves out any towers for images or sound."""
    return model if model.config.get_text_config(decoder=True) is model.config else model.get_decoder()


def experts(model: PreTrainedModel) -> dict[str, torch.Tensor]:
    """Returns the experts' weights, by name. They are stacks of matrices, and no linear layers."""
    return {name: each for name, each in model.named_parameters() if each.ndim == 3 and "experts" in name}


def config_for(model: PreTrainedModel, settings: Settings) -> Any:
    """Returns peft's config for the layers that --lora-targets names, or else for all that can take an adapter."""
    import peft

    assert settings.lora is not None
    layers = _linear_layers(model)
    stacks = [name for name, each in experts(model).items() if each.is_floating_point() and each.itemsize > 1]
    stacks = [name for name in stacks if not name.endswith(".weight")]  # peft would take every weight for one
    targets = settings.lora_targets or _last_parts(layers + stacks)
    if settings.lora_targets:  # these two are adapted only on request
        ends = model.get_input_embeddings(), model.get_output_embeddings()
        layers += [name for name, module in model.named_modules() if module in ends]
    # Most checkpoints and tools know the halves of GATE_AND_UP by their own names.
    of_stacks = {each: re.sub(r"\b(gate|up)_proj$", GATE_AND_UP, each) for each in targets}
    for target in targets:
        if not _matching(layers, [target]) and not _matching(stacks, [of_stacks[target]]):
            known = ", ".join(_last_parts(layers + stacks))
            raise ValueError(f"--lora-targets {target} is no layer of this model that can be adapted; it has {known}")

    parameters = sorted({each for each in of_stacks.values() if _matching(stacks, [each])})
    modules = [each for each in targets if _matching(layers, [each])]
    alpha = settings.lora_alpha or 2 * settings.lora
    config = peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=settings.lora,
        lora_alpha=alpha,
        target_modules=modules,
        target_parameters=parameters or None,
        exclude_modules=sorted(_matching(dict(model.named_modules()), modules) - set(layers)) or None,
    )
    if GATE_AND_UP in _last_parts(parameters):  # each half gets the whole rank, as it does when peft chooses
        config.rank_pattern = {rf".*\.{GATE_AND_UP}": 2 * settings.lora}
        config.alpha_pattern = {rf".*\.{GATE_AND_UP}": 2 * alpha}
    set_dropout(config, settings.lora_dropout)
    return config


def set_dropout(config: Any, rate: float) -> None:
    if rate and config.target_parameters:
        cure = "leave it out or, for new adapters, name only other layers with --lora-targets"
        raise ValueError(
            f"--lora-dropout cannot apply to the experts' {' and '.join(config.target_parameters)}; {cure}"
        )
    config.lora_dropout = rate


def _linear_layers(model: PreTrainedModel) -> list[str]:
    """Names the language model's linear layers, without its output layer, its routers and those that it never calls."""
    inside = set(language_model(model).modules()) - {model.get_output_embeddings()}
    names = []
    for name, layer in model.named_modules():
        if layer not in inside or not isinstance(layer, torch.nn.Linear | Conv1D):
            continue
        if ROUTER.search(name) or UNREACHED.search(name):
            continue
        owner, _, last = name.rpartition(".")
        # A state-space layer's kernel reads its other weights itself. A grouped layer is several matrices in one.
        is_state_space = all(hasattr(model.get_submodule(owner), part) for part in ("A_log", "D"))
        if not (is_state_space and last != "in_proj") and not hasattr(layer, "n_groups"):
            names.append(name)
    return names


def _matching(names: Collection[str], targets: Collection[str]) -> set[str]:
    """Returns the names that end with one of the targets, as peft matches them."""
    return {name for name in names if any(f".{name}".endswith(f".{target}") for target in targets)}


def _last_parts(names: Collection[str]) -> list[str]:
    return sorted({name.rpartition(".")[2] for name in names})


def _holder_of_rows(model: PreTrainedModel) -> str:
    """Names the layer that holds the output rows. Given a tied embedding, peft changes both."""
    head, embedding = model.get_output_embeddings(), model.get_input_embeddings()
    holder = embedding if head.weight is embedding.weight else head
    return next(name for name, module in model.named_modules() if module is holder)


def can_train_rows(model: PreTrainedModel, config: Any) -> bool:
    """False if the adapters reach the embedding or the output layer already, or began by changing their base."""
    from peft.tuners.tuners_utils import check_target_module_exists

    ends = model.get_input_embeddings(), model.get_output_embeddings()
    is_reached = any(check_target_module_exists(config, name) for name, each in model.named_modules() if each in ends)
    return not (is_reached or config.modules_to_save) and config.init_lora_weights in (True, False, "gaussian")


def trained_rows(config: Any) -> list[int]:
    """Returns the ids of the tokens whose rows are trained beside the adapters."""
    ids = config.trainable_token_indices or []
    return list(next(iter(ids.values())) if isinstance(ids, dict) else ids)


def add(model: PreTrainedModel, config: Any, seed: int = 0, token_ids: Sequence[int] = ()) -> Any:
    """Adds new adapters. Of the output layer, only the rows of `token_ids` are trained."""
    import peft

    torch.manual_seed(seed % 2**64)
    config.inference_mode = False
    if token_ids:
        config.trainable_token_indices = {_holder_of_rows(model): list(token_ids)}
    with warnings.catch_warnings(action="ignore"):  # peft tells of what it has put right, such as GPT-2's layout
        adapted = peft.get_peft_model(model, config)
        # In a few families peft renames adapters as it loads them, and so loses them. Those layers go without.
        state = peft.get_peft_model_state_dict(adapted, save_embedding_layers=False)
        missing = peft.set_peft_model_state_dict(adapted, state).missing_keys
    lost = {key.removeprefix("base_model.model.").partition(".lora_")[0] for key in missing if ".lora_" in key}
    if lost := lost - set(config.exclude_modules or ()):
        config.exclude_modules = sorted({*lost, *(config.exclude_modules or ())})
        return add(adapted.unload(), config, seed, token_ids)
    return in_fp32(adapted)


def in_fp32(adapted: Any) -> Any:
    """Holds all that is trained in fp32, whatever the dtype of the base."""
    for parameter in adapted.parameters():
        if parameter.requires_grad:
            parameter.data = parameter.data.float()
    return adapted
