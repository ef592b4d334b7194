"""Keeps requests out of steps while their grammars' masks are late, so they hold up no other."""

import time
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

from treadle.engine.request import GenerateRequest, Request
from treadle.scheduling import Scheduler
from treadle.text.grammar.masks import Mask

if TYPE_CHECKING:
    from treadle.text.grammar.matcher import GrammarMatcher

_LEAST_PATIENCE = 0.005  # seconds, in which nearly all masks come
_SLOW = 0.05  # seconds


class GrammarWaitlist:
    """Each request here holds its last token, and adds it to its output when the mask comes."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self.requests: dict[int, GenerateRequest] = {}  # by id
        self.finishing: set[int] = set()  # the ids of those whose held token is their last

    def add(self, requests: list[GenerateRequest], step_seconds: float) -> None:
        """Waits for the masks that should come soon, for at most half as long as their step."""
        for request in requests:
            self.requests[request.id] = request
            self._scheduler.hold(request.id, is_held=True)
        patience = max(step_seconds / 2, _LEAST_PATIENCE)
        deadline = time.perf_counter() + patience
        quick = [r.matcher for r in requests if r.matcher and r.matcher.mask_seconds < patience]
        self.wait(0)
        while any(not m.is_ready for m in quick) and (left := deadline - time.perf_counter()) > 0:
            self.wait(left)

    def wait(self, seconds: float) -> None:
        """Takes in the masks that have come, and waits so long for the first if none has."""
        from treadle.text.grammar.matcher import wait_for_masks  # imports llguidance

        wait_for_masks([r.matcher for r in self.requests.values() if r.matcher], seconds)

    def release(self, needed: Iterable[Request] = ()) -> list[GenerateRequest]:
        """Lets go of those whose masks have come, and of the `needed`, for whose masks it waits.

        Gives those of them that the scheduler had already finished.
        """
        ready = {key: r for key, r in self.requests.items() if r.matcher and r.matcher.is_ready}
        ready |= {r.id: self.requests[r.id] for r in needed if r.id in self.requests}
        for request in ready.values():
            del self.requests[request.id]
            assert request.held
            request.add_token(*request.held)
            self._scheduler.hold(request.id, is_held=False)
            if request.finish_reason or request.error:
                self._scheduler.cancel(request.id)
        return [request for request in ready.values() if request.id in self.finishing]

    def discard(self, request: Request) -> None:
        """Forgets a request that has ended."""
        self.finishing.discard(request.id)
        if self.requests.pop(request.id, None) and request.matcher:
            request.matcher.close()


def look_ahead(drafts: Mapping["GrammarMatcher", list[int]]) -> dict["GrammarMatcher", Mask]:
    """The mask that follows each draft, except for grammars that would hold a step up."""
    from treadle.text.grammar.matcher import masks_after  # imports llguidance

    quick = {matcher: draft for matcher, draft in drafts.items() if matcher.mask_seconds < _SLOW}
    return masks_after(quick, _SLOW)


def has_slow_masks(request: Request) -> bool:
    """Whether a step that ran ahead of this request's last token would have to wait for a mask."""
    return bool(request.matcher and request.matcher.mask_seconds > _SLOW)
