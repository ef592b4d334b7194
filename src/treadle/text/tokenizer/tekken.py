"""Reads Mistral's `tekken.json`, which some of its models have in place of `tokenizer.json`."""

import base64
from pathlib import Path

from treadle.checkpoints.settings import Settings
from treadle.errors import ModelError
from treadle.text.detokenizer import byte_level_token
from treadle.text.tokenizer.pre_tokenizers import PreTokenizerRule
from treadle.text.tokenizer.tokenizer_model import BareTokenizer
from treadle.text.tokenizer.vocabulary import (
    TokenType,
    add_typed_tokens,
    merges_by_score,
    merging_backend,
)

_MOST_CONTROLS = 65_536  # more means a corrupt file
_ROLES = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "pad_token": "<pad>"}

# Such a folder has no chat template, and the file's version says how a chat is spelled.
_TEMPLATE = """{{- bos_token }}
{%- set users = messages | selectattr('role', 'equalto', 'user') | list %}
{%- set seen = namespace(users=0) %}
{%- macro text(m) %}
    {%- if m.content is string %}{{ m.content }}{% else %}
        {%- for p in m.content or [] %}
            {%- if p.type == 'image' %}[IMG]THOUGHT{% else %}{{ p.text }}{% endif %}
        {%- endfor %}
    {%- endif %}
{%- endmacro %}
{%- for m in messages %}
    {%- if m.role == 'system' %}[SYSTEM_PROMPT]{{ text(m) }}[/SYSTEM_PROMPT]
    {%- elif m.role == 'user' %}
        {%- set seen.users = seen.users + 1 %}
        {%- if tools and seen.users == LISTING %}
            {{- '[AVAILABLE_TOOLS]' ~ tools | tojson ~ '[/AVAILABLE_TOOLS]' }}
        {%- endif %}[INST]{{ text(m) }}[/INST]
    {%- elif m.role == 'tool' %}[TOOL_RESULTS]RESULT_NAME{{ text(m) }}[/TOOL_RESULTS]
    {%- else %}{{ text(m) }}
        {%- for c in m.tool_calls or [] -%}
            [TOOL_CALLS]{{ c.function.name }}CALL_NAME[ARGS]{{ c.function.arguments | tojson }}
        {%- endfor %}{{ eos_token }}
    {%- endif %}
{%- endfor %}"""
_VERSIONS = {
    "v11": {
        "LISTING": "users | length",
        "CALL_NAME": "[CALL_ID]{{ c.id }}",
        "RESULT_NAME": "{{ m.tool_call_id }}[TOOL_CONTENT]",
    },
    "v13": {"LISTING": "1", "CALL_NAME": "", "RESULT_NAME": ""},
}
_THOUGHT = "{% elif p.type == 'thinking' %}[THINK]{{ p.thinking }}[/THINK]"


def read_tekken(path: Path) -> tuple[BareTokenizer, dict[str, str]]:
    """The tokenizer, and the chat template of its version if that is a known one."""
    file = Settings.read(path)
    config = file.section("config")
    count = config.integer("default_num_special_tokens")
    if count > _MOST_CONTROLS:
        raise config.invalid("default_num_special_tokens", f"at most {_MOST_CONTROLS:,}")
    # The file lists more ranks than the model has rows for.
    size = config.integer("default_vocab_size", least=count + 256) - count
    if "special_tokens" not in file:
        raise file.invalid("special_tokens", "a list; for so old a file, add its tokenizer.json")
    try:
        names = {entry["rank"]: str(entry["token_str"]) for entry in file.get("special_tokens")}
        ranked = {entry["rank"]: entry["token_bytes"] for entry in file.get("vocab")}
        learned = [byte_level_token(base64.b64decode(ranked[rank])) for rank in range(size)]
    except (KeyError, TypeError, ValueError) as error:
        raise ModelError(f"the tokens in {path} are malformed: {error!r:.80}") from error
    controls = [names.get(rank, f"<SPECIAL_{rank}>") for rank in range(count)]
    merges = merges_by_score({token: -rank for rank, token in enumerate(learned)})
    rule = PreTokenizerRule((config.text("pattern"),), whole_words=True)
    backend = merging_backend(controls + learned, merges, rule)
    add_typed_tokens(backend, controls, [TokenType.CONTROL] * count)
    named = {role: token for role, token in _ROLES.items() if token in controls}
    return BareTokenizer(backend, named), _templates(config.text("version", ""), controls)


def _templates(version: str, controls: list[str]) -> dict[str, str]:
    if version not in _VERSIONS:
        return {}
    template = _TEMPLATE.replace("THOUGHT", _THOUGHT if "[THINK]" in controls else "")
    for blank, text in _VERSIONS[version].items():
        template = template.replace(blank, text)
    return {"default": template}
