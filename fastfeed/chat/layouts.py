"""Fine-tuning records: `messages`, ShareGPT, Alpaca, Dolly, question and answer, prompt and completion."""

from collections.abc import Mapping
from typing import Any

from fastfeed.chat import calls, cells, exchanges, mapping, marks, parts, preferences, turns
from fastfeed.chat.account import Account, Reason
from fastfeed.chat.conversation import Conversation, Message
from fastfeed.chat.fields import Fields, Origin, Unread
from fastfeed.chat.records import Listing
from fastfeed.chat.roles import ESSENTIAL, Roles, is_layout
from fastfeed.source.text.passages import by_plain_name, plain_name

NAMED = 30  # columns in an error

SECOND_SYSTEM = Reason("record", "have a `system` field beside a system turn, and only the turn is read", "remove one")


def conversations_of(listings: list[Listing], fields: Mapping[str, str], account: Account) -> list[Conversation]:
    _check_columns(listings, fields)
    unread = Unread()
    found = [
        _conversation(record, fields, Origin(place, account, unread, listing.is_arrow))
        for listing in listings
        for place, record in listing.records
    ]
    unread.enter_in(account)
    return found


def _check_columns(listings: list[Listing], fields: Mapping[str, str]) -> None:
    """Some records may lack a context or a system prompt. If all of them do, its name is mistyped."""
    records = [record for listing in listings for _, record in listing.records] if fields else []
    columns = dict.fromkeys(key for record in records if isinstance(record, Mapping) for key in record)
    known = by_plain_name(columns)
    for role, name in fields.items():
        if records and plain_name(name) not in known:
            raise ValueError(
                f"the data has no field {name!r} for the {role} (only {list(columns)[:NAMED]}); name one of those"
            )


def _conversation(given: Any, fields: Mapping[str, str], origin: Origin) -> Conversation:
    given = _as_mapping(given, origin)
    if "answer" in fields and not is_layout(given, fields) and turns.is_whole(given.get(fields["answer"])):
        fields = {"messages" if role == "answer" else role: name for role, name in fields.items()}
    _check(given, fields, origin)
    record = Roles(given, fields, origin)
    has_answer_apart = record.is_named("answer") or record.is_named("question")
    if (record.is_named("messages") or record.has("messages")) and not has_answer_apart:
        messages, first_learnt = turns.messages_of(record.of("messages") if record.has("messages") else [], origin), 0
    else:
        messages, first_learnt = exchanges.messages_of(record, origin)
    if messages and (system := record.of("system")) is not None:
        if messages[0]["role"] == "system":
            origin.count(SECOND_SYSTEM)
        else:
            messages.insert(0, _system(system, origin))
            first_learnt += first_learnt > 0
    if messages and (reasoning := record.of("reasoning")) is not None:
        _add_reasoning(messages[-1], parts.text_of(reasoning, origin), origin)
    if marks.is_labelled_bad(record, origin):
        first_learnt = len(messages)
    tools = calls.tools_in(record.of("tools"), origin)
    record.count_the_rest()
    return Conversation(messages, origin.place, tools, first_learnt)


def _as_mapping(given: Any, origin: Origin) -> Mapping[Any, Any]:
    if cells.is_list(given):
        return {"messages": given}
    if not isinstance(given, Mapping):
        raise ValueError(
            f"{origin.place} is no conversation (it is {cells.shown(given)}); give a list of turns, or an object "
            "with `messages`, or with `question` and `answer`"
        )
    request = given.get("input")
    if isinstance(request, Mapping) and "messages" in request and request.keys().isdisjoint(given):  # OpenAI's pairs
        return {key: value for key, value in given.items() if key != "input"} | dict(request)
    return given


def _check(given: Mapping[Any, Any], fields: Mapping[str, str], origin: Origin) -> None:
    if not fields.keys() & {"answer", "messages"} and (pair := preferences.pair_in(given)):
        raise ValueError(
            f"{origin.place} is preference data, with a rejected answer in {pair.rejected!r}, and fastfeed learns "
            f"only from good answers. To use both, train with DPO. To learn the chosen ones alone, "
            f"{preferences.cure(given, pair, fields)}"
        )
    if is_layout(given, fields):
        return
    for role in ESSENTIAL:
        if role in fields and plain_name(fields[role]) not in by_plain_name(given):
            raise ValueError(
                f"{origin.place} has no field {fields[role]!r} for the {role} (only {list(given)}); mend or remove it"
            )
    raise ValueError(
        f"{origin.place} is no conversation (only {list(given)}); say which field is which, as in "
        f"{mapping.example(mapping.guess(given) | dict(fields))}"
    )


def _system(system: Any, origin: Origin) -> Message:
    if isinstance(system, Mapping) and "parts" in system:  # Gemini's, whose role means nothing
        fields = Fields(system, "part", origin)
        system = fields.take("parts")
        fields.take("role")
        fields.count_the_rest()
    return {"role": "system", "content": parts.text_of(system, origin)}


def _add_reasoning(last: Message, reasoning: str, origin: Origin) -> None:
    if last["role"] == "assistant" and "reasoning_content" not in last:
        last["reasoning_content"] = reasoning
    else:
        text = "do not end in an answer that lacks reasoning, so their field for it is not read"
        origin.count(Reason("record", text))
