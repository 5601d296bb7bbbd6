"""Writes Ollama's Modelfile, for the export's GGUF. Ollama's own converter refuses or changes many models.

Ollama needs its template in Go's syntax. So the Jinja one is rendered with a marker for each message, and the text
between the markers is written out as a Go template.
"""

import itertools
import re
from pathlib import Path
from typing import Any, NamedTuple

from transformers import GenerationConfig

from fastfeed.chat.probing import NEEDLE, QUESTION, reasoned_answer
from fastfeed.cli import stops
from fastfeed.cli.chat import TEMPERATURE, TOP_P
from fastfeed.cli.export.destination import GGUF
from fastfeed.cli.export.prompting import has_control_tokens, render, should_add_bos
from fastfeed.cli.settings import Settings

NAME = "Modelfile"
COMPLETION = "{{ .Prompt }}"  # the template of a model that continues plain text
USUAL_CONTEXT = 4096  # tokens. Ollama reserves memory for all of them, so a model's whole context would be wasteful
SYSTEM, MESSAGE = "\ufdd1", "\ufdd2"  # the markers, which are Unicode noncharacters


class Framing(NamedTuple):
    """The text that a template writes between messages. The first four precede a user's message, by its place."""

    only: str
    first: str
    middle: str
    last: str
    before_answer: str
    generation_prompt: str

    def around(self, questions: int) -> list[str]:
        """Lists the pieces of text in a prompt that has this many messages from the user."""
        leads = [self.only] if questions == 1 else [self.first, *[self.middle] * (questions - 2), self.last]
        pieces = [piece for lead in leads for piece in (lead, self.before_answer)]
        return [*pieces[:-1], self.generation_prompt]


def write(
    folder: Path, settings: Settings, generation: GenerationConfig, tokenizer: Any, is_chat: bool, context: int | None
) -> None:
    """Writes no file if Ollama would not prompt the model as it was trained."""
    if is_chat and (has_control_tokens(tokenizer, settings) or (settings.reasoning and _forgets_thoughts(tokenizer))):
        return
    if template := chat_template(tokenizer, should_add_bos(tokenizer, is_chat)) if is_chat else COMPLETION:
        content = text(template, settings, generation, tokenizer, context)
        (folder / NAME).write_text(content, encoding="utf-8", newline="\n")


def _forgets_thoughts(tokenizer: Any) -> bool:
    """Whether the template drops the reasoning of earlier answers, which Ollama would send back as it is."""
    return NEEDLE not in render(tokenizer, [QUESTION, reasoned_answer("content", NEEDLE, "b"), QUESTION])


def text(template: str, settings: Settings, generation: GenerationConfig, tokenizer: Any, context: int | None) -> str:
    """Returns the whole Modelfile, with which Ollama samples as `fastfeed chat` does."""
    lines = [f"FROM ./{GGUF}", f'TEMPLATE """{template}"""']
    if settings.system and _can_quote(settings.system):  # the template has it too, as its default
        lines.append(f'SYSTEM """{settings.system}"""')
    ends = [tokenizer.decode([stop]) for stop in stops.listed(generation) if 0 <= stop < len(tokenizer)]
    lines += [f'PARAMETER stop "{end}"' for end in ends if end and end.isprintable() and '"' not in end]
    wanted = max(USUAL_CONTEXT, settings.seq_len)
    parameters = {
        "num_ctx": min(wanted, context or wanted),
        "temperature": TEMPERATURE,
        "top_p": TOP_P,
        "repeat_penalty": generation.repetition_penalty or 1,  # Ollama's default of 1.1 changes even greedy replies
    }
    lines += [f"PARAMETER {name} {value}" for name, value in parameters.items()]
    return "\n".join(lines) + "\n"


def _can_quote(value: str) -> bool:
    """A Modelfile has no escapes. It drops what is not printable, and ends a value at a line that ends in quotes."""
    return re.sub(r"[\n\r\t]", "", value).isprintable() and not re.search(r'"""\s*[\n\r]', value)


def chat_template(tokenizer: Any, adds_bos: bool) -> str | None:
    """Returns the Go template for messages of text, or None if the Jinja template frames them irregularly."""
    bos = tokenizer.bos_token if adds_bos else ""
    usual = _framing(tokenizer, bos, with_system=False)
    if usual is None:
        return None
    prompted = _framing(tokenizer, bos, with_system=True)
    if prompted is None or SYSTEM not in prompted.only:  # it goes before the first message, as in training
        prompted = usual._replace(only=f"{usual.only}{SYSTEM}\n\n", first=f"{usual.first}{SYSTEM}\n\n")
    only, first, middle, last, before_answer, generation_prompt = (
        _choice("$.System", _go(with_system), _go(without))
        for with_system, without in zip(prompted, usual, strict=True)
    )
    lines = [
        "{{- $first := true }}",
        "{{- range $i, $_ := .Messages }}",
        "{{- $last := eq (len (slice $.Messages $i)) 1 }}",
        '{{- if eq .Role "user" }}',
        _choice("$first", _choice("$last", only, first), _choice("$last", last, middle)),
        "{{- .Content }}",
        "{{- if $last }}" + generation_prompt + "{{- end }}",
        "{{- $first = false }}",
        '{{- else if and (eq .Role "assistant") (not $first) }}',
        before_answer + "{{- .Content }}",
        "{{- end }}",
        "{{- end }}",
    ]
    return "\n".join(filter(None, lines))


def _framing(tokenizer: Any, bos: str, with_system: bool) -> Framing | None:
    """Reads the framing from prompts of one and three questions. Returns None unless it predicts two and four too."""
    found = {questions: _between_messages(tokenizer, bos, with_system, questions) for questions in (1, 2, 3, 4)}
    if any(len(pieces) != 2 * questions for questions, pieces in found.items()):
        return None
    first, before_answer, middle, _, last, generation_prompt = found[3]
    framing = Framing(found[1][0], first, middle, last, before_answer, generation_prompt)
    return framing if all(framing.around(questions) == pieces for questions, pieces in found.items()) else None


def _between_messages(tokenizer: Any, bos: str, with_system: bool, questions: int) -> list[str]:
    roles = itertools.islice(itertools.cycle(("user", "assistant")), 2 * questions - 1)
    messages = [{"role": "system", "content": SYSTEM}] if with_system else []
    messages += [{"role": role, "content": MESSAGE} for role in roles]
    return render(tokenizer, messages).removeprefix(bos).split(MESSAGE)


def _choice(condition: str, then: str, otherwise: str) -> str:
    if then == otherwise:
        return then
    return "\n".join(filter(None, ["{{- if " + condition + " }}", then, "{{- else }}", otherwise, "{{- end }}"]))


def _go(piece: str) -> str:
    """Writes text as Go strings, whose escapes get it whole through the Modelfile's parser."""
    strings = ['{{- "' + "".join(map(_escaped, part)) + '" }}' if part else "" for part in piece.split(SYSTEM)]
    return "{{- $.System }}".join(strings)


def _escaped(character: str) -> str:
    short = {'"': '\\"', "\\": "\\\\", "\n": "\\n"}
    return short.get(character) or (character if character.isprintable() else f"\\U{ord(character):08x}")
