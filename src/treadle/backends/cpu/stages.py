"""Runs a model a layer at a time, and shows the values inside it. Only that layer is in memory."""

from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from dataclasses import replace
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from treadle import _native
from treadle.backends.cpu.memory import LANES, CpuStorage
from treadle.backends.cpu.processor import SLICE_SECONDS
from treadle.backends.cpu.program import CpuProgram
from treadle.graph import KvCache, Trace, Value, ops
from treadle.options.loading import KvTypes
from treadle.scheduling import Limits
from treadle.weights import Tensor

Arrays = dict[Value, NDArray[np.float32]]
_EXACT_KV = KvTypes("f32", "f32")


def split_stages(trace: Trace, layer_of: Callable[[Tensor], Hashable]) -> list[Trace]:
    """Cuts a trace between the matrices of different layers, where the fewest features cross.

    Each stage's inputs are the outputs of the one before, and the last gives the trace's result.
    """
    steps = list(_with_own_caches(trace.ops))
    last_use = {value: place for place, op in enumerate(steps) for value in op.inputs}
    last_use[trace.result] = len(steps)
    crossing: list[list[Value]] = [[]]  # before each op, and after the last
    for place, op in enumerate(steps):
        crossing.append([v for v in (*crossing[-1], *op.outputs) if last_use.get(v, 0) > place])
    layers = [(place, layer_of(each)) for place, op in enumerate(steps) for each in op.matrices()]
    cuts = [
        min(range(last + 1, first + 1), key=lambda cut: sum(v.width for v in crossing[cut]))
        for (last, before), (first, after) in pairwise(layers)
        if before != after and last < first
    ]
    return [
        stage_of(crossing[start], steps[start:end], crossing[end])
        for start, end in pairwise([0, *cuts, len(steps)])
    ]


def stage_of(inputs: Iterable[Value], steps: Iterable[ops.Op], outputs: Iterable[Value]) -> Trace:
    """The trace that gives `outputs`, with only the ops that they need."""
    named = {str(index): value for index, value in enumerate(outputs)}
    needed, kept = set(named.values()), []
    for op in reversed([*(ops.Input((), (value,)) for value in inputs), *steps]):
        if needed.intersection(op.outputs):
            needed.update(op.inputs)
            kept.append(op)
    return Trace(tuple(reversed(kept)), named)


def _with_own_caches(steps: Iterable[ops.Op]) -> Iterable[ops.Op]:
    """A layer that attends to another's cache stores the same keys and values again."""
    stored: dict[KvCache, tuple[Value, ...]] = {}
    for op in steps:
        if isinstance(op, ops.Attention):
            keys_and_values = stored.setdefault(op.cache, op.inputs[1:])
            yield replace(op, inputs=(op.inputs[0], *keys_and_values), cache=replace(op.cache))
        else:
            yield op


class CpuStage:
    """A trace on the native kernels, for so many sequences of at most `length` tokens."""

    def __init__(
        self,
        cpu: _native.Cpu,
        trace: Trace,
        matrices: Mapping[Tensor, _native.Matrix],
        length: int,
        sequences: int = 1,
        kv_types: KvTypes = _EXACT_KV,
    ) -> None:
        limits = Limits(
            max_active=sequences,
            max_batch_tokens=length * sequences,
            page_size=-(-length // LANES) * LANES,
            pages=sequences,
            state_slots=sequences,
        )
        storage = CpuStorage(trace, limits, kv_types)
        self._program = CpuProgram(cpu, trace, matrices, storage, limits, {})
        self._tables = len(storage.pages)
        self._inputs = [op.outputs[0] for op in trace.ops if isinstance(op, ops.Input)]
        self._outputs: Collection[Value] = trace.outputs.values()

    def __call__(self, tokens: NDArray[np.integer], inputs: Arrays, start: int = 0) -> Arrays:
        """The outputs for [sequences, count] tokens from `start` on. An absent input is zeros."""
        (count, length), rows = tokens.shape, tokens.size
        native, arrays = self._program.native, self._program.arrays
        for value in self._inputs:
            arrays[value][:rows] = inputs.get(value, 0)
        sequences = [(start, length, [[i]] * self._tables, i, length) for i in range(count)]
        positions = [*range(start, start + length)] * count
        native.begin(tokens.ravel().tolist(), positions, sequences, range(rows))
        while not native.resume(SLICE_SECONDS):
            pass  # Ctrl-C is noticed here
        return {value: arrays[value][:rows].copy() for value in self._outputs}
