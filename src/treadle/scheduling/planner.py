"""Spends a step's budget of tokens: who runs, how far, and who makes way when the pool is full."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from treadle.scheduling import fairness
from treadle.scheduling.admission import Admission, MakeWay
from treadle.scheduling.batch import Batch, Kind, SwapIn, SwapOut
from treadle.scheduling.limits import Limits
from treadle.scheduling.memory import Memory
from treadle.scheduling.prefix import Match
from treadle.scheduling.sequence import Sequence

MIN_PREFILL_TOKENS = 16


@dataclass
class Counts:
    """Since the scheduler was made."""

    steps: int = 0
    peak_active: int = 0
    largest_decode_batch: int = 0
    preemptions: int = 0
    swaps: int = 0
    cached_tokens: int = 0


class Planner:
    def __init__(self, limits: Limits, memory: Memory, admission: Admission) -> None:
        self._limits, self._memory, self._admission = limits, memory, admission
        self.active: dict[Hashable, Sequence] = {}  # those that hold pages, as they started
        self.counts = Counts()
        self._line = admission.waiting
        self._fairness = fairness.Fairness(admission, self.active.values())

    def next_batch(
        self, prefill_tokens: int | None, drafts: Mapping[Any, list[int]] | None
    ) -> Batch | None:
        counts, moves = self.counts, self._memory.moves
        may_admit = len(self._line.groups) < 2 or self._share_places()
        preemptions = counts.preemptions
        self._plan(prefill_tokens, may_admit=may_admit)
        while preemptions != counts.preemptions and not self._planned_tokens():
            preemptions = counts.preemptions  # they have made room, so plan again
            self._plan(prefill_tokens, may_admit=True)

        spare = self._limits.max_batch_tokens - self._planned_tokens() if drafts else 0
        rows, decodes, prompt_tokens = [], 0, 0
        for s in self.active.values():
            if not s.planned:
                continue
            guesses: list[int] = []
            if not s.decoding:
                prompt_tokens += s.planned
            else:
                decodes += 1
                if drafts and s.planned == s.gap:
                    guesses = self._fit_guesses(s, drafts.get(s.request_id, [])[:spare])
                    spare -= len(guesses)
            rows.append(s.take_off(guesses))
        if not rows and not any(isinstance(move, SwapIn | SwapOut) for move in moves):
            return None

        counts.steps += 1
        self._fairness.record_step(decodes + prompt_tokens)
        if len(self.active) > counts.peak_active:
            counts.peak_active = len(self.active)
        if decodes > counts.largest_decode_batch:
            counts.largest_decode_batch = decodes
        kind: Kind = "prefill" if not decodes else "mixed" if prompt_tokens else "decode"
        self._memory.moves = []
        return Batch(tuple(rows), tuple(moves), counts.steps, kind, prompt_tokens)

    def set_aside(self, s: Sequence) -> None:
        s.reached, s.waiting_since = max(s.reached, s.computed), self.counts.steps
        self._memory.release(self.active.pop(s.request_id))
        s.planned, s.decoding = 0, False
        self._line.stop(s, waits=True)

    def _preempt(self, s: Sequence) -> None:
        self.counts.preemptions += 1
        self.counts.swaps += self._memory.try_swap_out(s)
        self.set_aside(s)

    def _admit(self, s: Sequence, make_way: MakeWay | None = None) -> bool:
        if not self._admission.admit(s, self.active.values(), make_way):
            return False
        self.active[s.request_id] = s
        self._fairness.record_start(s)
        return True

    def _share_places(self) -> bool:
        """Starts what would otherwise wait on other groups. False if the first must still wait."""
        line, fair, budget = self._line, self._fairness, self._limits.max_batch_tokens
        if self._limits.batching == "static":
            return True
        make_way = self._make_way if self._limits.admission == "preempt" else None
        is_refused = False
        while line and not is_refused and fair.may_read(line.first, budget):
            is_refused = not self._admit(line.first, make_way)
        for s in line.latest[:] if make_way else ():  # or a long queue would shut everyone out
            may_try = fair.can_favour and fair.may_be_guest(s, self._memory.match(s).length, budget)
            if may_try and self._admit(s, partial(self._make_way, is_guest=True)):
                s.is_charged |= is_refused
                fair.record_guest(s, self.counts.steps)
        while make_way and line.newcomers and (fair.can_favour or not is_refused):
            s = next(iter(line.newcomers))
            if s is line.first or not (fair.may_read(s, budget) and self._admit(s, make_way)):
                break
            s.is_charged |= is_refused  # it took room that an older request was waiting for
        return not is_refused

    def _make_way(self, s: Sequence, match: Match, lack: int, *, is_guest: bool = False) -> bool:
        leaving = self._fairness.making_way(s, match, lack, self.counts.steps, is_guest=is_guest)
        for other in leaving:
            self._preempt(other)
        return bool(leaving)

    def _planned_tokens(self) -> int:
        return sum(s.planned for s in self.active.values())

    def _plan(self, prefill_tokens: int | None, *, may_admit: bool) -> None:
        """Sets `planned` of the requests that will run, and gives them the pages for it."""
        decodes: list[Sequence] = []
        prompts: list[Sequence] = []
        for s in self.active.values():
            if not (s.in_flight or s.is_held):
                (decodes if s.decoding else prompts).append(s)
        budget = self._limits.max_batch_tokens
        if not (prompts or self._line):
            self._plan_each(decodes, budget)
        elif self._limits.policy == "prefill_first":
            if self._plan_prompts(prompts, budget, may_admit=True) == budget:
                self._plan_each(decodes, budget)
        else:
            preemptions = self.counts.preemptions
            kept = fairness.kept_for_prompts(prompts, budget) if len(self._line.groups) > 1 else 0
            if len(decodes) > budget - kept:  # some must sit out
                decodes.sort(key=lambda s: s.group.active)
            budget = self._plan_each(decodes, budget - kept) + kept
            if decodes and prefill_tokens is not None:
                budget = min(budget, max(prefill_tokens, MIN_PREFILL_TOKENS))
            may_admit &= preemptions == self.counts.preemptions
            self._plan_prompts(prompts, budget, may_admit=may_admit)

    def _plan_prompts(self, prompts: list[Sequence], budget: int, *, may_admit: bool) -> int:
        wanted = sum(s.gap for s in prompts)
        while may_admit and wanted < budget and self._line and self._admit(s := self._line.first):
            prompts.append(s)
            wanted += s.gap
        if wanted <= budget or all(s.group is prompts[0].group for s in prompts):
            return self._plan_each(prompts, budget)
        shares = fairness.shares([s for s in prompts if s.request_id in self.active], budget)
        return budget - sum(share - self._plan_each([s], share) for s, share in shares.items())

    def _plan_each(self, sequences: list[Sequence], budget: int) -> int:
        """Gives what is left of the budget. Some may have been preempted since they were listed."""
        for s in sequences:
            end = len(s.tokens)
            if end > s.computed + budget:  # `min` is a call, and this runs for every request
                end = s.computed + budget
            if s.checkpoints:
                end = s.next_stop(end)
            if s.request_id in self.active and (
                end <= len(s.pages) * self._limits.page_size or self._make_room(s, end)
            ):
                s.planned = end - s.computed
                budget -= s.planned
        return budget

    def _make_room(self, s: Sequence, length: int) -> bool:
        """Grows a request. If the pool is full some make way, which may mean itself."""
        while self._memory.shortfall(s, length) > self._memory.pages.free:
            other = self._fairness.to_preempt(self.counts.steps)
            if other.in_flight:
                return False
            self._preempt(other)
            if other is s:
                return False
        self._memory.grow(s, length)
        return True

    def _fit_guesses(self, s: Sequence, draft: list[int]) -> list[int]:
        """As much of a draft as the free pages hold: a guess is never worth a preemption."""
        end = len(s.tokens)
        room = (len(s.pages) + self._memory.pages.free) * self._limits.page_size - end
        guesses = draft[: min(room, s.max_length - end - 1)]
        self._memory.grow(s, end + len(guesses))
        return guesses
