"""Rewrite what a chat template cannot show, so that it neither refuses it nor drops it. Each rewrite is counted."""

import collections
import itertools
import json
from collections.abc import Iterator

from fastfeed.chat.conversation import REASONING, Account, Conversation, Message, Reason
from fastfeed.chat.probing import Capabilities, call_id, turn


def _cannot_show(what: str, outcome: str, is_expected: bool = False) -> Reason:
    text = f"have {what}, which the model's chat template cannot show in training, so {outcome}"
    return Reason("conversation", text, is_expected=is_expected)


NO_TOOLS = _cannot_show("tools", "their list of tools is left out")
NO_CALLS = _cannot_show("tool calls", "those are written as JSON in the answer")
NO_RESULTS = _cannot_show("tool results", "those become the user's turns")
NO_PARALLEL_CALLS = _cannot_show("several calls in a turn", "each call gets a turn of its own")
NO_TEXT_BESIDE_CALLS = _cannot_show("text beside a tool call", "that text is left out")
NO_SUCH_IDS = _cannot_show("tool call ids", "the calls get new ones", is_expected=True)
RESULTS_SORTED = Reason("conversation", "have results that are put in the order of their calls", is_expected=True)
NO_SYSTEM = _cannot_show("a system turn", "their system prompt is put before the first message")
NO_ANSWER_FIRST = _cannot_show("an answer before any question", "that answer is left out", is_expected=True)


def adapt(conversation: Conversation, can: Capabilities, account: Account) -> Conversation:
    """Changes the messages in place. Answers that are only context get a weight of 0, since turns may move."""
    messages, tools = conversation.messages, conversation.tools
    for message in messages[: conversation.first_learnt]:
        if message["role"] == "assistant":
            message["weight"] = 0
    _rename_reasoning(messages, can)
    changes = []
    if tools and not can.tools:
        changes.append(NO_TOOLS)
        tools = None
    if any("tool_calls" in message or message["role"] == "tool" for message in messages):
        messages = _adapt_tool_use(messages, can, changes)
    messages = _adapt_first_turns(messages, can, changes)
    for reason in dict.fromkeys(changes):
        account.add(reason, conversation.place)
    return conversation._replace(messages=messages, tools=tools, first_learnt=0)


def _rename_reasoning(messages: list[Message], can: Capabilities) -> None:
    """Moves reasoning to the field that the template reads, as later versions of transformers do by themselves."""
    read = [field for field in can.reasoning_fields if field in REASONING]
    unread = [field for field in REASONING if field not in read]
    for message, field in itertools.product(messages, unread if read else []):
        if message["role"] == "assistant" and message.get(field) and not any(map(message.get, read)):
            message[read[0]] = message.pop(field)


def _adapt_first_turns(messages: list[Message], can: Capabilities, changes: list[Reason]) -> list[Message]:
    has_system = len(messages) > 1 and messages[0]["role"] == "system"
    if has_system and not can.system:
        if not messages[0]["content"]:
            return _adapt_first_turns(messages[1:], can, changes)
        changes.append(NO_SYSTEM)  # the renderer moves it, so that each part of a long conversation has it
        return messages
    can_open = can.answer_after_system if has_system else can.answer_first
    if messages[has_system]["role"] == "assistant" and not can_open:
        changes.append(NO_ANSWER_FIRST)
        del messages[has_system]
    return messages


def _adapt_tool_use(messages: list[Message], can: Capabilities, changes: list[Reason]) -> list[Message]:
    _sort_results(messages, changes)
    _link_results_to_calls(messages, can, changes)
    for message in messages:
        if "tool_calls" in message and not can.calls:
            changes.append(NO_CALLS)
            calls = [json.dumps(call["function"], ensure_ascii=False, default=str) for call in message["tool_calls"]]
            message["content"] = "\n".join(filter(None, [message["content"], *calls]))
            del message["tool_calls"]
        elif "tool_calls" in message and message["content"] and not can.text_beside_calls:
            changes.append(NO_TEXT_BESIDE_CALLS)
            message["content"] = ""
    if not can.parallel_calls and any(len(message.get("tool_calls", ())) > 1 for message in messages):
        changes.append(NO_PARALLEL_CALLS)
        messages = list(_split_parallel_calls(messages))
    if not can.results and any(message["role"] == "tool" for message in messages):
        changes.append(NO_RESULTS)
        messages = list(_results_as_user_turns(messages))
    return messages


def _sort_results(messages: list[Message], changes: list[Reason]) -> None:
    """Puts results in the order of their calls. Most templates show no ids, so only the order pairs them."""
    for at, message in enumerate(messages):
        ids = [str(call["id"]) for call in message.get("tool_calls", ()) if "id" in call]
        following = messages[at + 1 : at + 1 + len(ids)]
        results = {str(each.get("tool_call_id")): each for each in following if each["role"] == "tool"}
        if list(results) != ids and sorted(results) == sorted(ids):
            changes.append(RESULTS_SORTED)
            messages[at + 1 : at + 1 + len(ids)] = [results[each] for each in ids]


def _link_results_to_calls(messages: list[Message], can: Capabilities, changes: list[Reason]) -> None:
    """Gives each call an id that the template accepts. A result with no id gets that of the next unanswered call."""
    if not can.calls:
        return
    new_ids: dict[str, str] = {}
    waiting: collections.deque[str] = collections.deque()
    for at, message in enumerate(messages):
        for number, call in enumerate(message.get("tool_calls", ())):
            given, made = call.get("id"), call_id(100 * at + number)
            is_usable = given and (can.any_call_id or (isinstance(given, str) and len(given) == len(made)))
            if given and not is_usable:
                changes.append(NO_SUCH_IDS)
                new_ids[str(given)] = made
            call["id"] = given if is_usable else made
        if "tool_calls" in message:
            waiting = collections.deque(call["id"] for call in message["tool_calls"])
        elif message["role"] == "tool" and waiting:
            named = message.get("tool_call_id", waiting.popleft())
            message["tool_call_id"] = new_ids.get(str(named), named)


def _split_parallel_calls(messages: list[Message]) -> Iterator[Message]:
    """Gives each call a turn of its own, followed by its result."""
    at = 0
    while at < len(messages):
        message = messages[at]
        at += 1
        if len(calls := message.get("tool_calls", ())) < 2:
            yield message
            continue
        results = collections.defaultdict(list)
        while at < len(messages) and messages[at]["role"] == "tool":
            results[str(messages[at].get("tool_call_id"))].append(messages[at])
            at += 1
        later = turn("assistant", "", **{name: message[name] for name in message.keys() & {"weight"}})
        for number, call in enumerate(calls):
            yield (later if number else message) | {"tool_calls": [call]}
            yield from results.pop(str(call["id"]), [])
        yield from itertools.chain.from_iterable(results.values())


def _results_as_user_turns(messages: list[Message]) -> Iterator[Message]:
    """Joins consecutive results into one turn, since many templates require the roles to alternate."""
    for are_results, group in itertools.groupby(messages, lambda message: message["role"] == "tool"):
        turns = list(group)
        yield from [turn("user", "\n".join(each["content"] for each in turns))] if are_results else turns
