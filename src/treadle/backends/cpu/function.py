"""Runs a trace that starts from arrays and not from tokens, such as a vision tower or one op."""

from collections.abc import Generator, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from treadle import _native
from treadle.backends.cpu.int16 import FLOAT32, pack_int16, plan_int16
from treadle.backends.cpu.memory import LANES, CpuStorage
from treadle.backends.cpu.processor import SLICE_SECONDS, open_processor
from treadle.backends.cpu.program import CpuProgram, prepare_matrices
from treadle.errors import InputError
from treadle.graph import Trace, fuse, ops
from treadle.options.loading import KvTypes
from treadle.scheduling import Limits
from treadle.weights import Tensor


class CpuFunction:
    """A `Function` on the native kernels. A call is one sequence, and one runs at a time."""

    def __init__(
        self,
        trace: Trace,
        max_rows: int,
        *,
        cpu: _native.Cpu | int | None = None,
        mmap: bool = False,
        matrices: Mapping[Tensor, _native.Matrix] | None = None,
        int16: bool = False,
    ) -> None:
        """`cpu` is a number of threads, or a back end's threads to share.

        `matrices` are the trace's own, if a back end has already prepared them. With `int16`, a
        trace whose weights are narrower than float32 is computed in that, as far as it can be.
        """
        if not isinstance(cpu, _native.Cpu):
            cpu = open_processor(cpu)
        trace = fuse(trace)
        plan = plan_int16(trace) if int16 else FLOAT32
        size = -(-max_rows // LANES) * LANES
        limits = Limits(max_active=1, max_batch_tokens=max_rows, page_size=size, pages=1)
        storage = CpuStorage(trace, limits, KvTypes("f32", "f32"))
        matrices = matrices or prepare_matrices(cpu, trace, mmap, None, plan.matrices)
        matrices = {**matrices, **pack_int16(cpu, plan.matrices)}
        program = CpuProgram(cpu, trace, matrices, storage, limits, {}, plan)
        self._program, arrays = program.native, program.arrays
        self._tables = [[0]] * len(storage.pages)
        self._inputs = [arrays[op.outputs[0]] for op in trace.ops if isinstance(op, ops.Input)]
        self._result = arrays[trace.result]
        selects = [op for op in trace.ops if isinstance(op, ops.Select)]
        self._merged = selects[0].outputs[0].width // selects[0].inputs[0].width

    def __call__(
        self, *inputs: NDArray[np.floating], positions: NDArray[np.integer] | None = None
    ) -> NDArray[np.float32]:
        """The result for inputs of [rows, width]. Any positions are [rows] or [3, rows]."""
        return next(result for result in self.slices(inputs, positions) if result is not None)

    def slices(
        self, inputs: Sequence[NDArray[np.floating]], positions: NDArray[np.integer] | None = None
    ) -> Generator[NDArray[np.float32] | None]:
        """Works a little at a time: yields None while there is more to do, and then the result."""
        rows, most = len(inputs[0]), len(self._result)
        given, wanted = [x.shape for x in inputs], [(rows, to.shape[1]) for to in self._inputs]
        if given != wanted or not 0 < rows <= most or rows % self._merged:
            raise InputError(f"the inputs have shapes {given}, not {wanted} with 1 to {most} rows")
        for to, x in zip(self._inputs, inputs, strict=True):
            to[:rows] = x
        places = range(rows) if positions is None else positions.ravel().tolist()
        results = range(0, rows, self._merged)
        self._program.begin([0] * rows, places, [(0, rows, self._tables, 0, rows)], results)
        while not self._program.resume(SLICE_SECONDS):
            yield None
        yield self._result[: len(results)].copy()
