"""Find what is learnt of a rendered chat, and check it against what must hold on any template.

1. Nothing of a user's, system or tool turn is learnt: a span lies between the marks of the turns around it.
2. Every answer is learnt, through to a stop.
3. A span begins where the template's prompt for an answer ends.
"""

import itertools
from typing import NamedTuple

from fastfeed.chat.conversation import Conversation
from fastfeed.chat.framing import Framing
from fastfeed.chat.marking import TOOLS, Marked, Part


class WrongMask(ValueError):
    """Says which rule fails, in words that follow "since"."""


class Span(NamedTuple):
    """Characters that are learnt."""

    turn: int
    start: int
    stop: int


class _Run(NamedTuple):
    """Marks of one turn, with none of another between them. A turn has several if its calls' results part it."""

    turn: int
    start: int
    stop: int
    is_call: bool


def learnt_spans(conversation: Conversation, text: str, marked: Marked, framing: Framing) -> tuple[list[Span], str]:
    """And the stop that must be added to the text, if the template leaves the last turn open."""
    learnt = set(conversation.learnt())
    _check_all_is_shown(conversation, learnt, marked)
    runs = _runs(conversation, marked)
    spans: list[Span] = []
    added = ""
    is_open = False  # whether the span before goes on into this one
    for before, run, after in zip([None, *runs], runs, [*runs[1:], None], strict=False):
        if run.turn not in learnt:
            continue
        reached = spans[-1].stop if spans else 0
        follows_answer = bool(spans) and (is_open or not text[reached : run.start].strip())
        start = reached if follows_answer else max(_start(conversation, text, before, run, framing), reached)
        stop = _stop(text, run, after.start if after else len(text), framing)
        is_open = stop is None and after is not None and after.turn in learnt
        if is_open:  # the template makes one turn of two answers
            stop = run.stop
        elif stop is None and after is None and (added := framing.added_stop(run.is_call)):
            stop = len(text) + len(added)
        elif stop is None and not (run.is_call or framing.of_answer.earlier):  # no turn has one, which is counted
            stop = run.stop
        elif stop is None:
            raise WrongMask("the chat template ends one of their answers with no stop token")
        spans.append(Span(run.turn, start, stop))
    return spans, added


def _check_all_is_shown(conversation: Conversation, learnt: set[int], marked: Marked) -> None:
    """Text beside a call and reasoning may go, and are counted. An answer or a call may not."""
    shown = {mark.piece for mark in marked.marks}
    answered = set()
    for number, (turn, part) in enumerate(marked.pieces):
        if number in shown:
            answered.add(turn)
        elif turn in learnt and part is Part.CALL:
            raise WrongMask("the chat template leaves out one of their tool calls")
    if learnt - answered:
        raise WrongMask("the chat template leaves out one of their answers")


def _runs(conversation: Conversation, marked: Marked) -> list[_Run]:
    """A call's name may be repeated above its result, so only its first two marks are the answer's."""
    times = [0] * len(marked.pieces)
    kept = []
    for mark in marked.marks:
        piece = marked.pieces[mark.piece]
        times[mark.piece] += 1
        if times[mark.piece] <= 2 or piece.part is not Part.CALL:
            kept.append((piece.turn, mark.position, piece.part in (Part.CALL, Part.ARGUMENT)))
    groups = (list(group) for _, group in itertools.groupby(kept, lambda each: each[0]))
    return [_Run(group[0][0], group[0][1], group[-1][1], group[-1][2]) for group in groups]


def _start(conversation: Conversation, text: str, before: _Run | None, run: _Run, framing: Framing) -> int:
    """After the longest lead that stands between the turn before and the answer's own text."""
    is_resumed = before is not None and before.turn > run.turn
    leads = framing.leads(conversation.messages[before.turn if before and is_resumed else run.turn - 1]["role"])
    gap_start = before.stop if before else 0
    gap = text[gap_start : run.start]
    # The gap also holds the turn before, if that is empty or is not shown.
    find = gap.find if before and (is_resumed or before.turn in (run.turn - 1, TOOLS)) else gap.rfind
    for choice in leads:
        if ends := [at + len(lead) for lead in choice if (at := find(lead)) >= 0]:
            return gap_start + max(ends)
    raise WrongMask("the chat template begins one of their answers otherwise than it asks for one")


def _stop(text: str, run: _Run, limit: int, framing: Framing) -> int | None:
    """After the first stop that follows the answer's own text, unless another turn begins before it."""
    if (opening := framing.opening_token) and (at := text.find(opening, run.stop, limit)) >= 0:
        limit = at + len(opening)
    stops = {*framing.of_answer, *(framing.of_call if run.is_call else ())} - {""}
    return min((at + len(stop) for stop in stops if (at := text.find(stop, run.stop, limit)) >= 0), default=None)
