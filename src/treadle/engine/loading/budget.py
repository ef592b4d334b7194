"""Fits the weights, the context and the pools into the memory that there is."""

from typing import NamedTuple

from treadle.backends import Footprint
from treadle.errors import InputError, ResourceError
from treadle.options.loading import LoadOptions

MIB = 2**20
_HEADROOM = 64 * MIB  # for Python, the tokenizer and the requests themselves
DEFAULT_SHARE = 0.5  # of the memory that the model leaves, for the pools
_MATCHING_SHARE = 0.9  # the most that a pool takes of it to match an earlier version's
_SWAP_SHARE = 0.5  # of what the pools then leave
USEFUL_CONTEXT = 2048  # rather than leave less than this, the weights stay in their file
_MAX_POOL_TOKENS = 2**29  # slots are 32-bit integers
_SNAPSHOTS = 64


class Budget(NamedTuple):
    mmap: bool
    context: int
    pages: int
    state_slots: int
    swap_pages: int


class Device(NamedTuple):
    """Where the memory is, if the native back end is not the one to use it."""

    name: str
    share: float  # of the memory that the model leaves, for the pools
    host_memory: int | None = None  # for swapping, if that is another memory


def working_bytes(need: Footprint, max_batch_tokens: int) -> int:
    return need.per_batch_token * max_batch_tokens + _HEADROOM


def plan(
    need: Footprint,
    setup: LoadOptions,
    longest_context: int,
    available: int,
    device: Device | None = None,
    borrowed: int = 0,
) -> Budget:
    """`borrowed` is the part of `available` that other models' pools would have to give back."""
    page_bytes = max(need.per_cached_token, 1) * setup.page_size
    working = working_bytes(need, setup.max_batch_tokens)
    context = setup.context or longest_context

    def pages_for(tokens: int) -> int:
        return -(-tokens // setup.page_size)

    def divide(size: float) -> tuple[int, int]:
        """Pages and state slots under one budget, of which the states take up to half."""
        if not need.per_state:
            return int(size // page_bytes), 0
        fitting = min(int(size / 2 // need.per_state), setup.max_active + _SNAPSHOTS)
        slots = setup.state_slots or max(fitting, 1)
        return int((size - slots * need.per_state) // page_bytes), slots

    # First the least that will do.
    pages, slots = setup.kv_cache_pages or pages_for(setup.context or 1), divide(0)[1]
    if setup.kv_cache_mib:
        pages, slots = _at_least_a_page(
            f"kv_cache_mib={setup.kv_cache_mib:g}",
            *divide(setup.kv_cache_mib * MIB),
            page_bytes,
            need,
        )
    is_sized = setup.kv_cache_mib or setup.kv_cache_pages
    useful = pages if is_sized or setup.context else pages_for(min(context, USEFUL_CONTEXT))
    states = slots * need.per_state
    mmap = False if device else setup.mmap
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
            f"{pages * setup.page_size:,} tokens), but {max(available, 0) / MIB:,.0f} MiB are "
            f"available{where}; lower context, kv_cache_mib or max_batch_tokens"
            f"{other if weights else ''}"
        )

    own = max(left - borrowed, left / 2)
    preferred = min(setup.previous_pool_mib * MIB, left * _MATCHING_SHARE)
    if setup.kv_cache_share:
        pages, slots = _at_least_a_page(
            f"kv_cache_share={setup.kv_cache_share:g}",
            *divide(max(own * setup.kv_cache_share, preferred)),
            page_bytes,
            need,
        )
    elif not setup.kv_cache_mib:
        fair = own * (device.share if device else DEFAULT_SHARE) / (1 + setup.later_models)
        if setup.reloadable:  # the largest pool that the next version can match
            matched = (left - weights - working) * _MATCHING_SHARE / (1 + _MATCHING_SHARE)
            fair = min(fair, max(matched, fair / 2))
        share, ample = divide(max(fair, preferred))
        if not is_sized:
            useful = min(useful, (left - states) // page_bytes)
            pages = max(pages, useful, min(share, setup.max_active * pages_for(context)))
        slots = min(ample, (left - pages * page_bytes) // max(need.per_state, 1))
    pages = min(pages, _MAX_POOL_TOKENS // setup.page_size)
    spare = left - pages * page_bytes - slots * need.per_state
    if device and device.host_memory is not None:
        spare = device.host_memory
    swap_pages = int(min(setup.swap_mib * MIB, spare * _SWAP_SHARE) // page_bytes)
    return Budget(
        mmap, setup.context or min(context, pages * setup.page_size), pages, slots, swap_pages
    )


def _at_least_a_page(
    option: str, pages: int, slots: int, page_bytes: int, need: Footprint
) -> tuple[int, int]:
    if pages < 1:
        states = f", beside {slots * need.per_state / MIB:.3g} for states" if slots else ""
        raise InputError(
            f"{option} is less than one page, which takes {page_bytes / MIB:.3g} MiB{states}"
        )
    return pages, slots
