"""Part a chat's messages into conversations at each silence, and those into turns. Released runs share this."""

from collections.abc import Iterator

from fastfeed.chat.account import Account
from fastfeed.chat.conversation import Conversation, Message
from fastfeed.chat.exports import speakers
from fastfeed.chat.exports.messages import Chat, ExportedMessage
from fastfeed.chat.exports.speakers import Person
from fastfeed.source.options import ReadOptions

Spoken = list[tuple[Person, str]]


def conversations(
    chats: list[Chat], me: str | None, gap_hours: float, options: ReadOptions, account: Account
) -> Iterator[Conversation]:
    people = speakers.people_in(chats)
    mine = speakers.find_me(people, me, account)
    for place, messages in chats:
        sessions = [
            [(people[each.speaker, each.speaker_id], each.text) for each in session if each.text.strip()]
            for session in _sessions(messages, gap_hours)
        ]
        present = dict.fromkeys(person for spoken in sessions for person, _ in spoken)
        others = [person for person in present if person not in mine]
        labels = speakers.labels(others) if len(others) > 1 else {}
        for number, spoken in enumerate(sessions, 1):
            if spoken:
                yield Conversation(_turns(spoken, mine, labels), f"conversation {number} of {place}")


def _sessions(messages: list[ExportedMessage], gap_hours: float) -> Iterator[list[ExportedMessage]]:
    """A picture breaks a silence too."""
    start = 0
    for at in range(1, len(messages)):
        if abs(messages[at].seconds - messages[at - 1].seconds) >= gap_hours * 3600:
            yield messages[start:at]
            start = at
    yield messages[start:]


def _turns(spoken: Spoken, mine: set[Person], labels: dict[Person, str]) -> list[Message]:
    """Whoever has a label is named where they begin to speak."""
    turns: list[tuple[str, list[str]]] = []
    before = None
    for person, text in spoken:
        role = "assistant" if person in mine else "user"
        if not turns or turns[-1][0] != role:
            turns.append((role, []))
        turns[-1][1].append(f"{labels[person]}: {text}" if person in labels and person is not before else text)
        before = person
    return [{"role": role, "content": "\n".join(lines)} for role, lines in turns]
