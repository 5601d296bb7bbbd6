"""Make a conversation of each fine-tuning record: `messages`, ShareGPT, Alpaca, Dolly, or a prompt and its answer."""

from collections.abc import Mapping
from typing import Any

from fastfeed.chat import calls, parts, roles, turns
from fastfeed.chat.conversation import Conversation, Message, Reason, as_context
from fastfeed.chat.fields import Fields, Origin, as_list, is_list, is_missing, parsed, shown
from fastfeed.chat.roles import NAME_THE_FIELDS, NAMES, RecordFields, is_layout
from fastfeed.source.text.passages import by_plain_name, plain_name

NAMED = 30  # columns that one error lists
LABELS = ("label", "kto_tag")

LABELLED_BAD = Reason(
    "record",
    "are not learnt, since a false label marks a bad example in KTO data",
    "to learn them too, remove that field",
)
READ_AS_TEXT = Reason(
    "record",
    "have a question or an answer that looks like turns, and is read as the text that it is",
    "if turns are meant, put them all into `messages`",
)


def conversations_of(records: list[tuple[Any, Origin]], fields: Mapping[str, str]) -> list[Conversation]:
    """Raise if no record has a field that `fields` names, since then the name is mistyped."""
    if records and fields:
        columns = dict.fromkeys(key for record, _ in records if isinstance(record, Mapping) for key in record)
        for role, name in fields.items():
            if plain_name(name) not in by_plain_name(columns):
                raise ValueError(
                    f"the data has no field {name!r} for the {role} (only {list(columns)[:NAMED]}); name one of those"
                )
    return [_conversation(_as_mapping(record, origin), fields, origin) for record, origin in records]


def _conversation(given: Mapping[Any, Any], fields: Mapping[str, str], origin: Origin) -> Conversation:
    if not fields.keys() & {"answer", "messages"} and roles.is_preference_pair(given):
        raise ValueError(
            f"{origin.place} is preference data (it has {list(given)}), and fastfeed learns only from good answers. "
            "To use both, train with DPO. To learn the chosen ones alone, name their field, as in "
            "chats(data, tokenizer, fields={'answer': 'chosen'}), or --field answer=chosen"
        )
    if "answer" in fields and not is_layout(given, fields) and turns.is_whole(given.get(fields["answer"])):
        fields = {"messages" if role == "answer" else role: name for role, name in fields.items()}
    if not is_layout(given, fields):
        raise ValueError(f"{origin.place} is no conversation (only {list(given)}); mend it, or {NAME_THE_FIELDS}")

    record = RecordFields(given, fields, origin)
    has_answer_apart = record.is_named("answer") or record.is_named("question")
    if (record.is_named("messages") or record.has("messages")) and not has_answer_apart:
        messages = turns.messages_of(record.take_role("messages") if record.has("messages") else [], origin)
    else:
        messages = _exchange(record, origin)
    # A system prompt or reasoning that the turns already have wins, and the field is counted as not read.
    if messages and messages[0]["role"] != "system" and record.has("system"):
        messages.insert(0, _system_message(record.take_role("system"), origin))
    lacks_reasoning = messages and messages[-1]["role"] == "assistant" and "reasoning_content" not in messages[-1]
    if lacks_reasoning and record.has("reasoning"):
        messages[-1]["reasoning_content"] = parts.text_of(record.take_role("reasoning"), origin)
    for label, is_good in record.take_flags(*LABELS).items():
        if not is_good:
            origin.count(LABELLED_BAD, label)
            messages = as_context(messages)
    tools = calls.tools_in(record.take_role("tools"), origin)
    record.count_the_rest()
    return Conversation(messages, origin.place, tools)


def _as_mapping(given: Any, origin: Origin) -> Mapping[Any, Any]:
    if is_list(given):
        return {"messages": given}
    if not isinstance(given, Mapping):
        raise ValueError(
            f"{origin.place} is no conversation (it is {shown(given)}); give a list of turns, or an object "
            "with `messages`, or with `question` and `answer`"
        )
    request = given.get("input")
    if isinstance(request, Mapping) and "messages" in request and request.keys().isdisjoint(given):  # OpenAI's DPO data
        return {key: value for key, value in given.items() if key != "input"} | dict(request)
    return given


def _system_message(system: Any, origin: Origin) -> Message:
    if isinstance(system, Mapping) and "parts" in system:  # Gemini's form, in which `role` means nothing
        fields = Fields(system, "part", origin)
        system = fields.take("parts")
        fields.take("role")
        fields.count_the_rest()
    return {"role": "system", "content": parts.text_of(system, origin)}


def _exchange(record: RecordFields, origin: Origin) -> list[Message]:
    """Read a record that has its prompt and its answer in separate fields, each as text or as turns.

    If either is turns, the answers within the prompt are only context.
    """
    question_names = [plain_name(name) for name in record.keys(*NAMES["question"])]
    is_called_prompt = record.is_named("question") or question_names == ["prompt"]
    if not record.is_named("messages") and (record.is_named("question") or question_names):
        question = record.take_role("question")
    elif record.has("messages"):
        question = parsed(record.take_role("messages"), f"{origin.place}'s messages")
    else:
        question = record.take("input")
    question, answer = _parse_spelt_turns(question, record.take_role("answer"), is_called_prompt, origin)
    prompt = _history(record.take_role("history"), origin) + _question(question, record, origin)
    answer_turns = answer if turns.holds_turns(answer) else [{"role": "assistant", "content": answer}]
    said = turns.messages_of(answer_turns, origin)
    # In much preference data the answer repeats the prompt, perhaps after a system turn.
    for start in (0, 1) if said and said[0]["role"] == "system" else (0,):
        end = start + len(prompt)
        if prompt and said[start:end] == prompt:
            return as_context(said[:end]) + said[end:]
    return (as_context(prompt) if turns.holds_turns(question) or turns.holds_turns(answer) else prompt) + said


def _parse_spelt_turns(question: Any, answer: Any, is_called_prompt: bool, origin: Origin) -> tuple[Any, Any]:
    """Parse a question and an answer whose text spells turns, as it must in a CSV cell.

    A model may also be taught to read or to write such text. So a string becomes turns only where the other side
    bears that out, or where it is a `prompt` that awaits an answer.
    """
    asked, said = (turns.spelt_by(each) if isinstance(each, str) else None for each in (question, answer))
    is_answered_in_turns = bool(said) or turns.holds_turns(answer)
    if asked and (is_answered_in_turns or (is_called_prompt and turns.role_of(asked[-1]) != "assistant")):
        question = asked
    if said and (question is None or turns.holds_turns(question) or question in map(turns.content_of, said[:2])):
        answer = said
    both_look_so = all(isinstance(each, str) and turns.BEGINS_AS_TURNS.match(each) for each in (question, answer))
    if both_look_so or (asked and question is not asked) or (said and answer is not said):
        origin.count(READ_AS_TEXT)
    return question, answer


def _question(question: Any, record: RecordFields, origin: Origin) -> list[Message]:
    if turns.holds_turns(question):
        return turns.messages_of(question, origin)
    texts = [parts.text_of(each, origin) for each in (question, record.take_role("context"))]
    text = "\n\n".join(each for each in texts if each.strip())
    return [{"role": "user", "content": text}] if text else []


def _history(history: Any, origin: Origin) -> list[Message]:
    """Read earlier exchanges, given as Alpaca's pairs or as turns."""
    earlier = parsed(history, f"{origin.place}'s history")
    if is_missing(earlier):
        return []
    if turns.holds_turns(earlier):
        return turns.messages_of(earlier, origin)
    if not all(is_list(pair) and len(pair) == 2 for pair in as_list(earlier)):
        raise ValueError(
            f"{origin.place}'s history is not a list of [question, answer] pairs; make it one, or remove it"
        )
    spoken = (each for pair in earlier for each in zip(("user", "assistant"), pair, strict=True))
    return [{"role": role, "content": parts.text_of(text, origin)} for role, text in spoken]
