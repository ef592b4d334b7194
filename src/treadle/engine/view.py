"""A picture of the engine at work, for those who watch it. It holds no text and no token ids.

The watcher's thread takes it without a lock, so it never waits for a step, and the engine does
nothing on a watcher's behalf.
"""

import time
from dataclasses import dataclass
from operator import attrgetter
from typing import Literal, NamedTuple, cast

import numpy as np

from treadle.engine.stepping.loop import Engine
from treadle.scheduling import Batch, Scheduler

FREE, CACHED, SHARED = -1, -2, -3  # a cell that is none of these holds a request's id
MIN_CELLS, MAX_CELLS = 128, 2048
MAX_ROWS = 32  # of each step
_ATTEMPTS = 4


@dataclass(frozen=True, kw_only=True)
class PoolView:
    """The four counts add up to `pages`."""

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
    id: int
    phase: Literal["prefill", "decode"]
    prompt_tokens: int
    cached_tokens: int
    computed_tokens: int
    generated_tokens: int
    pages: int


@dataclass(frozen=True, kw_only=True)
class StepView:
    id: int
    requests: int
    prefill_tokens: int
    decode_tokens: int  # with any drafts
    rows: tuple[tuple[int, int], ...]  # (request's id, tokens), of the MAX_ROWS largest


@dataclass(frozen=True, kw_only=True)
class EngineView:
    time: float  # `time.monotonic()`
    pool: PoolView
    running: tuple[RequestView, ...]  # oldest first
    waiting: int
    steps: tuple[StepView, ...]  # the latest, oldest first. The last may still be running


class _Holder(NamedTuple):
    """The fields of a scheduler's `Sequence` that the view needs."""

    request_id: int
    pages: tuple[int, ...]
    first_page: int
    tokens: list[int]
    prompt_length: int
    cached_tokens: int | None
    computed: int
    decoding: bool


class _Glance(NamedTuple):
    holders: list[_Holder]
    shown: range  # of the pages
    cached_among_shown: list[int]
    cached: int
    waiting: int


_read_holder = attrgetter(*_Holder._fields)


def view_of(engine: Engine) -> EngineView:
    scheduler = engine.stepper.scheduler
    for _ in range(_ATTEMPTS):  # a glance is brief, so the engine seldom moves during one
        before = scheduler.stats()
        glance, batches = _glance(scheduler), list(engine.stepper.recent)
        if scheduler.stats() == before:
            break
    return EngineView(
        time=time.monotonic(),
        pool=_pool(glance, scheduler.limits.pages, scheduler.limits.page_size),
        running=tuple(map(_request, glance.holders)),
        waiting=glance.waiting,
        steps=tuple(map(_step, batches)),
    )


def _glance(scheduler: Scheduler) -> _Glance:
    """The only code here that reads the scheduler's insides. It loops over no live container."""
    # No Python runs inside this `map`, so all the block tables are from one instant.
    fields = list(map(_read_holder, list(scheduler._active.values())))
    pool = scheduler._memory.pages
    # Low pages go out first. Doubling keeps the picture still while the used part grows.
    span = min(pool.size, max(MIN_CELLS, 1 << pool._untouched.bit_length()))
    shown = range(0, span, -(-span // MAX_CELLS))
    return _Glance(
        [_Holder(*values) for values in fields],
        shown,
        list(filter(pool._idle.__contains__, shown)),
        pool.idle,
        len(scheduler._admission.waiting),
    )


def _pool(glance: _Glance, pages: int, page_size: int) -> PoolView:
    """Who holds what comes from the block tables alone, so the parts cannot disagree."""
    owners = np.full(glance.shown.stop, FREE)
    owners[glance.cached_among_shown] = CACHED
    for holder in glance.holders:
        held = np.array(holder.pages[holder.first_page :], np.intp)
        is_taken = (owners[held] >= 0) | (owners[held] == SHARED)
        owners[held] = np.where(is_taken, SHARED, holder.request_id)
    owned, shared, cached = (
        int(kind.sum()) for kind in (owners >= 0, owners == SHARED, owners == CACHED)
    )
    if glance.shown.step > 1:  # only a sample of the cached pages was read
        cached = min(glance.cached, pages - owned - shared)
    return PoolView(
        pages=pages,
        page_size=page_size,
        owned=owned,
        shared=shared,
        cached=cached,
        free=pages - owned - shared - cached,
        cells=tuple(owners[:: glance.shown.step].tolist()),
        stride=glance.shown.step,
    )


def _request(holder: _Holder) -> RequestView:
    return RequestView(
        id=holder.request_id,
        phase="decode" if holder.decoding else "prefill",
        prompt_tokens=holder.prompt_length,
        cached_tokens=holder.cached_tokens or 0,
        computed_tokens=holder.computed,
        generated_tokens=len(holder.tokens) - holder.prompt_length,
        pages=len(holder.pages[holder.first_page :]),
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
