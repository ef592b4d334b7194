"""Gives sequences their pages and states, and takes them back: into the cache, or out to swap.

Nothing is copied here. Copies are listed as moves, which run in order before the next step, so the
source of one needs no protection from eviction.
"""

from treadle.scheduling.batch import CopyPage, CopyState, Move, SwapIn, SwapOut
from treadle.scheduling.limits import Limits
from treadle.scheduling.pool import Pool
from treadle.scheduling.prefix import Match, PrefixTree
from treadle.scheduling.sequence import Sequence

_MAX_SNAPSHOTS = 64  # each can be tens of megabytes


class Memory:
    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self.pages, self.states = Pool(limits.pages), Pool(limits.state_slots, _MAX_SNAPSHOTS)
        self.moves: list[Move] = []
        self.swapped_pages = 0
        self._tree = PrefixTree(limits, self.pages, self.states)

    def match(self, s: Sequence) -> Match:
        if not s.uses_cache or s.swapped_pages:
            return Match()
        return self._tree.match(s.salt, s.keys, s.logits_from)

    def cost(self, s: Sequence, match: Match) -> int:
        """The free pages that a waiting sequence will take for the tokens that it has."""
        whole = match.pages[
            self._limits.first_page_seen(match.length) : match.length // self._limits.page_size
        ]
        shared = sum(page in self.pages.references for page in whole)
        return self._limits.pages_for(len(s.tokens)) - s.first_page - shared

    def attach(self, s: Sequence, match: Match) -> None:
        if self._limits.state_slots:
            if match.state_slot is not None:
                self.states.touch(match.state_slot)
            s.state_slot = self.states.take()
            if match.state_slot is not None:
                self.moves.append(CopyState(match.state_slot, s.state_slot))
        s.node, s.published = self._tree.enter(s.salt) if s.uses_cache else None, 0
        if s.swapped_pages:
            self.drop_swap(s)
            s.pages = (0,) * s.first_page
            self.swap_in(s, s.first_page * self._limits.page_size, s.computed)
            return

        s.computed, s.first_page = match.length, self._limits.first_page_seen(match.length)
        whole, rest = divmod(match.length, self._limits.page_size)
        shared = [page for page in match.pages[s.first_page : whole] if page is not None]
        for page in shared:
            self.pages.share(page)
        s.pages = (0,) * s.first_page + tuple(shared)
        if rest and (source := match.pages[whole]) is not None:
            self.pages.touch(source)
            self.grow(s, match.length)
            self.moves.append(CopyPage(source, s.pages[-1], rest))

    def swap_in(self, s: Sequence, start: int, end: int) -> None:
        if start > s.computed:
            self._leave_behind(s, start // self._limits.page_size)
        self.grow(s, end)
        s.computed = end
        self.moves.append(SwapIn(s.request_id, s.pages, start, end, s.state_slot))

    def shortfall(self, s: Sequence, length: int) -> int:
        return self._limits.pages_for(length) - len(s.pages)

    def grow(self, s: Sequence, length: int) -> None:
        s.pages += tuple(self.pages.take() for _ in range(self.shortfall(s, length)))

    def publish(self, s: Sequence, *, with_tail: bool) -> None:
        """Offers what has been computed to other requests, and lets go of what the window left."""
        size = self._limits.page_size
        while s.node and (s.published + 1) * size <= s.computed:
            index, s.published = s.published, s.published + 1
            own = s.pages[index] if index >= s.first_page else None
            s.node = self._tree.descend(
                s.node, tuple(s.keys[index * size : (index + 1) * size]), own
            )
            if own is not None and s.node.page is not None and s.node.page != own:
                self.pages.release(own)  # the same bits are there already
                self.pages.share(s.node.page)
                s.pages = (*s.pages[:index], s.node.page, *s.pages[index + 1 :])
        if s.node and with_tail and s.computed % size:
            self._tree.add_tail(s.node, self._tail(s), s.pages[s.published])
        self._leave_behind(s, self._limits.first_page_seen(s.computed))

    def _leave_behind(self, s: Sequence, first: int) -> None:
        if first > s.first_page:
            for page in s.pages[s.first_page : first]:
                self.pages.release(page)
            s.pages, s.first_page = (0,) * first + s.pages[first:], first

    def snapshot(self, s: Sequence) -> None:
        self.publish(s, with_tail=True)
        if s.node and self.states.free and self._tail(s) not in s.node.states:
            slot = self.states.take()
            self.moves.append(CopyState(s.state_slot, slot))
            self._tree.add_state(s.node, self._tail(s), slot)
            self.states.release(slot)

    def try_swap_out(self, s: Sequence) -> bool:
        room = self._limits.pages_for(s.computed) - s.first_page + self._limits.state_pages
        if not s.computed or not 0 < room <= self._limits.swap_pages - self.swapped_pages:
            return False
        start = s.first_page * self._limits.page_size
        self.moves.append(SwapOut(s.request_id, s.pages, start, s.computed, s.state_slot))
        s.swapped_pages = room
        self.swapped_pages += room
        return True

    def drop_swap(self, s: Sequence) -> None:
        self.swapped_pages -= s.swapped_pages
        s.swapped_pages = 0

    def release(self, s: Sequence, *, state_is_sound: bool = True) -> None:
        """What was computed stays in the cache. The state's own slot becomes its snapshot."""
        if s.node:
            self.publish(s, with_tail=True)
            is_new = s.computed and self._tail(s) not in s.node.states
            if self._limits.state_slots and state_is_sound and is_new:
                self._tree.add_state(s.node, self._tail(s), s.state_slot)
            self._tree.leave(s.node)
        if self._limits.state_slots:
            self.states.release(s.state_slot)
        for page in reversed(s.pages[s.first_page :]):  # so a prefix outlasts what follows it
            self.pages.release(page)
        s.pages, s.node = (), None
        if not s.swapped_pages:
            s.computed = s.first_page = 0

    def clear(self) -> None:
        self.pages.forget_all()
        self.states.forget_all()
        self.moves.clear()

    def _tail(self, s: Sequence) -> tuple[int, ...]:
        return tuple(s.keys[s.published * self._limits.page_size : s.computed])
