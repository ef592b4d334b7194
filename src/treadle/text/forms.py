"""The ways in which families of models mark their thinking and their tool calls."""

from enum import Enum
from typing import NamedTuple

CALL_OPEN, CALL_CLOSE = "<tool_call>", "</tool_call>"
RESPONSE_OPEN, RESPONSE_CLOSE = "<tool_response>", "</tool_response>"
FUNCTION_OPEN, FUNCTION_CLOSE = "<function=", "</function>"
PARAMETER_OPEN, PARAMETER_CLOSE = "<parameter=", "</parameter>"
PYTHON_TAG = "<|python_tag|>"
TOOL_CALLS, CALL_ID, ARGS = "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"


class Thinking(NamedTuple):
    open: str
    close: str
    gap: str  # between the end of the thinking and the answer


THINKING_FORMS = Thinking("<think>", "</think>", "\n\n"), Thinking("[THINK]", "[/THINK]", "")


class CallForm(Enum):
    HERMES = "hermes"  # <tool_call>{"name": ..., "arguments": {...}}</tool_call>
    XML = "xml"  # <tool_call><function=NAME><parameter=KEY>...</parameter></function></tool_call>
    LLAMA = "llama"  # {"name": ..., "parameters": {...}}
    MISTRAL_LIST = "mistral-list"  # [TOOL_CALLS][{"name": ..., "arguments": {...}}]
    MISTRAL_ID = "mistral-id"  # [TOOL_CALLS]NAME[CALL_ID]ID[ARGS]{...}
    MISTRAL = "mistral"  # [TOOL_CALLS]NAME[ARGS]{...}

    @property
    def markers(self) -> tuple[str, ...]:
        """What a vocabulary may have as control tokens. The first begins a call."""
        if self in (CallForm.HERMES, CallForm.XML):
            return CALL_OPEN, CALL_CLOSE
        return (PYTHON_TAG,) if self is CallForm.LLAMA else (TOOL_CALLS, CALL_ID, ARGS)

    @property
    def opener(self) -> str:
        return self.markers[0]


MARKERS = frozenset(marker for form in CallForm for marker in form.markers) | {
    marker for form in THINKING_FORMS for marker in (form.open, form.close)
}


def call_form_of(template: str) -> CallForm | None:
    if FUNCTION_OPEN in template and PARAMETER_OPEN in template:
        return CallForm.XML
    if TOOL_CALLS in template:
        if ARGS not in template:
            return CallForm.MISTRAL_LIST
        return CallForm.MISTRAL_ID if CALL_ID in template else CallForm.MISTRAL
    if CALL_OPEN in template:
        return CallForm.HERMES
    is_llama = "<|start_header_id|>" in template and "parameters" in template
    return CallForm.LLAMA if is_llama else None


def thinking_of(template: str) -> Thinking | None:
    return next((f for f in THINKING_FORMS if f.open in template or f.close in template), None)
