"""The data that Ollama gives a Go template, and the functions that the template can call on it."""

import json
import re
from collections.abc import Callable, Iterable, Mapping
from decimal import Decimal
from itertools import groupby
from typing import Any

Root = dict[str, Any]  # the value of `$`

_HTML_ESCAPES = {ord(character): f"\\u{ord(character):04x}" for character in "<>&\u2028\u2029"}
_TYPESCRIPT = {
    **{name: name for name in ("string", "number", "boolean", "null")},
    "integer": "number",
    "array": "any[]",
    "object": "Record<string, any>",
}
_MOST = 99  # of values to format, a width, and the length of an image's placeholder


class GoStruct(dict[str, Any]):
    """Fields in a fixed order, unlike a map's. JSON shows those in `keys`, under those names."""

    def __init__(self, fields: Mapping[str, Any], keys: Mapping[str, str] | None = None) -> None:
        super().__init__(fields)
        self.json_keys = {name: name for name in fields} if keys is None else keys


class GoTypeNames(list[str]):
    """A schema's `type`: always a list, but written without brackets if it has one name."""


def chat_roots(
    messages: list[dict[str, Any]], tools: Any, thinking: Root, image: str
) -> list[tuple[Root, bool]]:
    """The one run of a template that reads `.Messages`. `image` is an image's placeholder."""
    merged = _merged(messages, image)
    system = "\n\n".join(each["Content"] for each in merged if each["Role"] == "system")
    listed = [*map(_tool, tools)] if tools else None
    root = {"System": system, "Messages": merged, "Tools": listed, "Response": ""}
    return [(root | thinking, False)]


def turn_roots(
    messages: list[dict[str, Any]], thinking: Root, image: str
) -> list[tuple[Root, bool]]:
    """A run for each turn, for an older template, and whether that run ends at `.Response`."""
    fields = {"system": "System", "user": "Prompt", "assistant": "Response"}
    empty = dict.fromkeys(fields.values(), "") | thinking
    turns = [dict(empty)]
    for message in _merged(messages, image):
        role, turn = message["Role"], turns[-1]
        if role in ("system", "user") and (turn["Prompt"] or turn["Response"]):
            turns.append(dict(empty))
        if role in fields:
            turns[-1][fields[role]] = message["Content"]
    return [(turn, turn is turns[-1]) for turn in turns]


def thinking_fields(is_on: bool | None, effort: str | None) -> Root:
    """The fields for a switch, which is None if nobody set it, and an effort."""
    if effort is not None:
        is_on = effort != "none"
    level = (effort or "medium") if is_on else ""
    return {"Think": bool(is_on), "ThinkLevel": level, "IsThinkSet": is_on is not None}


def _merged(messages: list[dict[str, Any]], image: str) -> list[GoStruct]:
    """Messages as structs. Neighbours in one role become one, except for tools' results."""
    if len(image) > _MOST:
        raise ValueError("an image's placeholder is too long")
    merged = []
    called: dict[str, str] = {}  # the functions' names, by their calls' ids
    for role, group in groupby(messages, lambda message: message["role"]):
        same = list(group)
        for run in [[each] for each in same] if role == "tool" else [same]:
            calls = [call for each in run for call in each.get("tool_calls", ())]
            calls = [_call(call, index) for index, call in enumerate(calls)]
            called |= {call["ID"]: call["Function"]["Name"] for call in calls if call["ID"]}
            texts = [_text(m, image) for m in run if m.get("content") or "tool_calls" not in m]
            first, call_id = run[0], str(run[0].get("tool_call_id", ""))
            name = first.get("tool_name") or first.get("name") or called.get(call_id, "")
            fields = {"Role": role, "Content": "\n\n".join(texts)}
            fields |= {"Thinking": first.get("reasoning_content", ""), "Images": None}
            fields |= {"ToolCalls": calls, "ToolName": name, "ToolCallID": call_id}
            merged.append(GoStruct(fields))
    return merged


def _text(message: dict[str, Any], image: str) -> str:
    content = message.get("content", "")
    return content if isinstance(content, str) else "".join(p.get("text", image) for p in content)


def _call(call: dict[str, Any], index: int) -> GoStruct:
    function = call.get("function", call)
    fields = {"Index": index, "Name": function["name"], "Arguments": function["arguments"]}
    return GoStruct({"ID": str(call.get("id", "")), "Function": GoStruct(fields)})


def _tool(tool: dict[str, Any]) -> GoStruct:
    function = tool.get("function", tool)
    schema = function.get("parameters") or {}
    parameters = _tagged(
        {"Type": schema.get("type", ""), "Defs": schema.get("$defs"), "Items": schema.get("items")}
        | {"Required": schema.get("required"), "Properties": _properties(schema, dict)},
        always=("Type", "Properties"),
    )
    described = {"Name": function["name"], "Description": function.get("description") or ""}
    inner = _tagged(described | {"Parameters": parameters}, always=described)
    return _tagged({"Type": "function", "Function": inner})


def _properties(schema: dict[str, Any], kind: Callable[[dict[str, Any]], Any]) -> Any:
    given = schema.get("properties")
    return None if given is None else kind({name: _property(given[name]) for name in given})


def _property(given: object) -> GoStruct:
    schema = given if isinstance(given, dict) else {}
    kind = schema.get("type")
    return _tagged(
        {
            "AnyOf": [*map(_property, _list_of(schema.get("anyOf")))],
            "Type": GoTypeNames([kind] if isinstance(kind, str) else _list_of(kind)),
            "Items": schema.get("items"),
            "Description": schema.get("description", ""),
            "Enum": schema.get("enum", []),
            "Properties": _properties(schema, GoStruct),  # which keep their order, unlike the top's
            "Required": schema.get("required", []),
        }
    )


def _list_of(value: object) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else []


def _tagged(fields: dict[str, Any], always: Iterable[str] = ()) -> GoStruct:
    """A struct whose JSON has a schema's keys, and lacks the empty fields that are not `always`."""
    shown = (name for name, value in fields.items() if value or value == {} or name in always)
    keys = {name: "$defs" if name == "Defs" else name[0].lower() + name[1:] for name in shown}
    return GoStruct(fields, keys)


def to_json(value: Any) -> str:
    """JSON as Go writes it: compact, with a map's keys sorted, and safe inside HTML."""
    if isinstance(value, dict):
        keys = value.json_keys if isinstance(value, GoStruct) else {k: k for k in sorted(value)}
        return "{" + ",".join(f"{to_json(keys[k])}:{to_json(value[k])}" for k in keys) + "}"
    if isinstance(value, GoTypeNames) and len(value) == 1:
        return to_json(value[0])
    if isinstance(value, list | tuple):
        return "[" + ",".join(map(to_json, value)) + "]"
    if isinstance(value, float) and (value == 0 or 1e-6 <= abs(value) < 1e21):
        return f"{Decimal(repr(value)).normalize():f}"
    if isinstance(value, float):
        return repr(value).replace("e-0", "e-")
    return json.dumps(value, ensure_ascii=False).translate(_HTML_ESCAPES)


def to_text(value: Any) -> str:
    """A value as an action prints it. Structs and maps are JSON, which their templates expect."""
    if isinstance(value, str):
        return value
    if isinstance(value, GoTypeNames) and len(value) < 2:
        return "".join(value)
    if isinstance(value, list | tuple) and not (value and isinstance(value[0], GoStruct)):
        return f"[{' '.join(map(to_text, value))}]"
    is_defined = isinstance(value, dict | list | int | float | None)
    return to_json(value) if is_defined else "<no value>"


def _print(values: list[Any]) -> str:
    """Puts a space between two values if neither is a string."""
    runs = groupby(values, lambda value: isinstance(value, str))
    return "".join(("" if is_text else " ").join(map(to_text, run)) for is_text, run in runs)


def _printf(values: list[Any]) -> str:
    pattern, *rest = values[:_MOST]

    def field(found: re.Match[str]) -> str:
        if found[0] == "%%":
            return "%"
        width = rest.pop(0) if found[1] == "*" else int(found[1] or 0)
        if found[2] not in ("s", "v", "d", "q") or not 0 <= width <= _MOST:
            raise ValueError(f"printf's {found[0]} is not supported")
        text = to_text(rest.pop(0))
        return (json.dumps(text, ensure_ascii=False) if found[2] == "q" else text).rjust(width)

    return re.sub(r"%(\*|[1-9]\d?|)(.?)", field, pattern)


def _slice(value: Any, start: int = 0, end: int | None = None) -> Any:
    if isinstance(value, str):
        return value.encode()[start:end].decode(errors="replace")
    return (value or [])[start:end]


def _pairs(value: Any) -> list[tuple[Any, Any]]:
    """What `range` goes through."""
    if not isinstance(value, dict | list | tuple) and value:
        raise ValueError("range takes a list or a map")
    return sorted(value.items()) if isinstance(value, dict) else list(enumerate(value or ()))


def _typescript(schema: GoStruct) -> str:
    if schema["AnyOf"]:
        return " | ".join(map(_typescript, schema["AnyOf"]))
    return " | ".join(_TYPESCRIPT.get(name, "any") for name in schema["Type"]) or "any"


def _date(days_ago: int) -> str:
    from datetime import date, timedelta

    return str(date.today() - timedelta(days_ago))


# By their names in a translated template. Those of many values take one list, which the sandbox
# has measured, so that no result is far larger than something that it allowed.
GO_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "go_chat": chat_roots,
    "go_turns": turn_roots,
    "go_thinking": thinking_fields,
    "go_text": to_text,
    "go_json": to_json,
    "go_print": _print,
    "go_printf": _printf,
    "go_len": lambda value: len(value.encode() if isinstance(value, str) else value or ()),
    "go_slice": _slice,
    "go_range": _pairs,
    "go_typescript": _typescript,
    "go_date": _date,
}
