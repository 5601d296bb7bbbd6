"""Have a model answer: for `fastfeed chat`, and for the sample that closes a run."""

import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel, TextStreamer

from fastfeed import pretrained
from fastfeed.backends.devices import choose_device, precision_for
from fastfeed.chat.answers import WrongMask
from fastfeed.chat.conversation import REASONING, Conversation, Message
from fastfeed.chat.template import Template
from fastfeed.cli.run import formats
from fastfeed.cli.run.folder import SETTINGS
from fastfeed.cli.terminal import printable, write
from fastfeed.cli.train import lora, stops
from fastfeed.cli.train.model import open_model
from fastfeed.cli.train.settings import Settings
from fastfeed.models.context import context_of
from fastfeed.notices import notice

SAMPLE_TOKENS = 64
TEMPERATURE = 0.7
TOP_P = 0.9


class PromptTooLong(ValueError):
    """One message alone fills the model's context."""


class Replier:
    def __init__(
        self,
        model: PreTrainedModel,
        tokenizer: Any,
        max_tokens: int,
        temperature: float = TEMPERATURE,
        reasoning: bool | None = None,
    ) -> None:
        """`reasoning` is whether the answers that the model learnt reason first, if that is known."""
        self._reasoning = reasoning
        self._model = model.eval()
        self._tokenizer = tokenizer
        self._template = Template(tokenizer)
        self._context = context_of(model) or sys.maxsize
        self._max_tokens = min(max_tokens, self._context // 2)
        sampling = {"do_sample": True, "temperature": temperature, "top_p": TOP_P}
        self._options: dict[str, Any] = sampling if temperature else {"do_sample": False}
        ends = [*self._template.stop_ids, tokenizer.eos_token_id, *stops.listed(model.generation_config)]
        self._stops = [end for end in ends if end is not None]

    def prompt(self, conversation: Conversation) -> list[int]:
        """Drops the oldest exchanges from its messages, until there is room for a reply."""
        messages = conversation.messages
        context = self._context
        first = int(messages[0]["role"] == "system")
        while True:
            ids = self._template.prompt(conversation, self._reasoning)
            later = [at for at in range(first + 1, len(messages)) if messages[at]["role"] == "user"]
            if len(ids) + self._max_tokens <= context or (not later and len(ids) < context):
                return ids
            if not later:
                raise PromptTooLong(f"that message takes {len(ids):,} tokens, and the model's context is {context:,}")
            del messages[first : later[0]]

    def reply(self, conversation: Conversation, show: Callable[[str], None] = lambda text: None) -> str:
        """`show` gets the reply a word at a time."""
        ids = torch.tensor([self.prompt(conversation)], device=self._model.device)
        streamer = _Streamer(self._tokenizer, show, self._stops)
        self._model.generate(
            input_ids=ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=min(self._max_tokens, self._context - ids.shape[1]),
            eos_token_id=self._stops,
            pad_token_id=self._stops[0],
            streamer=streamer,
            **self._options,
        )
        return streamer.text.rstrip()


class _Streamer(TextStreamer):
    def __init__(self, tokenizer: Any, show: Callable[[str], None], stop_ids: list[int]) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self._show = show
        self._stops = stop_ids
        self.text = ""

    def put(self, value: torch.Tensor) -> None:
        if value.ndim > 1 or int(value[0]) not in self._stops:  # the prompt has two dimensions
            super().put(value)

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        text = text if self.text else text.lstrip()
        self.text += text
        self._show(text)


def sample(model: PreTrainedModel, tokenizer: Any, held_out: Conversation) -> str:
    """A held-out message, the model's answer, and the real one."""
    at = held_out.learnt()[0]
    asked, answered = (_shortened(message["content"]) for message in held_out.messages[at - 1 : at + 1])
    answer = held_out.messages[at]
    reasons = "</think>" in answer["content"] or any(map(answer.get, REASONING))
    try:
        reply = Replier(model, tokenizer, SAMPLE_TOKENS, reasoning=reasons).reply(
            held_out._replace(messages=held_out.messages[:at])
        )
    except (PromptTooLong, WrongMask) as error:
        reply = f"({error})"
    return f"message: {asked}\nmodel: {reply}\nreal answer: {answered}"


def _shortened(text: str, most: int = 300) -> str:
    return text if len(text) <= most else f"{text[:most]}..."


def chat(name: str, device_name: str | None, system: str | None, max_tokens: int, temperature: float) -> None:
    """Each line of the input is a message, and each reply ends with a line end."""
    device = choose_device(device_name)
    pretrained.hush()
    tokenizer = pretrained.tokenizer(name)
    if not tokenizer.chat_template:
        notice(f"{name} has no chat template, so it was not trained on conversations, and may not answer like one")
    settings = _settings_of(name)
    model = _as_trained(name, settings, device)
    replier = Replier(model, tokenizer, max_tokens, temperature, settings.reasoning if settings else None)
    if system is None and settings:
        system = settings.system
    history: list[Message] = [] if system is None else [{"role": "system", "content": system}]
    for line in _lines():
        messages = [*history, {"role": "user", "content": line}]
        try:
            reply = replier.reply(Conversation(messages, "this chat"), lambda text: write(printable(text)))
        except PromptTooLong as error:
            notice(f"{error}; send a shorter one")
            continue
        write("\n")
        history = [*messages, {"role": "assistant", "content": reply}]


def _settings_of(name: str) -> Settings | None:
    """If it names a run."""
    path = Path(name) / SETTINGS
    try:
        return formats.read_settings(path) if path.is_file() else None
    except formats.DamagedError as error:
        notice(f"{path} is damaged ({error}), so the model is used as if trained without --4bit and --system")
        return None


def _as_trained(name: str, settings: Settings | None, device: torch.device) -> PreTrainedModel:
    """Adapters get their base as they had it. A whole model is never put in fp16, which it may overflow."""
    dtype = precision_for(device)
    if not lora.holds_adapters(name):
        return open_model(name, torch.float32 if dtype == torch.float16 else dtype, device)
    if settings is None:
        return open_model(name, dtype, device)
    return open_model(name, settings.weights_dtype(dtype), device, settings.four_bit)


def _lines() -> Iterator[str]:
    is_typed = sys.stdin.isatty()
    if is_typed:
        print("Type a message and press Enter. Ctrl-D ends the chat.", file=sys.stderr)
    while True:
        try:
            line = input("> " if is_typed else "")
        except EOFError:
            return
        if line.strip():
            yield line.encode(errors="replace").decode()  # bytes that were no UTF-8
