"""Which waiting request starts next, whether there is room for it, and who is preempted for it."""

import itertools
from bisect import bisect_left, insort
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator
from functools import partial

from treadle.scheduling.kv_cache import KVCacheManager
from treadle.scheduling.limits import Limits
from treadle.scheduling.prefix import PrefixMatch, common_length
from treadle.scheduling.sequence import RequestGroup, Sequence

# Told a request and how many of its tokens the pool has, it says which tokens each cache group
# could swap in from a file. The spans end together, and start no later than each group's window.
Restore = Callable[[Hashable, int], Iterable[range] | None]
# Told a request and the cost that it lacks, it preempts others, and says whether it did.
MakeWay = Callable[[Sequence, PrefixMatch, int], bool]

SHORT_PROMPT = 512  # tokens
_LATEST = 4  # groups that may start as guests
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


class WaitingQueue:
    """The requests that wait, in the order in which they may start.

    The request group with the fewest running goes first, and equals take turns.
    A group's own requests start in order of arrival, so a single group makes a plain queue.
    """

    def __init__(self) -> None:
        self.groups: dict[Hashable, RequestGroup] = {}  # those with a request that has not ended
        self.newcomers: dict[Sequence, None] = {}  # the first of a group, if short and unstarted
        self.latest: list[Sequence] = []  # the last few groups' first requests, while unstarted
        self.waits = 0  # requests that found no room
        self.running = 0
        self._order: list[RequestGroup] = []  # those with a request that waits
        self._unrefused: set[Sequence] = set()
        self._tickets = itertools.count(1)
        self._length = 0
        self._burst_step = self._burst = 0  # the latest arrival's step, and the groups new in it

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Sequence]:
        return (s for group in self._order for s in group.waiting)

    @property
    def first(self) -> Sequence:
        return self._order[0].waiting[0]

    def group(self, name: Hashable) -> RequestGroup:
        return self.groups.get(name) or self.groups.setdefault(name, RequestGroup(name))

    def add(self, s: Sequence) -> None:
        group = s.group
        if not (group.active or group.waiting):
            if s.waiting_since != self._burst_step:
                self._burst_step, self._burst = s.waiting_since, 0
            self._burst += 1
            self.latest.insert(0, s)  # but a burst is a load, and keeps its order
            self.latest = self.latest[:_LATEST] if self._burst <= _LATEST else []
            if len(s.tokens) <= SHORT_PROMPT:
                self.newcomers[s] = None
        self._take_out(group)
        group.waiting.append(s)
        self._unrefused.add(s)
        self._length += 1
        self._put_in(group)

    def start(self, s: Sequence) -> None:
        self._remove(s, starts=True)

    def drop(self, s: Sequence) -> None:
        self._remove(s, starts=False)

    def stop(self, s: Sequence, *, waits: bool) -> None:
        """Records that a request no longer runs. If it `waits`, it does so first in its group."""
        self._take_out(s.group)
        s.group.active -= 1
        self.running -= 1
        if waits:
            s.group.waiting.appendleft(s)
            self._length += 1
        self._put_in(s.group)

    def refuse(self) -> None:
        """Counts those that wait as having found no room, each request once."""
        self.waits += len(self._unrefused)
        self._unrefused.clear()

    def _remove(self, s: Sequence, *, starts: bool) -> None:
        self._take_out(s.group)
        s.group.waiting.remove(s)
        s.group.active += starts
        self.running += starts
        self.newcomers.pop(s, None)
        if s in self.latest:
            self.latest.remove(s)
        self._unrefused.discard(s)
        self._length -= 1
        self._put_in(s.group)

    def _take_out(self, group: RequestGroup) -> None:
        if group.waiting:
            del self._order[bisect_left(self._order, _place(group), key=_place)]

    def _put_in(self, group: RequestGroup) -> None:
        if group.waiting:
            group.waiting[0].ticket = group.waiting[0].ticket or next(self._tickets)
            insort(self._order, group, key=_place)
        elif not group.active:
            del self.groups[group.name]


def _place(group: RequestGroup) -> tuple[int, int]:
    return group.active, group.waiting[0].ticket


class Admission:
    """The rules by which a waiting request starts. Room is a cost: see `Limits`."""

    def __init__(self, limits: Limits, kv_cache: KVCacheManager, restore: Restore | None) -> None:
        self._limits, self._kv_cache, self._restore = limits, kv_cache, restore
        self.waiting = WaitingQueue()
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
        match = self._kv_cache.match(s)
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

    def victims(self, others: Iterable[Sequence], match: PrefixMatch, lack: int) -> list[Sequence]:
        """The first few of these whose preemption would free a place and `lack`, or none."""
        pages = self._kv_cache.pages
        needed = [set(own) for own in match.pages] or [set() for _ in pages.pools]
        released: list[Counter[int]] = [Counter() for _ in pages.pools]
        leaving: list[Sequence] = []
        for other in itertools.takewhile(lambda other: not other.in_flight, others):
            leaving.append(other)
            for group, pool in enumerate(pages.pools):
                released[group].update(held := other.held_pages(group))
                freed = (released[group][p] == pool.references[p] for p in {*held} - needed[group])
                lack -= sum(freed) * pages.costs[group]
            lack -= self._claim(other)
            if lack <= 0 or len(leaving) == self.waiting.running:
                return leaving
        return []

    def credit(self, s: Sequence) -> int:
        """The most that a request can need. With the pool to itself, it takes shorter steps."""
        length = max(s.max_length - 1, s.prompt_length)  # its last token is never computed
        most = self._limits.peak_cost(length, self._limits.max_batch_tokens)
        return min(most, self._kv_cache.pages.capacity)

    def pages_in(self, cost: int) -> int:
        """A cost in pages of every layer, rounded up."""
        return -(-cost // self._limits.page_cost)

    def _has_place(self, active: Collection[Sequence]) -> bool:
        has_state = not self._limits.state_slots or self._kv_cache.states.free > 0
        return has_state and len(active) < min(
            self._limits.max_active, self._limits.max_batch_tokens
        )

    def _lack(self, s: Sequence, match: PrefixMatch, active: Collection[Sequence]) -> int:
        """How much more would have to be free for a request to start."""
        if self._limits.admission == "reserve":
            return self.credit(s) + sum(map(self.credit, active)) - self._kv_cache.pages.capacity
        margin = (self._limits.admission_margin or 0) * self._limits.page_cost
        wanted = self._kv_cache.cost_to_start(s, match) + margin
        return wanted + sum(map(self._claim, active)) - self._kv_cache.pages.free

    def _claim(self, s: Sequence) -> int:
        """What is left free for a running request: the rest of its prompt, and its margin."""
        owed = 0 if s.decoding else self._kv_cache.cost_of_prompt(s)
        return owed + (self._limits.admission_margin is None) * self._limits.page_cost

    def _follows_another(
        self, s: Sequence, match: PrefixMatch, active: Collection[Sequence]
    ) -> bool:
        """Whether an active request is about to compute a prefix that this one should wait for."""
        if not s.uses_cache or s.swapped:
            return False
        worthwhile = min(match.length + self._limits.page_size, s.logits_from)
        far_longer = max(SHORT_PROMPT, 2 * (len(s.tokens) - match.length))
        for other in active:
            if other.decoding or not other.nodes or other.salt != s.salt:
                continue
            if (
                other.group is not s.group and other.uncomputed > far_longer
            ):  # its turn may be far off
                continue
            if worthwhile > match.length and other.keys[:worthwhile] == s.keys[:worthwhile]:
                shared = min(common_length(other.keys, s.keys), s.logits_from)
                if other.computed < shared:
                    if self._limits.state_slots:
                        other.checkpoints.add(shared)
                    return True
        return False

    def _start(self, s: Sequence, match: PrefixMatch) -> None:
        self._kv_cache.attach(s, match)
        if s.cached_tokens is None:
            if self._restore and (spans := self._restore(s.request_id, s.computed)):
                self._kv_cache.restore(s, spans)
            s.cached_tokens = s.computed
        # Prompts diverge where the tokens matched further than any state, and may do so again.
        worthwhile = min(s.computed + self._limits.page_size, s.logits_from)
        if self._limits.state_slots and match.seen >= worthwhile:
            s.checkpoints.add(match.seen)

    def _refuse(self) -> bool:
        self._seats = 0
        self.waiting.refuse()
        return False


class FairPolicy:
    """Decides who makes way for whom, among request groups.

    No rule can undo another for ever. A group gives way only down to the size of the one that
    gains, and so keeps its oldest request. That one gives way to an older request or, once it has
    got further than before, to a new request, which a request is only once. A guest is a late
    arrival that started out of turn. It keeps its place for a while, so none is let in while guests
    alone hold up a request whose patience has ended.

    Favours cost others work and time. The work is a debt that all share. The time is each request's
    own, since one that is swapped out or cached loses no work: once the steps that it has lost add
    up to its patience, it keeps its place for as many.
    """

    def __init__(self, admission: Admission, active: Collection[Sequence]) -> None:
        """`active` is a live view of the running requests, as they started."""
        self._admission, self._active = admission, active
        self.debt = 0  # tokens to compute before the favours so far are paid off
        self._stalled: RequestGroup | None = None  # the last to give a newcomer its only place
        self.is_full = False  # of guests, for this step

    @property
    def can_favour(self) -> bool:
        """Whether a request may start out of turn."""
        return self.debt <= _MOST_DEBT and not self.is_full

    def record_step(self, tokens: int) -> None:
        """Pays off some of the debt. A step may skip this if there is none, nor `is_full`."""
        self.debt, self.is_full = max(self.debt - tokens, 0), False

    def record_start(self, s: Sequence, step: int) -> None:
        if s.is_charged and s.reached:
            self.debt += _PRICE * max(s.reached - s.computed, 0)
            s.is_charged = False
            s.lost_steps += step - s.waiting_since
            if s.lost_steps >= PATIENCE:  # beyond that and a guest's stay, it waited for its elders
                s.repaid_at, s.lost_steps = step + min(s.lost_steps, 2 * PATIENCE), 0
        s.turn_ends = max(s.reached, s.computed) + TURN

    def may_try_first(self, budget: int, step: int) -> bool:
        """Whether the first in line may prefill. Later prompts hold it up only for a while."""
        s = self._admission.waiting.first
        if self.may_prefill(s, budget):
            return True
        elders = (other for other in self._active if other.ticket < s.ticket)
        return _is_overdue(s, step) and all(other.decoding for other in elders)

    def may_be_guest(self, s: Sequence, cached: int, budget: int) -> bool:
        """Whether a late arrival's prompt is short enough for it to start out of turn."""
        unread = len(s.tokens) - cached
        return unread <= _GUEST_PROMPT and self.may_prefill(s, budget, cached)

    def record_guest(self, s: Sequence, step: int) -> None:
        s.guest_until, s.turn_ends = step + PATIENCE, len(s.tokens) + _GUEST_TURN
        self.debt += _PRICE * _QUEUE_JUMP * (len(self._admission.waiting) > _CROWD)

    def may_prefill(self, s: Sequence, budget: int, cached: int = 0) -> bool:
        """Whether its prompt may start beside those that are under way, however long they are."""
        gaps: Counter[RequestGroup] = Counter()
        for other in self._active:
            if not other.decoding:
                gaps[other.group] += other.uncomputed
        if s.group in gaps:
            return gaps[s.group] < budget // _SIDE_BY_SIDE
        if s in self._admission.waiting.newcomers:
            return len(gaps) < _SHORT_SIDE_BY_SIDE
        far_longer = sum(gap > 2 * (len(s.tokens) - cached) for gap in gaps.values())
        return len(gaps) - far_longer < _SIDE_BY_SIDE and len(gaps) < _SHORT_SIDE_BY_SIDE

    def making_way(
        self, s: Sequence, match: PrefixMatch, lack: int, step: int, *, is_guest: bool
    ) -> list[Sequence]:
        """Those to preempt for a request that lacks a place or pages, if that would admit it."""
        victims = partial(self._admission.victims, match=match, lack=lack)
        others = dict.fromkeys(self._surplus(s.group.active + 1))
        guests, is_oldest = [], False
        if _is_overdue(s, step):
            younger = [other for other in self._active if other.ticket > s.ticket]
            younger.sort(key=lambda other: -other.ticket)
            others |= dict.fromkeys(other for other in younger if other.guest_until <= step)
            guests = [other for other in younger if other not in others]
            is_oldest = len(younger) == len(self._active)  # so only guests or batches hold it up
        if leaving := victims(others):
            return leaving
        self.is_full |= is_oldest or bool(guests and victims([*others, *guests]))
        if not (self.can_favour and (is_guest or self._may_stall_another(s))):
            return []
        unread = len(s.tokens) - match.length
        runners = [
            other
            for other in self._active
            if other.ticket < s.ticket and other not in others and _can_wait(other, unread, step)
        ]
        pages = self._admission.pages_in(lack)
        runners.sort(key=lambda each: (len(each.block_tables[0]) < pages, -each.ticket))
        leaving = victims([*others, *(runners if is_guest else runners[:1])])
        for other in leaving[len(others) :]:
            self._stalled = other.group
            s.is_charged = other.is_charged = True
        return leaving

    def to_preempt(self, step: int) -> Sequence:
        """The youngest of the group with the most running. A guest stays if another can go."""
        youngest = max(self._active, key=_dispensability)
        if youngest.guest_until <= step:
            return youngest
        hosts = (s for s in self._active if _has_had_turn(s, step))
        chosen = max(
            hosts, key=lambda s: (s.guest_until <= step, _dispensability(s)), default=youngest
        )
        chosen.is_charged = True
        return chosen

    def _may_stall_another(self, s: Sequence) -> bool:
        """Whether a newcomer may take the place of another group's only running request."""
        newcomers, stalled = self._admission.waiting.newcomers, self._stalled
        if stalled and stalled.waiting and not stalled.active:  # one at a time
            return False
        return s in newcomers and len(newcomers) <= _CROWD

    def _surplus(self, share: int) -> list[Sequence]:
        """What groups run beyond this many each, the most dispensable first."""
        ranks: Counter[RequestGroup] = Counter()
        ranked = []
        for s in self._active:  # a group's requests are in order of age
            if s.group.active > share:
                ranks[s.group] += 1
                ranked.append((ranks[s.group], s.ticket, s))
        return [s for rank, _, s in sorted(ranked, reverse=True) if rank > share]


def _dispensability(s: Sequence) -> tuple[int, int]:
    return s.group.active, s.ticket


def _is_overdue(s: Sequence, step: int) -> bool:
    return not s.group.active and s.lost_steps + step - s.waiting_since >= PATIENCE


def _has_had_turn(s: Sequence, step: int) -> bool:
    return s.computed >= s.turn_ends and step >= s.repaid_at


def _can_wait(s: Sequence, unread: int, step: int) -> bool:
    """Whether it has had its turn, and may run well beyond a prompt of this many tokens."""
    is_long = s.uncomputed > 2 * unread or s.max_length - len(s.tokens) >= TURN + unread // 4
    return is_long and _has_had_turn(s, step)


def kept_for_prompts(prompts: Collection[Sequence], budget: int) -> int:
    """The tokens that decodes must leave, so that a step full of them lets a short prompt in."""
    gaps = (s.uncomputed for s in prompts if s.group.active == 1 and s.uncomputed <= _GUEST_PROMPT)
    return min(sum(gaps), budget // _SIDE_BY_SIDE)


def prompt_shares(prompts: Collection[Sequence], budget: int) -> dict[Sequence, int]:
    """Half of the tokens go to the prompts with the least left, and the rest to the oldest."""
    wanted = {s: s.next_stop(len(s.tokens)) - s.computed for s in prompts}
    given, left = dict.fromkeys(prompts, 0), budget
    for order, kept in ((sorted(prompts, key=lambda s: s.uncomputed), budget // 2), (prompts, 0)):
        for s in order:
            more = min(wanted[s] - given[s], left - kept)
            given[s] += more
            left -= more
    return given
