"""Drives the native program: one call for a step, however many layers the model has."""

import time
from collections.abc import Callable, Hashable, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from treadle import _native
from treadle.backends import Draw, KvTypes, Media, Sampling, TokenLogprob
from treadle.backends.cpu.caches import Caches
from treadle.backends.cpu.function import CpuFunction
from treadle.backends.cpu.lowering import lower
from treadle.backends.cpu.matrices import prepare_matrices
from treadle.backends.cpu.processor import SLICE_SECONDS, open_processor
from treadle.backends.cpu.smoothing import smooth_keys
from treadle.graph import Trace
from treadle.scheduling import Batch, Limits
from treadle.weights import Progress


class CpuBackend:
    def __init__(
        self,
        trace: Trace,
        limits: Limits,
        *,
        threads: "int | CpuBackend",
        kv_types: KvTypes,
        mmap: bool,
        progress: Progress | None = None,
    ) -> None:
        """`threads` is a number, or another back end whose threads to share."""
        self._cpu: _native.Cpu = (
            open_processor(threads) if isinstance(threads, int) else threads._cpu
        )
        self.caches = Caches(trace, limits, kv_types)
        matrices = prepare_matrices(self._cpu, trace, mmap, progress)
        smoothing = smooth_keys(trace, kv_types, self._cpu, matrices)
        self._program, arrays = lower(self._cpu, trace, matrices, self.caches, limits, smoothing)
        self._embeddings, self._logits = arrays[trace.ops[0].outputs[0]], arrays[trace.result]
        self._samplings: dict[Sampling, _native.Sampling] = {}  # those of the last step
        self.sampling_seconds = 0.0

    def op_seconds(self) -> list[float]:
        """The time that each op of the trace has taken so far."""
        return self._program.seconds()

    def function(self, trace: Trace, max_rows: int) -> CpuFunction:
        return CpuFunction(trace, max_rows, cpu=self._cpu)

    def forward(
        self, batch: Batch, media: Mapping[Hashable, Media], abandon: Callable[[], bool]
    ) -> bool:
        tokens: list[int] = []
        positions: list[int] = []
        logit_rows: list[int] = []
        sequences = []
        for row in batch.rows:
            count = len(row.tokens)
            tokens += row.tokens
            positions += range(row.start, row.start + count)
            logit_rows += range(len(tokens) - row.logit_count, len(tokens))
            sequences.append(
                (row.start, count, row.block_table, row.state_slot, count - row.drafts)
            )
        if media:
            positions = self._supply(batch, media, tokens, positions)
        self._program.begin(tokens, positions, sequences, logit_rows)
        while not self._program.resume(SLICE_SECONDS):
            if abandon():
                return False
        return True

    def _supply(
        self, batch: Batch, media: Mapping[Hashable, Media], tokens: list[int], indices: list[int]
    ) -> list[int]:
        """Puts images' rows in place of their tokens, and gives the positions on all three axes."""
        positions, first = np.tile(indices, (3, 1)), 0
        for row in batch.rows:
            count = len(row.tokens)
            if own := media.get(row.request_id):
                positions[:, first : first + count] = own.positions_of(row.start, count)
                for at, rows in own.embeddings_of(row.start, count):
                    self._embeddings[first + at : first + at + len(rows)] = rows
                    tokens[first + at : first + at + len(rows)] = [_native.SUPPLIED] * len(rows)
            first += count
        flat: list[int] = positions.ravel().tolist()
        return flat

    def sample(self, draws: Sequence[Draw]) -> list[int | None]:
        known, self._samplings, lowered = self._samplings, {}, []
        for row, sampling, history, prompt_length, allowed in draws:
            native = self._samplings[sampling] = known.get(sampling) or _sampling(sampling)
            lowered.append((row, native, history, prompt_length, allowed))
        started = time.perf_counter()
        tokens = self._cpu.sample(self._logits, lowered)
        self.sampling_seconds += time.perf_counter() - started
        return [None if token == _native.NO_TOKEN else token for token in tokens]

    def logprobs(
        self, rows: Sequence[int], tokens: Sequence[int], top: Sequence[int]
    ) -> list[TokenLogprob]:
        results = self._cpu.logprobs(self._logits, rows, tokens, top)
        return [TokenLogprob(t, r.chosen, r.top) for t, r in zip(tokens, results, strict=True)]

    def logits(self, rows: range) -> NDArray[np.float32]:
        return self._logits[rows.start : rows.stop]


def _sampling(s: Sampling) -> _native.Sampling:
    filters = s.temperature, s.top_k, s.top_p, s.min_p
    penalties = s.repetition_penalty, s.presence_penalty, s.frequency_penalty
    return _native.Sampling(*filters, *penalties, s.logit_bias, s.seed, s.sample)
