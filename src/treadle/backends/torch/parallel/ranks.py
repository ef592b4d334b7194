"""The driver's hold on its followers: it commands them, and turns their loss into an error."""

import math
import os
import queue
import subprocess
import tempfile
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from treadle.backends.torch.parallel import launch
from treadle.backends.torch.parallel.follower import Follower
from treadle.backends.torch.parallel.group import RankGroup
from treadle.backends.torch.parallel.link import (
    CLOSE,
    RankAnswer,
    RankCommand,
    RankFailure,
    RankLink,
    TensorRequest,
)
from treadle.backends.torch.settings import TorchSettings
from treadle.errors import ResourceError, TreadleError
from treadle.weights import Tensor

LEAST_STARTUP = 300.0  # seconds; importing torch from a cold network disk takes minutes
_ADVICE = "the ranks have been stopped, so load the model again"


class Ranks:
    """The followers, which are ranks 1 and up. Lists have an item for each of them.

    One thread at a time gives commands.
    """

    def __init__(
        self, size: int, settings: TorchSettings, timeout: float, job: launch.TorchrunJob | None
    ) -> None:
        self.size, self.timeout = size, timeout
        self.offered: list[list[Tensor]] = []  # what each follower may ask for
        self._links: list[RankLink] = []
        self._processes: list[subprocess.Popen[bytes]] = []
        self._answers = [queue.SimpleQueue[RankAnswer | None]() for _ in range(size - 1)]
        self._group: RankGroup | None = None
        self._folder = tempfile.TemporaryDirectory(prefix="treadle-ranks-")
        self._ending, self._ended = threading.RLock(), threading.Event()
        self._why: tuple[type[TreadleError], str] | None = None
        self._allowed, self._deadline, self._last_supply = timeout, math.inf, 0.0
        _live.add(self)
        try:
            self._start(settings, job)
        except BaseException:
            self.close()
            raise

    def _start(self, settings: TorchSettings, job: launch.TorchrunJob | None) -> None:
        startup, followers = max(self.timeout, LEAST_STARTUP), range(1, self.size)
        if job:
            self._links = launch.meet_followers(job, startup)
        for _ in () if job else followers:
            link, process = launch.start_follower()
            self._links.append(link)
            self._processes.append(process)
        threading.Thread(target=self._watch, name="treadle-ranks", daemon=True).start()
        for rank in followers:
            name = f"treadle-rank-{rank}"
            threading.Thread(target=self._listen, args=[rank], name=name, daemon=True).start()

        path, is_local = f"{self._folder.name}/store", not job or job.is_local
        with self.together(startup):
            self.ask_each(Follower.prepare, [(rank, settings) for rank in followers])
            self.free_memory: list[int] = self.answers()
            store = launch.job_store(startup) if job else launch.file_store(path, self.size)
            places = [(path, rank, self.size, self.timeout, is_local) for rank in followers]
            self.ask_each(Follower.join, places)
            self._group = RankGroup(store, 0, self.size, settings.device, self.timeout, is_local)
            self._group.connect()
            self.all_reduce, self.graphs = self._group.all_reduce, self._group.graphs
            self.answers()

    @property
    def is_alive(self) -> bool:
        return self._why is None

    @contextmanager
    def together(self, seconds: float | None = None) -> Iterator[None]:
        """Guards work that involves the followers. If it fails or is late, they are stopped."""
        self._check()
        self._allowed = seconds or self.timeout
        self._deadline = time.monotonic() + self._allowed
        try:
            yield
        except BaseException as error:
            if isinstance(error, RuntimeError | OSError):
                self._end_if_late()  # gloo may time out before the watcher has looked
                self._ended.wait(1)  # a follower's own account of it is better, and follows at once
                self._check(error)
            self._end(TreadleError, f"rank 0 failed ({type(error).__name__}: {error})")
            raise
        finally:
            self._deadline = math.inf
        self._check()  # after an abort, the device's results are arbitrary

    def tell(self, method: Callable[..., Any], *arguments: Any) -> None:
        """Has every follower call a method of `Follower`, and does not wait."""
        self.tell_each(method, [arguments] * len(self._links))

    def tell_each(self, method: Callable[..., Any], arguments: Sequence[tuple[Any, ...]]) -> None:
        """`tell`, with other arguments for each follower."""
        for link, own in zip(self._links, arguments, strict=True):
            link.send(RankCommand(method, own))

    def ask(self, method: Callable[..., Any], *arguments: Any) -> None:
        """Has every follower call a method of `Follower`, and answer with its result."""
        self.ask_each(method, [arguments] * len(self._links))

    def ask_each(self, method: Callable[..., Any], arguments: Sequence[tuple[Any, ...]]) -> None:
        """`ask`, with other arguments for each follower."""
        for link, own in zip(self._links, arguments, strict=True):
            link.send(RankCommand(method, own, is_question=True))

    def answers(self) -> list[Any]:
        """Waits for the results that were asked for. The driver can do its own part first."""
        answers = [each.get() for each in self._answers]
        self._check()
        return [answer.value for answer in answers if answer]

    def close(self) -> None:
        self._end(TreadleError, "the model has been closed", is_orderly=True)
        if self._group:
            self._group.close()

    def after_fork(self) -> None:
        """Closes a child's copies of the links, which would keep the followers alive."""
        self._why = TreadleError, "a forked process cannot use its parent's ranks"
        self._ending, self._group = threading.RLock(), None  # the group's threads are not here
        for link in self._links:
            link.close()

    def _check(self, cause: BaseException | None = None) -> None:
        if self._why:
            kind, why = self._why
            raise kind(f"{why}; {_ADVICE}") from cause

    def _listen(self, rank: int) -> None:
        link = self._links[rank - 1]
        try:
            while not isinstance(message := link.receive(), RankFailure):
                if isinstance(message, TensorRequest):
                    self._supply(link, self.offered[rank - 1][message.tensor])
                else:
                    self._answers[rank - 1].put(message)
            kind = ResourceError if message.is_out_of_memory else TreadleError
            self._end(kind, f"rank {rank} failed ({message.cause})")
        except ConnectionError:
            self._end(TreadleError, f"rank {rank} has died")
        except Exception as error:
            self._end(TreadleError, f"rank {rank} is cut off ({type(error).__name__}: {error})")

    def _supply(self, link: RankLink, tensor: Tensor) -> None:
        link.send(tensor.read())
        tensor.release()
        self._last_supply = time.monotonic()

    def _watch(self) -> None:
        while not self._ended.wait(min(self.timeout / 8, 1)):
            self._end_if_late()

    def _end_if_late(self) -> None:
        """Stops ranks that are past the deadline. Loading is not late while weights keep moving."""
        if time.monotonic() > max(self._deadline, self._last_supply + self.timeout):
            late = f"the ranks did not finish within {self._allowed:g} s"
            self._end(TreadleError, f"{late}: one is stuck, or rank_timeout is too short")

    def _end(self, kind: type[TreadleError], why: str, *, is_orderly: bool = False) -> None:
        """Stops the ranks. The first cause stands, and whoever waits for a follower finds it."""
        with self._ending:
            if self._why:
                return
            self._why = kind, why
            self._ended.set()
            for process in self._processes:  # they hold nothing that is worth a wait
                process.kill()
            for link in self._links:
                if is_orderly and not self._processes:
                    with suppress(OSError):
                        link.send(CLOSE)
                link.cut()
            for answers in self._answers:
                answers.put(None)
            if self._group:
                self._group.abort()
            for process in self._processes:
                with suppress(subprocess.TimeoutExpired):
                    process.wait(self.timeout)
            for link in self._links:
                link.close()
            self._folder.cleanup()


_live: weakref.WeakSet[Ranks] = weakref.WeakSet()


def _after_fork() -> None:
    for ranks in _live:
        ranks.after_fork()


os.register_at_fork(after_in_child=_after_fork)
