"""Tells a model from a prompt, since other programs take the model as their first argument."""

import os
import re
import shlex
from collections.abc import Sequence

import click

# Families that people name without a version. Only those that are not also ordinary prompts.
_FAMILY = (
    r"(code|tiny|open|medi?)?(llama|gemma|qwen|mistral)|mixtral|codestral|devstral|magistral|"
    r"ministral|deepseek|llava|moondream|smollm|starcoder|vicuna|qwq|gpt-|command-[ra]|"
    r"granite-|falcon-|phi-|orca-|dolphin-"
)
_SURELY = re.compile(
    rf"({_FAMILY})[\w.:-]*|\S+\.gguf|(https?://)?(hf\.co|huggingface\.co)/\S+", re.IGNORECASE
)
_LIKELY = re.compile(
    r"""(?=.*[a-z]) [\w.~-]* (/[\w.@+-]+)+ /? (:[\w.-]+)?  # a hub id or a path
    | [\w.-]+ /
    | [a-z]{3} [a-z_-]* \d [\w.-]*                         # a name with a version: phi4
    | [a-z] [\w.-]* : (latest | [\w.-]* \d [\w.-]*)        # a name with a tag: yi:6b
    """,
    re.IGNORECASE | re.VERBOSE | re.ASCII,
)


def refuse_model_names(prompts: Sequence[str]) -> None:
    """For when no model was named. Only the first place has to be clear of lookalikes, too."""
    for place, text in enumerate(prompts):
        is_first, quoted = place == 0, shlex.quote(text)
        # `os.path` takes text that is too long for a path, where `Path` raises.
        is_file = os.path.isfile(text)  # noqa: PTH113
        is_model = os.path.isfile(f"{text}/config.json") or (is_file and text.endswith(".gguf"))  # noqa: PTH113
        if is_file and not is_model and is_first and re.search(r"[./]", text):
            advice = f"is a file. For its text, end the command with `< {quoted}`"
        elif is_model or _SURELY.fullmatch(text) or (is_first and _LIKELY.fullmatch(text)):
            advice = "looks like a model. A model goes after -m, as a hub id, folder or GGUF file"
        else:
            continue
        raise click.UsageError(f"{quoted} {advice}. If it is a prompt, name the model with -m.")
