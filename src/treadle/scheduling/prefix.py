"""The prefix cache's index: a tree with a node for each page of tokens that has been computed.

Each cache group has a tree of its own. Snapshots of recurrent states hang in the first group's.
"""

from bisect import bisect_left, insort
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from treadle.scheduling.limits import Limits
from treadle.scheduling.pool import Pool

Key = tuple[int, ...]


@dataclass(eq=False, slots=True)
class Node:
    """One page of tokens, after those of its ancestors.

    A key shorter than a page makes a leaf. Its page may still be growing, so readers copy it.
    """

    parent: "Node | None" = None
    key: Any = ()  # or, just under the root, a salt
    page: int | None = None  # None once evicted. Behind a window, what follows is still of use
    children: "dict[Any, Node]" = field(default_factory=dict)
    order: list[Key] = field(default_factory=list)  # the children's keys, sorted
    states: dict[Key, int] = field(default_factory=dict)  # slots, by the tokens after this page
    holders: int = 0  # sequences that will add to it


class PrefixMatch(NamedTuple):
    """A cached prefix from which a request can go on."""

    length: int = 0
    pages: Sequence[Sequence[int | None]] = ()  # by cache group. The last page may be partial
    state_slot: int | None = None
    seen: int = 0  # how far the tokens were seen before, even if they cannot be resumed from there


def common_length(first: Sequence[int], second: Sequence[int]) -> int:
    """The length of the longest common prefix."""
    pairs = enumerate(zip(first, second, strict=False))
    return next((i for i, (a, b) in pairs if a != b), min(len(first), len(second)))


class PrefixTree:
    """Finds one cache group's pages by the tokens that they hold, and all the tokens before."""

    def __init__(self, page_size: int, pages: Pool) -> None:
        self._page_size, self._pages = page_size, pages
        self.root = Node(holders=1)

    def lookup(
        self, salt: Hashable, keys: list[int], most: int
    ) -> tuple[list[Node], list[int | None], int]:
        """The longest known start of keys[:most]: its nodes, its pages, and its length."""
        size = self._page_size
        path = [self.root.children.get(salt) or Node()]
        while True:
            start = (len(path) - 1) * size
            key = tuple(keys[start : min(start + size, most)])
            if len(key) < size or key not in path[-1].children:
                break
            path.append(path[-1].children[key])
        tail_length, tail_page = self._best_tail(path[-1], key)
        return path, [*(node.page for node in path[1:]), tail_page], start + tail_length

    def _best_tail(self, node: Node, key: Key) -> tuple[int, int | None]:
        """The most of a partial page's tokens that a child starts with, and that child's page."""
        at = bisect_left(node.order, key)  # in sorted order, its neighbours share the most
        near = (node.children[other] for other in node.order[max(at - 1, 0) : at + 1])
        found = [
            (common_length(key, child.key), child.page) for child in near if child.page is not None
        ]
        return max(found, default=(0, None))

    def enter(self, salt: Hashable) -> Node:
        """The node at which a sequence starts to publish. It is held until `leave`."""
        node = self.root.children.setdefault(salt, Node(self.root, salt))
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
        """Adds a partial page, unless a cached one already starts with its tokens."""
        length, known = self._best_tail(node, key)
        if known is not None and length == len(key):
            self._pages.touch(known)
        else:
            self._add(node, key, page)

    def add_state(self, node: Node, tail: Key, slot: int, states: Pool) -> None:
        """Keeps the snapshot of a state that has seen a node's tokens, and then `tail`."""

        def forget(_: int | None) -> None:
            del node.states[tail]
            self._prune(node)

        node.states[tail] = slot
        states.remember(slot, forget)

    def _add(self, node: Node, key: Key, page: int | None) -> Node:
        child = node.children.get(key)
        if page is not None and not (child and child.page == page):
            self._pages.forget(page)  # it may be known by fewer tokens
        if not child:
            child = node.children[key] = Node(node, key)
            insort(node.order, key)
        if child.page is None and page is not None:
            child.page = page
            self._pages.remember(page, partial(self._move, child))
            self._drop_outgrown(node, key)
        return child

    def _drop_outgrown(self, node: Node, key: Key) -> None:
        """Forgets a partial page whose tokens are the start of this key."""
        at = bisect_left(node.order, key)
        shorter = node.children[node.order[at - 1]]
        if at and shorter.page is not None and key[: len(shorter.key)] == shorter.key:
            self._pages.forget(shorter.page)

    def _move(self, node: Node, page: int | None) -> None:
        node.page = page
        self._prune(node)

    def _prune(self, node: Node) -> None:
        while (
            node.parent and node.page is None and not (node.children or node.states or node.holders)
        ):
            del node.parent.children[node.key]
            if node.parent is not self.root:
                del node.parent.order[bisect_left(node.parent.order, node.key)]
            node = node.parent


def longest_match(
    trees: Sequence[PrefixTree], limits: Limits, salt: Hashable, keys: list[int], most: int
) -> PrefixMatch:
    """The longest start of keys[:most] for which every group has the pages that it looks back on.

    A group of full layers needs the whole prefix, and a windowed group only its last window.
    """
    paths, pages, lengths = zip(*(tree.lookup(salt, keys, most) for tree in trees), strict=True)
    evicted = [[index for index, page in enumerate(own) if page is None] for own in pages]
    for length, slot in _resumable(limits, paths[0], keys, min(lengths)):
        end = limits.pages_for(length)
        if all(
            bisect_left(holes, limits.first_page_seen(length, group)) == bisect_left(holes, end)
            for group, holes in enumerate(evicted)
        ):
            return PrefixMatch(length, [own[:end] for own in pages], slot, lengths[0])
    return PrefixMatch(seen=lengths[0])


def _resumable(
    limits: Limits, path: list[Node], keys: list[int], most: int
) -> Iterator[tuple[int, int | None]]:
    """Lengths to try, longest first, each with the snapshot that a recurrent model needs there."""
    if not limits.state_slots:
        yield most, None
    for depth in reversed(range(most // limits.page_size + 1)):
        start, states = depth * limits.page_size, path[depth].states
        if not limits.state_slots:
            yield start, None
        for tail in sorted(states, key=len, reverse=True):
            end = start + len(tail)
            if end <= most and tail == tuple(keys[start:end]):
                yield end, states[tail]
