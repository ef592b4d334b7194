"""The queue of waiting requests, and the rules by which they start."""

from collections import deque
from collections.abc import Callable, Collection, Hashable

from treadle.scheduling.limits import Limits
from treadle.scheduling.memory import Memory
from treadle.scheduling.prefix import Match, common_length
from treadle.scheduling.sequence import Sequence

# Told a request and how many of its tokens the pool has, it says which it could swap in. Any
# that it leaves out at the start must be whole pages, behind the window.
Restore = Callable[[Hashable, int], range | None]


class Admission:
    """Requests start in order of arrival: nobody overtakes one that does not fit."""

    def __init__(self, limits: Limits, memory: Memory, restore: Restore | None) -> None:
        self._limits, self._memory, self._restore = limits, memory, restore
        self.waiting: deque[Sequence] = deque()
        self.waits = 0  # requests that found no room
        self._seats = 0  # left in a static group

    def next(self, active: Collection[Sequence]) -> Sequence | None:
        """Starts the first waiting request, if it may start."""
        if not self.waiting:
            return None
        s = self.waiting[0]
        if not active:
            self._seats = min(len(self.waiting), self._limits.max_active)
        is_new = s.cached_tokens is None
        has_seat = self._limits.batching != "static" or self._seats > 0 or not is_new
        if not (has_seat and self._has_place(active)):
            return self._refuse()
        match = self._memory.match(s)
        if self._follows_another(s, match, active):
            return None
        if active and not self._fits(s, match, active):
            return self._refuse()
        self._seats -= is_new
        self._start(self.waiting.popleft(), match)
        return s

    def credit(self, s: Sequence) -> int:
        """The most pages that a request can need. Its last token is never computed."""
        return self._limits.pages_for(max(s.max_length - 1, s.prompt_length))

    def _has_place(self, active: Collection[Sequence]) -> bool:
        has_state = not self._limits.state_slots or self._memory.states.free > 0
        return has_state and len(active) < min(
            self._limits.max_active, self._limits.max_batch_tokens
        )

    def _fits(self, s: Sequence, match: Match, active: Collection[Sequence]) -> bool:
        if self._limits.admission == "reserve":
            return self.credit(s) + sum(map(self.credit, active)) <= self._limits.pages
        margin = self._limits.admission_margin
        owed = sum(self._memory.shortfall(a, len(a.tokens)) for a in active if not a.decoding)
        wanted = self._memory.cost(s, match) + owed + (len(active) if margin is None else margin)
        return wanted <= self._memory.pages.free

    def _follows_another(self, s: Sequence, match: Match, active: Collection[Sequence]) -> bool:
        """Whether an active request is about to compute a prefix that this one should wait for."""
        if not s.uses_cache or s.swapped_pages:
            return False
        worthwhile = min(match.length + self._limits.page_size, s.logits_from)
        for other in active:
            if other.decoding or not other.node or other.salt != s.salt:
                continue
            if worthwhile > match.length and other.keys[:worthwhile] == s.keys[:worthwhile]:
                shared = min(common_length(other.keys, s.keys), s.logits_from)
                if other.computed < shared:
                    if self._limits.state_slots:
                        other.checkpoints.add(shared)
                    return True
        return False

    def _start(self, s: Sequence, match: Match) -> None:
        self._memory.attach(s, match)
        if s.cached_tokens is None:
            stored = self._restore(s.request_id, s.computed) if self._restore else None
            if stored and s.computed < stored.stop <= s.logits_from:
                self._memory.swap_in(s, max(s.computed, stored.start), stored.stop)
                self._memory.snapshot(s)
            s.cached_tokens = s.computed
        # Prompts diverge where the tokens matched further than any state, and may do so again.
        worthwhile = min(s.computed + self._limits.page_size, s.logits_from)
        if self._limits.state_slots and match.seen >= worthwhile:
            s.checkpoints.add(match.seen)

    def _refuse(self) -> Sequence | None:
        self._seats = 0
        for s in reversed(self.waiting):
            if s.has_waited:
                break
            s.has_waited = True
            self.waits += 1
        return None
