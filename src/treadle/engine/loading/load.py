"""From a source to a running model."""

import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache, partial
from typing import Any

from treadle.backends import Backend, Footprint, Function
from treadle.checkpoints import locate
from treadle.config import ModelConfig
from treadle.engine import checks
from treadle.engine.core import Core
from treadle.engine.loading import device_choice
from treadle.engine.loading.blueprint import Blueprint
from treadle.engine.loading.budget import MIB, Budget, plan
from treadle.engine.loading.placement import Placement, warm_up
from treadle.engine.loading.setup import Setup, Source
from treadle.engine.model import Model
from treadle.engine.requests.builder import RequestBuilder
from treadle.engine.requests.options import OptionReader
from treadle.engine.saving.disk_cache import BLOCK, DiskCache
from treadle.engine.stepping.loop import Engine
from treadle.engine.stepping.pacing import Pacer
from treadle.engine.stepping.speculation import Drafter, ModelDrafter, NgramDrafter, Speculation
from treadle.engine.stepping.stepper import Stepper
from treadle.engine.vision.attaching import open_vision
from treadle.errors import InputError, ModelError
from treadle.graph import Trace, ops
from treadle.scheduling import Limits
from treadle.text import ChatFormat, Tokenizer, as_tokenizer, read_tokenizer
from treadle.weights import Progress

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def load(
    source: Source = DEFAULT_MODEL,
    quantize: str | None = None,
    device: str = "cpu",
    threads: int | None = None,
    context: int | None = None,
    kv_cache_mib: float | None = None,
    kv_type: str | tuple[str, str] = "f16",
    max_batch_tokens: int | None = None,
    batching: str = "continuous",
    admission: str = "preempt",
    prefix_cache: bool = True,
    cache_dir: str | os.PathLike[str] | None = None,
    speculate: Source | None = None,
    *,
    progress: Progress | None = None,
    **options: Any,
) -> Model:
    """Opens a Hugging Face folder, a GGUF file, a hub id or `owner/repo:Q4_K_M`.

    docs/python.md describes these options and the others.
    """
    named = {k: v for k, v in locals().items() if k not in ("source", "progress", "options")}
    setup = Setup.read(named | options)
    if progress is not None:
        checks.function("progress", progress)
    candidates = device_choice.candidates(setup, has_batch_size=max_batch_tokens is not None)

    files = locate(source, progress=progress)
    blueprint = Blueprint.open(files, setup, progress)
    config = blueprint.checkpoint.config
    text = cache(partial(_open_text, blueprint))
    draft = _open_draft(setup, text()[0], progress) if setup.speculate else None

    place, budget, draft_memory = device_choice.fit(candidates, blueprint, draft)
    setup, blueprint = place.setup, replace(blueprint, setup=place.setup)
    need = place.footprint(blueprint)
    limits = _limits(blueprint, need, budget)

    def report(stage: str, done: int, total: int) -> None:
        if opening.done():
            opening.result()  # a bad tokenizer need not wait for the weights
        if progress:
            progress(stage, done, total)

    with ThreadPoolExecutor(1) as meanwhile:  # the weights load without the GIL
        opening = meanwhile.submit(text)
        backend = place.backend(blueprint, limits, budget.mmap, report)
    tokenizer, chat = opening.result()

    ends = end_ids(config, tokenizer)
    config = replace(config, context=budget.context, kv_type=str(setup.kv_type), eos_token_ids=ends)
    try:
        reader = OptionReader(config, blueprint.checkpoint.generation)
    except InputError as error:
        raise ModelError(f"in the generation config of {files.name}, {error}") from None

    def rebuild(new: Blueprint) -> Backend:
        return place.successor(engine.stepper.backend, new, limits, budget.mmap)

    def make_function(trace: Trace, max_rows: int) -> Function:
        engine.check_open()
        return engine.stepper.backend.function(trace, max_rows)

    vision = open_vision(
        files,
        config,
        tokenizer,
        make_function,
        mmproj=setup.mmproj,
        max_image_tokens=setup.max_image_tokens,
    )
    stamps = (*place.stamps(), *([vision.identity()] if vision else []))
    disk, numerics = None, blueprint.numerics(*stamps)
    if setup.cache_dir:
        disk = DiskCache(setup.cache_dir, int(setup.cache_dir_mib * MIB), numerics, need)
    drafter: Drafter | None = NgramDrafter() if setup.speculate else None
    if draft:
        drafter = _model_drafter(
            draft, place.for_draft(backend), draft_memory, config, limits, progress
        )
    if setup.warmup:
        warm_up(backend)
    speculation, pacer = Speculation(drafter) if drafter else None, Pacer(setup.prefill_ms / 1000)
    engine = Engine(
        Stepper(backend, limits, pacer, speculation, disk, numerics, overlap=bool(setup.overlap))
    )

    pool_bytes = limits.pool_tokens * need.per_cached_token + limits.state_slots * need.per_state
    facts = place.facts() | {"mmap": budget.mmap, "pool_mib": pool_bytes / MIB}
    builder = RequestBuilder(config, limits, tokenizer, chat, vision)
    core = Core(engine, reader, builder, blueprint, need, stamps, rebuild, place.gauges)
    return Model(config, tokenizer, chat, core, facts)


def end_ids(config: ModelConfig, tokenizer: Tokenizer) -> tuple[int, ...]:
    return tuple(dict.fromkeys((*config.eos_token_ids, *tokenizer.eos_token_ids)))


def _open_text(blueprint: Blueprint) -> tuple[Tokenizer, ChatFormat]:
    setup = blueprint.setup
    if setup.tokenizer is None:
        tokenizer = read_tokenizer(blueprint.source)
    else:
        tokenizer = _own_tokenizer(setup, blueprint.checkpoint.config)
    return tokenizer, ChatFormat(tokenizer, setup.chat_template)


def _own_tokenizer(setup: Setup, config: ModelConfig) -> Tokenizer:
    tokenizer = as_tokenizer(setup.tokenizer, config.vocab_size)
    if tokenizer.vocab_size > config.vocab_size:
        raise InputError(
            f"the tokenizer has {tokenizer.vocab_size} tokens, and the model {config.vocab_size}"
        )
    return tokenizer


def _limits(blueprint: Blueprint, need: Footprint, budget: Budget) -> Limits:
    setup = blueprint.setup
    # A page holds every layer, so it can go only once all of them have left it behind.
    windows = [op.window or 0 for op in blueprint.trace.ops if isinstance(op, ops.Attention)]
    window = max(windows) if windows and all(windows) else None
    if window and setup.cache_dir:
        window += BLOCK  # the disk takes and gives whole blocks
    return setup.limits(
        pages=budget.pages,
        max_sequence_length=budget.context,
        window=window,
        state_slots=budget.state_slots,
        swap_pages=budget.swap_pages,
        state_pages=-(-need.per_state // (max(need.per_cached_token, 1) * setup.page_size)),
    )


def _open_draft(setup: Setup, tokenizer: Tokenizer, progress: Progress | None) -> Blueprint | None:
    if setup.speculate in (None, "ngram"):
        return None
    files = locate(setup.speculate or "", progress=progress)
    own = read_tokenizer(files)
    # Vocabularies of one family often differ in their last few, special, tokens.
    common = min(own.vocab_size, tokenizer.vocab_size)
    sample = range(0, common, max(1, common // 200))
    if sum(own.decode([i]) != tokenizer.decode([i]) for i in sample) > len(sample) / 10:
        raise ModelError(f"{files.name} cannot draft for this model, as its vocabulary is another")
    own_setup = Setup(kv_type=setup.kv_type, max_batch_tokens=setup.max_batch_tokens, max_active=8)
    return Blueprint.open(files, own_setup, progress)


def _model_drafter(
    draft: Blueprint,
    place: Placement,
    memory: int,
    target: ModelConfig,
    target_limits: Limits,
    progress: Progress | None,
) -> ModelDrafter:
    config, need = draft.checkpoint.config, place.footprint(draft)
    setup = replace(draft.setup, kv_cache_share=1, mmap=False)
    budget = plan(need, setup, min(config.context, target.context), memory)
    limits = _limits(
        draft,
        need,
        budget._replace(pages=min(budget.pages, target_limits.pool_tokens // setup.page_size + 1)),
    )
    backend = place.backend(draft, limits, False, progress)
    if place.setup.warmup:
        warm_up(backend)
    return ModelDrafter(backend, limits, min(config.vocab_size, target.vocab_size))
