"""A rank that takes no requests, and does as the driver says."""

import os
import queue
import socket
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from treadle.backends import Inputs
from treadle.backends.torch.parallel.launch import Store, file_store
from treadle.backends.torch.parallel.link import (
    CLOSE,
    RankAnswer,
    RankFailure,
    RankLink,
    TensorRequest,
    unpack,
)
from treadle.backends.torch.settings import TorchSettings
from treadle.errors import ResourceError
from treadle.scheduling import Batch, Limits

if TYPE_CHECKING:
    from treadle.backends.torch.backend import TorchBackend
    from treadle.backends.torch.parallel.group import RankGroup


class Follower:
    """Obeys the driver, whose commands are its methods.

    It imports torch late, so that the link is watched from the start.
    """

    def __init__(self, link: RankLink, local_rank: int | None = None, store: Store | None = None):
        self._link, self._local_rank, self._store = link, local_rank, store
        self._inbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._backend: TorchBackend | None = None
        self._built: TorchBackend | None = None
        self._group: RankGroup | None = None

    def serve(self) -> str | None:
        """Obeys until the driver closes. Gives the cause of any failure, and tells the driver."""
        threading.Thread(target=self._listen, name="treadle-link", daemon=True).start()
        try:
            while (command := self._inbox.get()) is not None:
                result = command.method(self, *command.arguments)
                if command.is_question:
                    self._link.send(RankAnswer(result))
        except Exception as error:
            is_ours = isinstance(error, ResourceError)
            cause = str(error) if is_ours else f"{type(error).__name__}: {error}"
            with suppress(OSError):
                self._link.send(RankFailure(cause, is_ours))
            return cause
        if self._group:
            self._group.abort()
            self._group.close()
        return None

    def prepare(self, rank: int, settings: TorchSettings) -> int:
        """Finds this rank's device, and gives its free memory."""
        import torch

        from treadle.backends.torch import devices

        place = rank if self._local_rank is None else self._local_rank
        self._settings = replace(settings, device=devices.find(device_of(settings.device, place)))
        torch.set_num_threads(settings.threads)
        if settings.is_cuda:  # or it would take memory on GPU 0 as well
            torch.cuda.set_device(self._settings.device)
        return devices.free_memory(self._settings.device)

    def join(self, path: str, rank: int, size: int, timeout: float, is_local: bool) -> None:
        """Joins the group that sums over the ranks."""
        from treadle.backends.torch.parallel.group import RankGroup

        store = self._store or file_store(path, size)
        self._group = RankGroup(store, rank, size, self._settings.device, timeout, is_local)
        self._group.connect()

    def build(self, trace: bytes, limits: Limits) -> str | None:
        """Builds a back end, which waits for `commit`. If it does not fit, gives the reason."""
        from treadle.backends.torch.backend import TorchBackend

        assert self._group
        try:
            self._built = TorchBackend(
                unpack(trace, self._fetch),
                limits,
                self._settings,
                all_reduce=self._group.all_reduce,
                caches=self._backend.caches if self._backend else None,
            )
        except ResourceError as error:
            return str(error)
        self._group.graphs.add(self._built.graphs)
        self._backend = self._backend or self._built
        return None

    def commit(self) -> None:
        """Takes the back end that was last built into use."""
        self._backend = self._built

    def discard(self) -> None:
        """Drops the back end that was last built, and keeps the one in use."""
        self._built = None

    def forward(self, batch: Batch, inputs: Inputs) -> None:
        assert self._backend
        self._backend.forward(batch, inputs, lambda: False)

    def warmup(self) -> None:
        assert self._backend
        self._backend.warmup()

    def storage(self, method: Callable[..., Any], *arguments: Any) -> Any:
        """Calls an unbound method of `TorchStorage` on this rank's caches."""
        assert self._backend
        return method(self._backend.caches, *arguments)

    def _fetch(self, tensor: int) -> NDArray[np.uint8]:
        self._link.send(TensorRequest(tensor))
        if (data := self._inbox.get()) is None:
            raise ConnectionError("the driver has closed")
        return np.asarray(data, np.uint8)

    def _listen(self) -> None:
        try:
            while not (isinstance(message := self._link.receive(), str) and message == CLOSE):
                self._inbox.put(message)
        except OSError:  # The driver is gone, and the main thread may be in a sum that never ends.
            os._exit(1)
        self._inbox.put(None)


def device_of(first: str, local_rank: int) -> str:
    """A machine's ranks take the GPUs from `first` on."""
    kind, _, number = first.partition(":")
    return f"cuda:{int(number or 0) + local_rank}" if kind == "cuda" else first


def main() -> None:
    """A follower's whole process. Its argument is the descriptor of its link."""
    # Nothing here needs cleaning up, and tearing down a broken group can hang.
    os._exit(bool(Follower(RankLink(socket.socket(fileno=int(sys.argv[1])))).serve()))
