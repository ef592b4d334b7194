"""What a model is and what it would need, without loading its weights."""

import math
import os
from dataclasses import dataclass
from functools import partial

from treadle.architectures.loading import check_config
from treadle.backends.cpu import footprint, instruction_set
from treadle.checkpoints import ModelFiles, examine
from treadle.config import ModelConfig
from treadle.engine.loading.budget import context_bytes, working_bytes
from treadle.engine.loading.load import served_config
from treadle.engine.loading.traced import TracedModel
from treadle.options.loading import LoadOptions
from treadle.system import machine
from treadle.text import read_tokenizer
from treadle.weights import Progress


@dataclass(frozen=True, kw_only=True)
class Description:
    """What `describe` finds. Sizes are in bytes."""

    name: str
    config: ModelConfig
    parameters: int
    chat_template: str | None
    weight_bytes: int
    kv_bytes: int  # for one request of `config.context` tokens, with any recurrent state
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
    """A model's sizes and types, and what this machine would run it with.

    Of a model on the hub, only the config, the tokenizer and the weights' headers are fetched.
    """
    options = LoadOptions.read({"context": context, "kv_type": kv_type})
    return examine(source, partial(_describe, options), progress, check_config=check_config)


def _describe(options: LoadOptions, files: ModelFiles) -> Description:
    traced = TracedModel.open(files, options)
    checkpoint, config = traced.checkpoint, traced.checkpoint.config
    need = footprint(traced.trace, options.kv_type)
    tokenizer = read_tokenizer(files)
    context = options.context or config.text_limit()
    return Description(
        name=files.name,
        config=served_config(config, options, context, tokenizer),
        parameters=sum(math.prod(tensor.shape) for tensor in checkpoint.tensors.values()),
        chat_template=tokenizer.chat_template,
        weight_bytes=need.weights,
        kv_bytes=context_bytes(need, context),
        working_bytes=working_bytes(need, options.max_batch_tokens),
        available_bytes=machine.available_memory(),
        kernels=instruction_set(),
        threads=machine.default_threads(),
    )
