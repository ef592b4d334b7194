"""What a model, its sessions and its managers share."""

from collections.abc import Callable, Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

from treadle.backends import Backend, Footprint
from treadle.engine.loading.placement import warm_up
from treadle.engine.loading.promises import Promise
from treadle.engine.loading.traced import TracedModel
from treadle.engine.request import Context, Request
from treadle.engine.requests.builder import RequestBuilder
from treadle.engine.requests.reply import Reply, gather
from treadle.engine.results import Delta, Generation
from treadle.engine.stepping.loop import Engine, Event
from treadle.options.generation import OptionReader
from treadle.scheduling import Limits


@dataclass
class Core:
    engine: Engine
    options: OptionReader
    build: RequestBuilder
    traced: TracedModel
    footprint: Footprint
    stamps: tuple[str, ...]  # what identifies the back end and any vision tower
    make_backend: Callable[[TracedModel], Backend]
    promise: Promise
    gauges: Callable[[], dict[str, Any]] = dict  # the device's state, as fields of `Stats`

    def __post_init__(self) -> None:
        self.identity = self.traced.identity()  # read now, as the files may change

    @property
    def limits(self) -> Limits:
        return self.engine.stepper.scheduler.limits

    def numerics(self) -> str:
        return self.engine.stepper.numerics

    def warmup(self) -> None:
        with self.engine.exclusive() as stepper:
            warm_up(stepper.backend)
        length = min(self.limits.max_batch_tokens, self.build.max_length - 1)
        options = replace(self.options.read({"ignore_eos": True}), max_new_tokens=2)
        if length > 0:
            context = Context([0] * length, cache=False)
            self.wait(self.build.replies_to(context, options, is_chat=False))

    def update_weights(self, arrays: object) -> None:
        with self.engine.exclusive() as stepper:
            traced = self.traced.updated(arrays)
            with traced.reading():
                backend, identity = self.make_backend(traced), traced.identity()
            numerics = traced.numerics(*self.stamps)

            def commit() -> None:
                self.traced, self.identity = traced, identity
                stepper.replace_backend(backend, numerics)

            # Nothing has changed so far. An interrupt cannot land on another thread.
            with ThreadPoolExecutor(1) as other:
                other.submit(commit).result()

    def deltas(self, requests: Sequence[Request]) -> Generator[Delta]:
        """Runs requests to their end. The first failure is raised, and cancels the others."""
        with closing(self.engine.run(requests)) as events:
            for event in events:
                yield from deltas_of(event)

    def wait(self, requests: Sequence[Request]) -> None:
        for _ in self.deltas(requests):
            pass

    def answer(self, replies: Sequence[Reply]) -> Generation:
        self.wait(replies)
        return gather([reply.outcome() for reply in replies])


def deltas_of(event: Event) -> list[Delta]:
    if isinstance(event, Delta):
        return [event]
    if event.error:
        raise event.error
    return [event.last_delta()] if isinstance(event, Reply) and event.streaming else []
