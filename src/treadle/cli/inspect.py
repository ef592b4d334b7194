"""`treadle inspect`: what a model is, and what it needs."""

from dataclasses import asdict
from typing import Annotated

import treadle
from treadle.cli.flags import LOAD_OPTIONS, Source
from treadle.cli.terminal import json_line, progress_bars
from treadle.options import Option


def inspect(
    source: Source = treadle.DEFAULT_MODEL,
    context: Annotated[int | None, LOAD_OPTIONS["context"]] = None,
    kv_type: Annotated[str, LOAD_OPTIONS["kv_type"]] = str(LOAD_OPTIONS["kv_type"].default),
    as_json: Annotated[bool, Option("Print one JSON object.", flags=("--json",))] = False,
) -> None:
    """Show what a model is, and the memory that it needs."""
    with progress_bars() as progress:
        found = treadle.describe(source, context=context, kv_type=kv_type, progress=progress)
    if as_json:
        print(json_line(asdict(found)))
        return
    c = found.config
    total = found.weight_bytes + found.kv_bytes + found.working_bytes
    lines = {
        "model": found.name,
        "architecture": c.architecture,
        "parameters": f"{found.parameters:,}",
        "layers": c.num_layers,
        "hidden size": c.hidden_size,
        "MLP size": c.intermediate_size,
        "heads": f"{c.num_heads} of size {c.head_dim}, {c.num_kv_heads} for keys and values",
        "vocabulary": f"{c.vocab_size} ({'tied' if c.tied_head else 'separate'} head)",
        "trained context": c.trained_context,
        "end ids": ", ".join(map(str, c.eos_token_ids)) or "none",
        "types": ", ".join(f"{name} {_mib(size)}" for name, size in c.weight_types.items()),
        "weights": _mib(found.weight_bytes),
        "KV cache": f"{_mib(found.kv_bytes)} for {c.context} tokens in {c.kv_type}",
        "working memory": f"up to {_mib(found.working_bytes)}",
        "memory in all": f"{_mib(total)}, of {_mib(found.available_bytes)} available",
        "kernels": f"{found.kernels} on {found.threads} thread{'s' * (found.threads > 1)}",
        "chat template": found.chat_template or "none: use --chat-template or --raw",
    }
    for label, value in lines.items():
        print(f"{label:<17}" + str(value).replace("\n", "\n" + " " * 17))


def _mib(size: int) -> str:
    return f"{size / 2**20:,.1f} MiB"
