"""Tells a model from a prompt, since other programs take the model as their first argument."""

import os
import re
import shlex
from collections.abc import Sequence

import click

_FAMILY = (  # names that are models on their own, too
    r"(code|tiny|open|medi?)?(llama|gemma|qwen|mistral)|mixtral|codestral|devstral|magistral|"
    r"ministral|deepseek|llava|moondream|smollm|starcoder|vicuna|qwq|command-[ra]"
)
_WORD = "gpt|phi|granite|falcon|orca|dolphin|hermes|olmo|glm|pythia"  # a model if more follows
_SURELY = re.compile(
    rf"""(({_FAMILY}) (?![a-z]) | ({_WORD}) [\d-]) [\w.:-]* (?<![.:])
    | \S+ \.gguf
    | (https?://)? (hf\.co|huggingface\.co) / \S+
    """,
    re.IGNORECASE | re.VERBOSE,
)
_LIKELY = re.compile(
    r"""(~|\.\.?)? (/[\w.@+-]+)+ /? | [\w.-]{2,} /           # a path
    | [a-z] [\w.-]* / (?=.*[\d-]) [a-z] [\w./-]+ (:[\w.-]+)?  # a hub id, unlike TCP/IP
    | [a-z] [\w.-]* : (latest | [\d.x]+ [bm] [\w.-]*)         # a name with a tag: yi:6b
    """,
    re.IGNORECASE | re.VERBOSE | re.ASCII,
)
# Such as exaone3.5, but also base64: it takes a question after it to tell them apart.
_VERSIONED = re.compile(r"[a-z]{3}[a-z_-]*\d[\w.-]*|[a-z][\w.-]*/[a-z][\w.-]{3,}", re.ASCII)


def refuse_model_names(prompts: Sequence[str]) -> None:
    """For when no model was named. Only the first place has to be clear of lookalikes, too."""
    is_question_next = len(prompts) > 1 and bool(re.search(r"[\s?]", prompts[1]))
    for place, text in enumerate(prompts):
        is_first, quoted = place == 0, shlex.quote(text)
        # `os.path` takes text that is too long for a path, where `Path` raises.
        is_file = os.path.isfile(text)  # noqa: PTH113
        is_model = os.path.isfile(f"{text}/config.json") or (is_file and text.endswith(".gguf"))  # noqa: PTH113
        is_alike = _LIKELY.fullmatch(text) or (is_question_next and _VERSIONED.fullmatch(text))
        if is_file and not is_model and is_first and re.search(r"[./]", text):
            advice = f"is a file. For its text, end the command with `< {quoted}`"
        elif is_model or _SURELY.fullmatch(text) or (is_first and is_alike):
            advice = "looks like a model. A model goes after -m, as a hub id, folder or GGUF file"
        else:
            continue
        raise click.UsageError(f"{quoted} {advice}. If it is a prompt, name the model with -m.")
