"""fastfeed's function in transformers' attention interface: sdpa, within documents and with grouped keys uncopied.

transformers looks that function up by the name in `self.config`. The model's real config keeps its name, since other
models may share it and other code tests it. Only a module whose code cannot tell the difference is shown ours.
"""

import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from fastfeed.models.attention import documents, varlen
from fastfeed.models.fusion import Call
from fastfeed.models.stand_in import StandIn, real
from fastfeed.models.traits import words_in
from fastfeed.upstream.transformers import IMPLEMENTATION

DocumentLayout = varlen.VarlenLayout | documents.Buckets

NAME = "fastfeed"  # our key in the attention and mask interfaces
EFFICIENT_KERNEL_TAKES_GROUPS = torch.__version__ >= "2.14"
WIDEST_GROUPED_HEAD = 256
KNOWN = {"module", "query", "key", "value", "attention_mask", "dropout", "scaling", "is_causal", "kwargs"}
# With any of these, transformers' own function does more than sdpa, or says that it cannot.
OPTIONS = (*sorted(inspect.signature(sdpa_attention_forward).parameters.keys() - KNOWN), "softcap", "output_attentions")


class Renamed:
    """A proxy for a config that names fastfeed as its attention implementation. It also carries the mask's plan."""

    def __init__(self, config: Any, mask_plan: Any = None) -> None:
        self.__dict__["real_config"] = config
        self.__dict__["mask_plan"] = mask_plan
        self.__dict__[IMPLEMENTATION] = NAME

    def __getattr__(self, name: str) -> Any:
        return getattr(self.real_config, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.real_config, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self.real_config, name)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Copies and pickles get the real config."""
        return self.real_config.__reduce_ex__(protocol)


def calls_attention(kind: type) -> bool:
    """True if a layer of this class takes its attention function from the interface, and never tests for sdpa."""
    words = words_in(kind)
    return "ALL_ATTENTION_FUNCTIONS" in words and "sdpa" not in words


class DocumentMask(StandIn):
    """Stands for the mask of a packed batch: causal within each document, and limited to any sliding window.

    Our attention function reads it as a list of documents. Any other code, as to add a bias, gets the T x T tensor.
    """

    def __init__(
        self, call: Call, layout: DocumentLayout | None, arguments: dict[str, Any], build: Callable[[], torch.Tensor]
    ) -> None:
        """`arguments` are those that transformers passed to the mask function. `build` makes the T x T tensor."""
        self.shape = torch.Size([arguments["batch_size"], 1, arguments["q_length"], arguments["kv_length"]])
        self.dtype = torch.bool
        self.device = arguments["device"]
        self.window = arguments.get("local_size")
        self.call = call
        self.documents = layout
        self.build = build
        self.tensor: torch.Tensor | None = None

    def use(self, name: str, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """A slice that keeps every query is the mask itself. Models take one where later layers may need fewer."""
        index = args[1] if name == "getitem" and isinstance(args[1], tuple) else (None,)
        if all(isinstance(each, slice) and not each.start and each.stop is None and not each.step for each in index):
            return self
        return super().use(name, function, args, kwargs)

    def value(self) -> torch.Tensor:
        if not torch.compiler.is_compiling():
            self.call.unknown_mask_uses += 1
        return self.dense()

    def dense(self) -> torch.Tensor:
        if torch.compiler.is_compiling():  # a checkpointed layer may change nothing outside itself
            return self.build()
        if self.tensor is None:
            self.tensor = self.build()
        return self.tensor

    def attend(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, dropout: float, scale: float | None
    ) -> torch.Tensor | None:
        """Attends within each document, with [B, H, T, D] in and out. None if these operands need the dense mask."""
        layout = self.documents
        if query.shape[::2] != self.shape[::2]:
            return None
        if isinstance(layout, documents.Buckets):
            options = {"dropout_p": dropout, "scale": scale, "enable_gqa": key.shape[1] != query.shape[1]}
            return documents.attend((query, key, value), layout, self.window, **options)
        if layout is not None and varlen.takes(query, key, value, layout):
            return varlen.attend(query, key, value, layout, dropout, scale, self.window)
        return None


def attention(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: Any,
    dropout: float = 0.0,
    scaling: float | None = None,
    **options: Any,
) -> tuple[torch.Tensor, None]:
    """Takes [B, H, T, D] and returns [B, T, H, D], as transformers' own function does."""
    sdpa = ALL_ATTENTION_FUNCTIONS["sdpa"]
    mask = attention_mask
    is_packed = isinstance(mask, DocumentMask)
    groups = query.shape[1] // key.shape[1]
    if not ((is_packed or groups > 1) and sdpa is sdpa_attention_forward and _is_plain(query, key, options)):
        return sdpa(module, query, key, value, real(mask), dropout=dropout, scaling=scaling, **options)

    out = mask.attend(query, key, value, dropout, scaling) if is_packed else None
    if out is None:
        mask = mask.dense() if is_packed else mask
        if groups > 1 and not _takes_groups(key, value, mask):
            key, value = (each[:, :, None].expand(-1, -1, groups, -1, -1).flatten(1, 2) for each in (key, value))
        is_causal = options.get("is_causal")
        is_causal = mask is None and (getattr(module, "is_causal", True) if is_causal is None else is_causal)
        settings: dict[str, Any] = {"scale": scaling, "enable_gqa": key.shape[1] != query.shape[1]}
        out = F.scaled_dot_product_attention(
            query, key, value, attn_mask=mask, dropout_p=dropout, is_causal=is_causal, **settings
        )
    return out.transpose(1, 2).contiguous(), None


def _is_plain(query: torch.Tensor, key: torch.Tensor, options: dict[str, Any]) -> bool:
    """True for attention over whole rows, with nothing added, on a device whose kernels are known."""
    for name in OPTIONS:
        if options.get(name) is not None and options[name] is not False:
            return False
    return query.shape[2] == key.shape[2] > 1 and (query.is_cuda or query.is_cpu) and not torch.jit.is_tracing()


def _takes_groups(key: torch.Tensor, value: torch.Tensor, mask: torch.Tensor | None) -> bool:
    """True if a fused kernel takes fewer key heads than query heads. If none does, sdpa would store every score."""
    if not key.shape[-1] == value.shape[-1] <= WIDEST_GROUPED_HEAD:
        return False
    if not key.is_cuda:
        return True
    if torch.version.hip:
        return mask is None
    return EFFICIENT_KERNEL_TAKES_GROUPS or (mask is None and varlen.has_flash(key.dtype, key.device))


AttentionInterface.register(NAME, attention)
