"""Ollama's routes that describe the server and its models. None loads a model or shows a path."""

import asyncio
import hashlib
import json
import math
import time
from functools import lru_cache
from typing import Any

from fastapi import Response

import treadle
from treadle.server.api import JsonApi, json_response
from treadle.server.protocols.ollama.bodies import NamingBody
from treadle.server.protocols.ollama.replies import timestamp, without_empty
from treadle.server.registry import ModelRegistry, ModelStatus

API_VERSION = "0.24.0"  # of the Ollama whose API this follows. Apps choose their features by it
_NEVER = 2**63 / 1e9  # seconds: Go's longest duration, by which Ollama says "for ever"
_UNITS = ((10**9, "B", 1), (10**6, "M", 2), (10**3, "K", 0))  # with their decimals
_OPTION_NAMES = {"repetition_penalty": "repeat_penalty"}
# Continue sends a suffix only to a model whose template has Go's name for it.
_SUFFIX_COMMENT = "{# This model also takes a .Suffix #}"


class OllamaShowRequest(NamingBody):
    """The body of `/api/show`, whose only parameter is `model`."""


def add_routes(app: JsonApi, models: ModelRegistry) -> None:
    showing = asyncio.Lock()  # apps ask about all models at once, and each reads a tokenizer

    @app.head("/api/version", include_in_schema=False)
    @app.get("/api/version")
    async def ollama_version() -> Response:
        """The version of Ollama whose API this follows."""
        return json_response({"version": API_VERSION})

    @app.head("/api/tags", include_in_schema=False)
    @app.get("/api/tags")
    async def ollama_tags() -> Response:
        """The models and adapters that a request may name."""
        named = [
            (status, name)
            for status in await models.statuses()
            for name in (status.name, *(status.served.adapters if status.served else ()))
        ]
        entries = await asyncio.to_thread(lambda: [_entry(*each) for each in named])
        return json_response({"models": entries})

    @app.get("/api/ps")
    async def ollama_ps() -> Response:
        """The models that are loaded."""
        loaded = [(s, _memory(s)) for s in await models.statuses() if s.served]
        entries = await asyncio.to_thread(lambda: [_entry(s, s.name) | more for s, more in loaded])
        for entry in entries:
            del entry["modified_at"]
        return json_response({"models": entries})

    @app.post_json("/api/show")
    async def ollama_show(body: OllamaShowRequest) -> Response:
        """A model's capabilities, GGUF keys, template and default options."""
        status = await models.status(body.model)
        async with showing:
            return json_response(await asyncio.to_thread(_show, status))


def _local(status: ModelStatus) -> "treadle.LocalModel":
    try:
        return status.local or treadle.LocalModel.of(status.source)
    except treadle.TreadleError:  # it answers from memory, while its files are gone or changing
        digest = hashlib.sha256(status.name.encode()).hexdigest()
        return treadle.LocalModel(
            name=status.name,
            source=status.source,
            store="",
            size=0,
            modified=time.time(),
            digest=digest,
        )


def _entry(status: ModelStatus, name: str) -> dict[str, Any]:
    """A line of a list, for a model or for its adapter of this name."""
    local = _local(status)
    parent = "" if name == status.name else _tagged(status.name)
    return {
        "name": _tagged(name),
        "model": _tagged(name),
        "modified_at": timestamp(local.modified),
        "size": local.size,
        "digest": local.digest,
        "details": _details(local) | {"parent_model": parent},
    }


def _memory(status: ModelStatus) -> dict[str, Any]:
    assert status.served
    model = status.served.current.model
    stats, layers = model.stats(), model.config.num_layers
    on_gpu = (
        0 if stats.device == "cpu" else layers if stats.gpu_layers is None else stats.gpu_layers
    )
    return {
        "size": status.memory_bytes,
        "size_vram": status.memory_bytes * min(on_gpu, layers) // layers,
        "expires_at": timestamp(min(status.expires_at or math.inf, time.time() + _NEVER)),
        "context_length": model.config.context,
    }


def _show(status: ModelStatus) -> dict[str, Any]:
    local = _local(status)
    try:
        capabilities, model_info, defaults = _contents(local.source, local.digest)
    except treadle.TreadleError:  # Copilot lists no model if it cannot be shown every one
        capabilities, model_info, defaults = [], {}, {}
    if status.is_pinned and status.served:  # apps size their prompts by it
        context = status.served.current.model.config.context
        model_info = model_info | {f"{local.architecture}.context_length": context}
    parameters = [
        (_OPTION_NAMES.get(name, name), json.dumps(value, ensure_ascii=False))
        for name, given in defaults.get("options", {}).items()
        for value in (given if isinstance(given, list | tuple) else [given])
    ]
    texts = without_empty(**{key: defaults.get(key) for key in ("template", "system", "license")})
    modelfile = [
        f"FROM {_tagged(status.name)}",
        *(f'{name.upper()} """{text}"""' for name, text in texts.items()),
        *(f"PARAMETER {name} {value}" for name, value in parameters),
    ]
    return {
        "modelfile": "".join(f"{line}\n" for line in modelfile),
        **without_empty(parameters="\n".join(f"{name:30} {value}" for name, value in parameters)),
        **texts,
        "details": _details(local),
        "model_info": model_info,
        "capabilities": capabilities,
        "modified_at": timestamp(local.modified),
    }


@lru_cache(maxsize=256)
def _contents(source: str, digest: str) -> tuple[list[str], dict[str, Any], dict[str, Any]]:
    """What takes a second to read. The digest makes a changed model be read again."""
    local = treadle.LocalModel.of(source)
    # The name may be the folder that the model was converted from.
    hidden = ("general.name", "tokenizer.chat_template")
    model_info = {key: value for key, value in local.metadata().items() if key not in hidden}
    capabilities, defaults = [*local.capabilities()], local.defaults()
    if "insert" in capabilities and _is_jinja(template := defaults["template"]):
        defaults["template"] = template + _SUFFIX_COMMENT
    return capabilities, model_info, defaults


def _is_jinja(template: str) -> bool:
    """Rather than Go. An empty template is either."""
    return "{%" in template or not template


def _details(local: "treadle.LocalModel") -> dict[str, Any]:
    return {
        "parent_model": "",
        "format": local.format,
        "family": local.architecture,
        "families": [local.architecture],
        "parameter_size": _parameter_size(local.parameters),
        "quantization_level": local.weight_type,
    }


def _parameter_size(count: int) -> str:
    """Such as 3.2B or 134.52M."""
    for unit, letter, decimals in _UNITS:
        if count >= unit:
            return f"{count / unit:.{decimals if count % unit else 0}f}{letter}"
    return str(count)


def _tagged(name: str) -> str:
    """Some apps add `:latest` to a name without a tag, and then look for it in the list."""
    return name if ":" in name else f"{name}:latest"
