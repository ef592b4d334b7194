"""From a source to a running model."""

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from treadle import machine
from treadle.architectures import trace
from treadle.backends.cpu import CpuBackend, footprint, instruction_set
from treadle.checkpoints import locate, open_checkpoint
from treadle.config import ModelConfig
from treadle.conversion import cached_conversion, cached_rearrangement
from treadle.engine import checks
from treadle.engine.budget import DEFAULT_BATCH_TOKENS, MIB, Wishes, plan
from treadle.engine.loop import Engine
from treadle.engine.model import Model
from treadle.engine.options import OptionReader
from treadle.errors import InputError, ModelError
from treadle.graph import fuse
from treadle.scheduling import Limits
from treadle.text import ChatFormat, Tokenizer, as_tokenizer, read_tokenizer
from treadle.weights import Progress

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def load(
    source: str | os.PathLike[str] = DEFAULT_MODEL,
    quantize: str | None = None,
    device: str = "cpu",
    threads: int | None = None,
    context: int | None = None,
    kv_cache_mib: float | None = None,
    kv_type: str | tuple[str, str] = "f16",
    max_batch_tokens: int | None = None,
    *,
    max_active: int | None = None,
    page_size: int | None = None,
    mmap: bool | None = None,
    architecture: str | None = None,
    rope_scaling: Mapping[str, Any] | None = None,
    tokenizer: object = None,
    chat_template: str | None = None,
    progress: Progress | None = None,
) -> Model:
    """Opens a Hugging Face folder, a GGUF file, a hub id or `owner/repo:Q4_K_M`.

    docs/python.md describes the options.
    """
    checks.choice("device", device, ["cpu"])
    kv_types = checks.kv_types(kv_type)
    if progress is not None and not callable(progress):
        raise checks.refuse("progress", "a function of (stage, done, total)", progress)
    kernels = instruction_set()
    threads = _count("threads", threads, 1024) or machine.default_threads()
    if kv_cache_mib is not None:
        kv_cache_mib = checks.number("kv_cache_mib", kv_cache_mib, 0, 2**40, above=True)
    wishes = Wishes(
        mmap=None if mmap is None else checks.flag("mmap", mmap),
        context=_count("context", context, 2**29),
        kv_cache_mib=kv_cache_mib,
        page_size=_count("page_size", page_size, 2**16) or 16,
        max_active=_count("max_active", max_active, 2**16) or 256,
        max_batch_tokens=_count("max_batch_tokens", max_batch_tokens, 2**16)
        or DEFAULT_BATCH_TOKENS,
    )

    files = weight_files = locate(source, progress=progress)
    if quantize is not None:
        weight_files = cached_conversion(files, quantize, threads=threads, progress=progress)
    checkpoint = open_checkpoint(weight_files, architecture=architecture, rope_scaling=rope_scaling)
    config = checkpoint.config
    check_context(wishes.context, config)
    model_trace = fuse(trace(config, checkpoint.tensors))

    vocabulary = (
        read_tokenizer(files) if tokenizer is None else as_tokenizer(tokenizer, config.vocab_size)
    )
    chat = ChatFormat(vocabulary, chat_template)
    config = replace(config, eos_token_ids=end_ids(config, vocabulary))

    need = footprint(model_trace, kv_types)
    budget = plan(need, wishes, config.context, machine.available_memory())
    config = replace(config, context=budget.context, kv_type=str(kv_types))
    try:
        options = OptionReader(config, checkpoint.generation)
    except InputError as error:
        raise ModelError(f"in the generation config of {files.name}, {error}") from None

    if budget.mmap:
        mapped = cached_rearrangement(weight_files, checkpoint.tensors, progress)
        model_trace = fuse(trace(config, mapped))
    limits = Limits(
        max_active=wishes.max_active,
        max_batch_tokens=wishes.max_batch_tokens,
        page_size=wishes.page_size,
        pages=budget.pages,
        state_slots=wishes.max_active if need.per_state else 0,
    )
    backend = CpuBackend(
        model_trace, limits, threads=threads, kv_types=kv_types, mmap=budget.mmap, progress=progress
    )
    pool_mib = limits.pool_tokens * need.per_cached_token / MIB
    setup = {"threads": threads, "kernels": kernels, "mmap": budget.mmap, "pool_mib": pool_mib}
    return Model(config, vocabulary, chat, options, Engine(backend, limits), setup)


def check_context(context: int | None, config: ModelConfig) -> None:
    if context and context > config.context:
        scaled = config.context != config.trained_context
        raise InputError(
            f"context={context} exceeds the {config.context} positions that the model "
            f"{'reaches with this rope_scaling' if scaled else 'was trained on'}; "
            "going further needs a rope_scaling that reaches it"
        )


def end_ids(config: ModelConfig, tokenizer: Tokenizer) -> tuple[int, ...]:
    return tuple(dict.fromkeys((*config.eos_token_ids, *tokenizer.eos_token_ids)))


def _count(name: str, value: object, most: int) -> int | None:
    return None if value is None else checks.integer(name, value, 1, most)
