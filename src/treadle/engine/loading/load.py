"""From a source to a running model."""

import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from functools import cache, partial
from typing import Any

from treadle.backends import Function
from treadle.checkpoints import locate
from treadle.config import ModelConfig
from treadle.engine.engine import Engine, EngineThread
from treadle.engine.input_processor import InputProcessor
from treadle.engine.loading import device_choice, promises
from treadle.engine.loading.budget import MIB
from treadle.engine.loading.model_loader import ModelLoader
from treadle.engine.loading.placement import warm_up
from treadle.engine.loading.screening import check_runs
from treadle.engine.loading.traced import TracedModel
from treadle.engine.model import Model
from treadle.engine.runner import ModelRunner
from treadle.errors import InputError, ModelError
from treadle.graph import Trace
from treadle.options import checks
from treadle.options.generation import OptionReader
from treadle.options.loading import LoadOptions, Source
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
    setup = LoadOptions.read(named | options)
    if progress is not None:
        checks.function("progress", progress)
    candidates = device_choice.candidates(setup, has_batch_size=max_batch_tokens is not None)

    files = locate(source, progress=progress, check=partial(check_runs, setup))
    traced = TracedModel.open(files, setup, progress)
    with ExitStack() as on_failure:
        with traced.reading():
            model = _build(traced, candidates, progress, on_failure)
        on_failure.pop_all()
    return model


def _build(
    traced: TracedModel,
    candidates: device_choice.Candidates,
    progress: Progress | None,
    on_failure: ExitStack,
) -> Model:
    files, setup, config = traced.source, traced.setup, traced.checkpoint.config
    text = cache(partial(_open_text, traced))
    draft = draft_limits = None
    if setup.speculate:
        from treadle.engine.loading import drafting

        draft = drafting.open_draft(setup, text()[0], progress)

    with promises.dividing():
        place, budget, draft_memory = device_choice.fit(candidates, traced, draft)
        setup, traced = place.setup, replace(traced, setup=place.setup)
        need = place.footprint(traced)
        limits = traced.limits(need, budget)
        if draft:
            draft_limits = drafting.draft_limits(draft, place.for_draft(), draft_memory, limits)
        promise = place.promise(traced, limits, budget.mmap)
        on_failure.callback(promise.release)
        if draft and draft_limits:
            promise.add_draft(place.for_draft().host_footprint(draft), draft_limits)

    loader = ModelLoader(traced, place, limits, promise, mmap=budget.mmap)

    def report(stage: str, done: int, total: int) -> None:
        if opening.done():
            opening.result()  # a bad tokenizer need not wait for the weights
        if progress:
            progress(stage, done, total)

    with ThreadPoolExecutor(1) as meanwhile:  # the weights load without the GIL
        opening = meanwhile.submit(text)
        backend = loader.load_backend(report)
    tokenizer, chat = opening.result()

    ends = end_ids(config, tokenizer)
    config = replace(config, context=budget.context, kv_type=str(setup.kv_type), eos_token_ids=ends)
    try:
        reader = OptionReader(config, traced.checkpoint.generation)
    except InputError as error:
        raise ModelError(f"in the generation config of {files.name}, {error}") from None

    def make_function(trace: Trace, max_rows: int) -> Function:
        thread.check_open()
        return runner.backend.function(trace, max_rows)

    vision = None
    if config.hybrid or setup.mmproj is not None or setup.max_image_tokens is not None:
        from treadle.engine.vision.attaching import open_vision

        vision = open_vision(files, config, tokenizer, make_function, setup)
    if vision:
        loader.stamps += (vision.identity(),)
    disk, numerics = None, traced.numerics(*loader.stamps)
    if setup.cache_dir:
        from treadle.engine.saving.disk_cache import DiskCache

        disk = DiskCache(setup.cache_dir, int(setup.cache_dir_mib * MIB), numerics, need)
    speculation = None
    if setup.speculate:
        beside = place.for_draft(backend)
        speculation = drafting.speculation(draft, beside, draft_limits, config, progress)
    if setup.warmup:
        warm_up(backend)
    runner = ModelRunner(backend, numerics, is_recurrent=limits.state_slots > 0)
    engine = Engine(
        runner,
        limits,
        prefill_seconds=setup.prefill_ms / 1000,
        speculator=speculation,
        disk=disk,
        overlap=bool(setup.overlap),
    )
    thread = EngineThread(engine)
    promise.fulfil(thread)
    model = Model(InputProcessor(config, limits, tokenizer, chat, vision, reader), thread, loader)
    on_failure.callback(model.close)
    if setup.warmup and vision:
        vision.warmup()
    return model


def end_ids(config: ModelConfig, tokenizer: Tokenizer) -> tuple[int, ...]:
    return tuple(dict.fromkeys((*config.eos_token_ids, *tokenizer.eos_token_ids)))


def _open_text(traced: TracedModel) -> tuple[Tokenizer, ChatFormat]:
    setup = traced.setup
    if setup.tokenizer is None:
        tokenizer = read_tokenizer(traced.source)
    else:
        tokenizer = _own_tokenizer(setup, traced.checkpoint.config)
    return tokenizer, ChatFormat(tokenizer, setup.chat_template)


def _own_tokenizer(setup: LoadOptions, config: ModelConfig) -> Tokenizer:
    tokenizer = as_tokenizer(setup.tokenizer, config.vocab_size)
    if tokenizer.vocab_size > config.vocab_size:
        raise InputError(
            f"the tokenizer has {tokenizer.vocab_size} tokens, and the model {config.vocab_size}"
        )
    return tokenizer
