"""Fits the weights, the context and the KV pool into the memory that there is."""

from dataclasses import dataclass

from treadle.backends import Footprint
from treadle.errors import InputError, ResourceError

MIB = 2**20
DEFAULT_BATCH_TOKENS = 512
_HEADROOM = 64 * MIB  # for Python, the tokenizer and the requests themselves
_DEFAULT_SHARE = 0.5  # of the memory that the model leaves, for the pool
_USEFUL_CONTEXT = 2048  # rather than leave less than this, the weights stay in their file
_MAX_POOL_TOKENS = 2**29  # slots are 32-bit integers


@dataclass(frozen=True)
class Budget:
    mmap: bool
    context: int
    pages: int


@dataclass(frozen=True, kw_only=True)
class Wishes:
    """What the caller asked for. None leaves the choice to us."""

    mmap: bool | None
    context: int | None
    kv_cache_mib: float | None
    page_size: int
    max_active: int
    max_batch_tokens: int


def working_bytes(need: Footprint, max_batch_tokens: int) -> int:
    return need.per_batch_token * max_batch_tokens + _HEADROOM


def plan(need: Footprint, wishes: Wishes, longest_context: int, available: int) -> Budget:
    page_bytes = need.per_cached_token * wishes.page_size
    working = working_bytes(need, wishes.max_batch_tokens)
    context = wishes.context or longest_context

    def pages_for(tokens: int) -> int:
        return -(-tokens // wishes.page_size)

    if wishes.kv_cache_mib is None:
        pages = pages_for(wishes.context or 1)  # the least that will do
    else:
        pages = int(wishes.kv_cache_mib * MIB // page_bytes)
        if pages == 0:
            raise InputError(
                f"kv_cache_mib={wishes.kv_cache_mib:g} is less than one page: "
                f"{wishes.page_size} tokens take {page_bytes / MIB:.3g} MiB"
            )

    mmap = wishes.mmap
    if mmap is None:
        chosen = wishes.context or wishes.kv_cache_mib
        useful = pages if chosen else pages_for(min(context, _USEFUL_CONTEXT))
        mmap = need.weights + working + useful * page_bytes > available
    weights = 0 if mmap else need.weights
    left = available - weights - working
    if pages * page_bytes > left:
        parts = f"weights {weights / MIB:,.0f}, " if weights else ""
        raise ResourceError(
            f"the model needs {(weights + working + pages * page_bytes) / MIB:,.0f} MiB ({parts}"
            f"working memory {working / MIB:,.0f}, KV cache {pages * page_bytes / MIB:,.0f} for "
            f"{pages * wishes.page_size:,} tokens), but {available / MIB:,.0f} MiB are available; "
            f"lower context, kv_cache_mib or max_batch_tokens{', or allow mmap' if weights else ''}"
        )

    if wishes.kv_cache_mib is None:
        share = int(left * _DEFAULT_SHARE) // page_bytes
        useful = min(pages_for(min(context, _USEFUL_CONTEXT)), left // page_bytes)
        pages = max(pages, useful, min(share, wishes.max_active * pages_for(context)))
    pages = min(pages, _MAX_POOL_TOKENS // wishes.page_size)
    return Budget(mmap, wishes.context or min(context, pages * wishes.page_size), pages)
