"""Generates text: for `fastfeed chat`, and for the sample that closes a run."""

import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from transformers import PreTrainedModel, TextStreamer

from fastfeed import pretrained
from fastfeed.backends.devices import choose_device, precision_for
from fastfeed.chat.conversation import REASONING, Conversation, Message
from fastfeed.chat.masking import WrongMask
from fastfeed.chat.template import Template
from fastfeed.cli import stops
from fastfeed.cli.run.opening import SavedModel
from fastfeed.cli.settings import Settings
from fastfeed.cli.terminal import printable, write
from fastfeed.models.traits import context_of
from fastfeed.notices import notice

SAMPLE_TOKENS = 64
TEMPERATURE = 0.7
TOP_P = 0.9


class PromptTooLong(ValueError):
    """One message alone fills the model's context."""


class Replier:
    """Answers conversations. `reasoning` is whether the answers that the model learnt reason first, if known."""

    def __init__(
        self,
        model: PreTrainedModel,
        tokenizer: Any,
        max_tokens: int,
        temperature: float = TEMPERATURE,
        reasoning: bool | None = None,
    ) -> None:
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
        """Returns the prompt's ids. It drops the conversation's oldest exchanges until there is room for a reply."""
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
        """Returns the model's reply, which `show` also gets a word at a time."""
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
    """Collects a reply without its stop token, which need not be a special one."""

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


def sample_text(model: PreTrainedModel, tokenizer: Any, prompt: list[int]) -> str:
    """Returns the prompt, and how the model continues it."""
    ids = torch.tensor([prompt], device=model.device)
    length = min(len(prompt) + SAMPLE_TOKENS, context_of(model) or sys.maxsize)
    options = {"do_sample": True, "top_k": 40, "max_length": length, "pad_token_id": tokenizer.eos_token_id}
    ids = model.eval().generate(ids, attention_mask=torch.ones_like(ids), **options)
    return str(tokenizer.decode(ids[0], skip_special_tokens=True))


def sample_answer(model: PreTrainedModel, tokenizer: Any, held_out: Conversation) -> str:
    """Returns a held-out message, the model's answer, and the real one."""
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
    """Answers each line of the standard input."""
    device = choose_device(device_name)
    pretrained.hush()
    saved = SavedModel(name)
    tokenizer = saved.tokenizer()
    if not tokenizer.chat_template:
        notice(f"{name} has no chat template, so it was not trained on conversations, and may not answer like one")
    settings = saved.settings or Settings()
    dtype = precision_for(device)
    if dtype == torch.float16 and not saved.has_adapters:  # a whole model may overflow it; a base was trained in it
        dtype = torch.float32
    model = saved.load(dtype, device, settings.four_bit)
    replier = Replier(model, tokenizer, max_tokens, temperature, settings.reasoning)
    system = settings.system if system is None else system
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
            yield line.encode(errors="replace").decode()  # replaces bytes that were not UTF-8
