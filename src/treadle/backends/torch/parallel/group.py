"""The sums over ranks. The group is our own, so the caller's default one is left alone."""

import os
import weakref
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from treadle.backends.torch.graphs import CudaGraphs
from treadle.backends.torch.parallel.launch import Store


class RankGroup:
    """This rank's end of a gloo or NCCL process group."""

    def __init__(
        self, store: Store, rank: int, size: int, device: str, timeout: float, is_local: bool
    ) -> None:
        """If the ranks are all on this machine, nothing listens beyond it."""
        self._device, self._is_cuda = device, device.startswith("cuda")
        self.graphs = weakref.WeakSet[CudaGraphs]()  # of every back end that uses this group
        make = _nccl if self._is_cuda else _gloo
        self._group = make(store, rank, size, timedelta(seconds=timeout), is_local)

    def connect(self) -> None:
        """Makes NCCL connect now. It does so on first use, which must not be in a capture."""
        self.all_reduce(torch.zeros(1, device=self._device))

    def all_reduce(self, values: torch.Tensor) -> torch.Tensor:
        """Sums in place. With NCCL only the stream waits, so a graph can capture this."""
        if values.numel():
            self._group.allreduce([values]).wait()
        return values

    def close(self) -> None:
        """Joins gloo's threads. One that frees a tensor while Python exits aborts the process."""
        self._group = None

    def abort(self) -> None:
        """Ends NCCL's kernels, which would wait for a dead rank for ever. Gloo notices itself."""
        for graphs in list(self.graphs):  # NCCL's abort waits until no graph refers to it
            graphs.release()
        if self._is_cuda:
            self._group.abort()


def _gloo(store: Store, rank: int, size: int, timeout: timedelta, is_local: bool) -> Any:
    gloo: Any = dist.ProcessGroupGloo
    if not is_local:
        return gloo(store, rank, size, timeout)
    options = gloo._Options()  # the only way to choose the address for one group
    options._devices, options._timeout = [gloo.create_device(hostname="127.0.0.1")], timeout
    return gloo(store, rank, size, options)


def _nccl(store: Store, rank: int, size: int, timeout: timedelta, is_local: bool) -> Any:
    # By default torch ends the whole process on a timeout. The driver raises an error instead.
    os.environ.setdefault("TORCH_NCCL_ASYNC_ERROR_HANDLING", "0")
    if is_local:
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    nccl: Any = dist.ProcessGroupNCCL
    options = nccl.Options()
    options._timeout = timeout
    return nccl(store, rank, size, options)
