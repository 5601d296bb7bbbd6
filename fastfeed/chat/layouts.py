"""Make a conversation of each fine-tuning record: `messages`, ShareGPT, Alpaca, Dolly, or a prompt and its answer."""

from collections.abc import Mapping
from typing import Any

from fastfeed.chat import calls, parts, roles, turns
from fastfeed.chat.conversation import Account, Conversation, Message, Reason
from fastfeed.chat.fields import Fields, Origin, Unread, as_list, parsed, shown
from fastfeed.chat.records import Listing
from fastfeed.chat.roles import ESSENTIAL, NAMES, RecordFields, is_layout
from fastfeed.source.options import ReadOptions
from fastfeed.source.text.passages import LABELS, text_columns
from fastfeed.source.text.values import as_bool, by_plain_name, filled, is_list, is_missing, plain_name

NAMED = 30  # columns that one error lists

SECOND_SYSTEM = Reason("record", "have a `system` field beside a system turn, and only the turn is read", "remove one")
UNUSED_REASONING = Reason("record", "do not end in an answer that lacks reasoning, so their field for it is not read")
UNASKED = Reason("record", "have an answer and no question", is_expected=True)
PLAIN_TEXT = Reason("record", "hold a text and no conversation, and are learnt whole", is_expected=True)
READ_AS_TURNS = Reason("record", "have a prompt or an answer that spells turns, and is read so", is_expected=True)
READ_AS_TEXT = Reason(
    "record",
    "have a question or an answer that looks like turns, and is read as the text that it is",
    "if turns are meant, put them all into `messages`",
)


def conversations_of(
    listings: list[Listing], fields: Mapping[str, str], account: Account, options: ReadOptions
) -> list[Conversation]:
    """Plain texts need conversations beside them. In a stream, those may lie in other windows."""
    records = [record for listing in listings for _, record in listing.records]
    awaits_chats = options.awaits_records and all(_text_field(each, fields) is not None for each in records)
    if not (has_chats := awaits_chats or "chats" in options.decided):
        _check_columns(records, fields)
        has_chats = any(not isinstance(each, Mapping) or is_layout(each, fields) for each in records)
    unread = Unread()
    found = []
    for listing in listings:
        for place, record in listing.records:
            origin = Origin(place, account, unread, listing.is_arrow)
            found.append((has_chats and _plain_text(record, fields, origin)) or _conversation(record, fields, origin))
    unread.enter_in(account)
    return found


def _check_columns(records: list[Any], fields: Mapping[str, str]) -> None:
    """Raise if no record has a field that `fields` names, since then the name is mistyped."""
    columns = dict.fromkeys(key for record in records if fields and isinstance(record, Mapping) for key in record)
    known = by_plain_name(columns)
    for role, name in fields.items():
        if records and plain_name(name) not in known:
            raise ValueError(
                f"the data has no field {name!r} for the {role} (only {list(columns)[:NAMED]}); name one of those"
            )


def _text_field(given: Any, fields: Mapping[str, str]) -> Any:
    """Name the text of a record that has no conversation, as where two datasets were interleaved. Else return None."""
    present = filled(given) if isinstance(given, Mapping) else {}
    names = text_columns(present, None)
    spoken = {*(name for role in ESSENTIAL for name in NAMES[role]), *map(plain_name, fields.values())}
    if len(names) != 1 or not spoken.isdisjoint(by_plain_name(present)) or turns.is_turn(present):
        return None
    return names[0] if isinstance(present[names[0]], str) else None


def _plain_text(given: Any, fields: Mapping[str, str], origin: Origin) -> Conversation | None:
    if (name := _text_field(given, fields)) is None:
        return None
    text = (present := filled(given)).pop(name)
    if present:
        origin.unread.add("record", present.keys(), origin.place)
    origin.count(PLAIN_TEXT)
    origin.account.traits.add("mixed records")
    return Conversation([], origin.place, text=text if text.strip() else "")


def _conversation(given: Any, fields: Mapping[str, str], origin: Origin) -> Conversation:
    given = _as_mapping(given, origin)
    if "answer" in fields and not is_layout(given, fields) and turns.is_whole(given.get(fields["answer"])):
        fields = {"messages" if role == "answer" else role: name for role, name in fields.items()}
    _check_record(given, fields, origin)
    record = RecordFields(given, fields, origin)
    has_answer_apart = record.is_named("answer") or record.is_named("question")
    if (record.is_named("messages") or record.has("messages")) and not has_answer_apart:
        messages = turns.messages_of(record.take_role("messages") if record.has("messages") else [], origin)
        first_learnt = 0
    else:
        messages, first_learnt = _exchange(record, origin)
    if messages and (system := record.take_role("system")) is not None:
        if messages[0]["role"] == "system":
            origin.count(SECOND_SYSTEM)
        else:
            messages.insert(0, _system_message(system, origin))
            first_learnt += first_learnt > 0
    if messages and (reasoning := record.take_role("reasoning")) is not None:
        if messages[-1]["role"] == "assistant" and "reasoning_content" not in messages[-1]:
            messages[-1]["reasoning_content"] = parts.text_of(reasoning, origin)
        else:
            origin.count(UNUSED_REASONING)
    if _is_labelled_bad(record, origin):
        first_learnt = len(messages)
    tools = calls.tools_in(record.take_role("tools"), origin)
    record.count_the_rest()
    return Conversation(messages, origin.place, tools, first_learnt)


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


def _check_record(given: Mapping[Any, Any], fields: Mapping[str, str], origin: Origin) -> None:
    """Raise for preference data, and for a record whose fields make no conversation."""
    if not fields.keys() & {"answer", "messages"} and (pair := roles.preference_pair(given)):
        raise ValueError(
            f"{origin.place} is preference data, with a rejected answer in {pair.rejected!r}, and fastfeed learns "
            f"only from good answers. To use both, train with DPO. To learn the chosen ones alone, "
            f"{roles.advice_for_pair(given, pair, fields)}"
        )
    if is_layout(given, fields):
        return
    for role in ESSENTIAL:
        if role in fields and plain_name(fields[role]) not in by_plain_name(given):
            raise ValueError(
                f"{origin.place} has no field {fields[role]!r} for the {role} (only {list(given)}); mend or remove it"
            )
    raise ValueError(f"{origin.place} is no conversation (only {list(given)}); {advice_for(given, fields)}")


def advice_for(given: Mapping[Any, Any], fields: Mapping[str, str]) -> str:
    """Say how to read a record whose fields have unknown names. A guess is advised only if it reads the record."""
    fault = "it has no question and answer as text"
    if is_layout(given, guessed := roles.guess(given) | dict(fields)):
        try:
            _conversation(given, roles.checked(guessed), Origin("it", Account(), Unread()))
            return f"say which field is which, as in {roles.advice(guessed)}"
        except ValueError as error:
            fault = str(error).partition(";")[0]
    return f"{fault}, so rewrite each record as {{'question': TEXT, 'answer': TEXT}}, or with turns as `messages`"


def _system_message(system: Any, origin: Origin) -> Message:
    if isinstance(system, Mapping) and "parts" in system:  # Gemini's form, in which `role` means nothing
        fields = Fields(system, "part", origin)
        system = fields.take("parts")
        fields.take("role")
        fields.count_the_rest()
    return {"role": "system", "content": parts.text_of(system, origin)}


def _is_labelled_bad(record: Fields, origin: Origin) -> bool:
    """Take a KTO label, and tell whether it is false. A number may be a class or a rating, so it is left unread."""
    labels = {key: as_bool(record.left[key]) for key in record.keys(*LABELS)}
    for key, label in labels.items():
        if label is not None:
            del record.left[key]
        if label is False:
            text = f"have {key!r} false, which marks a bad example in KTO data, so their answers are not learnt"
            origin.count(Reason("record", text, f"to learn them too, remove {key!r}"))
    return False in labels.values()


def _exchange(record: RecordFields, origin: Origin) -> tuple[list[Message], int]:
    """Read a record that has its prompt and its answer in separate fields, each as text or as turns.

    Also returns the index of the first message that may be learnt, since the answers within a prompt are only context.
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
    first_learnt = len(prompt) if turns.holds_turns(question) or turns.holds_turns(answer) else 0
    answer_turns = answer if turns.holds_turns(answer) else [{"role": "assistant", "content": answer}]
    said = turns.messages_of(answer_turns, origin)
    if repeated := _repeated(prompt, said):
        return said, repeated
    if not prompt and len(said) == 1 and answer is not None:
        origin.count(UNASKED)
    return prompt + said, first_learnt


def _repeated(prompt: list[Message], answer: list[Message]) -> int:
    """Count the answer's messages that repeat the prompt, perhaps after a system turn, as in much preference data."""
    for start in (0, 1) if answer and answer[0]["role"] == "system" else (0,):
        if prompt and answer[start : start + len(prompt)] == prompt:
            return start + len(prompt)
    return 0


def _parse_spelt_turns(question: Any, answer: Any, is_called_prompt: bool, origin: Origin) -> tuple[Any, Any]:
    """Parse a question and an answer whose text spells turns, as it must in a CSV cell.

    A model may also be taught to read or to write such text. So a string becomes turns only where the other side
    bears that out, or where it is a `prompt` that awaits an answer.
    """
    asked, said = (turns.spelt_by(each) if isinstance(each, str) else None for each in (question, answer))
    if not (asked or said):
        if all(isinstance(each, str) and turns.BEGINS_AS_TURNS.match(each) for each in (question, answer)):
            origin.count(READ_AS_TEXT)
        return question, answer
    is_answered_in_turns = bool(said) or turns.holds_turns(answer)
    if asked and (is_answered_in_turns or (is_called_prompt and turns.role_of(asked[-1]) != "assistant")):
        question = asked
    if said and (question is None or turns.holds_turns(question) or question in map(turns.content_of, said[:2])):
        answer = said
    stays_text = (asked and question is not asked) or (said and answer is not said)
    origin.count(READ_AS_TEXT if stays_text else READ_AS_TURNS)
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
