"""Makes a model stop where its answers end. A base model often fails to, for two reasons.

Its generation config lists only the end of text, and not its chat template's end of turn.
And that token is among many unused ones, whose rows in the output layer are all about the same. No hidden state can
then prefer it, so adapters alone never learn to stop.
"""

from typing import Any

import numpy as np
import torch
from transformers import GenerationConfig, PreTrainedModel

from fastfeed.chat.template import Template
from fastfeed.source.slices import chunks
from fastfeed.source.tokens import Tokens

# Two rows are alike if their distance is below this share of the median distance.
# In SmolLM2, an unused row is 0.001 of it from its nearest, and a trained one 0.13.
ALIKE = 0.05
ROWS_AT_ONCE = 4096  # rows of the output layer that are copied to fp32 at a time


def listed(config: GenerationConfig) -> list[int]:
    ids = config.eos_token_id
    return [ids] if isinstance(ids, int) else list(ids or [])


def add(config: GenerationConfig, ids: list[int], tokenizer: Any) -> None:
    """Makes `generate` also stop at `ids`, and gives it an id with which to pad the replies that end first."""
    own = listed(config) or [tokenizer.eos_token_id]
    stops = [stop for stop in dict.fromkeys([*own, *ids]) if stop is not None]
    config.eos_token_id = stops or None
    if config.pad_token_id is None and stops:
        config.pad_token_id = stops[0]  # the tokenizer's own pad token may have no row in the embedding


def of_template(tokenizer: Any) -> list[int] | None:
    """Returns the ids that end an answer in the chat template, or None if there is no readable template."""
    try:
        return Template(tokenizer).stop_ids if tokenizer.chat_template else None
    except ValueError:
        return None


def taught(tokenizer: Any, tokens: Tokens, is_read_as_chats: bool) -> list[int]:
    """Returns the template's stops if the data is chats. Ids with a loss mask are chats if a stop is learnt."""
    if not is_read_as_chats and tokens.loss_mask is None:
        return []
    ids = of_template(tokenizer) or []
    return ids if is_read_as_chats or _learnt(tokens, ids) else []


def untrained(model: PreTrainedModel, tokenizer: Any, tokens: Tokens) -> list[str]:
    """Returns the control tokens that the data teaches, and that the model was never trained on."""
    head = model.get_output_embeddings()
    if not isinstance(head, torch.nn.Linear) or not head.weight.is_floating_point():
        return []
    added = [number for number in tokenizer.added_tokens_decoder if number < len(head.weight)]
    return tokenizer.convert_ids_to_tokens(_with_twins(head.weight, _learnt(tokens, added)))


def _learnt(tokens: Tokens, candidates: list[int]) -> list[int]:
    """Returns the candidates that occur in the data as targets."""
    found: set[int] = set()
    for start, ids in chunks(tokens.ids):
        wanted = np.isin(ids, candidates)
        if tokens.loss_mask is not None:
            wanted &= tokens.loss_mask[start : start + len(ids)] != 0
        found.update(np.unique(ids[wanted]).astype(int).tolist())
    return sorted(found)


@torch.no_grad()
def _with_twins(weight: torch.Tensor, ids: list[int]) -> list[int]:
    """Returns the ids whose row in `weight` is about the same as some other row."""
    if not ids:
        return []
    rows = weight[torch.tensor(ids, device=weight.device)].float()
    distances = torch.cat([torch.cdist(rows, part.float()).cpu() for part in weight.split(ROWS_AT_ONCE)], 1)
    nearest = distances.kthvalue(2).values  # the first is the row itself
    is_twin = nearest <= ALIKE * distances.median(1).values
    return [number for number, flag in zip(ids, is_twin.tolist(), strict=True) if flag]
