"""The rules by which a waiting request starts."""

from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterable
from itertools import takewhile

from treadle.scheduling.limits import Limits
from treadle.scheduling.line import SHORT_PROMPT, Line
from treadle.scheduling.memory import Memory
from treadle.scheduling.prefix import Match, common_length
from treadle.scheduling.sequence import Sequence

# Told a request and how many of its tokens the pool has, it says which it could swap in. Any
# that it leaves out at the start must be whole pages, behind the window.
Restore = Callable[[Hashable, int], range | None]
# Told a request and the pages that it lacks, it sets others aside, and says whether it did.
MakeWay = Callable[[Sequence, Match, int], bool]


class Admission:
    def __init__(self, limits: Limits, memory: Memory, restore: Restore | None) -> None:
        self._limits, self._memory, self._restore = limits, memory, restore
        self.waiting = Line()
        self._seats = 0  # left in a static group

    def admit(
        self, s: Sequence, active: Collection[Sequence], make_way: MakeWay | None = None
    ) -> bool:
        """Starts the first waiting request of a group, if it may start."""
        if not active:
            self._seats = min(len(self.waiting), self._limits.max_active)
        is_new = s.cached_tokens is None
        has_seat = self._limits.batching != "static" or self._seats > 0 or not is_new
        has_place = has_seat and self._has_place(active)
        if not (has_place or make_way):
            return self._refuse()
        match = self._memory.match(s)
        if self._follows_another(s, match, active):
            return False
        lack = self._lack(s, match, active) if active else 0
        if lack > 0 or not has_place:
            self._refuse()
            return bool(make_way and make_way(s, match, lack)) and self.admit(s, active)
        self._seats -= is_new
        self.waiting.start(s)
        self._start(s, match)
        return True

    def enough(self, others: Iterable[Sequence], match: Match, lack: int) -> list[Sequence]:
        """The first of these whose leaving would free a place and the pages lacking, or none."""
        references, needed = self._memory.pages.references, set(match.pages)
        leaving: list[Sequence] = []
        released: Counter[int] = Counter()
        for other in takewhile(lambda other: not other.in_flight, others):
            leaving.append(other)
            released.update(pages := other.pages[other.first_page :])
            lack -= sum(released[page] == references[page] for page in set(pages) - needed)
            lack -= self._claim(other)
            if lack <= 0 or len(leaving) == self.waiting.running:
                return leaving
        return []

    def credit(self, s: Sequence) -> int:
        """The most pages that a request can need. Its last token is never computed."""
        return self._limits.pages_for(max(s.max_length - 1, s.prompt_length))

    def _has_place(self, active: Collection[Sequence]) -> bool:
        has_state = not self._limits.state_slots or self._memory.states.free > 0
        return has_state and len(active) < min(
            self._limits.max_active, self._limits.max_batch_tokens
        )

    def _lack(self, s: Sequence, match: Match, active: Collection[Sequence]) -> int:
        """How many more pages would have to be free."""
        if self._limits.admission == "reserve":
            return self.credit(s) + sum(map(self.credit, active)) - self._memory.pages.size
        wanted = self._memory.cost(s, match) + (self._limits.admission_margin or 0)
        return wanted + sum(map(self._claim, active)) - self._memory.pages.free

    def _claim(self, s: Sequence) -> int:
        """The free pages that are left for an active request: its prompt's, and its margin."""
        owed = 0 if s.decoding else self._memory.shortfall(s, len(s.tokens))
        return owed + (self._limits.admission_margin is None)

    def _follows_another(self, s: Sequence, match: Match, active: Collection[Sequence]) -> bool:
        """Whether an active request is about to compute a prefix that this one should wait for."""
        if not s.uses_cache or s.swapped_pages:
            return False
        worthwhile = min(match.length + self._limits.page_size, s.logits_from)
        far_longer = max(SHORT_PROMPT, 2 * (len(s.tokens) - match.length))
        for other in active:
            if other.decoding or not other.node or other.salt != s.salt:
                continue
            if other.group is not s.group and other.gap > far_longer:  # its turn may be far off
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

    def _refuse(self) -> bool:
        self._seats = 0
        self.waiting.refuse()
        return False
