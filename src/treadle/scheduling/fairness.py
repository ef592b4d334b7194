"""The fair policy: who makes way for whom, and how prompts divide a step.

No rule can undo another for ever. A group gives way only down to the size of the one that gains,
and so keeps its oldest request. That one gives way to an older request or, once it has got further
than before, to a newcomer, which a request is only once.
"""

from collections import Counter
from collections.abc import Collection

from treadle.scheduling.admission import Admission
from treadle.scheduling.line import SHORT_PROMPT
from treadle.scheduling.prefix import Match
from treadle.scheduling.sequence import Group, Sequence

PATIENCE = 256  # steps for which a group with nothing running lets later requests run in its place
TURN = 16  # new tokens that a request computes before a newcomer may take its place
# Favours to newcomers make others compute tokens twice. Each token so lost is paid off by this
# many computed, and favours stop while the debt is above the limit.
_PRICE = 64
_MOST_DEBT = 4096 * _PRICE
_CROWD = 16  # more newcomers than this are a load, which trading places would not lighten
_SIDE_BY_SIDE = 4  # groups whose prompts are read at once, beyond what fills a step
_SHORT_SIDE_BY_SIDE = 16


class Fairness:
    def __init__(self, admission: Admission, active: Collection[Sequence]) -> None:
        """`active` is a live view of the running requests, as they started."""
        self._admission, self._active = admission, active
        self._debt = 0
        self._stalled: Group | None = None  # the last to give a newcomer its only place

    @property
    def can_favour(self) -> bool:
        return self._debt <= _MOST_DEBT

    def record_step(self, tokens: int) -> None:
        self._debt = max(self._debt - tokens, 0)

    def record_start(self, s: Sequence) -> None:
        if s.is_charged and s.reached:
            self._debt += _PRICE * max(s.reached - s.computed, 0)
            s.is_charged = False
        s.turn_ends = max(s.reached, s.computed) + TURN

    def may_read(self, s: Sequence, budget: int) -> bool:
        """Whether its prompt may start beside those that are being read, however long they are."""
        gaps: Counter[Group] = Counter()
        for other in self._active:
            if not other.decoding:
                gaps[other.group] += other.gap
        if s.group in gaps:
            return gaps[s.group] < budget // _SIDE_BY_SIDE
        is_short = s in self._admission.waiting.newcomers
        return len(gaps) < (_SHORT_SIDE_BY_SIDE if is_short else _SIDE_BY_SIDE)

    def making_way(self, s: Sequence, match: Match, lack: int, step: int) -> list[Sequence]:
        """Those to set aside for a request that lacks a place or pages. None unless it will do."""
        others = dict.fromkeys(self._surplus(s.group.active + 1))
        if not s.group.active and step - s.waiting_since >= PATIENCE:
            younger = (other for other in self._active if other.ticket > s.ticket)
            others |= dict.fromkeys(sorted(younger, key=lambda other: -other.ticket))
        if leaving := self._admission.enough(others, match, lack):
            return leaving
        if not self._may_stall_another(s):
            return []
        runners = [
            other
            for other in self._active
            if other.turn_ends <= other.computed < other.max_length - TURN and other not in others
        ]
        last = max(runners, key=lambda each: (len(each.pages) >= lack, each.ticket), default=None)
        if last and (leaving := self._admission.enough([*others, last], match, lack)):
            self._stalled = last.group
            s.is_charged = last.is_charged = True
        return leaving

    def _may_stall_another(self, s: Sequence) -> bool:
        newcomers, stalled = self._admission.waiting.newcomers, self._stalled
        if stalled and stalled.waiting and not stalled.active:  # one at a time
            return False
        return s in newcomers and len(newcomers) <= _CROWD and self.can_favour

    def _surplus(self, share: int) -> list[Sequence]:
        """What groups run beyond this many each, the most dispensable first."""
        ranks: Counter[Group] = Counter()
        ranked = []
        for s in self._active:  # a group's requests are in order of age
            if s.group.active > share:
                ranks[s.group] += 1
                ranked.append((ranks[s.group], s.ticket, s))
        return [s for rank, _, s in sorted(ranked, reverse=True) if rank > share]


def most_dispensable(active: Collection[Sequence]) -> Sequence:
    """The youngest of the group with the most running."""
    return max(active, key=lambda s: (s.group.active, s.ticket))


def kept_for_prompts(prompts: Collection[Sequence], budget: int) -> int:
    """The tokens that decodes must leave, so that a step full of them lets a short prompt in."""
    gaps = (s.gap for s in prompts if s.group.active == 1 and s.gap <= SHORT_PROMPT)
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
