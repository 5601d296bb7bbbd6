"""Cut a conversation between its turns, into parts that fit a row."""

import bisect
import itertools
from collections.abc import Callable, Iterator

from fastfeed.chat.conversation import ChatStats, Conversation
from fastfeed.chat.encoding import Document

MOST_MESSAGES = 4096  # that are rendered together, since some templates take quadratic time

Encode = Callable[[Conversation], Document | None]


def in_blocks(conversation: Conversation) -> Iterator[Conversation]:
    """A conversation that no row could hold, in parts that can be rendered."""
    messages = conversation.messages
    edges = [0]
    for at in range(MOST_MESSAGES, len(messages)):
        begins_exchange = messages[at - 1]["role"] == "assistant" and messages[at]["role"] == "user"
        if begins_exchange and at - edges[-1] >= MOST_MESSAGES:
            edges.append(at)
    for start, stop in itertools.pairwise([*edges, len(messages)]):
        yield _part(conversation, start, stop, conversation.first_learnt)


def _part(conversation: Conversation, start: int, stop: int, first_learnt: int) -> Conversation:
    """These messages, after the system prompt."""
    messages = conversation.messages
    system = messages[:1] if start and messages[0]["role"] == "system" else []
    first_learnt = max(first_learnt - start + len(system), 0)
    return conversation._replace(messages=system + messages[start:stop], first_learnt=first_learnt)


def fitted(encode: Encode, whole: Document, seq_len: int, stats: ChatStats) -> Iterator[Document]:
    """Parts that each begin with a user's turn and end with an answer. Each answer is learnt in one of them at most."""
    conversation = whole.conversation
    answers = conversation.learnt()
    starts = _starts(conversation, answers)
    ends = whole.answer_ends.tolist()
    overhead = 0  # tokens that a part takes beyond its own turns, such as the system prompt's
    first = 0
    while first < len(answers):
        before = ends[first - 1] if first else 0
        last = max(bisect.bisect_right(ends, before + seq_len - overhead) - 1, first)
        earliest, latest = starts[first]
        trials = [(earliest, stop) for stop in range(last, first - 1, -1)] + [(latest, first)] * (latest > earliest)
        for start, stop in trials:
            part = encode(_part(conversation, start, answers[stop] + 1, answers[first]))
            if part is None or len(part.ids) <= seq_len:
                if part is not None:
                    overhead = max(len(part.ids) - (ends[stop] - before), 0)
                    yield part
                first = stop + 1
                break
        else:
            assert part is not None
            lost = _lost_with(first, starts, ends, len(part.ids) - seq_len)
            stats.lost_answers += lost
            stats.longest_lost = max(stats.longest_lost, len(part.ids))
            first += lost


def _lost_with(first: int, starts: list[tuple[int, int]], ends: list[int], excess: int) -> int:
    """How many answers go with one that is `excess` tokens too long. In a chain of calls, each needs all before it.

    Templates drop earlier reasoning. So a chain is given up only once it is too long without this answer,
    and its last answer is still tried.
    """
    if excess <= ends[first] - (ends[first - 1] if first else 0):
        return 1
    return max(bisect.bisect_right(starts, starts[first]) - 1 - first, 1)


def _starts(conversation: Conversation, answers: list[int]) -> list[tuple[int, int]]:
    """Where a part with each answer may begin: at the first of the user's turns that led to it, or at the last."""
    found = []
    first = last = 0
    before = None
    for at, message in enumerate(conversation.messages):
        if message["role"] == "user":
            first, last = first if before == "user" else at, at
        before = message["role"]
        found.append((first, last))
    return [found[answer] for answer in answers]
