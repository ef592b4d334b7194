"""Replies whose last token waits for a grammar's next mask. Slow masks hold up no other reply."""

import time
from collections.abc import Iterable
from typing import TYPE_CHECKING, cast

from treadle.engine.request import Request
from treadle.errors import caused_by

if TYPE_CHECKING:  # plain replies need no parser
    from treadle.engine.requests.shaped_reply import ShapedReply

_LEAST_PATIENCE = 0.005  # seconds, in which nearly all masks come
_SLOW = 0.05  # seconds


class HeldReplies:
    def __init__(self) -> None:
        self.replies: dict[Request, ShapedReply] = {}
        self.ended: set[Request] = set()  # those whose held token is their last

    def add(self, replies: Iterable[Request], step_seconds: float) -> None:
        """Waits for the masks that should come soon, for at most half as long as their step."""
        guided = cast("list[ShapedReply]", [r for r in replies if r.guide])
        new = {r: r for r in guided if r.held}
        if not new:
            return
        self.replies.update(new.items())
        patience = max(step_seconds / 2, _LEAST_PATIENCE)
        deadline = time.perf_counter() + patience
        quick = [r.guide for r in new if r.guide and r.guide.seconds < patience]
        self.wait(0)
        while any(g.next is None for g in quick) and (left := deadline - time.perf_counter()) > 0:
            self.wait(left)

    def wait(self, seconds: float) -> None:
        """Until there is news of any."""
        from treadle.text.constraining.guides import wait_for  # imports llguidance

        wait_for([reply.guide for reply in self.replies.values() if reply.guide], seconds)

    def release(self, needed: Iterable[Request] = ()) -> "list[ShapedReply]":
        """Those whose masks have come, and those that are needed now, take their tokens."""
        ready = {key: r for key, r in self.replies.items() if r.guide and r.guide.next}
        ready |= {key: self.replies[key] for key in needed if key in self.replies}
        for reply in ready.values():
            del self.replies[reply]
            try:
                reply.accept_held()
            except BaseException as error:  # the caller's callback or tokenizer
                reply.error = caused_by("handling a token", error)
        return list(ready.values())

    def discard(self, request: Request) -> None:
        self.ended.discard(request)
        if (reply := self.replies.pop(request, None)) and reply.guide:
            reply.guide.close()


def has_slow_masks(request: Request) -> bool:
    return bool(request.guide and request.guide.seconds > _SLOW)
