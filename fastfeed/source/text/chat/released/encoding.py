"""The release's templates and masks, behind today's interface."""

import datetime
from typing import Any

from fastfeed.source.text.chat.conversation import Conversation
from fastfeed.source.text.chat.encoding import Rendered
from fastfeed.source.text.chat.released.answers import learnt_spans
from fastfeed.source.text.chat.released.template import ReleasedTemplate


class ReleasedEncoder:
    def __init__(self, tokenizer: Any, today: datetime.date | None) -> None:
        self._template = ReleasedTemplate(tokenizer, today)
        self.tokens = self._template.tokens
        self.adapted = self._template.adapted

    def rendered(self, conversation: Conversation, is_part: bool = False) -> Rendered:
        text = self._template.render(conversation)
        spans = zip(conversation.learnt(), learnt_spans(self._template, conversation, text), strict=True)
        return Rendered(conversation, text, [(turn, start, stop) for turn, (start, stop) in spans])
