"""What a chat template can show, and in which spelling."""

import itertools
from dataclasses import dataclass

from fastfeed.chat.conversation import REASONING, Conversation, Message
from fastfeed.chat.rendering import Renderer, Spelling
from fastfeed.chat.trials import ANSWERED, ASKED, SOUGHT, calling, reasoning, result, said, tool, tried


@dataclass(frozen=True)
class Abilities:
    system: bool
    opening: bool  # an answer as the first turn
    opening_after_system: bool
    tools: bool
    calls: bool
    parallel_calls: bool
    calls_after_text: bool  # in one turn
    any_call_id: bool
    results: bool
    reasoning: tuple[str, ...]  # the fields from which it shows a thought


def spelt(renderer: Renderer) -> Renderer:
    """With the first spelling in which the template shows text, and then calls."""
    for as_parts in (False, True):
        for_text = renderer._replace(spelling=Spelling(as_parts))
        if _shows(for_text, said("user", SOUGHT), said("assistant", SOUGHT), times=2):
            break
    else:
        for_text = renderer
        if not _shows(renderer, ASKED, said("assistant", SOUGHT)):
            renderer.render(Conversation([ASKED, ANSWERED], "a question and its answer"))  # for its own error
            raise ValueError("the tokenizer's chat template leaves out the assistant's text; give it another")
    for as_text, without_content in itertools.product((False, True), repeat=2):
        for_calls = renderer._replace(spelling=Spelling(for_text.spelling.content_as_parts, as_text, without_content))
        text = tried(for_calls, ASKED, calling(SOUGHT))
        if SOUGHT in text and str({"a": SOUGHT}) not in text:  # a dict that is printed bare is Python, and no JSON
            return for_calls
    return for_text


def abilities_of(renderer: Renderer) -> Abilities:
    calls = _shows(renderer, ASKED, calling(SOUGHT))
    system = said("system", SOUGHT)
    call = calling(SOUGHT)
    with_long_id = call | {"tool_calls": [call["tool_calls"][0] | {"id": "call_with_a_long_id"}]}
    return Abilities(
        system=_shows(renderer, system, ASKED, ANSWERED),
        opening=_shows(renderer, said("assistant", SOUGHT), ASKED, ANSWERED),
        opening_after_system=_shows(renderer, system, said("assistant", SOUGHT), ASKED, ANSWERED, times=2),
        tools=SOUGHT in tried(renderer, ASKED, ANSWERED, tools=[tool(SOUGHT)]),
        calls=calls,
        parallel_calls=_shows(renderer, ASKED, calling(SOUGHT, SOUGHT), times=2),
        calls_after_text=_shows(renderer, ASKED, call | {"content": "b"}),
        any_call_id=_shows(renderer, ASKED, with_long_id),
        results=_shows(renderer, ASKED, calling("a") if calls else ANSWERED, result(SOUGHT), ANSWERED),
        reasoning=tuple(
            field for field in (*REASONING, "content") if _shows(renderer, ASKED, reasoning(field, SOUGHT, "b"))
        ),
    )


def _shows(renderer: Renderer, *messages: Message, times: int = 1) -> bool:
    return tried(renderer, *messages).count(SOUGHT) >= times
