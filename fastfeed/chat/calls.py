"""Convert tool calls and lists of tools from each vendor's spelling into the one that chat templates take."""

import json
import re
from collections.abc import Mapping
from typing import Any

from fastfeed.chat.conversation import Reason
from fastfeed.chat.fields import Fields, Origin, as_list, shown
from fastfeed.source.text.values import by_plain_name

Call = dict[str, Any]  # {"type": "function", "function": {"name": ..., "arguments": {...}}}, and perhaps an "id"

WRAPPERS = ("function", "function_call", "functioncall", "tool_call", "tooluse")
NAMES = ("name", "tool_name", "toolname", "function_name", "tool")
ARGUMENTS = ("arguments", "parameters", "args", "input", "params")
IDS = ("call_id", "tool_call_id", "toolcallid", "tool_use_id", "tooluseid", "id")
SCHEMAS = ("parameters", "input_schema", "inputschema", "parametersjsonschema")
DECLARATIONS = ("function_declarations", "functiondeclarations")  # Gemini's list of tools inside one tool
MAY_BE_NULL = ("default", "const")  # the keys of a JSON schema for which null is a real value
BEFORE_A_VALUE = re.compile(r"(?:[\s,]|</?tool_call>)*+(?=.)")

NAMELESS = Reason("tool", "have no name, as a vendor's built-in ones do, and are left out")


def calls_in(given: Any, origin: Origin) -> list[Call]:
    return [_call(call, origin) for call in _listed(given, "tool call", origin)]


def tools_in(given: Any, origin: Origin) -> list[Any] | None:
    declared = [each for tool in _listed(given, "tools", origin) for each in _declared(tool, origin)]
    tools = [_tool(_without_nulls(tool), origin) for tool in declared]
    return [tool for tool in tools if tool] or None


def _listed(given: Any, what: str, origin: Origin) -> list[Any]:
    """Return one value or several, which are given as objects or as text, as one list."""
    items = _split_json(given) if isinstance(given, str) else as_list(given)
    return [each for item in items for each in as_list(origin.value(item, what)) if each is not None]


def _split_json(text: str) -> list[str]:
    """Split values of JSON that follow each other, perhaps in <tool_call> tags. Any other text stays whole."""
    found = []
    decoder = json.JSONDecoder()
    end = 0
    while gap := BEFORE_A_VALUE.match(text, end):
        try:
            end = decoder.raw_decode(text, gap.end())[1]
        except (ValueError, RecursionError):
            return [text]
        found.append(text[gap.end() : end])
    return found or [text]


def _call(given: Any, origin: Origin) -> Call:
    outer = inner = Fields(given if isinstance(given, Mapping) else {}, "tool call", origin)
    outer.take("type")
    wrapped = outer.take(*WRAPPERS)
    if isinstance(wrapped, str) and wrapped.startswith("{"):
        wrapped = origin.value(wrapped, "tool call")
    if isinstance(wrapped, Mapping):
        inner = Fields(wrapped, "tool call", origin)
    name = wrapped if isinstance(wrapped, str) else inner.take(*NAMES)
    if not isinstance(name, str):
        raise ValueError(f"{origin.place} has the tool call {shown(given)}; give it a `name` and `arguments`")
    arguments = _arguments((inner if inner.keys(*ARGUMENTS) else outer).take(*ARGUMENTS), origin)
    identifier = outer.take(*IDS) or inner.take(*IDS)
    outer.count_the_rest()
    if inner is not outer:
        inner.count_the_rest()
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    return call | {"id": str(identifier)} if identifier is not None else call


def _arguments(given: Any, origin: Origin) -> dict[str, Any]:
    arguments = given
    while isinstance(arguments, str) and arguments.strip():  # some are encoded twice
        arguments = origin.value(arguments, "tool arguments")
    if not arguments or isinstance(arguments, str):
        return {}
    if not isinstance(arguments, dict):
        raise ValueError(f"{origin.place}'s tool arguments are {shown(given)}; give an object, with a name for each")
    return arguments


def _declared(tool: Any, origin: Origin) -> list[dict[str, Any]]:
    """Return the tools that one entry declares: itself, or those that Gemini lists inside it."""
    tool = origin.value(tool, "tools") if isinstance(tool, str) else tool
    if not isinstance(tool, dict):
        raise ValueError(f"{origin.place} has the tool {shown(tool)}; give it a `name` and `parameters`")
    fields = Fields(tool, "tool", origin)
    if (declarations := fields.take(*DECLARATIONS)) is None:
        return [tool]
    fields.count_the_rest()
    return [each for declaration in as_list(declarations) for each in _declared(declaration, origin)]


def _without_nulls(schema: Any) -> Any:
    """Drop the nulls that a table has filled into a schema. They remain even after the table is saved as JSON."""
    if isinstance(schema, dict):
        kept = ((name, each) for name, each in schema.items() if each is not None or name in MAY_BE_NULL)
        return {name: _without_nulls(each) for name, each in kept}
    return [_without_nulls(each) for each in schema] if isinstance(schema, list) else schema


def _tool(given: dict[str, Any], origin: Origin) -> dict[str, Any] | None:
    """Give a tool OpenAI's form. The order of its keys is kept, since templates print them."""
    is_wrapped = isinstance(given.get("function"), dict)
    tool = given if is_wrapped else {"function": {key: value for key, value in given.items() if key != "type"}}
    keys = by_plain_name(tool["function"])
    if "name" not in keys:
        origin.count(NAMELESS)
        return None
    usual = {keys[name]: name for name in ("name", "description") if name in keys}
    usual |= {keys[name]: "parameters" for name in [name for name in SCHEMAS if name in keys][:1]}
    function = {usual.get(key, key): value for key, value in tool["function"].items()}
    if isinstance(schema := function.get("parameters"), str):
        function["parameters"] = origin.value(schema or "{}", "tool parameters")
    others = [key for key in tool if key not in ("type", "function")] + [k for k in tool["function"] if k not in usual]
    for key in others:
        text = f"have the field {key!r}, which is passed on, and which only some chat templates show"
        origin.count(Reason("tool", text, is_expected=True))
    return ({} if "type" in tool else {"type": "function"}) | tool | {"function": function}
