"""Drives the native program: one call for a step, however many layers the model has."""

import os
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from treadle import _native
from treadle.backends import Draw, Sampling, TokenLogprob
from treadle.backends.cpu.lowering import Lowering
from treadle.backends.cpu.matrices import in_place, pack
from treadle.errors import InputError
from treadle.graph import Trace
from treadle.scheduling import Batch, Limits
from treadle.weights import Progress

_CHECK_SECONDS = 0.05  # how often a long step asks whether anyone still wants it


def instruction_set() -> str:
    """The best kernels that this machine runs, unless TREADLE_ISA names others."""
    usable = _native.instruction_sets()
    name = os.environ.get("TREADLE_ISA") or usable[0]
    if name not in usable:
        raise InputError(f"TREADLE_ISA is {name!r}, but this machine runs {', '.join(usable)}")
    return name


class CpuBackend:
    def __init__(
        self,
        trace: Trace,
        limits: Limits,
        *,
        threads: int,
        kv_type: str,
        mmap: bool,
        progress: Progress | None = None,
    ) -> None:
        self._cpu = _native.Cpu(instruction_set(), threads)
        if mmap:
            matrices = {tensor: in_place(tensor) for tensor in set(trace.matrices())}
        else:
            matrices = pack(self._cpu, trace.matrices(), progress)
        lowering = Lowering(trace, matrices, limits, kv_type)
        self._logits = lowering.arrays[trace.logits]
        self._program = _native.Program(
            self._cpu, limits.max_batch_tokens, limits.page_size, limits.pages
        )
        for op in trace.ops:
            self._program.add(lowering.lower(op))

    def forward(self, batch: Batch, abandon: Callable[[], bool]) -> bool:
        tokens: list[int] = []
        positions: list[int] = []
        logit_rows: list[int] = []
        for row in batch.rows:
            tokens += row.tokens
            positions += range(row.start, row.start + len(row.tokens))
            logit_rows += range(len(tokens) - row.logit_count, len(tokens))
        sequences = [(row.start, len(row.tokens), row.block_table) for row in batch.rows]
        self._program.begin(tokens, positions, sequences, logit_rows)
        while not self._program.resume(_CHECK_SECONDS):
            if abandon():
                return False
        return True

    def sample(self, draws: Sequence[Draw]) -> list[int | None]:
        lowered = [(d.logit_row, _sampling(d.sampling), d.history, d.prompt_length) for d in draws]
        tokens = self._cpu.sample(self._logits, lowered)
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
