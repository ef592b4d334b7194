"""Replies as the commands report them: streamed, as JSON, and failed if their format was cut."""

import json
import sys
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import treadle


class ReplyPrinter:
    """Prints a reply as it arrives: the answer on standard output, reasoning on standard error."""

    def __init__(self) -> None:
        self._is_reasoning = False

    def show(self, delta: treadle.Delta) -> None:
        if delta.reasoning:
            self._is_reasoning = True
            print(delta.reasoning, end="", file=sys.stderr, flush=True)
        if self._is_reasoning and (delta.text or delta.result):
            self._is_reasoning = False
            print("\n", file=sys.stderr, flush=True)
        print(delta.text, end="", flush=True)


def reply_record(reply: treadle.Generation) -> dict[str, Any]:
    """The fields of a reply in --json output, and in a batch job's."""
    record: dict[str, Any] = {
        "text": reply.text,
        "generated_token_ids": reply.token_ids,
        "stopped_on_eos": reply.stopped_on_eos,
        "finish_reason": reply.finish_reason,
        "prompt_tokens": reply.prompt_tokens,
    }
    if reply.reasoning:
        record["reasoning"] = reply.reasoning
    if reply.tool_calls:
        record["tool_calls"] = reply.tool_calls
    if reply.logprobs is not None:
        record["logprobs"] = [entry._asdict() for entry in reply.logprobs]
    if reply.error:
        record["error"] = reply.error
    return record


def format_type(options: Mapping[str, Any]) -> str:
    """The `type` of the options' `response_format`."""
    given = options.get("response_format")
    return str(given.get("type")) if isinstance(given, Mapping) else "text"


def fail_if_cut(reply: treadle.Generation, options: Mapping[str, Any]) -> treadle.Generation:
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
