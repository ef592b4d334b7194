"""Templates and conversations, and the prompts that the real Ollama makes of them.

`python -m tests.text.ollama.cases MODEL.gguf` writes their digests to prompts.json, given any
small model that Ollama runs.
"""

import hashlib
import json
import sys
import tempfile
from pathlib import Path

from tests.support.ollama_program import Ollama

DIGESTS = Path(__file__).with_name("prompts.json")

TURNS = """{{ if .System }}### Rules
{{ .System }}

{{ end }}{{ with .Prompt }}### User
{{ . }}

{{ end }}### Bot
{{ if .Response }}{{ .Response }}{{ end }}<|im_end|>
"""
TAGGED = """{{- /* A comment may hold }} and {{ end }}. */ -}}
{{- $question := -1 }}
{{- range $i, $m := .Messages }}{{ if eq $m.Role "user" }}{{ $question = $i }}{{ end }}{{ end }}
{{- if or .System .Tools }}<|im_start|>system
{{ .System }}{{ range .Tools }}
{{ json . }}{{ else }} (no tools){{ end }}<|im_end|>
{{ end }}
{{- range $i, $_ := .Messages }}
{{- $last := eq (len (slice $.Messages $i)) 1 }}
{{- if eq .Role "system" }}{{ continue }}{{ end }}<|im_start|>{{ .Role }}
{{ if and .Thinking (gt $i $question) }}<think>{{ .Thinking }}</think>{{ end }}
{{- if .ToolCalls }}
{{- range .ToolCalls }}<tool_call>
{"name": {{ json .Function.Name }}, "arguments": {{ .Function.Arguments }}}
</tool_call>{{ end }}
{{- else if eq .Role "tool" }}{{ .ToolName }}: {{ .Content }}
{{- else }}{{ .Content }}{{ end }}
{{- if not (and $last (eq .Role "assistant")) }}<|im_end|>
{{ if $last }}<|im_start|>assistant
{{ if and $.IsThinkSet (not $.Think) }}<think></think>{{ else }}{{ $.ThinkLevel }}{{ end }}
{{- end }}{{ end }}
{{- end }}"""
LANGUAGE = r"""{{ $n := 0 }}{{ $all := "" }}{{ .Tools }} {{ .Missing }} {{ json .Tools }}
{{- range .Tools }}{{ range $name, $p := .Function.Parameters.Properties }}
{{ $name }}{{ if $p.Type }} {{ index $p.Type 0 }}{{ end }} {{ $p.Type }} {{ len $p.Type }}
{{- "" }} {{ $p | toTypeScriptType }} {{ $p.ToTypeScriptType }} {{ $p.Enum }} {{ json $p }}
{{- end }} {{ .Function.Parameters.Required }} {{ json .Function }}{{ end }}
{{ range .Messages }}{{ $n = len (printf "a%*s" $n "") }}{{ $all := "inner" }}
{{- if eq .Role "user" "tool" }}{{ printf "%d%% %q %s|%v" $n .Role (slice .Role 1 3) true }}
{{- else if ge $n 4 }}{{ break }}{{ end }}{{ .Content | len }}
{{- range .ToolCalls }}{{ .Function.Name }}
{{- range $k, $v := .Function.Arguments }} {{ $k }}={{ json $v }}{{ end }}{{ end }}{{ end }}
{{ print $all 1 2 "x" 3 | printf "<%s>" }} {{ `raw "}}" \n` }} {{ "a\tb\"}}" }} it's {% {# \ é
{{ with $x := or "" 0 }}never{{ else with .System }}{{ . }}{{ else }}{{ $x }}{{ end }}
{{ (index .Messages 0).Role }} {{ and 1 "b" }} {{ le 2 1 }} {{-3}} {{- 4 -}} ."""

# What each model's manifest holds.
MODELS = {
    "turns": {"template": TURNS},
    "no-response": {"template": "[INST] {{ .System }} {{ .Prompt }} [/INST]"},
    "tagged": {"template": TAGGED},
    "language": {"template": LANGUAGE},
    **{name: {"renderer": name, "parser": name} for name in ("qwen3.5", "qwen3-coder")},
    **{f"qwen3-vl-{kind}": dict.fromkeys(("renderer", "parser"), f"qwen3-vl-{kind}")
       for kind in ("instruct", "thinking")},
    **{f"gemma4-{size}": {"renderer": f"gemma4-{size}", "parser": "gemma4"}
       for size in ("small", "large")},
    **{name: {"renderer": name, "parser": name}
       for name in ("lfm2", "lfm2-thinking", "glm-4.7", "nemotron-3-nano")},
    **{name: {"renderer": name, "parser": "olmo3"} for name in ("olmo3", "olmo3.1")},
    **{name: {"renderer": name, "parser": "olmo3-think"}
       for name in ("olmo3-think", "olmo3-32b-think")},
}  # fmt: skip


def tool(name, description, **properties):
    schema = {"type": "object", "required": [*properties][:1], "properties": properties}
    function = {"name": name, "description": description, "parameters": schema}
    return {"type": "function", "function": function}


def say(role, content, **more):
    return {"role": role, "content": content, **more}


def call(name, **arguments):
    return {"function": {"name": name, "arguments": arguments}}


TOOLS = [
    tool(
        "weather",
        "The weather in a café.",
        town={"type": "string", "enum": ["Oslo", "Rome"]},
        days={"type": "array", "items": {"type": "integer"}},
    ),
    tool("time", "The time.", zone={"type": "integer", "description": "Hours east."}),
]
ODD_TOOL = tool(
    "odd",
    "If a < b & c",
    z={"type": ["string", "null"], "default": "dropped"},
    y={"anyOf": [{"type": "number"}, {"type": "array"}]},
    x={"type": "object", "properties": {"b": {"type": "boolean"}, "a": {"enum": [1, 2.5]}}},
)
CALLS = [call("weather", town="Oslo", days=[1, 2]), call("time", zone=-1)]
ODD_CALL = call("odd", z="<é>\n", y=[1.0, 1e-5, 1e-7, 1e21, None], x={"b": True, "a": {}})
ASKED = [say("system", "Be brief."), say("user", "Héllo")]
RESULTS = [say("tool", "Rain", tool_name="weather"), say("tool", "Noon", tool_name="time")]
CALLED = [*ASKED, say("assistant", "", tool_calls=CALLS, thinking="Look."), *RESULTS]

PLAIN = {
    "one": {"messages": ASKED[1:]},
    "several": {"messages": [*ASKED, say("assistant", "Hi."), *[say("user", " And? ")] * 2]},
    "unthinking": {"messages": ASKED, "think": False},
}
WITH_TOOLS = {
    "offered": {"messages": ASKED[1:], "tools": TOOLS},
    "called": {"messages": CALLED, "tools": TOOLS},
    "later": {"messages": [*CALLED, say("assistant", "Wet."), say("user", "Oh")], "tools": TOOLS},
}
ODD = {"messages": [*ASKED, say("assistant", "", tool_calls=[ODD_CALL]), RESULTS[0]]}


def chats(model):
    """The bodies of requests to `/api/chat`, by name."""
    found = dict(PLAIN)
    if model not in ("turns", "no-response", "olmo3-think", "olmo3-32b-think"):
        found |= WITH_TOOLS
    if model in ("tagged", "language"):
        found["odd"] = ODD | {"tools": [ODD_TOOL]}
    if model == "qwen3-vl-thinking":  # Ollama leaves a thought open if only calls follow it
        spoken = [*ASKED, CALLED[2] | {"content": "Wait."}, *RESULTS]
        found["called"] = found["called"] | {"messages": spoken}
    if model.startswith("gemma4"):  # only its later versions open a thought after the results
        found["called"] = found["called"] | {"think": False}
    if model == "lfm2-thinking":  # only its later versions keep a thought
        hasty = [*ASKED, CALLED[2] | {"thinking": ""}, *RESULTS]
        found["called"] = found["called"] | {"messages": hasty}
        del found["later"]
    if model == "tagged":
        found["effort"] = {"messages": ASKED, "think": "high"}
    return found


def ollamas_prompts(ollama, weights):
    """Creates every model, and gives what Ollama renders for each of its chats."""
    ollama.create("base", f"FROM {weights}\nPARAMETER num_thread 1\nPARAMETER num_ctx 512")
    prompts = {}
    for model, layers in MODELS.items():
        ollama.http.post("/api/create", json={"model": model, "from": "base", **layers})
        for name, body in chats(model).items():
            only = {"model": model, "_debug_render_only": True, "truncate": False}
            reply = ollama.http.post("/api/chat", json=body | only)
            assert reply.is_success, (model, name, reply.text)
            prompt = reply.json()["_debug_info"]["rendered_template"]
            if model == "nemotron-3-nano":  # blank lines that its later versions no longer write
                prompt = prompt.lstrip("\n").replace("<|im_end|>\n\n", "<|im_end|>\n")
            prompts[f"{model} {name}"] = prompt
    return prompts


def digest(prompt):
    return hashlib.sha256(prompt.encode()).hexdigest()[:12]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as home, Ollama(Path(home)) as program:
        made = ollamas_prompts(program, Path(sys.argv[1]).absolute())
    DIGESTS.write_text(json.dumps({key: digest(made[key]) for key in made}, indent=0) + "\n")
