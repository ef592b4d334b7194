"""What a model is and what it would need, without loading its weights."""

import math
import os
from dataclasses import dataclass, replace

from treadle import machine
from treadle.architectures import trace
from treadle.backends.cpu import footprint, instruction_set
from treadle.checkpoints import locate, open_checkpoint
from treadle.config import ModelConfig
from treadle.engine import checks
from treadle.engine.budget import DEFAULT_BATCH_TOKENS, working_bytes
from treadle.engine.loading import check_context, end_ids
from treadle.graph import fuse
from treadle.text import read_tokenizer
from treadle.weights import Progress


@dataclass(frozen=True, kw_only=True)
class Description:
    name: str
    config: ModelConfig
    parameters: int
    chat_template: str | None
    weight_bytes: int
    kv_bytes: int  # for one request of `config.context` tokens
    working_bytes: int  # at most, with the default `max_batch_tokens`
    available_bytes: int
    kernels: str
    threads: int


def describe(
    source: str | os.PathLike[str],
    *,
    context: int | None = None,
    kv_type: str | tuple[str, str] = "f16",
    progress: Progress | None = None,
) -> Description:
    """A model's sizes and types, and what this machine would run it with."""
    kv_types = checks.kv_types(kv_type)
    context = None if context is None else checks.integer("context", context, 1)
    files = locate(source, progress=progress)
    checkpoint = open_checkpoint(files)
    config = checkpoint.config
    check_context(context, config)
    need = footprint(fuse(trace(config, checkpoint.tensors)), kv_types)
    tokenizer = read_tokenizer(files)
    context = context or config.context
    return Description(
        name=files.name,
        config=replace(
            config, context=context, kv_type=str(kv_types), eos_token_ids=end_ids(config, tokenizer)
        ),
        parameters=sum(math.prod(tensor.shape) for tensor in checkpoint.tensors.values()),
        chat_template=tokenizer.chat_template,
        weight_bytes=need.weights,
        kv_bytes=need.per_cached_token * context,
        working_bytes=working_bytes(need, DEFAULT_BATCH_TOKENS),
        available_bytes=machine.available_memory(),
        kernels=instruction_set(),
        threads=machine.default_threads(),
    )
