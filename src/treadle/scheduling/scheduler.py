"""Continuous batching, without phases.

A request has tokens that are known and tokens that are computed. A step spends its budget closing
the gaps, oldest request first. A prompt is a large gap, a decode a gap of one, and a preempted
request is one whose computed tokens went back to zero.
"""

from collections import deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from treadle.errors import InputError
from treadle.scheduling.batch import Batch, Limits, Row
from treadle.scheduling.pages import PagePool


@dataclass(eq=False)
class _Sequence:
    request_id: int
    tokens: list[int]
    logits_from: int  # the first position whose logits are still wanted
    computed: int = 0
    pages: tuple[int, ...] = ()
    state_slot: int = 0
    has_waited: bool = False


@dataclass
class SchedulerStats:
    steps: int = 0
    peak_active: int = 0
    largest_decode_batch: int = 0
    admission_waits: int = 0  # requests that found no pages, or no place among the active
    preemptions: int = 0


class Scheduler:
    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.pool = PagePool(limits.pages)
        self.stats = SchedulerStats()
        self._waiting: deque[_Sequence] = deque()
        self._active: dict[int, _Sequence] = {}  # oldest first

    def submit(self, request_id: int, tokens: Iterable[int], logits_from: int) -> None:
        sequence = _Sequence(request_id, list(tokens), logits_from)
        if not 0 < len(sequence.tokens) <= self.limits.pool_tokens:
            raise InputError(
                f"a request needs 1 to {self.limits.pool_tokens} tokens, not {len(sequence.tokens)}"
            )
        self._waiting.append(sequence)

    def remove(self, request_id: int) -> None:
        """Ends a request, finished or not, and frees its pages."""
        if request_id in self._active:
            self.pool.give_back(self._active.pop(request_id).pages)
        else:
            self._waiting = deque(s for s in self._waiting if s.request_id != request_id)

    def schedule(self) -> Batch:
        self._grow_active()
        # Only the youngest can have a gap above one, so a prompt never starves a decode.
        gaps = sum(len(s.tokens) - s.computed for s in self._active.values())
        self._admit(self.limits.max_batch_tokens - gaps)

        rows, budget, decodes = [], self.limits.max_batch_tokens, 0
        for s in self._active.values():
            end = min(len(s.tokens), s.computed + budget)
            logit_count = max(0, end - max(s.logits_from, s.computed))
            tokens = s.tokens[s.computed : end]
            rows.append(Row(s.request_id, tokens, s.computed, s.pages, logit_count, s.state_slot))
            budget -= len(tokens)
            decodes += s.computed > 0 and len(tokens) == logit_count == 1

        self.stats.steps += 1
        self.stats.peak_active = max(self.stats.peak_active, len(rows))
        self.stats.largest_decode_batch = max(self.stats.largest_decode_batch, decodes)
        return Batch(tuple(rows))

    def complete_batch(self, batch: Batch, next_tokens: Mapping[int, int]) -> None:
        """Records a step. A request with no tokens left to compute must get one, or be removed."""
        for row in batch.rows:
            if s := self._active.get(row.request_id):
                s.computed += len(row.tokens)
                s.logits_from = max(s.logits_from, s.computed)
                if row.request_id in next_tokens:
                    s.tokens.append(next_tokens[row.request_id])

    def _pages_short(self, s: _Sequence) -> int:
        return -(-len(s.tokens) // self.limits.page_size) - len(s.pages)

    def _grow_active(self) -> None:
        """Gives each request room for its new token. The youngest make way if the pool is full."""
        for s in [s for s in self._active.values() if self._pages_short(s)]:
            while s.request_id in self._active and self._pages_short(s) > self.pool.free:
                self._preempt_youngest()
            if s.request_id in self._active:
                s.pages += self.pool.take(self._pages_short(s))

    def _preempt_youngest(self) -> None:
        _, s = self._active.popitem()
        self.pool.give_back(s.pages)
        s.pages, s.computed = (), 0
        self._waiting.appendleft(s)
        self.stats.preemptions += 1

    def _admit(self, budget: int) -> None:
        """Admits in order of arrival: nobody overtakes a request that does not fit."""
        while self._waiting and budget > 0:
            s = self._waiting[0]
            margin = len(self._active)  # a page for each to grow into, lest we preempt at once
            fits = self._pages_short(s) + margin <= self.pool.free
            if not fits or len(self._active) == self.limits.max_active:
                self._count_waits()
                return
            s.pages = self.pool.take(self._pages_short(s))
            s.state_slot = min(
                set(range(len(self._active) + 1)) - {a.state_slot for a in self._active.values()}
            )
            self._active[s.request_id] = self._waiting.popleft()
            budget -= len(s.tokens)

    def _count_waits(self) -> None:
        for s in reversed(self._waiting):
            if s.has_waited:
                break
            s.has_waited = True
            self.stats.admission_waits += 1
