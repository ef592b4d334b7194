"""Replies that must have a format: the flag that asks for one, and whether a reply met it."""

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any

import treadle
from treadle.cli.declaring import Flag
from treadle.cli.flags import parse_json
from treadle.system.textfiles import read_json

JsonSchema = Annotated[str | None, Flag("A JSON schema that replies must fit, or its file.")]


def schema_options(given: str | None) -> dict[str, Any]:
    if given is None:
        return {}
    is_inline = given.lstrip().startswith("{")
    schema = parse_json("--json-schema", given) if is_inline else read_json(given)
    return {"response_format": {"type": "json_schema", "schema": schema}}


def format_type(options: Mapping[str, Any]) -> str:
    given = options.get("response_format")
    return str(given.get("type")) if isinstance(given, Mapping) else "text"


def checked(reply: treadle.Generation, options: Mapping[str, Any]) -> treadle.Generation:
    """The reply, with an `error` if it ended in the middle of its JSON, pattern or tool call."""
    kind, is_cut = format_type(options), reply.finish_reason == "length"
    if reply.error:
        return reply
    if reply.tool_calls:
        part = "a tool call"
        is_whole = all(_is_json(call["function"]["arguments"]) for call in reply.tool_calls)
    elif options.get("tools") and options.get("tool_choice") not in (None, "auto", "none"):
        part, is_whole = "a tool call", False
    elif kind.startswith("json"):
        part = "its JSON"
        may_go_on = (is_cut or reply.stop_string) and reply.text[-1:].isdigit()
        is_whole = _is_json(reply.text) and not may_go_on
    else:
        part, is_whole = f"its {kind}", kind == "text" or not is_cut
    if is_whole or not (is_cut or reply.stop_string):
        return reply
    if reply.stop_string:
        cause = f"the stop string {reply.stop_string!r}"
    elif reply.stopped_on_eos:
        cause = "an end token"
    elif len(reply.token_ids) == options.get("max_new_tokens"):
        cause = f"the limit of {len(reply.token_ids)} tokens (--max-new-tokens)"
    else:
        total = reply.prompt_tokens + len(reply.token_ids)
        cause = f"the end of the context, at {total} tokens (--context, --kv-cache-mib)"
    return replace(reply, error=f"the reply was cut before the end of {part}, by {cause}")


def _is_json(text: str) -> bool:
    try:
        json.loads(text, parse_int=str)  # Python refuses an integer of thousands of digits
    except (ValueError, RecursionError):
        return False
    return True
