"""From a source to a running model."""

import os
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from functools import cache, partial
from typing import Any

from treadle.architectures.loading import check_config, lacks_predictor
from treadle.backends import Function
from treadle.checkpoints import ModelFiles, locate, manifest
from treadle.config import ModelConfig
from treadle.engine.engine import Engine, EngineThread
from treadle.engine.input_processor import InputProcessor, OptionReader
from treadle.engine.loading import drafting, reservations
from treadle.engine.loading.budget import MIB, scheduler_limits
from treadle.engine.loading.model_loader import ModelLoader
from treadle.engine.loading.placement import Candidates, candidates, check_fit
from treadle.engine.loading.traced import TracedModel
from treadle.engine.model import Model
from treadle.engine.runner import ModelRunner
from treadle.engine.tasks import tasks_of
from treadle.errors import InputError, ModelError
from treadle.graph import Trace
from treadle.options import checks
from treadle.options.loading import LoadOptions, Source
from treadle.text import ChatTemplate, Tokenizer, as_tokenizer, read_tokenizer
from treadle.text.infill import infill_format
from treadle.weights import Progress

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def load(
    source: Source = DEFAULT_MODEL,
    quantize: str | None = None,
    device: str = LoadOptions.device,
    threads: int | None = None,
    context: int | None = None,
    kv_cache_mib: float | None = None,
    kv_type: str | tuple[str, str] = str(LoadOptions.kv_type),
    max_batch_tokens: int | None = None,
    batching: str = LoadOptions.batching,
    admission: str = LoadOptions.admission,
    prefix_cache: bool = LoadOptions.prefix_cache,
    cache_dir: str | os.PathLike[str] | None = None,
    speculate: Source | None = LoadOptions.speculate,
    *,
    progress: Progress | None = None,
    **options: Any,
) -> Model:
    """Opens a name from `local_models`, a folder, a GGUF file, a hub id or `owner/repo:Q4_K_M`.

    docs/python.md describes these options and the others.
    """
    named = {k: v for k, v in locals().items() if k not in ("source", "progress", "options")}
    checked = LoadOptions.read(named | options)
    if progress is not None:
        checks.function("progress", progress)
    devices = candidates(checked, has_batch_size=max_batch_tokens is not None)
    if checked.adapters:  # one that cannot run is refused before the model downloads
        from treadle.checkpoints.adapter_files import open_adapter

        paths = {name: open_adapter(each).file.path for name, each in checked.adapters.items()}
        checked = replace(checked, adapters=paths)

    traced = TracedModel.open(locate_checked(source, checked, progress, devices), checked, progress)
    with ExitStack() as on_failure:
        with traced.reading():
            model = _build(traced, devices, progress, on_failure)
        on_failure.pop_all()
    return model


def _build(
    traced: TracedModel, devices: Candidates, progress: Progress | None, on_failure: ExitStack
) -> Model:
    files, options = traced.source, traced.options
    config: ModelConfig = traced.checkpoint.config
    text = cache(partial(_open_text, files, options, config))
    draft = draft_limits = None
    if options.draft_model:
        draft_files = locate_checked(options.draft_model, drafting.draft_options(options), progress)
        draft = drafting.open_draft(draft_files, options, text()[0], progress)

    # Choose the device, and divide its memory.
    with reservations.planning():
        traced, (placement, budget, draft_memory) = drafting.fit_predictor(devices, traced, draft)
        options, traced = placement.options, replace(traced, options=placement.options)
        limits = scheduler_limits(options, placement.footprint(traced), budget)
        if draft:
            draft_limits = drafting.draft_limits(draft, placement.for_draft(), draft_memory, limits)
        reservation = placement.reserve(traced, limits, budget.mmap)
        on_failure.callback(reservation.release)
        if draft and draft_limits:
            reservation.add_draft(placement.for_draft().host_footprint(draft), draft_limits)

    # Read the weights and, once that needs no GIL, the tokenizer meanwhile. Begun any sooner, the
    # tokenizer would hold the GIL until it was done, and nothing would overlap.
    def report(stage: str, done: int, total: int) -> None:
        if opening().done():
            opening().result()  # a bad tokenizer need not wait for the weights
        if progress:
            progress(stage, done, total)

    loader = ModelLoader(traced, placement, limits, reservation, mmap=budget.mmap)
    with ThreadPoolExecutor(1) as meanwhile:
        opening = cache(partial(meanwhile.submit, text))
        backend = loader.load_backend(report)
        tokenizer, chat = opening().result()

    # Make what turns prompts into requests.
    def make_function(trace: Trace, max_rows: int) -> Function:
        thread.check_open()
        return runner.backend.function(trace, max_rows)

    config = served_config(config, options, budget.context, tokenizer)
    try:
        defaults = _defaults(traced, config, tokenizer)
        reader = OptionReader(config, defaults, loader.adapters.find, infill_format(tokenizer))
    except InputError as error:
        raise ModelError(f"in the generation config of {files.name}, {error}") from None
    vision, family, trace = None, traced.checkpoint.family, traced.trace
    asks_for_images = options.mmproj is not None or options.max_image_tokens is not None
    if family.vision or files.mmproj or asks_for_images:
        from treadle.engine.multimodal import open_multimodal

        vision = open_multimodal(files, family, trace, config, tokenizer, make_function, options)
    if vision:
        loader.stamps += (vision.identity(),)
    inputs = InputProcessor(
        config, limits, tokenizer, chat, vision, reader, tasks_of(config, trace)
    )

    # Make the engine.
    disk, speculator, numerics = None, None, traced.numerics(*loader.stamps)
    if options.cache_dir:
        from treadle.engine.saving.disk_cache import DiskCache

        size = int(options.cache_dir_mib * MIB)
        disk = DiskCache(options.cache_dir, size, numerics, loader.footprint, limits)
    if options.speculate:
        models = []
        if draft and draft_limits:
            beside = placement.for_draft(backend)
            models.append(drafting.load_draft(draft, beside, draft_limits, config, progress))
        if traced.has_predictor:
            from treadle.engine.speculation.prediction import PredictionProposer

            models.append(PredictionProposer(limits))
        speculator = drafting.make_speculator(models, limits)
    if options.warmup:
        backend.warmup()
    runner = ModelRunner(backend, numerics, is_recurrent=limits.state_slots > 0)
    engine = Engine(
        runner,
        limits,
        prefill_seconds=options.prefill_ms / 1000,
        speculator=speculator,
        disk=disk,
        overlap=bool(options.overlap),
    )
    thread = EngineThread(engine)
    reservation.loaded(thread)

    model = Model(inputs, thread, loader)
    on_failure.callback(model.close)
    if files.manifest and files.manifest.adapter:
        loader.adapters.add(None, files.manifest.adapter, traced, thread)
        reader.use_adapter(loader.adapters.find(None))
    for name, adapter in (options.adapters or {}).items():
        model.add_adapter(name, adapter)
    if options.warmup and vision:
        vision.warmup()
    return model


def _defaults(traced: TracedModel, config: ModelConfig, tokenizer: Tokenizer) -> Mapping[str, Any]:
    """The generation options that the model's files set."""
    stated, own = traced.checkpoint.generation, traced.source.manifest
    if own is None:
        return stated
    if lacking := own.unhonoured():
        import logging

        message = "%s sets %s, which Treadle does not have and leaves off"
        logging.getLogger("treadle").warning(message, traced.source.name, " and ".join(lacking))
    options = {**manifest.DEFAULTS, **stated, **own.generation_options()}
    # A reply's text hides control tokens, so a stop string that spells one must end it by its id.
    controls = tokenizer.codec.controls
    ends = [controls[text] for text in options.get("stop", ()) if text in controls]
    return options | {"eos_token_ids": [*config.eos_token_ids, *ends]}


def served_config(
    config: ModelConfig, options: LoadOptions, context: int, tokenizer: Tokenizer
) -> ModelConfig:
    """A checkpoint's config as callers see it: with its context, KV type and all end tokens."""
    ends = tokenizer.all_end_ids(config.eos_token_ids)
    return replace(config, context=context, kv_type=str(options.kv_type), eos_token_ids=ends)


def locate_checked(
    source: Source,
    options: LoadOptions,
    progress: Progress | None,
    devices: Candidates | None = None,
) -> ModelFiles:
    """Finds a model's files. One that would not load is refused before its weights download."""

    def check(files: ModelFiles) -> None:  # reads no weights, so the files may be stand-ins
        traced = TracedModel.open(files, replace(options, quantize=None))
        if options.quantize is not None:
            from treadle.conversion.converter import open_floats
            from treadle.conversion.recipes import find_recipe

            find_recipe(options.quantize)
            open_floats(files)
        _open_text(files, options, traced.checkpoint.config)
        if devices and options.quantize is None:
            check_fit(devices, traced)

    return locate(
        source, progress=progress, check=check, check_config=check_config, wants_mtp=lacks_predictor
    )


def _open_text(
    files: ModelFiles, options: LoadOptions, config: ModelConfig
) -> tuple[Tokenizer, ChatTemplate]:
    if options.tokenizer is None and options.tokenizer_process:
        from treadle.text.tokenizer.process import read_tokenizer_apart

        tokenizer = read_tokenizer_apart(files, config.vocab_size)
    elif options.tokenizer is None:
        tokenizer = read_tokenizer(files)
    else:
        tokenizer = as_tokenizer(options.tokenizer, config.vocab_size)
        if tokenizer.vocab_size > config.vocab_size:
            raise InputError(
                f"the tokenizer has {tokenizer.vocab_size} tokens, "
                f"and the model {config.vocab_size}"
            )
    presets = files.manifest.with_presets if files.manifest else None
    return tokenizer, ChatTemplate(tokenizer, options.chat_template, presets)
