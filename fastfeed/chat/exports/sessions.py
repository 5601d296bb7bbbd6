"""Turn an export's messages into conversations: find out who `me` is, split at each long silence, and join turns."""

import collections
import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from fastfeed.chat.conversation import Account, Conversation, Message, Reason

# Exports wrap numbers and names in these invisible characters, which set the direction of the text.
DIRECTION_MARKS = "\u200e\u200f\u202a\u202b\u202c\u202d\u202e\u2066\u2067\u2068\u2069"
WITHOUT_MARKS = str.maketrans("", "", DIRECTION_MARKS)
MAX_LISTED = 20  # speakers that an error names
# A dated line that names a speaker begins messages that were copied from a chat: "[25/12, 18:05] A: " or "... - A: ".
PASTED_CHAT = re.compile(
    rf"^[{DIRECTION_MARKS}]*(?=.{{0,24}}\d[./-] ?\d)(?:\[[^\]\n]{{0,24}}\d[:.]\d\d[^\]\n]{{0,24}}\]"
    r"|\d[^\n]{4,24}\d[:.]\d\d[^\n]{0,12}\s-)\s[^:\n]{1,40}:\s(?s:.*)",
    re.MULTILINE,
)
QUOTED_LINE = re.compile(r"^> .*\n?", re.MULTILINE)

REPEATED = Reason("conversation", "repeat one of another export, and are left out", is_expected=True)
NOT_MINE = Reason(
    "message", "of `me` forward, quote or paste someone else's words, and those words are left out", is_expected=True
)


class ExportedMessage(NamedTuple):
    seconds: float
    speaker: str
    text: str  # is empty if the message was only a picture or the like
    speaker_id: str | None = None  # only Telegram has one, such as "user123"
    own_text: str | None = None  # what is left of `text` without what the app marks as forwarded or quoted


class Chat(NamedTuple):
    place: str
    messages: list[ExportedMessage]


@dataclass(eq=False)
class _Person:
    id: str | None
    names: list[str] = field(default_factory=list)  # the most used one comes first
    messages: int = 0

    def __str__(self) -> str:
        names = " or ".join(map(repr, self.names))
        return f"{names} ({f'{self.id}, ' if self.id else ''}{self.messages:,} messages)"


Session = list[tuple[_Person, ExportedMessage]]  # the messages with text, between two silences


def left_out(unit: str, what: str) -> Reason:
    """Returns a reason for dropping something that is certainly no one's text, and so needs no warning."""
    return Reason(unit, f"{what}, and are left out", is_expected=True)


def conversations(chats: list[Chat], me: str | None, gap_hours: float, account: Account) -> Iterator[Conversation]:
    people = _identify_people(chats)
    mine = _find_me(list(dict.fromkeys(people.values())), me, account)
    split = [
        [[(people[each.speaker, each.speaker_id], each) for each in session if each.text.strip()] for session in own]
        for own in (_split_at_silences(chat.messages, gap_hours) for chat in chats)
    ]
    repeats = _repeats([session for sessions in split for session in sessions])
    for (place, _), sessions in zip(chats, split, strict=True):
        present = dict.fromkeys(person for session in sessions for person, _ in session)
        others = [person for person in present if person not in mine]
        labels = _labels(others) if len(others) > 1 else {}
        for number, session in enumerate(sessions, 1):
            where = f"conversation {number} of {place}"
            if id(session) in repeats:
                account.add(REPEATED, where)
                account.traits.add("repeated chats")
                yield Conversation([], where, is_withheld=True)  # so the later ones keep their numbers
            elif session:
                yield _conversation(session, mine, labels, where, account)


def _repeats(sessions: list[Session]) -> set[int]:
    """Returns the `id` of each session that another one begins with. A later export repeats an earlier one."""
    longest: dict[ExportedMessage, Session] = {}
    found = set()
    for session in sorted((each for each in sessions if len(each) > 1), key=len, reverse=True):
        whole = longest.setdefault(session[0][1], session)
        if whole is not session and whole[: len(session)] == session:
            found.add(id(session))
    return found


def _conversation(
    session: Session, mine: set[_Person], labels: dict[_Person, str], place: str, account: Account
) -> Conversation:
    said = [(person, _own_words(message) if person in mine else message.text) for person, message in session]
    changed = [at for at, (_, message) in enumerate(session) if said[at][1] != message.text]
    if changed:
        account.add(NOT_MINE, place, len(changed))
        account.traits.add("others' words")
    had_answer = bool(changed) and any(person not in mine for person, _ in session[: changed[-1]])
    return Conversation(_turns([each for each in said if each[1]], mine, labels), place, is_withheld=had_answer)


def _own_words(message: ExportedMessage) -> str:
    """Where pasted messages end cannot be told, so all from the first of them on is left out."""
    own = QUOTED_LINE.sub("", PASTED_CHAT.sub("", message.text if message.own_text is None else message.own_text))
    return own if own == message.text else own.strip()


def _split_at_silences(messages: list[ExportedMessage], gap_hours: float) -> Iterator[list[ExportedMessage]]:
    """A message with no text, such as a picture, also interrupts a silence."""
    start = 0
    for at in range(1, len(messages)):
        if abs(messages[at].seconds - messages[at - 1].seconds) >= gap_hours * 3600:
            yield messages[start:at]
            start = at
    yield messages[start:]


def _turns(session: list[tuple[_Person, str]], mine: set[_Person], labels: dict[_Person, str]) -> list[Message]:
    """Joins consecutive messages of one side into a turn. A person's label is written where they begin to speak."""
    turns: list[tuple[str, list[str]]] = []
    previous = None
    for person, text in session:
        role = "assistant" if person in mine else "user"
        if not turns or turns[-1][0] != role:
            turns.append((role, []))
        turns[-1][1].append(f"{labels[person]}: {text}" if person in labels and person is not previous else text)
        previous = person
    return [{"role": role, "content": "\n".join(lines)} for role, lines in turns]


def _identify_people(chats: list[Chat]) -> dict[tuple[str, str | None], _Person]:
    """Maps each (speaker, speaker_id) that wrote text to a person. The id decides, and without one the name does."""
    counts = collections.Counter(
        (message.speaker, message.speaker_id) for chat in chats for message in chat.messages if message.text.strip()
    )
    by_identity: dict[tuple[str, str], _Person] = {}
    people = {}
    for (speaker, speaker_id), count in counts.most_common():
        name = _normalize(speaker)
        identity = ("id", speaker_id) if speaker_id else ("name", name)
        person = people[speaker, speaker_id] = by_identity.setdefault(identity, _Person(speaker_id))
        person.messages += count
        if name not in person.names:
            person.names.append(name)
    return people


def _find_me(people: list[_Person], me: str | None, account: Account) -> set[_Person]:
    """`me` is a name or an id. It matches two people if the same name is in the exports of both apps."""
    typed = None if me is None else _normalize(me)
    if owner := next((person for person in people if person.id and person.id == typed), None):
        return {owner, *(person for person in people if not person.id and person.names[0] in owner.names)}
    people = sorted(people, key=lambda person: -person.messages)
    matches = [person for person in people if typed in person.names]
    if not matches:
        problem = "this is a chat export" if me is None else f"no one in the chat is called {me!r}"
        speakers = _listed(people) or f"none: {'; '.join(account.lines()) or 'it holds only notices and media'}"
        raise ValueError(
            f"{problem}; say whose answers to learn, with --me NAME or chats(data, tokenizer, me=NAME). "
            f"The speakers are {speakers}"
        )
    if len(namesakes := [person for person in matches if person.id]) > 1:
        raise ValueError(
            f"{len(namesakes):,} Telegram accounts are called {me!r}: {_listed(namesakes)}; choose one by its id, "
            f"as in --me {namesakes[0].id} or chats(data, tokenizer, me={namesakes[0].id!r})"
        )
    return set(matches)


def _labels(people: list[_Person]) -> dict[_Person, str]:
    """Gives each person a distinct name. The second of two namesakes becomes "Ann (2)"."""
    taken: collections.Counter[str] = collections.Counter()
    labels = {}
    for person in people:
        name = person.names[0]
        taken[name] += 1
        labels[person] = name if taken[name] == 1 else f"{name} ({taken[name]})"
    return labels


def _normalize(name: str) -> str:
    """Returns the name as a user would type it, without invisible marks and unusual spaces."""
    return " ".join(unicodedata.normalize("NFC", name.translate(WITHOUT_MARKS)).split())


def _listed(people: list[_Person]) -> str:
    return ", ".join(map(str, people[:MAX_LISTED]))
