"""Loads what `speculate` asks for: a smaller model beside the main one, or n-grams."""

from dataclasses import replace
from functools import partial

from treadle.checkpoints import locate
from treadle.config import ModelConfig
from treadle.engine.loading.budget import plan
from treadle.engine.loading.placement import Placement, warm_up
from treadle.engine.loading.screening import check_runs
from treadle.engine.loading.traced import TracedModel
from treadle.engine.speculation import ModelDrafter, NgramDrafter, Speculator
from treadle.errors import ModelError
from treadle.options.loading import LoadOptions
from treadle.scheduling import Limits
from treadle.text import Tokenizer, read_tokenizer
from treadle.weights import Progress


def open_draft(
    setup: LoadOptions, tokenizer: Tokenizer, progress: Progress | None
) -> TracedModel | None:
    if setup.speculate == "ngram":
        return None
    own_setup = LoadOptions(
        kv_type=setup.kv_type, max_batch_tokens=setup.max_batch_tokens, max_active=8
    )
    files = locate(setup.speculate or "", progress=progress, check=partial(check_runs, own_setup))
    with files.snapshot.reading():
        own = read_tokenizer(files)
    # Vocabularies of one family often differ in their last few, special, tokens.
    common = min(own.vocab_size, tokenizer.vocab_size)
    sample = range(0, common, max(1, common // 200))
    if sum(own.decode([i]) != tokenizer.decode([i]) for i in sample) > len(sample) / 10:
        raise ModelError(f"{files.name} cannot draft for this model, as its vocabulary is another")
    return TracedModel.open(files, own_setup, progress)


def draft_limits(draft: TracedModel, place: Placement, memory: int, target: Limits) -> Limits:
    """Its pool is never longer than the main model's."""
    need, setup = place.footprint(draft), replace(draft.setup, kv_cache_share=1, mmap=False)
    context = min(draft.checkpoint.config.context, target.max_sequence_length or target.pool_tokens)
    budget = plan(need, setup, context, memory)
    pages = min(budget.pages, target.pool_tokens // setup.page_size + 1)
    return draft.limits(need, budget._replace(pages=pages))


def speculation(
    draft: TracedModel | None,
    place: Placement,
    limits: Limits | None,
    target: ModelConfig,
    progress: Progress | None,
) -> Speculator:
    if draft is None or limits is None:
        return Speculator(NgramDrafter())
    with draft.reading():
        backend = place.backend(draft, limits, False, progress)
    if place.setup.warmup:
        warm_up(backend)
    vocab_size = min(draft.checkpoint.config.vocab_size, target.vocab_size)
    return Speculator(ModelDrafter(backend, limits, vocab_size))
