"""Drives the native program: one call for a step, however many layers the model has."""

import time
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from treadle import _native
from treadle.backends import (
    EMBEDDINGS,
    LOOKAHEAD,
    POSITION_OFFSETS,
    Backend,
    Draw,
    Inputs,
    Runs,
    Sampling,
    TokenLogprob,
    gather_inputs,
    gather_lookahead,
)
from treadle.backends.adapters import rows_by_adapter
from treadle.backends.cpu.adapters import AdaptedProgram, pack_updates
from treadle.backends.cpu.function import CpuFunction
from treadle.backends.cpu.int16 import FLOAT32, Int16Plan, pack_int16, plan_int16
from treadle.backends.cpu.memory import CpuStorage
from treadle.backends.cpu.processor import SLICE_SECONDS, open_processor
from treadle.backends.cpu.program import CpuProgram, Smoothing, prepare_matrices
from treadle.backends.cpu.smoothing import smooth_keys
from treadle.graph import LOGITS, KvCache, Trace, ops
from treadle.graph.passes import narrow_shared_attention
from treadle.graph.prediction import PredictingTrace, store_first
from treadle.graph.sites import Site, find_sites
from treadle.lora import WeightUpdate
from treadle.options.loading import KvTypes
from treadle.scheduling import Batch, Limits
from treadle.weights import Progress, Tensor


class CpuBackend(Backend):
    """Runs a trace on the native kernels, with the same bits whatever the batch or threads."""

    def __init__(
        self,
        trace: Trace,
        limits: Limits,
        *,
        threads: "int | CpuBackend",
        kv_types: KvTypes,
        mmap: bool,
        progress: Progress | None = None,
        in_file: Collection[Tensor] = (),
    ) -> None:
        """`threads` is a number, or another back end whose threads to share.

        `in_file` are matrices that stay mapped even without `mmap`.
        """
        self._cpu: _native.Cpu = (
            open_processor(threads) if isinstance(threads, int) else threads._cpu
        )
        self.trace = trace = narrow_shared_attention(trace)  # as it runs
        self._rounds_activations = kv_types != KvTypes("f32", "f32")  # then towers may, too
        self._storage = CpuStorage(trace, limits, kv_types)
        # An encoder's steps always have many rows, which is where int16 pays.
        is_encoder = not trace.is_causal
        int16 = (
            plan_int16(trace, is_text_encoder=True)
            if is_encoder and self._rounds_activations
            else FLOAT32
        )
        matrices = prepare_matrices(self._cpu, trace, mmap, progress, {*in_file, *int16.matrices})
        matrices |= pack_int16(self._cpu, int16.matrices)  # even with `mmap`: it changes no bit
        smoothing = smooth_keys(trace, kv_types, self._cpu, matrices)
        self._prepare(matrices, limits, smoothing, int16)
        if isinstance(trace, PredictingTrace):
            self.predictor = CpuPredictor(trace.predictor, self, matrices, kv_types)

    def _prepare(
        self,
        matrices: Mapping[Tensor, _native.Matrix],
        limits: Limits,
        smoothing: Mapping[KvCache, Smoothing],
        int16: Int16Plan = FLOAT32,
    ) -> None:
        """Makes the native program for `trace`."""
        trace = self.trace
        self._parts = self._cpu, trace, matrices, self._storage, limits, smoothing
        self._plain = CpuProgram(*self._parts, int16)
        self._use(self._plain)
        self._limits, self._is_causal, self._looks_ahead = (
            limits,
            trace.is_causal,
            trace.looks_ahead,
        )
        self._samplings: dict[Sampling, _native.Sampling] = {}  # those of the last step
        self.sampling_seconds = 0.0

    def _use(self, program: CpuProgram) -> None:
        """Makes this the program that runs, and whose outputs are read."""
        trace, arrays, self._program = self.trace, program.arrays, program.native
        self._inputs = {name: arrays[value] for name, value in trace.inputs.items()}
        self._outputs = {name: arrays[value] for name, value in trace.outputs.items()}
        tables = (op for op in trace.ops if isinstance(op, ops.Embed) and op.suppliable)
        self._embeddings = next((arrays[op.outputs[0]] for op in tables), None)

    @cached_property
    def _adapted(self) -> AdaptedProgram:
        return AdaptedProgram(*self._parts)

    def load_adapter(self, updates: Mapping[Site, WeightUpdate]) -> Mapping[Site, object]:
        own = {site: updates[site] for site in find_sites(self.trace).values() if site in updates}
        return pack_updates(own, halves=self._rounds_activations)

    @property
    def caches(self) -> CpuStorage:
        return self._storage

    def op_seconds(self) -> list[float]:
        """The time that each op of `trace` has taken so far."""
        return self._plain.native.seconds()

    def waits(self) -> int:
        """The times that the threads have waited for one another so far."""
        return self._cpu.waits()

    def function(self, trace: Trace, max_rows: int) -> CpuFunction:
        return CpuFunction(trace, max_rows, cpu=self._cpu, int16=self._rounds_activations)

    def forward(self, batch: Batch, inputs: Inputs, abandon: Callable[[], bool]) -> bool:
        adapters = rows_by_adapter(batch.rows, inputs) if inputs else {}
        if adapters:
            self._adapted.assign(adapters)
        if (program := self._adapted if adapters else self._plain).native is not self._program:
            self._use(program)
        tokens: list[int] = []
        positions: list[int] = []
        logit_rows: list[int] = []
        sequences, transient = [], range(0)
        for row in batch.rows:
            count, tables = len(row.tokens), row.block_tables
            tokens += row.tokens
            positions += range(row.start, row.start + count)
            logit_rows += range(len(tokens) - row.logit_count, len(tokens))
            if not self._is_causal:  # such attention keeps its keys in pages that last one step
                transient = range(transient.stop, transient.stop + self._limits.pages_for(count))
                tables = (*tables, tuple(transient))
            sequences.append((row.start, count, tables, row.state_slot, count - row.drafts))
        ahead: list[int] = []
        if inputs or self._inputs:
            given = gather_inputs(batch.rows, inputs, self._inputs)
            positions = self._supply(given, tokens, positions)
            if self._looks_ahead and LOOKAHEAD in given:
                ahead = gather_lookahead(batch.rows, given[LOOKAHEAD]).tolist()
        self._program.begin(tokens, positions, sequences, logit_rows, ahead)
        while not self._program.resume(SLICE_SECONDS):
            if abandon():
                return False
        return True

    def _supply(self, given: dict[str, Runs], tokens: list[int], indices: list[int]) -> list[int]:
        """Puts inputs in place, marks tokens whose embeddings are given, and gives positions."""
        for name, array in self._inputs.items():
            array[: len(tokens)] = 0
            for rows, values in given.get(name, ()):
                array[rows] = values
        marked = tokens.copy()
        for rows, values in given.get(EMBEDDINGS, ()):
            if self._embeddings is not None:
                self._embeddings[rows] = values
            marked[rows] = [~token for token in tokens[rows]]
        tokens[:] = marked
        if POSITION_OFFSETS not in given:
            return indices
        offsets = np.zeros((len(tokens), 3), np.int64)
        for rows, values in given[POSITION_OFFSETS]:
            offsets[rows] = values
        positions: list[int] = (offsets.T + indices).ravel().tolist()
        return positions

    def output(self, name: str, rows: range) -> NDArray[np.float32]:
        return self._outputs[name][rows.start : rows.stop]

    def set_logits(self, row: int, values: NDArray[np.float32]) -> None:
        self._outputs[LOGITS][row] = values

    def sample(self, draws: Sequence[Draw]) -> list[int | None]:
        if not draws:  # as in every step of a model without logits
            return []
        known, self._samplings, lowered = self._samplings, {}, []
        for row, sampling, history, prompt_length, allowed in draws:
            native = self._samplings[sampling] = known.get(sampling) or _sampling(sampling)
            lowered.append((row, native, history, prompt_length, allowed))
        started = time.perf_counter()
        tokens = self._cpu.sample(self._outputs[LOGITS], lowered)
        self.sampling_seconds += time.perf_counter() - started
        return [None if token == _native.NO_TOKEN else token for token in tokens]

    def logprobs(
        self, rows: Sequence[int], tokens: Sequence[int], top: Sequence[int]
    ) -> list[TokenLogprob]:
        results = self._cpu.logprobs(self._outputs[LOGITS], rows, tokens, top)
        return [TokenLogprob(t, r.chosen, r.top) for t, r in zip(tokens, results, strict=True)]


class CpuPredictor(CpuBackend):
    """Runs a prediction layer. A row without logits goes only as far as its keys and values."""

    def __init__(
        self,
        trace: Trace,
        model: CpuBackend,
        matrices: Mapping[Tensor, _native.Matrix],
        kv_types: KvTypes,
    ) -> None:
        self._cpu, self._storage = model._cpu, model._storage
        [cache] = trace.caches
        unread = replace(cache, window=1)
        self._storage.kv[unread] = self._storage.kv[cache]
        smoothing = smooth_keys(trace, kv_types, self._cpu, matrices)
        if smoothing:
            smoothing[unread] = smoothing[cache]
        self.trace = narrow_shared_attention(store_first(trace, unread))
        self._prepare(matrices, model._limits, smoothing)


def _sampling(s: Sampling) -> _native.Sampling:
    filters = s.temperature, s.top_k, s.top_p, s.min_p
    penalties = s.repetition_penalty, s.presence_penalty, s.frequency_penalty
    return _native.Sampling(*filters, *penalties, s.logit_bias, s.seed, s.sample, s.penalty_window)
