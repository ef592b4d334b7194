"""Gives sequences their pages and states, and takes them back: into the prefix cache, or to swap.

Nothing is copied here. Copies are listed as moves, which run in order before the next step, so the
source of one that has been listed needs no protection from eviction.
"""

from collections.abc import Iterable

from treadle.scheduling.batch import CopyPage, CopyState, Move, SwapIn, SwapOut, TrimPool
from treadle.scheduling.limits import Limits
from treadle.scheduling.pool import PagePools, Pool
from treadle.scheduling.prefix import PrefixMatch, PrefixTree, longest_match
from treadle.scheduling.sequence import Sequence

MAX_SNAPSHOTS = 64  # of recurrent states. Each can be tens of megabytes
_SHORT_STEP = 32  # tokens of a prompt, for which admission keeps room in the windowed groups


class KVCacheManager:
    """A sequence has a block table for each cache group. Amounts are costs: see `Limits`."""

    def __init__(self, limits: Limits) -> None:
        self._limits, self._groups = limits, range(len(limits.groups))
        self._windows = [
            (i, g.window + limits.window_margin) for i, g in enumerate(limits.groups) if g.window
        ]
        self.pages = PagePools(limits, self._renumber)
        self.states = Pool(limits.state_slots, MAX_SNAPSHOTS)
        self.moves: list[Move] = []  # for the next batch
        self.swapped = 0  # what preempted sequences hold outside the pool
        self.peak = 0  # the most that was ever in use
        self._trees = [PrefixTree(limits.page_size, pool) for pool in self.pages.pools]
        self._holders: set[Sequence] = set()

    def match(self, s: Sequence) -> PrefixMatch:
        """The longest cached prefix that a waiting sequence could go on from."""
        if not s.uses_cache or s.swapped:
            return PrefixMatch()
        return longest_match(self._trees, self._limits, s.salt, s.keys, s.logits_from)

    def cost_to_start(self, s: Sequence, match: PrefixMatch) -> int:
        """What a waiting sequence will take of the free pages, for the tokens that it has."""
        limits, length, total = self._limits, len(s.tokens), 0
        for group, pool in enumerate(self.pages.pools):
            first = limits.first_page_seen(match.length, group)
            whole = (
                match.pages[group][first : match.length // limits.page_size] if match.pages else ()
            )
            skipped = max(s.first_pages[group], first if group else 0)  # as in `most_pages`
            new = limits.pages_for(length) - skipped - sum(p in pool.references for p in whole)
            most = limits.most_pages(length, group, self._least_step(s))
            total += min(new, most) * self.pages.costs[group]
        return total

    def cost_of_prompt(self, s: Sequence) -> int:
        """What a running sequence will still take of the free pages, for the tokens that it has."""
        limits, length, width = self._limits, len(s.tokens), len(s.block_tables[0])
        new, total = limits.pages_for(length) - width, 0
        for group, cost in enumerate(self.pages.costs):
            most = limits.most_pages(length, group, self._least_step(s))
            total += min(new, max(most - (width - s.first_pages[group]), 0)) * cost
        return total

    def reach(self, s: Sequence) -> int:
        """The length that a running sequence's pages and all the free ones would hold."""
        pages = len(s.block_tables[0]) + self.pages.free // self._limits.page_cost
        return pages * self._limits.page_size

    def attach(self, s: Sequence, match: PrefixMatch) -> None:
        """Starts a sequence from a cached prefix, or from where it was swapped out."""
        size = self._limits.page_size
        if self._limits.state_slots:
            if match.state_slot is not None:
                self.states.touch(match.state_slot)
            s.state_slot = self.states.take()
            if match.state_slot is not None:
                self.moves.append(CopyState(match.state_slot, s.state_slot))
        s.nodes = [tree.enter(s.salt) for tree in self._trees] if s.uses_cache else []
        s.published = 0
        self._holders.add(s)
        if s.swapped:
            self.drop_swap(s)
            s.block_tables = tuple((0,) * first for first in s.first_pages)
            self._swap_in(s, [first * size for first in s.first_pages], s.computed)
            return

        s.computed = match.length
        s.first_pages = tuple(self._limits.first_page_seen(s.computed, g) for g in self._groups)
        for group, cached in enumerate(match.pages):
            shared = [page for page in cached[s.first_pages[group] :] if page is not None]
            for page in shared:
                self.pages.pools[group].share(page)
            s.set_table(group, (0,) * s.first_pages[group] + tuple(shared))
        if rest := s.computed % size:
            for group in self._groups:
                self._copy_on_write(s, group, rest)
        self._record_peak()

    def restore(self, s: Sequence, spans: Iterable[range]) -> None:
        """Swaps in tokens from a file, if they fit. `spans` says which each cache group has."""
        spans, limits = list(spans), self._limits
        starts, end = [max(s.computed, span.start) for span in spans], spans[0].stop
        kept = [max(len(s.block_tables[0]), start // limits.page_size) for start in starts]
        cost = sum(
            (limits.pages_for(end) - n) * c for n, c in zip(kept, self.pages.costs, strict=True)
        )
        if not s.computed < end <= s.logits_from or cost > self.pages.free:
            return
        firsts = zip(spans, s.first_pages, strict=True)
        if any(span.start < first * limits.page_size for span, first in firsts):
            return  # a span is written whole, and the sequence has no pages for that part of it
        gaps = [(group, start) for group, start in enumerate(starts) if start > s.computed]
        for group, start in gaps:
            self._leave_behind(s, group, start // limits.page_size)
        self._swap_in(s, starts, end)
        for group, start in gaps:  # a page that is only partly filled must not be published
            self._leave_behind(s, group, limits.pages_for(start))
        self.snapshot(s)

    def grow(self, s: Sequence, length: int) -> None:
        """Extends a sequence's tables to hold this many tokens. The pages must be free."""
        pages = self._limits.pages_for(length)
        for group in self._groups:
            if (count := pages - len(s.block_tables[group])) > 0:
                new = self.pages.take(group, count)
                s.set_table(group, s.block_tables[group] + tuple(new))
        self._record_peak()

    def publish(self, s: Sequence, *, with_tail: bool) -> None:
        """Offers what has been computed to other requests, and frees what the windows have left."""
        size = self._limits.page_size
        while s.nodes and (s.published + 1) * size <= s.computed:
            index, s.published = s.published, s.published + 1
            key = tuple(s.keys[index * size : (index + 1) * size])
            for group in self._groups:
                table = s.block_tables[group]
                own = table[index] if index >= s.first_pages[group] else None
                node = s.nodes[group] = self._trees[group].descend(s.nodes[group], key, own)
                if own is not None and node.page is not None and node.page != own:
                    self.pages.pools[group].release(own)  # the same bits are there already
                    self.pages.pools[group].share(node.page)
                    s.set_table(group, (*table[:index], node.page, *table[index + 1 :]))
        if with_tail and s.computed % size:
            for group, node in enumerate(s.nodes):
                self._trees[group].add_tail(node, self._tail(s), s.block_tables[group][s.published])
        s.publish_at = (s.computed // size + 1) * size
        for group, window in self._windows:
            self._leave_behind(s, group, self._limits.first_page_seen(s.computed, group))
            s.publish_at = min(s.publish_at, (s.first_pages[group] + 1) * size + window - 1)

    def snapshot(self, s: Sequence) -> None:
        """Publishes a sequence's tokens, and a copy of its recurrent state if a slot is free."""
        self.publish(s, with_tail=True)
        if s.nodes and self.states.free and self._tail(s) not in s.nodes[0].states:
            slot = self.states.take()
            self.moves.append(CopyState(s.state_slot, slot))
            self._trees[0].add_state(s.nodes[0], self._tail(s), slot, self.states)
            self.states.release(slot)

    def try_swap_out(self, s: Sequence) -> bool:
        limits = self._limits
        room = limits.state_pages * limits.page_cost + sum(
            (limits.pages_for(s.computed) - first) * cost
            for first, cost in zip(s.first_pages, self.pages.costs, strict=True)
        )
        if not s.computed or not 0 < room <= limits.swap_pages * limits.page_cost - self.swapped:
            return False
        for group, table in enumerate(s.block_tables):
            start = s.first_pages[group] * limits.page_size
            self.moves.append(SwapOut(s.request_id, table, start, s.computed, s.state_slot, group))
        s.swapped = room
        self.swapped += room
        return True

    def drop_swap(self, s: Sequence) -> None:
        self.swapped -= s.swapped
        s.swapped = 0

    def release(self, s: Sequence, *, state_is_sound: bool = True) -> None:
        """Frees a sequence's pages. What it computed stays cached, its state as a snapshot."""
        if s.nodes:
            self.publish(s, with_tail=True)
            is_new = s.computed and self._tail(s) not in s.nodes[0].states
            if self._limits.state_slots and state_is_sound and is_new:
                self._trees[0].add_state(s.nodes[0], self._tail(s), s.state_slot, self.states)
            for tree, node in zip(self._trees, s.nodes, strict=True):
                tree.leave(node)
        if self._limits.state_slots:
            self.states.release(s.state_slot)
        for group, pool in enumerate(self.pages.pools):
            for page in reversed(s.held_pages(group)):  # so a prefix outlasts what follows it
                pool.release(page)
        self._holders.remove(s)
        s.block_tables, s.nodes = ((),) * len(self._groups), []
        if not s.swapped:
            s.start_over()

    def clear(self) -> None:
        """Empties the prefix cache. No sequence may hold pages."""
        for pool in (*self.pages.pools, self.states):
            pool.forget_all()
        # A trim may have been lost with the other moves, so each group's size is stated again.
        trims = [TrimPool(group, pool.size) for group, pool in enumerate(self.pages.pools)]
        self.moves = [*trims] if len(trims) > 1 else []

    def _least_step(self, s: Sequence) -> int:
        """The tokens that a prompt must have room to compute at once. It takes more if it can."""
        return max([min(self._limits.max_batch_tokens, _SHORT_STEP), *map(len, s.spans)])

    def _copy_on_write(self, s: Sequence, group: int, tokens: int) -> None:
        """Replaces a table's last page, which is cached, with a copy that it may write on."""
        pool, (*whole, source) = self.pages.pools[group], s.block_tables[group]
        if self.pages.free < self.pages.costs[group] and pool.references[source] == 1:
            pool.forget(source)  # admission counted on this idle page, so it is taken over
            return
        [target] = self.pages.take(group, 1)
        self.moves.append(CopyPage(source, target, tokens, group))
        pool.release(source)
        s.set_table(group, (*whole, target))

    def _swap_in(self, s: Sequence, starts: list[int], end: int) -> None:
        self.grow(s, end)
        s.computed = end
        for group, table in enumerate(s.block_tables):
            self.moves.append(SwapIn(s.request_id, table, starts[group], end, s.state_slot, group))

    def _leave_behind(self, s: Sequence, group: int, first: int) -> None:
        """Frees a sequence's pages in one group before this one."""
        table, before = s.block_tables[group], s.first_pages
        if first > before[group]:
            for page in table[before[group] : first]:
                self.pages.pools[group].release(page)
            s.first_pages = (*before[:group], first, *before[group + 1 :])
            s.set_table(group, (0,) * first + table[first:])

    def _renumber(self, group: int, size: int, moved: dict[int, int]) -> None:
        """Follows a pool's compaction. A batch in flight runs first, so its tables stay right."""
        self.moves += [CopyPage(*pair, self._limits.page_size, group) for pair in moved.items()]
        self.moves.append(TrimPool(group, size))
        references = self.pages.pools[group].references
        if held := {old for old, new in moved.items() if new in references}:
            for s in self._holders:
                if not held.isdisjoint(s.held_pages(group)):
                    s.set_table(group, tuple(moved.get(p, p) for p in s.block_tables[group]))

    def _record_peak(self) -> None:
        if (used := self.pages.capacity - self.pages.free) > self.peak:
            self.peak = used

    def _tail(self, s: Sequence) -> tuple[int, ...]:
        """The keys of the computed tokens after the last whole page."""
        return tuple(s.keys[s.published * self._limits.page_size : s.computed])
