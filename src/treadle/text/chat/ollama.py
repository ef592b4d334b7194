"""Chooses the chat template of a model in Ollama's store, which may have three sources for one."""

from collections.abc import Mapping
from typing import Any

from treadle.checkpoints.manifest import Manifest
from treadle.errors import InputError
from treadle.text.chat.go_template import GoTemplate
from treadle.text.chat.template import packaged_template
from treadle.text.infill import PREFIX, SUFFIX
from treadle.text.thinking import THINK, thinking_tags_of
from treadle.text.tokenizer.base import Tokenizer
from treadle.text.tokenizer.gguf import TEMPLATE_KEY

_THOUGHT_TAGS = THINK.open, THINK.close
# The system messages that Ai2 trained its models with.
_OLMO = (
    "You are Olmo, a helpful AI assistant built by Ai2. Your date cutoff is December 2024, and "
    "your model weights are available at https://huggingface.co/allenai."
)
_PLAIN_OLMO = "You are a helpful AI assistant."
_CALLING_OLMO = "You are a helpful function-calling AI assistant."
# For each of Ollama's built-in renderers that we can stand in for: our template's files, and its
# settings.
_RENDERERS: dict[str, tuple[list[str], dict[str, object]]] = {
    "gemma4-small": (["gemma4"], {"writes_empty_thought": False}),
    "gemma4-large": (["gemma4"], {"writes_empty_thought": True}),
    "glm-4.7": (["glm-4.7"], {}),
    "lfm2": (["lfm2"], {"thought_tags": ()}),
    "lfm2-thinking": (["lfm2"], {"thought_tags": _THOUGHT_TAGS}),
    "nemotron-3-nano": (["xml-tools", "nemotron-3-nano"], {}),
    "olmo3": (["olmo3"], {"identity": _CALLING_OLMO}),
    "olmo3.1": (["olmo3"], {"identity": _OLMO}),
    "olmo3-think": (["olmo3-think"], {"identity": _OLMO}),
    "olmo3-32b-think": (["olmo3-think"], {"identity": _PLAIN_OLMO}),
    "qwen3-coder": (["xml-tools", "qwen3-coder"], {}),
    "qwen3-vl-instruct": (["qwen3-vl"], {"thought_tags": ()}),
    "qwen3-vl-thinking": (["qwen3-vl"], {"thought_tags": _THOUGHT_TAGS}),
    "qwen3.5": (["xml-tools", "qwen3.5"], {}),
}
# What holds an image's place in a prompt, by the token that tells the vocabulary apart.
_IMAGES = {
    "<|image_pad|>": "<|vision_start|><|image_pad|><|vision_end|>",
    **{token: token for token in ("<start_of_image>", "<|image|>", "[IMG]", "<image>")},
}
_THINKS_BY_DEFAULT = "{%- set enable_thinking = enable_thinking | default(true) -%}\n"


def use_manifest(tokenizer: Tokenizer, manifest: Manifest, metadata: Mapping[str, Any]) -> None:
    """Gives a GGUF file's tokenizer the templates that its manifest asks for, or a refusal.

    The file's own Jinja template stays on offer under the name "gguf".
    """
    if not (manifest.renderer or manifest.template):
        return
    own = tokenizer.chat_templates
    templates = {"gguf": own["default"]} if "default" in own else {}
    try:
        if manifest.renderer:
            templates["default"] = _for_renderer(manifest.renderer, own.get("default"), metadata)
        else:
            templates |= _translated(manifest.template, tokenizer)
    except InputError as error:
        tokenizer.template_refusal = _refusal(manifest, error)
    tokenizer.chat_templates = templates


def template_refusal(manifest: Manifest, metadata: Mapping[str, Any]) -> str | None:
    """Why a manifest's template cannot be followed, if so. It needs no tokenizer."""
    try:
        if manifest.renderer:
            _for_renderer(manifest.renderer, str(metadata.get(TEMPLATE_KEY, "")), metadata)
        elif manifest.template:
            GoTemplate(manifest.template)
    except InputError as error:
        return _refusal(manifest, error)
    return None


def _refusal(manifest: Manifest, error: InputError) -> str:
    source = f"renderer {manifest.renderer!r:.40}" if manifest.renderer else "Go template"
    return f"Treadle cannot follow this model's {source}, since {error}"


def _for_renderer(renderer: str, jinja: str | None, metadata: Mapping[str, Any]) -> str:
    if jinja:  # the publisher's, which the renderer imitates
        return _THINKS_BY_DEFAULT + jinja
    if renderer == "gemma4":  # only its small models have embeddings for each layer
        is_small = metadata.get("gemma4.embedding_length_per_layer_input")
        renderer += "-small" if is_small else "-large"
    if renderer not in _RENDERERS:
        raise InputError("that is built into Ollama, and the file has no template of its own")
    names, settings = _RENDERERS[renderer]
    lines = [f"{{%- set {key} = {value!r} -%}}\n" for key, value in settings.items()]
    return "".join([_THINKS_BY_DEFAULT, *lines, *map(packaged_template, names)])


def _translated(text: str, tokenizer: Tokenizer) -> dict[str, str]:
    """Templates by name for a Go template. Sets the tokenizer's `infill_layout`, if it has one."""
    go, own = GoTemplate(text), tokenizer.chat_templates
    if "suffix" in go.fields and SUFFIX in (layout := go.render("", PREFIX, SUFFIX)):
        tokenizer.infill_layout = layout
    known = (token for token in _IMAGES if tokenizer.token_to_id(token) is not None)
    image = _IMAGES.get(next(known, ""), "")
    adds_bos = bool(tokenizer.codec.affixes.prefix) and "bos_token" in tokenizer.special_tokens
    templates = {"default": go.chat_template(image, adds_bos=adds_bos)}
    if thinking_tags_of(own.get("default", "")) is THINK and not thinking_tags_of(text):
        templates["default"] += f"\n{{#- The model may begin a reply with {THINK.open}. -#}}"
    for_tools = own.get("tool_use") or own.get("default", "")
    if "tools" not in go.fields and "tools" in for_tools:
        templates["tool_use"] = for_tools
    return templates
