"""Sizes a model before it is loaded, for a program that keeps several within one budget."""

from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from treadle.architectures.towers import tower_for
from treadle.architectures.vision import find_tower
from treadle.engine.adapters import planned_bytes
from treadle.engine.loading import drafting
from treadle.engine.loading.budget import (
    MIB,
    USEFUL_CONTEXT,
    context_bytes,
    pool_page_bytes,
    scheduler_limits,
    working_bytes,
)
from treadle.engine.loading.load import locate_checked
from treadle.engine.loading.placement import Placement, candidates
from treadle.engine.loading.traced import TracedModel
from treadle.engine.vision_encoder import TowerCheckpoint, checked_mmproj
from treadle.errors import ModelError, ResourceError
from treadle.options.loading import LoadOptions, Source
from treadle.text.tokenizer.process import process_bytes
from treadle.weights import Progress

# A pool of default size:
_MOST_CONTEXTS = 8
_NEIGHBOURS = 3  # other models that it leaves a like share for
_CHAT_CONTEXT = 8192  # tokens, for which it may take more than its share


@dataclass(frozen=True)
class MemoryPlan:
    """Options for `load`, and the most bytes that the model takes with them."""

    options: dict[str, Any]
    size: int


def available_memory(**options: Any) -> int:
    """The bytes that a model may take now, on the device that these options of `load` choose."""
    return _placement(LoadOptions.read(options), options).available()


def plan_memory(
    source: Source, budget: int, progress: Progress | None = None, **options: Any
) -> MemoryPlan:
    """Fixes the KV pool's size from a model's headers. One that exceeds `budget` bytes is refused.

    By default the pool gets an eighth of what the model leaves of the budget, or up to half if it
    needs that for 8,192 tokens.
    """
    checked = LoadOptions.read(options)
    files = locate_checked(source, replace(checked, tokenizer_process=False), progress)
    traced = TracedModel.open(files, checked, progress)
    context = checked.context or traced.checkpoint.config.text_limit()
    most_active = min(checked.max_active, _MOST_CONTEXTS)
    shaped = replace(checked, later_models=_NEIGHBOURS, max_active=most_active)
    if not traced.trace.is_causal:  # a step holds a whole text
        shaped = replace(shaped, max_batch_tokens=max(shaped.max_batch_tokens, context))
    placement = _placement(shaped, options).for_model(traced)
    placement.borrows = False  # the budget is the caller's own
    need = placement.footprint(traced)
    weights = 0 if checked.mmap else need.weights
    own = weights + working_bytes(need, placement.options.max_batch_tokens)
    extra, draft_token_bytes = planned_bytes(traced) + _tower_bytes(traced), 0
    if checked.tokenizer_process:
        extra += process_bytes(traced.checkpoint.config.vocab_size)
    if checked.draft_model:
        settings = drafting.draft_options(checked)
        files = locate_checked(checked.draft_model, settings, progress)
        draft = placement.for_draft().footprint(TracedModel.open(files, settings))
        extra += draft.weights + working_bytes(draft, settings.max_batch_tokens)
        draft_token_bytes = draft.per_cached_token

    def check(size: float) -> None:
        if size > budget:
            raise ResourceError(
                f"it needs {size / MIB:,.0f} MiB, of which {weights / MIB:,.0f} are weights, "
                f"and the budget has {budget / MIB:,.0f} MiB for it"
            )

    if checked.kv_cache_mib:
        check(own + extra + checked.kv_cache_mib * MIB)
    elif not checked.sizes_pool:
        check(own + extra + context_bytes(need, checked.context or min(context, USEFUL_CONTEXT)))
        # A page more, as a context is a little shorter than its pool.
        wanted = context_bytes(need, min(context, _CHAT_CONTEXT) + checked.page_size)
        least = min(wanted, (budget - own - extra) / 2)
        placement.options = replace(placement.options, previous_pool_mib=least / MIB)
    limits = scheduler_limits(placement.options, need, placement.plan(traced, budget - extra))
    pools = limits.pages * pool_page_bytes(need, limits) + limits.state_slots * need.per_state
    swap = limits.swap_pages * limits.page_size * need.per_cached_token
    size = own + extra + pools + swap + limits.pool_tokens * draft_token_bytes
    check(size)
    kept = {name: value for name, value in options.items() if not name.startswith("kv_cache_")}
    sizes = {"kv_cache_pages": limits.pages, "state_slots": limits.state_slots or None}
    return MemoryPlan(kept | sizes, size)


def _placement(checked: LoadOptions, given: dict[str, Any]) -> Placement:
    return candidates(checked, has_batch_size=given.get("max_batch_tokens") is not None).first


def _tower_bytes(traced: TracedModel) -> int:
    """The weights that the first image will load."""
    files, given = traced.source, traced.options.mmproj
    mmproj = files.mmproj if given is None else checked_mmproj(given)
    kind = tower_for(traced.checkpoint.family, mmproj)
    with suppress(ModelError):  # text needs no tower
        if kind and (path := find_tower(files) if given is None else mmproj):
            return sum(tensor.nbytes for tensor in TowerCheckpoint(kind, path).tensors.values())
    return 0
