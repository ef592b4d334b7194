"""Where a manager keeps one request's results until they are collected."""

import contextlib
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from treadle.engine.requests.reply import Reply, gather
from treadle.engine.results import Delta, Generation
from treadle.engine.stepping.loop import Event


@dataclass(eq=False)
class Mailbox:
    request_id: str
    replies: list[Reply]
    deltas: deque[Delta] = field(default_factory=deque)
    handler: Callable[[Delta], object] | None = None
    ended: int = 0  # replies

    @property
    def is_done(self) -> bool:
        return self.ended == len(self.replies)

    @property
    def is_queued(self) -> bool:
        return not (self.is_done or self.replies[0].started)

    def deliver(self, event: Event) -> None:
        if isinstance(event, Reply):
            self.ended += 1
            event = event.last_delta(self.request_id)
        if isinstance(event, Delta):
            self.deltas.append(event)
        self.forward()

    def forward(self) -> None:
        while self.handler and self.deltas:
            with contextlib.suppress(RuntimeError):  # its event loop has closed
                self.handler(self.deltas.popleft())

    def result(self) -> Generation:
        return gather(
            [replace(reply.outcome(), request_id=self.request_id) for reply in self.replies]
        )
