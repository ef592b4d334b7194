"""The prefix cache's index: a tree with a node for each page of tokens that has been computed."""

from bisect import bisect_left, insort
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from treadle.scheduling.limits import Limits
from treadle.scheduling.pool import Pool

Key = tuple[int, ...]


@dataclass(eq=False, slots=True)
class Node:
    """A key shorter than a page makes a leaf. Its page may still be growing, so readers copy it."""

    parent: "Node | None" = None
    key: Any = ()  # or, just under the root, a salt
    page: int | None = None  # None once evicted. Behind a window, what follows is still of use
    children: "dict[Any, Node]" = field(default_factory=dict)
    order: list[Key] = field(default_factory=list)  # the children's keys, sorted
    states: dict[Key, int] = field(default_factory=dict)  # slots, by the tokens after this page
    holders: int = 0  # sequences that will add to it


class Match(NamedTuple):
    length: int = 0
    pages: Sequence[int | None] = ()  # of which the last may be partial
    state_slot: int | None = None
    seen: int = 0  # how far the tokens were seen before, even if they cannot be resumed from there


def common_length(first: Sequence[int], second: Sequence[int]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((i for i, (a, b) in pairs if a != b), min(len(first), len(second)))


class PrefixTree:
    def __init__(self, limits: Limits, pages: Pool, states: Pool) -> None:
        self._limits, self._pages, self._states = limits, pages, states
        self._root = Node(holders=1)

    def match(self, salt: Hashable, keys: list[int], most: int) -> Match:
        """The longest start of keys[:most] from which a request can go on."""
        size = self._limits.page_size
        path = [self._root.children.get(salt) or Node()]
        while True:
            start = (len(path) - 1) * size
            key = tuple(keys[start : min(start + size, most)])
            if len(key) < size or key not in path[-1].children:
                break
            path.append(path[-1].children[key])
        tail_length, tail_page = self._best_tail(path[-1], key)
        pages, seen = [*(node.page for node in path[1:]), tail_page], start + tail_length
        holes = [index for index, page in enumerate(pages) if page is None]
        for length, slot in self._resumable(path, keys, seen):
            first, end = self._limits.first_page_seen(length), self._limits.pages_for(length)
            if bisect_left(holes, first) == bisect_left(holes, end):
                return Match(length, pages[:end], slot, seen)
        return Match(seen=seen)

    def _best_tail(self, node: Node, key: Key) -> tuple[int, int | None]:
        """In sorted order, a key's neighbours share the most with it."""
        at = bisect_left(node.order, key)
        near = (node.children[other] for other in node.order[max(at - 1, 0) : at + 1])
        found = [
            (common_length(key, child.key), child.page) for child in near if child.page is not None
        ]
        return max(found, default=(0, None))

    def _resumable(
        self, path: list[Node], keys: list[int], seen: int
    ) -> Iterator[tuple[int, int | None]]:
        """Longest first. A recurrent state is a point and not a range, so it needs a snapshot."""
        if not self._limits.state_slots:
            yield seen, None
        for depth, node in reversed(list(enumerate(path))):
            start = depth * self._limits.page_size
            if not self._limits.state_slots:
                yield start, None
            for tail in sorted(node.states, key=len, reverse=True):
                end = start + len(tail)
                if end <= seen and tail == tuple(keys[start:end]):
                    yield end, node.states[tail]

    def enter(self, salt: Hashable) -> Node:
        node = self._root.children.setdefault(salt, Node(self._root, salt))
        node.holders += 1
        return node

    def leave(self, node: Node) -> None:
        node.holders -= 1
        self._prune(node)

    def descend(self, node: Node, key: Key, page: int | None) -> Node:
        """Moves a holder over a whole page. The child keeps the page that it has, if it has one."""
        child = self._add(node, key, page)
        node.holders -= 1
        child.holders += 1
        return child

    def add_tail(self, node: Node, key: Key, page: int) -> None:
        length, known = self._best_tail(node, key)
        if known is not None and length == len(key):
            self._pages.touch(known)
        else:
            self._add(node, key, page)

    def add_state(self, node: Node, tail: Key, slot: int) -> None:
        def forget() -> None:
            del node.states[tail]
            self._prune(node)

        node.states[tail] = slot
        self._states.remember(slot, forget)

    def _add(self, node: Node, key: Key, page: int | None) -> Node:
        child = node.children.get(key)
        if page is not None and not (child and child.page == page):
            self._pages.forget(page)  # it may be known by fewer tokens
        if not child:
            child = node.children[key] = Node(node, key)
            insort(node.order, key)
        if child.page is None and page is not None:
            child.page = page
            self._pages.remember(page, lambda: self._evict(child))
            self._drop_outgrown(node, key)
        return child

    def _drop_outgrown(self, node: Node, key: Key) -> None:
        at = bisect_left(node.order, key)
        shorter = node.children[node.order[at - 1]]
        if at and shorter.page is not None and key[: len(shorter.key)] == shorter.key:
            self._pages.forget(shorter.page)

    def _evict(self, node: Node) -> None:
        node.page = None
        self._prune(node)

    def _prune(self, node: Node) -> None:
        while (
            node.parent and node.page is None and not (node.children or node.states or node.holders)
        ):
            del node.parent.children[node.key]
            if node.parent is not self._root:
                del node.parent.order[bisect_left(node.parent.order, node.key)]
            node = node.parent
