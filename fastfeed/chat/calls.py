"""Tool calls and lists of tools, from each vendor's spelling into the one that chat templates take."""

import json
import re
from collections.abc import Mapping
from typing import Any

from fastfeed.chat import cells
from fastfeed.chat.account import Reason
from fastfeed.chat.fields import Fields, Origin
from fastfeed.source.text.passages import by_plain_name

Call = dict[str, Any]  # {"type": "function", "function": {"name": ..., "arguments": {...}}}, and perhaps an "id"

WRAPPERS = ("function", "function_call", "functioncall", "tool_call", "tooluse")
NAMES = ("name", "tool_name", "toolname", "function_name", "tool")
ARGUMENTS = ("arguments", "parameters", "args", "input", "params")
IDS = ("call_id", "tool_call_id", "toolcallid", "tool_use_id", "tooluseid", "id")
SCHEMAS = ("parameters", "input_schema", "inputschema", "parametersjsonschema")
DECLARATIONS = ("function_declarations", "functiondeclarations")  # Gemini's list of tools inside one tool
MAY_BE_NULL = ("default", "const")  # in a JSON schema
BETWEEN_CALLS = re.compile(r"(?:[\s,]|</?tool_call>)*")

NAMELESS = Reason("tool", "have no name, as a vendor's built-in ones do, and are left out")


def calls_in(given: Any, origin: Origin) -> list[Call]:
    """One call or several, as objects or as text."""
    if isinstance(given, str):
        given = _several(given) or [given]
    listed = [each for item in cells.as_list(given) for each in cells.as_list(origin.value(item, "tool call"))]
    return [_call(call, origin) for call in listed if call is not None]


def _several(text: str) -> list[str]:
    """Values of JSON that follow each other, perhaps in <tool_call> tags. Nothing, if the text is anything else."""
    found = []
    decoder = json.JSONDecoder()
    end = 0
    while (start := _after_gap(text, end)) < len(text):
        try:
            end = decoder.raw_decode(text, start)[1]
        except (ValueError, RecursionError):
            return []
        found.append(text[start:end])
    return found


def _after_gap(text: str, at: int) -> int:
    gap = BETWEEN_CALLS.match(text, at)
    return gap.end() if gap else at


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
        raise ValueError(f"{origin.place} has the tool call {cells.shown(given)}; give it a `name` and `arguments`")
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
        raise ValueError(
            f"{origin.place}'s tool arguments are {cells.shown(given)}; give an object, with a name for each"
        )
    return arguments


def tools_in(given: Any, origin: Origin) -> list[Any] | None:
    if given is None:
        return None
    if isinstance(given, str):
        given = _several(given) or [given]
    listed = [each for item in cells.as_list(given) for each in cells.as_list(origin.value(item, "tools"))]
    declared = [each for tool in listed if tool is not None for each in _declared(tool, origin)]
    tools = [_tool(_without_fillers(tool), origin) for tool in declared]
    return [tool for tool in tools if tool] or None


def _declared(tool: Any, origin: Origin) -> list[dict[str, Any]]:
    tool = origin.value(tool, "tools") if isinstance(tool, str) else tool
    if not isinstance(tool, dict):
        raise ValueError(f"{origin.place} has the tool {cells.shown(tool)}; give it a `name` and `parameters`")
    fields = Fields(tool, "tool", origin)
    if (declarations := fields.take(*DECLARATIONS)) is None:
        return [tool]
    fields.count_the_rest()
    return [each for declaration in cells.as_list(declarations) for each in _declared(declaration, origin)]


def _without_fillers(schema: Any) -> Any:
    """A schema has no use for other nulls. They come from a table, even if that was saved as JSON since."""
    if isinstance(schema, dict):
        kept = ((name, each) for name, each in schema.items() if each is not None or name in MAY_BE_NULL)
        return {name: _without_fillers(each) for name, each in kept}
    return [_without_fillers(each) for each in schema] if isinstance(schema, list) else schema


def _tool(given: dict[str, Any], origin: Origin) -> dict[str, Any] | None:
    """The order of the keys is kept, since templates print them."""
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
