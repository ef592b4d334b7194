"""Adapters on the native kernels. Steps that have any run a second program, on the same weights.

It has an op after each product, which updates the rows that have an adapter. Norms and gates come
out of the products to make room, which changes no bit, so the other rows keep the model's own.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from treadle import _native
from treadle.backends.adapters import AdaptedRows, Adapter
from treadle.backends.cpu.memory import LANES, CpuStorage, reserve
from treadle.backends.cpu.program import CpuProgram, Smoothing
from treadle.graph import KvCache, Trace, Value, ops
from treadle.graph.sites import Site, find_sites
from treadle.lora import WeightUpdate
from treadle.scheduling import Limits
from treadle.weights import Tensor


@dataclass(frozen=True, eq=False)
class Adapt(ops.Op):
    """Updates its inputs in place. A product's own input comes first, and is only read."""

    sites: tuple[tuple[Tensor, bool], ...]  # of each input that it updates


class AdaptedProgram(CpuProgram):
    """A trace's program for steps with adapters."""

    def __init__(
        self,
        cpu: _native.Cpu,
        trace: Trace,
        matrices: Mapping[Tensor, _native.Matrix],
        storage: CpuStorage,
        limits: Limits,
        smoothing: Mapping[KvCache, Smoothing],
    ) -> None:
        self._sites = find_sites(trace)
        self._numbers = {key: number for number, key in enumerate(self._sites)}
        shapes = [m.shape[::-1] if is_lookup else m.shape for m, is_lookup in self._sites]
        self._assigned = _native.AdapterRows(shapes)
        self._known = WeakKeyDictionary[Adapter, _native.AdapterWeights]()
        steps = tuple(each for op in trace.ops for each in _with_adapt(op))
        super().__init__(cpu, Trace(steps, trace.outputs), matrices, storage, limits, smoothing)

    def assign(self, adapters: Mapping[Adapter, AdaptedRows]) -> None:
        """Sets the adapters of the next step. The caller holds them until it is done."""
        self._assigned.clear()
        for adapter, rows in adapters.items():
            if adapter not in self._known:
                updates = [adapter.weights.get(site) for site in self._sites.values()]
                self._known[adapter] = _native.AdapterWeights(updates)
            self._assigned.assign(self._known[adapter], *rows)

    def _lower(self, op: ops.Op) -> object:
        if not isinstance(op, Adapt):
            return super()._lower(op)
        buffers, count = [self._buffer(value) for value in op.inputs], len(op.sites)
        x = buffers[0] if len(buffers) > count else None
        numbers = [self._numbers[site] for site in op.sites]
        return _native.AdaptOp(x, buffers[-count:], numbers, self._assigned)


def _with_adapt(op: ops.Op) -> Iterator[ops.Op]:
    """An op, taken apart as far as it must be for an `Adapt` to see its input and its products."""
    if not isinstance(op, ops.Linear):
        yield op
        if isinstance(op, ops.Embed) and not op.by_position:
            yield Adapt(op.outputs, (), ((op.table, True),))
        return
    x, *residual = op.inputs
    sites = tuple((matrix, False) for matrix in op.matrices())
    if op.norm:
        yield ops.Norm((x,), (x := replace(x),), op.norm)
    if not op.gate:
        yield ops.Linear((x, *residual), op.outputs, op.projections)
        yield Adapt((x, *op.outputs), (), sites)
        return
    [result] = op.outputs
    products = replace(result), replace(result)
    gated: Value = replace(result) if residual else result
    yield ops.Linear((x,), products, op.projections)
    yield Adapt((x, *products), (), sites)
    yield ops.Activate(products, (gated,), op.gate)
    if residual:
        yield ops.Arithmetic((gated, *residual), (result,), "add", None, False)


def pack_updates(
    updates: Mapping[Site, WeightUpdate], *, halves: bool
) -> dict[Site, _native.WeightUpdate]:
    """Lays updates out as kernels/adapters.h reads them, side by side, in F16 or else F32."""
    shapes = {site: _padded_shapes(update) for site, update in updates.items()}
    size = sum(math.prod(shape) for pair in shapes.values() for shape in pair)
    arena = reserve((max(size, 1),), np.float16 if halves else np.float32, dense=True)

    def place(
        values: NDArray[np.float32], shape: tuple[int, int], tile: tuple[int, int]
    ) -> tuple[NDArray[np.uint8], float]:
        """Stores values tile by tile, scaled by a power of two to suit F16. Gives that scale."""
        nonlocal arena
        exponent = int(np.frexp(np.abs(values).max())[1]) - 14 if halves else 0
        padded = np.zeros(shape, arena.dtype)
        padded[: len(values), : values.shape[1]] = np.ldexp(values, -exponent)
        tiles = padded.reshape(-1, tile[0], shape[1] // tile[1], tile[1]).swapaxes(1, 2)
        own, arena = arena[: padded.size], arena[padded.size :]
        own.reshape(tiles.shape)[...] = tiles
        return own.view(np.uint8), 2.0**exponent

    packed = {}
    for site, update in updates.items():
        down_shape, up_shape = shapes[site]
        down, scale = place(update.down, down_shape, (2, LANES))
        rank, up, up_scale = down_shape[0], None, 1.0
        if update.up is not None:
            up, up_scale = place(update.up.T, up_shape, (rank, _native.STRIP))
        bias = _native.Floats() if update.bias is None else _native.Floats(update.bias)
        scale *= up_scale * update.scale
        packed[site] = _native.WeightUpdate(*update.shape, rank, halves, scale, down, up, bias)
    return packed


def _padded_shapes(update: WeightUpdate) -> tuple[tuple[int, int], tuple[int, int]]:
    """Of `down`, and of `up` transposed."""
    outputs, inputs = update.shape
    rank, strips = len(update.down) + len(update.down) % 2, -(-outputs // _native.STRIP)
    width = 0 if update.up is None else strips * _native.STRIP
    return (rank, -(-inputs // LANES) * LANES), (rank, width)
