"""Replies as JSON."""

import json
from collections.abc import Mapping
from typing import Any

import treadle


def reply_record(reply: treadle.Generation) -> dict[str, Any]:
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


def print_event(kind: str, **fields: Any) -> None:
    print(json_line({"event": kind, **fields}), flush=True)


def json_line(record: Mapping[str, Any]) -> str:
    """Readable text, except for what UTF-8 cannot hold or some readers take for a line's end."""
    try:
        line = json.dumps(record, ensure_ascii=False, allow_nan=False)
    except ValueError:  # JSON has no NaN or infinity, so they become null
        finite = json.loads(json.dumps(record), parse_constant=lambda _: None)
        line = json.dumps(finite, ensure_ascii=False)
    line = line.translate({code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)})
    return line.encode(errors="backslashreplace").decode()
