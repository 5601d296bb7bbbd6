"""Estimates the memory of a training step from the model's config, before any weight is downloaded."""

import copy
import sys
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import torch
from transformers import PreTrainedConfig
from transformers.pytorch_utils import Conv1D

from fastfeed import pretrained
from fastfeed.backends import is_switched_to_torch, toolchain
from fastfeed.backends.devices import free_bytes, precision_for
from fastfeed.cli import lora, sharding, weights
from fastfeed.cli.distributed import Ranks
from fastfeed.cli.settings import Settings
from fastfeed.loss.plan import GPU_SHARE

GB = 10**9
FP32 = 4  # bytes
LOW_BITS = 2  # bytes that the optimizer adds to each trained bf16 weight, to make up an fp32 number
SCALE_BITS = 0.127  # for each quantized weight: 8 bits for a block of 64, and 32 for 256 such blocks
WITHOUT_KERNELS = 1.5  # times the activations, since torch's own ops keep what the fused kernels compute again


class Machine(NamedTuple):
    """What a run is planned for: the device at hand, or the GPU that --memory describes."""

    device: torch.device
    precision: torch.dtype
    free: int  # bytes, on the rank that has the fewest
    ranks: int = 1
    has_kernels: bool = True  # whether the fused layers' Triton kernels run there


def machine_for(device: torch.device, gigabytes: float | None, ranks: Ranks) -> Machine:
    if gigabytes is None:
        free = free_bytes(device)
        free = min(ranks.gather(sys.maxsize if free is None else free))
    elif 0 < gigabytes < GB:
        free = round(gigabytes * GB)
    else:
        raise ValueError(f"--memory {gigabytes:g} is no size; pass the GPU's free memory in GB, such as --memory 8")
    if gigabytes and device.type != "cuda":
        return Machine(torch.device("cuda"), torch.bfloat16, free, ranks.world_size)
    lacks_kernels = device.type != "cuda" or toolchain.obstacle(device) is not None or is_switched_to_torch()
    return Machine(device, precision_for(device), free, ranks.world_size, not any(ranks.gather(lacks_kernels)))


class ModelSizes:
    """The sizes that decide a model's memory. The model is built on the meta device, where weights have only shapes."""

    def __init__(self, config: PreTrainedConfig, settings: Settings | None = None) -> None:
        auto_class = weights.auto_class(config)
        with pretrained.loading(config.name_or_path), torch.device("meta"):
            model = auto_class.from_config(copy.deepcopy(config))
        head = model.get_output_embeddings()
        text = config.get_text_config(decoder=True)

        def linears_in(part: torch.nn.Module) -> list[torch.Tensor]:
            layers = (each for each in part.modules() if isinstance(each, torch.nn.Linear | Conv1D))
            return [each.weight for each in layers if each is not head]

        experts = lora.experts(model).values()
        self._model, self._settings = model, settings or Settings()
        self.vocab: int = text.vocab_size
        self.hidden: int = model.get_input_embeddings().weight.shape[1]
        self.layers = _largest(text, "num_hidden_layers")
        self.can_checkpoint: bool = model.supports_gradient_checkpointing
        self.stored_bits = weights.stored_bits(config)
        self.is_quantized = bool(getattr(config, "quantization_config", None))
        self.parameters = sum(each.numel() for each in model.parameters())
        blocks = [sum(each.numel() for each in block.parameters()) for block in sharding.blocks_of(model)]
        self.largest_block, self.outside_blocks = max(blocks, default=0), self.parameters - sum(blocks)
        reached = {*lora.language_model(model).parameters(), *(head.parameters() if head else ())}
        self.text_weights = sum(each.numel() for each in reached)  # a vision tower gets no gradients
        self.linear_weights = sum(each.numel() for each in linears_in(model))  # these are what can be quantized
        self.expert_weights = sum(each.numel() for each in experts)
        # The inputs and outputs of all the matmuls that one token passes.
        self.token_values = sum(sum(each.shape) for each in linears_in(model.get_decoder()))
        self.token_values += _largest(text, "num_experts_per_tok") * sum(sum(each.shape[1:]) for each in experts)

    @cached_property
    def adapter_weights(self) -> int:
        """The weights of the adapters at a rank of 1."""
        config = lora.config_for(self._model, replace(self._settings, lora=1))
        with torch.device("meta"), torch.random.fork_rng([]):
            return lora.add(self._model, config).get_nb_trainable_parameters()[0]


def _largest(config: PreTrainedConfig, name: str) -> int:
    """Reads a size that may be missing, or may differ between layers."""
    value = config.to_dict().get(config.attribute_map.get(name, name)) or 1
    return value if isinstance(value, int) else max(value)


class Need(NamedTuple):
    """The bytes that a step holds. The activations are a rough upper bound, and the others are exact."""

    weights: int
    gradients: int
    optimizer: int
    activations: int

    @property
    def peak(self) -> int:
        return sum(self)

    @property
    def least(self) -> int:
        """A lower bound on the peak. Backward frees the activations while it makes the gradients."""
        return self.weights + self.optimizer + max(self.gradients, self.activations // 2)


def need_of(sizes: ModelSizes, settings: Settings, machine: Machine) -> Need:
    weight_bytes = settings.weights_dtype(machine.precision).itemsize
    value_bytes = machine.precision.itemsize
    trained = settings.lora * sizes.adapter_weights if settings.lora else sizes.text_weights

    held = weight_bytes * sizes.parameters + (FP32 * trained if settings.lora else 0)
    if bits := 4 if settings.four_bit else sizes.stored_bits:
        held -= int(sizes.linear_weights * (weight_bytes - (bits + SCALE_BITS) / 8))
    if settings.fp8:  # one copy for forward, and one for backward
        held += 2 * sizes.linear_weights
    gradient_bytes = FP32 if settings.lora or settings.accumulate > 1 else weight_bytes
    gradients = trained * gradient_bytes
    optimizer = trained * (2 * FP32 + LOW_BITS * settings.bf16_weights)

    # A layer keeps its own input, and the input and output of each matmul. Its backward takes as much again.
    tokens = settings.batch_size * settings.seq_len
    layer_input = tokens * sizes.hidden * weight_bytes
    layer = layer_input + tokens * sizes.token_values * value_bytes // sizes.layers
    if not machine.has_kernels:
        layer = int(WITHOUT_KERNELS * layer)
    if settings.lora:  # peft adds the adapters into a copy of the experts
        layer += sizes.expert_weights * value_bytes // sizes.layers
    activations = layer + (sizes.layers * layer_input + layer if settings.checkpointing else sizes.layers * layer)
    if value_bytes < FP32 and not settings.bf16_weights and (settings.lora or not settings.shard):
        activations += trained * value_bytes  # autocast copies the trained weights
    if settings.graphs and settings.accumulate > 1:  # a graph has a batch's gradients beside their sum
        activations += gradients
    # The loss holds a chunk of logits. A trained head's gradient, a tied embedding's and their sum are held at once.
    activations += min(tokens * sizes.vocab * value_bytes, machine.free // GPU_SHARE)
    head = 0 if settings.lora else sizes.vocab * sizes.hidden
    if not settings.shard:
        copies = 2 if machine.ranks > 1 else 1  # DDP copies the gradients
        return Need(held, gradients * copies, optimizer, activations + head * 3 * FP32)

    # A rank holds its share. It gathers the block that runs, the next one, and all weights outside the blocks.
    gathered = sizes.outside_blocks + 2 * sizes.largest_block
    held += weight_bytes * (sizes.parameters // machine.ranks + gathered - sizes.parameters)
    if settings.lora:  # adapters stay whole
        return Need(held, gradients, optimizer, activations)
    # A whole gradient is copied to be scattered. Those outside the blocks go last, when the activations are gone.
    scattered = weight_bytes + gradient_bytes
    activations = max(activations, scattered * sizes.outside_blocks)
    activations += scattered * sizes.largest_block + head * (FP32 + weight_bytes)
    return Need(held, gradients // machine.ranks, optimizer // machine.ranks, activations)
