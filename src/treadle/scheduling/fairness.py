"""The fair policy: who makes way for whom, and how prompts divide a step.

No rule can undo another for ever. A group gives way only down to the size of the one that gains,
and so keeps its oldest request. That one gives way to an older request or, once it has got further
than before, to a new request, which a request is only once. A guest is a late arrival that started
out of turn. It keeps its place for a while, so none is let in while guests alone hold up a request
whose patience has ended.
"""

from collections import Counter
from collections.abc import Collection
from functools import partial

from treadle.scheduling.admission import Admission
from treadle.scheduling.prefix import Match
from treadle.scheduling.sequence import Group, Sequence

PATIENCE = 256  # steps for which a group with nothing running lets later requests run in its place
TURN = 16  # new tokens that a request computes before a newcomer may take its place
# Favours to newcomers make others compute tokens twice. Each token so lost is paid off by this
# many computed, and favours stop while the debt is above the limit.
_PRICE = 64
_MOST_DEBT = 4096 * _PRICE
_QUEUE_JUMP = 64  # tokens that a guest counts as losing, so that a steady load stays in order
_GUEST_TURN = 64  # tokens that it draws before another may take its place
_GUEST_PROMPT = 4096  # tokens, beyond those in the cache
_CROWD = 16  # more newcomers than this are a load, which trading places would not lighten
_SIDE_BY_SIDE = 4  # groups whose prompts are read at once, beyond what fills a step
_SHORT_SIDE_BY_SIDE = 16


class Fairness:
    def __init__(self, admission: Admission, active: Collection[Sequence]) -> None:
        """`active` is a live view of the running requests, as they started."""
        self._admission, self._active = admission, active
        self._debt = 0
        self._stalled: Group | None = None  # the last to give a newcomer its only place
        self._is_full = False  # of guests, for this step

    @property
    def can_favour(self) -> bool:
        return self._debt <= _MOST_DEBT and not self._is_full

    def record_step(self, tokens: int) -> None:
        self._debt, self._is_full = max(self._debt - tokens, 0), False

    def record_start(self, s: Sequence) -> None:
        if s.is_charged and s.reached:
            self._debt += _PRICE * max(s.reached - s.computed, 0)
            s.is_charged = False
        s.turn_ends = max(s.reached, s.computed) + TURN

    def may_be_guest(self, s: Sequence, cached: int, budget: int) -> bool:
        unread = len(s.tokens) - cached
        return unread <= _GUEST_PROMPT and self.may_read(s, budget, cached)

    def record_guest(self, s: Sequence, step: int) -> None:
        s.guest_until, s.turn_ends = step + PATIENCE, len(s.tokens) + _GUEST_TURN
        self._debt += _PRICE * _QUEUE_JUMP * (len(self._admission.waiting) > _CROWD)

    def may_read(self, s: Sequence, budget: int, cached: int = 0) -> bool:
        """Whether its prompt may start beside those that are being read, however long they are."""
        gaps: Counter[Group] = Counter()
        for other in self._active:
            if not other.decoding:
                gaps[other.group] += other.gap
        if s.group in gaps:
            return gaps[s.group] < budget // _SIDE_BY_SIDE
        if s in self._admission.waiting.newcomers:
            return len(gaps) < _SHORT_SIDE_BY_SIDE
        far_longer = sum(gap > 2 * (len(s.tokens) - cached) for gap in gaps.values())
        return len(gaps) - far_longer < _SIDE_BY_SIDE and len(gaps) < _SHORT_SIDE_BY_SIDE

    def making_way(
        self, s: Sequence, match: Match, lack: int, step: int, *, is_guest: bool
    ) -> list[Sequence]:
        """Those to set aside for a request that lacks a place or pages. None unless it will do."""
        enough = partial(self._admission.enough, match=match, lack=lack)
        others = dict.fromkeys(self._surplus(s.group.active + 1))
        guests = []
        if not s.group.active and step - s.waiting_since >= PATIENCE:
            younger = [other for other in self._active if other.ticket > s.ticket]
            younger.sort(key=lambda other: -other.ticket)
            others |= dict.fromkeys(other for other in younger if other.guest_until <= step)
            guests = [other for other in younger if other not in others]
        if leaving := enough(others):
            return leaving
        self._is_full |= bool(guests and enough([*others, *guests]))
        if not (self.can_favour and (is_guest or self._may_stall_another(s))):
            return []
        unread = len(s.tokens) - match.length
        runners = [
            other
            for other in self._active
            if other.ticket < s.ticket and other not in others and _can_wait(other, unread)
        ]
        runners.sort(key=lambda each: (len(each.pages) < lack, -each.ticket))
        leaving = enough([*others, *(runners if is_guest else runners[:1])])
        for other in leaving[len(others) :]:
            self._stalled = other.group
            s.is_charged = other.is_charged = True
        return leaving

    def to_preempt(self, step: int) -> Sequence:
        """The youngest of the group with the most running. A guest stays if another can go."""
        youngest = max(self._active, key=_dispensability)
        if youngest.guest_until <= step:
            return youngest
        hosts = (s for s in self._active if s.computed >= s.turn_ends)
        chosen = max(
            hosts, key=lambda s: (s.guest_until <= step, _dispensability(s)), default=youngest
        )
        chosen.is_charged = True
        return chosen

    def _may_stall_another(self, s: Sequence) -> bool:
        newcomers, stalled = self._admission.waiting.newcomers, self._stalled
        if stalled and stalled.waiting and not stalled.active:  # one at a time
            return False
        return s in newcomers and len(newcomers) <= _CROWD

    def _surplus(self, share: int) -> list[Sequence]:
        """What groups run beyond this many each, the most dispensable first."""
        ranks: Counter[Group] = Counter()
        ranked = []
        for s in self._active:  # a group's requests are in order of age
            if s.group.active > share:
                ranks[s.group] += 1
                ranked.append((ranks[s.group], s.ticket, s))
        return [s for rank, _, s in sorted(ranked, reverse=True) if rank > share]


def _dispensability(s: Sequence) -> tuple[int, int]:
    return s.group.active, s.ticket


def _can_wait(s: Sequence, unread: int) -> bool:
    """Whether it has had its turn, and may run well beyond a prompt of this many tokens."""
    is_long = s.gap > 2 * unread or s.max_length - len(s.tokens) >= TURN + unread // 4
    return is_long and s.computed >= s.turn_ends


def kept_for_prompts(prompts: Collection[Sequence], budget: int) -> int:
    """The tokens that decodes must leave, so that a step full of them lets a short prompt in."""
    gaps = (s.gap for s in prompts if s.group.active == 1 and s.gap <= _GUEST_PROMPT)
    return min(sum(gaps), budget // _SIDE_BY_SIDE)


def shares(prompts: Collection[Sequence], budget: int) -> dict[Sequence, int]:
    """Half of the tokens go to the prompts with the least left, and the rest to the oldest."""
    wanted = {s: s.next_stop(len(s.tokens)) - s.computed for s in prompts}
    given, left = dict.fromkeys(prompts, 0), budget
    for order, kept in ((sorted(prompts, key=lambda s: s.gap), budget // 2), (prompts, 0)):
        for s in order:
            more = min(wanted[s] - given[s], left - kept)
            given[s] += more
            left -= more
    return given
