"""Tell who is who in the chats, and which of them is `me`. An id tells people apart, and failing that a name."""

import collections
import unicodedata
from dataclasses import dataclass, field

from fastfeed.chat.account import Account
from fastfeed.chat.exports.messages import DIRECTION_MARKS, Chat

NAMED = 20  # speakers in an error
WITHOUT_MARKS = str.maketrans("", "", DIRECTION_MARKS)

Signature = tuple[str, str | None]  # a message's `speaker` and `speaker_id`


@dataclass(eq=False)
class Person:
    id: str | None
    names: list[str] = field(default_factory=list)  # the most used comes first
    messages: int = 0

    def __str__(self) -> str:
        names = " or ".join(map(repr, self.names))
        return f"{names} ({f'{self.id}, ' if self.id else ''}{self.messages:,} messages)"


def people_in(chats: list[Chat]) -> dict[Signature, Person]:
    """Those who wrote some text."""
    spoken = collections.Counter(
        (message.speaker, message.speaker_id) for chat in chats for message in chat.messages if message.text.strip()
    )
    by_identity: dict[tuple[str, str], Person] = {}
    people = {}
    for (speaker, speaker_id), count in spoken.most_common():
        name = _as_typed(speaker)
        identity = ("id", speaker_id) if speaker_id else ("name", name)
        person = people[speaker, speaker_id] = by_identity.setdefault(identity, Person(speaker_id))
        person.messages += count
        if name not in person.names:
            person.names.append(name)
    return people


def find_me(people: dict[Signature, Person], me: str | None, account: Account) -> set[Person]:
    """`me` is a name or an id. It gives two people where the same name is in the exports of both apps."""
    everyone = sorted(dict.fromkeys(people.values()), key=lambda person: -person.messages)
    if me is None:
        raise _ask_for_me("this is a chat export", everyone, account)
    typed = _as_typed(me)
    if owner := next((person for person in everyone if person.id == typed), None):
        return {owner, *(person for person in everyone if not person.id and person.names[0] in owner.names)}
    called = [person for person in everyone if typed in person.names]
    if not called:
        raise _ask_for_me(f"no one in the chat is called {me!r}", everyone, account)
    if len(namesakes := [person for person in called if person.id]) > 1:
        raise ValueError(
            f"{len(namesakes):,} Telegram accounts are called {me!r}: {_listed(namesakes)}; choose one by its id, "
            f"as in --me {namesakes[0].id} or chats(data, tokenizer, me={namesakes[0].id!r})"
        )
    return set(called)


def labels(people: list[Person]) -> dict[Person, str]:
    """A name for each. The second of two namesakes is "Ann (2)"."""
    taken: collections.Counter[str] = collections.Counter()
    labelled = {}
    for person in people:
        name = person.names[0]
        taken[name] += 1
        labelled[person] = name if taken[name] == 1 else f"{name} ({taken[name]})"
    return labelled


def _as_typed(name: str) -> str:
    """Exports wrap phone numbers in invisible marks, and use spaces that no keyboard has."""
    return " ".join(unicodedata.normalize("NFC", name.translate(WITHOUT_MARKS)).split())


def _listed(people: list[Person]) -> str:
    return ", ".join(map(str, people[:NAMED]))


def _ask_for_me(problem: str, everyone: list[Person], account: Account) -> ValueError:
    no_one = f"none: {'; '.join(account.lines()) or 'it holds only notices and media'}"
    return ValueError(
        f"{problem}; say whose answers to learn, with --me NAME or chats(data, tokenizer, me=NAME). "
        f"The speakers are {_listed(everyone) or no_one}"
    )
