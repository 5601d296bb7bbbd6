"""Tell who speaks in each entry. A name may hold any character, so all the entries that share one are weighed."""

import collections
import re

from fastfeed.chat.exports.whatsapp.headers import Entry

NAME = re.compile(r"(.+?):(?: |$)")
REST_OF_NAME = re.compile(r"([^<:\u200e]{1,40}): (?!https://maps\.)")
# A quotation that a name leaves open, and what would close it. An apostrophe may be no more than that.
QUOTATIONS = (
    (re.compile(r'\s["“”„«][^"“”»]*$'), re.compile('["“”»]')),
    (re.compile("「[^」]*$"), re.compile("」")),
    (re.compile(r"\s['‘][^'’]*$"), re.compile(r"['’](?!\w)")),
)
LOOKED_AT = 50  # entries of a speaker, which spares most chats a second pass
LONGEST_NAME = 200  # characters of a group or a person that a notice names


def name_speakers(entries: list[Entry]) -> None:
    """Sets each entry's `speaker`, and moves its `start` past the name."""
    by_name = collections.defaultdict(list)
    for entry in entries:
        if name := NAME.match(entry.lines[0], entry.start):
            entry.speaker, entry.start = name[1], name.end()
            by_name[entry.speaker].append(entry)

    with_colons = {first: rests for first, spoken in by_name.items() if (rests := _rests_of_name(spoken))}
    for speaker, spoken in by_name.items():
        if speaker in with_colons:
            _lengthen_names(spoken)
        elif _quotes_a_colon(speaker, spoken) or _mentions_a_name(speaker, spoken, with_colons):
            for entry in spoken:
                entry.speaker = None


def _text(entry: Entry) -> str:
    return entry.lines[0][entry.start :]


def _rests_of_name(spoken: list[Entry]) -> tuple[str, ...]:
    """("Joe",) for "Work", if that is all that "Work" ever begins with, and "Work: Joe: " comes more than once."""
    if not any(": " in _text(entry) for entry in spoken[:LOOKED_AT]):
        return ()
    found = (REST_OF_NAME.match(entry.lines[0], entry.start) for entry in spoken)
    counts = collections.Counter(rest[1] for rest in found if rest)
    rests = tuple(rest for rest, count in counts.items() if count > 1)
    return rests if all(_text(entry).startswith(rests) for entry in spoken) else ()


def _lengthen_names(spoken: list[Entry]) -> None:
    for entry in spoken:
        if rest := NAME.match(entry.lines[0], entry.start):
            entry.speaker, entry.start = f"{entry.speaker}: {rest[1]}", rest.end()
        else:  # as "Work: Joe left"
            entry.speaker = None


def _quotes_a_colon(speaker: str, spoken: list[Entry]) -> bool:
    """As the notice `A changed the subject to "Re: dinner"` does."""
    return any(
        opening.search(speaker[-LONGEST_NAME:]) and all(closing.search(_text(entry)) for entry in spoken)
        for opening, closing in QUOTATIONS
    )


def _mentions_a_name(speaker: str, spoken: list[Entry], with_colons: dict[str, tuple[str, ...]]) -> bool:
    """As the notice "A added Work: Joe" does."""
    words = speaker[-LONGEST_NAME:].split(" ")
    endings = (" ".join(words[at:]) for at in range(1, len(words)))
    rests = tuple(rest for ending in endings for rest in with_colons.get(ending, ()))
    return all(_text(entry).startswith(rests) for entry in spoken)
