"""Fits the weights, the context and the pools into the memory that there is."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from treadle.backends import Footprint
from treadle.errors import InputError, ResourceError
from treadle.options.loading import DISK_BLOCK, LoadOptions
from treadle.scheduling import CacheGroup, Limits
from treadle.scheduling.kv_cache import MAX_SNAPSHOTS
from treadle.system import machine

MIB = 2**20
_HEADROOM = 64 * MIB  # for Python, the tokenizer and the requests themselves
DEFAULT_SHARE = 0.5  # of the memory that the model leaves, for the pools
_MATCHING_SHARE = 0.9  # the most that a pool takes of it to match an earlier version's
_SWAP_SHARE = 0.5  # of what the pools then leave
USEFUL_CONTEXT = 2048  # rather than leave less than this, the weights stay in their file
_MAX_POOL_TOKENS = 2**29  # slots are 32-bit integers


class Budget(NamedTuple):
    """How a model uses the memory that it was given."""

    mmap: bool  # whether the weights stay in their file
    context: int
    pages: int  # of every layer
    state_slots: int
    swap_pages: int
    cache_groups: tuple[CacheGroup, ...]


class Device(NamedTuple):
    """Where the memory is, if the native back end is not the one to use it."""

    name: str
    share: float  # of the memory that the model leaves, for the pools
    host_memory: int | None = None  # for swapping, if that is another memory


def working_bytes(need: Footprint, max_batch_tokens: int) -> int:
    """The memory that a model needs beside its weights and its pools."""
    return need.per_batch_token * max_batch_tokens + _HEADROOM


def context_bytes(need: Footprint, context: int) -> int:
    """The least pool that holds one context. Only groups after the first stop at their window."""
    return need.per_state + sum(
        group.token_bytes * min(context, group.window if index and group.window else context)
        for index, group in enumerate(need.cache_groups)
    )


def pool_page_bytes(part: Footprint, limits: Limits) -> int:
    """The most that each of `limits.pages` can take of the memory that holds some of the layers.

    The whole budget may go to the cache group of which this part has the largest share.
    """
    return limits.page_size * max(
        -(-part.token_bytes(limits, index) * limits.page_cost // group.token_bytes)
        for index, group in enumerate(limits.groups)
    )


def scheduler_limits(options: LoadOptions, need: Footprint, budget: Budget) -> Limits:
    """The scheduler's configuration for a model with this footprint and budget."""
    return replace(
        _page_layout(options, need),
        cache_groups=budget.cache_groups,
        pages=budget.pages,
        max_sequence_length=budget.context,
        state_slots=budget.state_slots,
        swap_pages=budget.swap_pages,
        state_pages=-(-need.per_state // (max(need.per_cached_token, 1) * options.page_size)),
    )


def _page_layout(options: LoadOptions, need: Footprint) -> Limits:
    """Limits with the model's cache groups, before any pool has a size."""
    groups = need.cache_groups
    if options.backend == "torch" and len(groups) > 2:  # its groups fill one arena from both ends
        rest = CacheGroup(groups[1].window, sum(group.token_bytes for group in groups[1:]))
        groups = groups[0], rest
    margin = DISK_BLOCK if options.cache_dir else 0  # the disk takes and gives whole blocks
    return Limits(**options.scheduling(), pages=1, cache_groups=groups, window_margin=margin)


def with_best_groups(whole: Footprint, plan_for: Callable[[Footprint], Budget]) -> Budget:
    """Plans for a model's own cache groups or, if a ulimit makes that better, for a single one.

    A single group frees fewer pages, but reserves the pool's addresses only once.
    """
    groups = whole.cache_groups
    if len(groups) < 2 or machine.ulimit_room() is None:
        return plan_for(whole)
    single = replace(whole, cache_groups=(CacheGroup(groups[0].window, whole.per_cached_token),))
    try:
        budgets = [plan_for(whole)]
    except ResourceError:
        return plan_for(single)
    if _address_factor(len(groups), machine.available_memory()) > 1:
        with suppress(ResourceError):
            budgets.append(plan_for(single))
    return max(budgets, key=lambda budget: (not budget.mmap, budget.context, budget.pages))


def _address_factor(groups: int, available: int) -> float:
    """How many times a native pool counts against `available` bytes.

    Each group reserves addresses for the whole pool, and a ulimit counts them all, used or not.
    """
    room = machine.ulimit_room()
    return 1 if room is None else max(groups * min(available / max(room, 1), 1), 1)


def plan(
    need: Footprint,
    options: LoadOptions,
    longest_context: int,
    available: int,
    device: Device | None = None,
    borrowed: int = 0,
    whole: Footprint | None = None,
) -> Budget:
    """Sizes the context and the pools for `available` bytes, or raises if the least will not fit.

    `borrowed` is the part of `available` that other models' pools would have to give back. `whole`
    is the model's footprint, if `need` is that of one device's part.
    """
    layout = _page_layout(options, whole or need)
    page_bytes = max(pool_page_bytes(need, layout), options.page_size)
    if not device:
        page_bytes = math.ceil(page_bytes * _address_factor(len(layout.groups), available))
    working = working_bytes(need, options.max_batch_tokens)
    context, pages_for = options.context or longest_context, layout.pool_pages_for

    def tokens_in(pages: int) -> int:
        return replace(layout, pages=pages).pool_context

    def divide(size: float) -> tuple[int, int]:
        return _divide(size, page_bytes, need, options)

    # First the least that will do.
    pages, slots = options.kv_cache_pages or pages_for(options.context or 1), divide(0)[1]
    if options.kv_cache_mib:
        pages, slots = pool_within(options.kv_cache_mib, [need], whole or need, options)
    is_sized = options.kv_cache_mib or options.kv_cache_pages
    useful = pages if is_sized or options.context else pages_for(min(context, USEFUL_CONTEXT))
    states = slots * need.per_state
    mmap = False if device else options.mmap
    if mmap is None:
        mmap = need.weights + working + useful * page_bytes + states > available
    weights = 0 if mmap else need.weights
    left = available - weights - working
    if pages * page_bytes + states > left:
        pools = pages * page_bytes + states
        parts = f"weights {weights / MIB:,.0f}, " if weights else ""
        where = f" on {device.name}" if device else ""
        other = ", or use quantize or gpu_layers" if device else ", or allow mmap"
        raise ResourceError(
            f"the model needs {(weights + working + pools) / MIB:,.0f} MiB ({parts}"
            f"working memory {working / MIB:,.0f}, KV cache {pools / MIB:,.0f} for "
            f"{tokens_in(pages):,} tokens), but {max(available, 0) / MIB:,.0f} MiB are "
            f"available{where}; lower context, kv_cache_mib or max_batch_tokens"
            f"{other if weights else ''}"
        )

    # Then as much more as the pools may have.
    own = max(left - borrowed, left / 2)
    preferred = min(options.previous_pool_mib * MIB, left * _MATCHING_SHARE)
    if options.kv_cache_share:
        pages, slots = _at_least_a_page(
            f"kv_cache_share={options.kv_cache_share:g}",
            *divide(max(own * options.kv_cache_share, preferred)),
            page_bytes,
            need,
        )
    elif not options.kv_cache_mib:
        fair = own * (device.share if device else DEFAULT_SHARE) / (1 + options.later_models)
        if options.reloadable:  # the largest pool that the next version can match
            matched = (left - weights - working) * _MATCHING_SHARE / (1 + _MATCHING_SHARE)
            fair = min(fair, max(matched, fair / 2))
        share, ample = divide(max(fair, preferred))
        if not is_sized:
            useful = min(useful, (left - states) // page_bytes)
            most = options.max_active * pages_for(context, options.max_batch_tokens)
            pages = max(pages, useful, min(share, most))
        slots = min(ample, (left - pages * page_bytes) // max(need.per_state, 1))
    cheapest = min(group.token_bytes for group in layout.groups)
    pages = min(pages, _MAX_POOL_TOKENS // options.page_size * cheapest // layout.page_cost)
    spare = left - pages * page_bytes - slots * need.per_state
    if device and device.host_memory is not None:
        spare = device.host_memory
    swap_pages = int(
        min(options.swap_mib * MIB, spare * _SWAP_SHARE) // (layout.page_cost * options.page_size)
    )
    context = options.context or min(context, tokens_in(pages))
    return Budget(mmap, context, pages, slots, swap_pages, layout.cache_groups)


def pool_within(
    mib: float, parts: Sequence[Footprint], whole: Footprint, options: LoadOptions
) -> tuple[int, int]:
    """The pages and state slots that keep these parts of a model, together, in `kv_cache_mib`."""
    layout, need = _page_layout(options, whole), Footprint.combine(parts)
    page_bytes = max(sum(pool_page_bytes(part, layout) for part in parts), options.page_size)
    pages, slots = _divide(mib * MIB, page_bytes, need, options)
    return _at_least_a_page(f"kv_cache_mib={mib:g}", pages, slots, page_bytes, need)


def _divide(size: float, page_bytes: int, need: Footprint, options: LoadOptions) -> tuple[int, int]:
    """Pages and state slots under one budget, of which the states take up to half."""
    if not need.per_state:
        return int(size // page_bytes), 0
    fitting = min(int(size / 2 // need.per_state), options.max_active + MAX_SNAPSHOTS)
    slots = options.state_slots or max(fitting, 1)
    return int((size - slots * need.per_state) // page_bytes), slots


def _at_least_a_page(
    option: str, pages: int, slots: int, page_bytes: int, need: Footprint
) -> tuple[int, int]:
    if pages < 1:
        states = f", beside {slots * need.per_state / MIB:.3g} for states" if slots else ""
        raise InputError(
            f"{option} is less than one page, which takes {page_bytes / MIB:.3g} MiB{states}"
        )
    return pages, slots
