"""A picture of the engine at work, for those who watch it. It holds no text and no token ids.

The watcher's thread takes it without a lock, so it never waits for a step, and the engine does
nothing on a watcher's behalf.
"""

import time
from dataclasses import dataclass
from operator import attrgetter
from typing import Literal, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from treadle.engine.engine import EngineThread
from treadle.scheduling import Batch, Limits, Scheduler

FREE, CACHED, SHARED = -1, -2, -3  # a cell that is none of these holds a request's id
MIN_CELLS, MAX_CELLS = 128, 2048
MAX_ROWS = 32  # of each step
_ATTEMPTS = 4


@dataclass(frozen=True, kw_only=True)
class PoolView:
    """The KV pool, in pages of every layer. The four counts add up to `pages`.

    Cache groups lie one after another, and a group's page counts by its share of the bytes.
    """

    pages: int
    page_size: int  # tokens
    owned: int  # by one request
    shared: int  # by several
    cached: int  # held by none, but keeping a prefix
    free: int
    cells: tuple[int, ...]  # pages 0, stride, 2 * stride, ... Those beyond have never been used
    stride: int


@dataclass(frozen=True, kw_only=True)
class RequestView:
    """A running request."""

    id: int
    phase: Literal["prefill", "decode"]
    prompt_tokens: int
    cached_tokens: int
    computed_tokens: int
    generated_tokens: int
    pages: int


@dataclass(frozen=True, kw_only=True)
class StepView:
    """What one step computed."""

    id: int
    requests: int
    prefill_tokens: int
    decode_tokens: int  # with any drafts
    rows: tuple[tuple[int, int], ...]  # (request's id, tokens), of the MAX_ROWS largest


@dataclass(frozen=True, kw_only=True)
class EngineView:
    """The result of `Model.view`."""

    time: float  # `time.monotonic()`
    pool: PoolView
    running: tuple[RequestView, ...]  # oldest first
    waiting: int
    steps: tuple[StepView, ...]  # the latest, oldest first. The last may still be running


class _Holder(NamedTuple):
    """The fields of a scheduler's `Sequence` that the view needs."""

    request_id: int
    block_tables: tuple[tuple[int, ...], ...]
    first_pages: tuple[int, ...]
    tokens: list[int]
    prompt_length: int
    cached_tokens: int | None
    computed: int
    decoding: bool

    def held_pages(self, group: int) -> tuple[int, ...]:
        return self.block_tables[group][self.first_pages[group] :]


class _Snapshot(NamedTuple):
    """What the view copies from the scheduler, as briefly as it can."""

    holders: list[_Holder]
    sizes: list[int]  # of the cache groups' pools
    cached: list[list[int]]  # each pool's idle pages
    waiting: int


_read_holder = attrgetter(*_Holder._fields)


def view_of(thread: EngineThread) -> EngineView:
    """The engine's pool, requests and latest steps. Any thread may ask."""
    scheduler = thread.engine.scheduler
    for _ in range(_ATTEMPTS):  # a snapshot is brief, so the engine seldom moves during one
        before = scheduler.stats()
        snapshot, batches = _snapshot(scheduler), list(thread.engine.recent)
        if scheduler.stats() == before:
            break
    limits = scheduler.limits
    return EngineView(
        time=time.monotonic(),
        pool=_pool(snapshot, limits),
        running=tuple(_request(holder, limits) for holder in snapshot.holders),
        waiting=snapshot.waiting,
        steps=tuple(map(_step, batches)),
    )


def _snapshot(scheduler: Scheduler) -> _Snapshot:
    """Copies live containers in single calls, which no other thread can interrupt."""
    # No Python runs inside this `map`, so all the block tables are from one instant.
    fields = list(map(_read_holder, list(scheduler.running.values())))
    pools = scheduler.kv_cache.pages.pools
    return _Snapshot(
        [_Holder(*values) for values in fields],
        [pool.size for pool in pools],
        [list(pool.idle) for pool in pools],
        len(scheduler.waiting),
    )


def _owners(snapshot: _Snapshot, group: int) -> NDArray[np.intp]:
    """A cell for each page of a cache group. Owners come from the block tables alone."""
    tables = [np.array(holder.held_pages(group), np.intp) for holder in snapshot.holders]
    cached = np.array(snapshot.cached[group], np.intp)
    # The pool may have shrunk or grown between the reads.
    size = max(snapshot.sizes[group], *(pages.max(initial=-1) + 1 for pages in (cached, *tables)))
    owners = np.full(size, FREE, np.intp)
    owners[cached] = CACHED
    for holder, held in zip(snapshot.holders, tables, strict=True):
        is_taken = (owners[held] >= 0) | (owners[held] == SHARED)
        owners[held] = np.where(is_taken, SHARED, holder.request_id)
    return owners


def _pool(snapshot: _Snapshot, limits: Limits) -> PoolView:
    groups = [_owners(snapshot, group) for group in range(len(limits.groups))]
    owners = np.concatenate([*groups, [FREE]])  # the last stands for all that was never used
    costs = np.repeat([group.token_bytes for group in limits.groups], list(map(len, groups)))
    # Rounding the running total keeps the counts within the pool.
    kinds = owners >= 0, owners == SHARED, owners == CACHED
    totals = np.cumsum([costs[kind[:-1]].sum() for kind in kinds])
    owned, held, used = np.minimum(-(-totals // limits.page_cost), limits.pages).tolist()
    # Doubling keeps the picture still while the used part grows.
    touched = int(costs.sum()) // limits.page_cost
    span = min(limits.pages, max(MIN_CELLS, 1 << touched.bit_length()))
    stride = -(-span // MAX_CELLS)
    shown = np.searchsorted(costs.cumsum(), np.arange(0, span, stride) * limits.page_cost, "right")
    return PoolView(
        pages=limits.pages,
        page_size=limits.page_size,
        owned=owned,
        shared=held - owned,
        cached=used - held,
        free=limits.pages - used,
        cells=tuple(owners[shown].tolist()),
        stride=stride,
    )


def _request(holder: _Holder, limits: Limits) -> RequestView:
    cost = sum(len(holder.held_pages(i)) * g.token_bytes for i, g in enumerate(limits.groups))
    return RequestView(
        id=holder.request_id,
        phase="decode" if holder.decoding else "prefill",
        prompt_tokens=holder.prompt_length,
        cached_tokens=holder.cached_tokens or 0,
        computed_tokens=holder.computed,
        generated_tokens=len(holder.tokens) - holder.prompt_length,
        pages=-(-cost // limits.page_cost),
    )


def _step(batch: Batch) -> StepView:
    rows = [(cast(int, row.request_id), len(row.tokens)) for row in batch.rows]
    return StepView(
        id=batch.id,
        requests=len(rows),
        prefill_tokens=batch.prompt_tokens,
        decode_tokens=sum(tokens for _, tokens in rows) - batch.prompt_tokens,
        rows=tuple(sorted(sorted(rows, key=lambda row: -row[1])[:MAX_ROWS])),
    )
