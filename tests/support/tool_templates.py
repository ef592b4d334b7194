"""Chat templates in each family's form, with the objections that the real ones raise."""

from tests.support.qwen3_5 import CHAT_TEMPLATE as XML

HERMES = """
{%- if tools %}{{ '<|im_start|>system\n<tools>' ~ tools | tojson ~ '</tools><|im_end|>\n' }}
{%- endif %}
{%- set state = namespace(question=0) %}
{%- for m in messages if m.role in ('user', 'assistant', 'tool', 'system') %}
    {%- if m.role == 'user' and not m.content.startswith('<tool_response>') %}
        {%- set state.question = loop.index %}
    {%- endif %}
{%- endfor %}
{%- for m in messages %}
    {%- if m.role == 'tool' %}
        {{- '<|im_start|>user\n<tool_response>\n' + m.content + '\n</tool_response>' }}
    {%- elif m.role == 'system' and not loop.first %}
        {{- raise_exception('the system message comes first') }}
    {%- else %}
        {{- '<|im_start|>' + m.role + '\n' }}
        {%- if m.reasoning_content and loop.index > state.question %}
            {{- '<think>\n' + m.reasoning_content + '\n</think>\n\n' }}
        {%- endif %}
        {{- m.content + '' }}
        {%- for call in m.tool_calls or [] %}
            {{- '<tool_call>\n' ~ call.function | tojson ~ '\n</tool_call>' }}
        {%- endfor %}
    {%- endif %}
    {{- '<|im_end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- '<|im_start|>assistant\n' ~ ('<think>\n\n</think>\n\n' if enable_thinking is false) }}
{%- endif %}
"""

LLAMA = """
{%- macro head(role) %}{{ '<|start_header_id|>' + role + '<|end_header_id|>\n\n' }}{% endmacro %}
{%- if tools is not none %}{{ head('system') ~ tools | tojson ~ '<|eot_id|>' }}{% endif %}
{%- for m in messages %}
    {{- head('ipython' if m.role == 'tool' else m.role) }}
    {%- if 'tool_calls' not in m %}{{ m.content }}
    {%- elif m.tool_calls | length != 1 %}{{ raise_exception('one call at a time') }}
    {%- else %}
        {%- set call = m.tool_calls[0].function %}
        {{- {'name': call.name, 'parameters': call.arguments} | tojson }}
    {%- endif %}
    {{- '<|eot_id|>' }}
{%- endfor %}
{{- head('assistant') if add_generation_prompt }}
"""

_MISTRAL = """
{%- set state = namespace(turn='user') %}
{{- '[AVAILABLE_TOOLS]' ~ tools | tojson ~ '[/AVAILABLE_TOOLS]' if tools }}
{%- for m in messages %}
    {%- for id in (m.tool_calls or []) | map(attribute='id') | list + [m.tool_call_id] if id %}
        {{- raise_exception('an id has nine characters') if id | length != 9 }}
    {%- endfor %}
    {%- if m.role == 'system' and loop.first %}{{ '[SYSTEM]' + m.content + '[/SYSTEM]' }}
    {%- elif m.role == 'tool' %}{{ '[RESULT]' + m.tool_call_id + m.content + '[/RESULT]' }}
    {%- elif m.tool_calls %}CALLS{{ '</s>' }}
    {%- elif m.role != state.turn %}{{ raise_exception('user and assistant take turns') }}
    {%- else %}
        {{- '[INST]' + m.content + '[/INST]' if m.role == 'user' else m.content + '</s>' }}
        {%- set state.turn = 'assistant' if m.role == 'user' else 'user' %}
    {%- endif %}
{%- endfor %}
"""
_EACH = (
    "{% for c in m.tool_calls %}[TOOL_CALLS]{{ c.function.name }}ID"
    "[ARGS]{{ c.function.arguments | tojson }}{% endfor %}"
)
MISTRAL = _MISTRAL.replace("CALLS", _EACH.replace("ID", ""))
MISTRAL_ID = _MISTRAL.replace("CALLS", _EACH.replace("ID", "[CALL_ID]{{ c.id }}"))
MISTRAL_LIST = _MISTRAL.replace(
    "CALLS",
    "[TOOL_CALLS][{% for c in m.tool_calls %}{{ ', ' if not loop.first }}"
    "{{ dict(c.function, id=c.id) | tojson }}{% endfor %}]",
)

TEMPLATES = {
    "hermes": HERMES,
    "xml": XML,
    "llama": LLAMA,
    "mistral": MISTRAL,
    "mistral-id": MISTRAL_ID,
    "mistral-list": MISTRAL_LIST,
}
