"""Given conversations, TRL makes generation stop at the token that ends a turn. A feed holds only their ids."""

from typing import Any

import jinja2
from trl.chat_template_utils import get_chat_template_end_of_turn_token_id

from fastfeed.feed import Feed


def add_end_of_turn(model: Any, tokenizer: Any, feed: Feed) -> None:
    """The feed is taken to hold conversations if its first batch learns that token."""
    try:
        token = get_chat_template_end_of_turn_token_id(tokenizer) if tokenizer.chat_template else None
    except jinja2.TemplateError:  # the template refuses TRL's trial conversation, and the feed does not need it
        return
    stops = model.generation_config.eos_token_id
    stops = [stops] if isinstance(stops, int) else list(stops or [])
    if token is not None and token not in stops and (feed.first_batch()["labels"] == token).any():
        model.generation_config.eos_token_id = [*stops, token]
