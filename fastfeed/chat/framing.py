"""What a chat template puts around an answer: the *lead* before it, and the *stop* that ends it."""

import os
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from fastfeed.chat.abilities import Abilities
from fastfeed.chat.conversation import Message
from fastfeed.chat.rendering import Renderer
from fastfeed.chat.trials import ANSWERED, ASKED, SOUGHT, calling, reasoning, result, said, tried

# The ways of asking for an answer: the template's default, without thinking, and with it
SWITCHES: tuple[dict[str, Any], ...] = ({}, *({"enable_thinking": flag, "thinking": flag} for flag in (False, True)))
TAG = r"<[^<>\s]+>|\[/?[A-Z_]+\]"  # which a tokenizer may lack as a token


class Leads(NamedTuple):
    """What may stand between the text of one turn and the answer after it."""

    prompts: set[str]  # the ends of the generation prompts
    usual: set[str]  # for an answer that follows none of those, as an earlier turn of a thinking model does
    header: set[str]  # the least that opens an answer, whatever the turn before it ends with


class Stop(NamedTuple):
    """A token, or text if the template has no token for it."""

    last: str  # of the conversation's last turn; empty if the template ends that with nothing
    earlier: str


class Framing:
    def __init__(self, renderer: Renderer, can: Abilities, control: re.Pattern[str]) -> None:
        self._renderer = renderer
        self._can = can
        self._control = control
        self._unit = re.compile(f"{control.pattern}|{TAG}")
        self._leads: dict[str, Leads] = {}
        self.opening_token = self._find_opening_token()
        self.of_answer = self._stop_of_answer()
        self.of_call = self._stop_of_call() if can.calls else self.of_answer

    def leads(self, role: str) -> Leads:
        """After a turn of that role."""
        if role not in self._leads:
            self._leads[role] = self._find_leads(role)
        return self._leads[role]

    def added_stop(self, is_call: bool) -> str:
        """For a last turn that the template leaves open, as GLM's does: there, the next role's token ends a turn."""
        earlier = (self.of_call if is_call else self.of_answer).earlier
        return earlier if self._control.fullmatch(earlier) else self._renderer.tokenizer.eos_token or ""

    def stops_of_generation(self) -> list[str]:
        """Without a token that also stands inside a turn, as the one that closes gpt-oss's thought does."""
        fields = self._can.reasoning[:1]
        inside = "".join(self._between(ASKED, reasoning(field, SOUGHT, SOUGHT)) for field in fields)
        stops = [self.of_answer.last or self.added_stop(False), self.of_call.last or self.added_stop(True)]
        stops += [stop for stop in (self.of_answer.earlier, self.of_call.earlier) if stop not in inside]
        return [stop for stop in dict.fromkeys(stops) if self._control.fullmatch(stop)]

    def _find_leads(self, role: str) -> Leads:
        def before(*turns: Message) -> str | None:
            return self._parted(role, lambda start: _up_to_sought(tried(self._renderer, *start, *turns)))[1]

        answer = said("assistant", SOUGHT)
        last, earlier = before(answer), before(answer, ASKED, ANSWERED)
        call = before(calling("a", name=SOUGHT, first_id=9)) if self._can.calls else None
        thoughts = [before(reasoning(field, SOUGHT, "b")) for field in self._can.reasoning[:1]]
        seen = [lead for lead in (last, earlier, call, *thoughts) if lead is not None]
        usual = {self._shared_units(seen)} if seen else set()
        header = {lead[lead.rindex(tokens[-1]) :] for lead in usual if (tokens := self._control.findall(lead))}
        if last is not None and earlier not in (None, last):  # such as an empty thought, which it adds by itself
            usual.add(last)
        return Leads(self._prompts(role), usual, header)

    def _prompts(self, role: str) -> set[str]:
        """A switch counts only if it leaves all before the lead alone. Some change the system prompt too."""

        def asked(**variables: Any) -> tuple[str, str | None]:
            return self._parted(role, lambda start: tried(self._renderer, *start, **variables))

        prompts = [asked(add_generation_prompt=True, **switch) for switch in SWITCHES]
        if set(prompts) == {asked()}:  # it has no generation prompt
            return set()
        return {lead for start, lead in prompts if start == prompts[0][0] and lead is not None}

    def _parted(self, role: str, text_of: Callable[[list[Message]], str]) -> tuple[str, str | None]:
        """A text, up to and after the words of its last turn. The end is what two different chats have in common."""
        texts = [text_of(self._ending_with(role, number)) for number in (1, 2)]
        end = _shared_start([text[::-1] for text in texts])[::-1]
        return texts[0].removesuffix(end), end if all(texts) else None

    def _ending_with(self, role: str, number: int) -> list[Message]:
        word = "xyz"[number]
        if role == "tool":
            call = calling(word, name=word, first_id=number) if self._can.calls else said("assistant", word)
            return [said("user", word), call, result(word, word, number)]
        return [said("user", word), said(role, word)] if role == "assistant" else [said(role, word)]

    def _stop_of_answer(self) -> Stop:
        answer = said("assistant", SOUGHT)
        last = tried(self._renderer, ASKED, answer).rpartition(SOUGHT)[2]
        earlier = self._between(ASKED, answer, said("user", SOUGHT), ANSWERED)
        return self._stop(last, earlier or last, [self._renderer.tokenizer.eos_token])

    def _stop_of_call(self) -> Stop:
        call = calling(SOUGHT)
        last = tried(self._renderer, ASKED, call).rpartition(SOUGHT)[2]
        earlier = self._between(ASKED, call, result(SOUGHT) if self._can.results else said("user", SOUGHT), ANSWERED)
        return self._stop(last, earlier or last, list(self.of_answer), self._between(ASKED, calling(SOUGHT, SOUGHT)))

    def _stop(self, last: str, earlier: str, known: list[str], between_calls: str = "") -> Stop:
        """`last` and `earlier` are what follows a turn's own text, up to the end or to the next turn's text."""
        closing = self._shared_units([last, earlier])
        if self.opening_token:  # a template may add a turn of its own after the last one
            closing = closing.partition(self.opening_token)[0]
        if stop := next((stop for stop in known if stop and stop in closing), None):
            return Stop(stop, stop)
        tokens = self._control.findall(closing)
        if tokens and tokens[-1] not in between_calls:
            return Stop(tokens[-1], tokens[-1])
        of_last, of_earlier = (self._control.search(text, len(closing)) for text in (last, earlier))
        return Stop(of_last[0] if of_last else "" if of_earlier else last, of_earlier[0] if of_earlier else closing)

    def _find_opening_token(self) -> str | None:
        """The token that begins a turn, unless it also stands inside of calls."""
        start = _up_to_sought(tried(self._renderer, said("user", SOUGHT), ANSWERED))
        tokenizer = self._renderer.tokenizer
        token = next((token for token in self._control.findall(start) if token != tokenizer.bos_token), None)
        return None if token and token in self._between(ASKED, calling(SOUGHT, name=SOUGHT)) else token

    def _between(self, *messages: Message) -> str:
        parts = tried(self._renderer, *messages).split(SOUGHT)
        return parts[1] if len(parts) > 2 else ""

    def _shared_units(self, texts: list[str]) -> str:
        """Their common start, which ends inside no token."""
        size = len(_shared_start(texts))
        cut = [unit.start() for text in texts for unit in self._unit.finditer(text) if unit.start() < size < unit.end()]
        return texts[0][: min(cut, default=size)]


def _shared_start(texts: list[str]) -> str:
    return os.path.commonprefix(texts)  # noqa: RUF071 (these are no paths)


def _up_to_sought(text: str) -> str:
    return text.partition(SOUGHT)[0] if SOUGHT in text else ""
