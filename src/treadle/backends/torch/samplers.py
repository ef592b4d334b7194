"""Holds a step's logits, and draws from them: on the device, or on the host by the native code."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from treadle.backends import Draw, KvTypes, TokenLogprob
from treadle.backends.cpu import CpuBackend
from treadle.backends.torch import sampling
from treadle.backends.torch.transfers import upload, upload_to
from treadle.graph import Graph
from treadle.scheduling import Limits


class DeviceSampler:
    def __init__(self) -> None:
        self.take(torch.empty(0, 0))

    def take(self, logits: torch.Tensor) -> None:
        self._logits = logits

    def sample(self, draws: Sequence[Draw]) -> torch.Tensor:
        return sampling.sample(self._logits, draws)

    def logprobs(
        self, rows: Sequence[int], tokens: Sequence[int], top: Sequence[int]
    ) -> list[TokenLogprob]:
        return sampling.logprobs(self._logits, rows, tokens, top)

    def logits(self, rows: range) -> NDArray[np.float32]:
        return self._logits[rows.start : rows.stop].to("cpu", copy=True).numpy()

    def set_logits(self, row: int, values: NDArray[np.float32]) -> None:
        upload_to(self._logits[row], values)


class HostSampler:
    """Borrows a native back end whose whole model is its logits."""

    def __init__(self, vocab_size: int, max_rows: int, threads: int) -> None:
        graph = Graph()
        trace = graph.finish(graph.input(vocab_size))
        limits, unused = Limits(pages=1, max_batch_tokens=max_rows), KvTypes("f16", "f16")
        self._native = CpuBackend(trace, limits, threads=threads, kv_types=unused, mmap=False)
        self.take(torch.empty(0, vocab_size))

    def take(self, logits: torch.Tensor) -> None:
        self._device = logits.device
        self._waiting: torch.Tensor | None = logits

    def sample(self, draws: Sequence[Draw]) -> torch.Tensor:
        tokens = [sampling.NO_TOKEN if t is None else t for t in self._current().sample(draws)]
        return upload(np.array(tokens, np.int64), self._device)

    def logprobs(
        self, rows: Sequence[int], tokens: Sequence[int], top: Sequence[int]
    ) -> list[TokenLogprob]:
        return self._current().logprobs(rows, tokens, top)

    def logits(self, rows: range) -> NDArray[np.float32]:
        return self._current().logits(rows)

    def set_logits(self, row: int, values: NDArray[np.float32]) -> None:
        self.logits(range(row, row + 1))[0] = values

    def _current(self) -> CpuBackend:
        if self._waiting is not None:
            torch.from_numpy(self._native.logits(range(len(self._waiting)))).copy_(self._waiting)
            self._waiting = None
        return self._native
