"""How each op computes only some columns of its outputs, and what it then needs of its inputs."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from treadle.graph import ops
from treadle.graph.ops import Op, Projection, Value
from treadle.weights import Tensor

Indices = NDArray[np.intp]  # ascending, each once


class Slice(NamedTuple):
    op: Op  # with its weights and sizes cut down, but still between the whole values
    reads: Sequence[Indices]  # columns, for each input
    writes: Sequence[Indices]  # for each output: those that were wanted, and perhaps more


def every(value: Value) -> Indices:
    return np.arange(value.width)


def slice_op(op: Op, wanted: Sequence[Indices]) -> Slice:
    """An op that has no rule here stays whole, which is always right."""
    whole = Slice(op, [*map(every, op.inputs)], [*map(every, op.outputs)])
    if all(len(part) == value.width for part, value in zip(wanted, op.outputs, strict=True)):
        return whole
    columns = wanted[0]
    match op:
        case ops.Linear():
            rows = [columns] * 2 if op.gated else wanted
            projections = tuple(map(_projection_rows, op.projections, rows))
            reads = [whole.reads[0], columns][: len(op.inputs)]
            return Slice(replace(op, projections=projections), reads, wanted)
        case ops.Activate() | ops.Add() | ops.Select() if _is_by_column(op):
            reads = [every(x) if x.width == 1 else columns for x in op.inputs]
            return Slice(op, reads, wanted)
        case ops.Norm():
            columns = _whole_heads(columns, op.norm.weight.shape[0])
            return Slice(op, [columns], [columns])
        case ops.Rotate():
            columns = _whole_heads(columns, op.head_dim)
            return Slice(op, [columns, whole.reads[1]], [columns])
        case ops.Convolve():
            return Slice(replace(op, weight=take_rows(op.weight, columns)), wanted, wanted)
        case ops.HeadLinear():
            outputs, inputs = op.heads[0].shape
            heads = _heads(columns, outputs)
            kept = replace(op, heads=tuple(op.heads[head] for head in heads))
            return Slice(kept, [_columns(heads, inputs)], [_columns(heads, outputs)])
        case ops.Columns():
            return _slice_columns(op, columns) or whole
        case ops.Attention():
            return _slice_attention(op, columns)
        case ops.DeltaRule():
            return _slice_delta_rule(op, columns)
    return whole


def runs_of(sources: Indices, columns: Indices) -> tuple[tuple[int, int, int], ...]:
    """The runs of a `Columns` op, from each output column's input and its column there."""
    breaks = (np.diff(sources) != 0) | (np.diff(columns) != 1)
    starts = [0, *(np.flatnonzero(breaks) + 1).tolist()]
    return tuple(
        (int(sources[start]), int(columns[start]), end - start)
        for start, end in zip(starts, [*starts[1:], len(columns)], strict=True)
    )


def take_rows(tensor: Tensor, rows: Indices) -> Tensor:
    if len(rows) == tensor.shape[0]:
        return tensor
    if rows[-1] - rows[0] + 1 == len(rows):
        return tensor.rows(int(rows[0]), int(rows[-1]) + 1)
    return replace(
        tensor,
        shape=(len(rows), *tensor.shape[1:]),
        read=lambda: tensor.read().reshape(tensor.shape[0], -1)[rows].reshape(-1),
        rearranged=True,
    )


def take_blocks(matrix: Tensor, columns: range) -> Tensor:
    """Columns that begin and end between blocks, so that nothing is quantised again."""
    rows, (start, stop) = matrix.shape[0], (columns.start, columns.stop)
    part = slice(matrix.type.nbytes((start,)), matrix.type.nbytes((stop,)))
    return replace(
        matrix,
        shape=(rows, len(columns)),
        read=lambda: matrix.read().reshape(rows, -1)[:, part].flatten(),
        rearranged=True,
    )


def _is_by_column(op: Op) -> bool:
    return op.inputs[-1].width == op.outputs[0].width


def _projection_rows(projection: Projection, rows: Indices) -> Projection:
    bias = projection.bias
    return Projection(take_rows(projection.matrix, rows), bias and take_rows(bias, rows))


def _heads(columns: Indices, size: int) -> Indices:
    return np.unique(columns // size)


def _columns(heads: Indices, size: int) -> Indices:
    return (heads[:, None] * size + np.arange(size)).reshape(-1)


def _whole_heads(columns: Indices, size: int) -> Indices:
    return _columns(_heads(columns, size), size)


def _slice_columns(op: ops.Columns, wanted: Indices) -> Slice | None:
    sources = np.concatenate([np.full(count, source) for source, _, count in op.runs])[wanted]
    columns = np.concatenate([np.arange(at, at + count) for _, at, count in op.runs])[wanted]
    reads = [np.unique(columns[sources == source]) for source in range(len(op.inputs))]
    if not all(map(len, reads)):
        return None
    for source, read in enumerate(reads):
        columns[sources == source] = np.searchsorted(read, columns[sources == source])
    return Slice(replace(op, runs=runs_of(sources, columns)), reads, [wanted])


def _groups(heads: Indices, count: int, shared: int, tiled: bool) -> tuple[Indices, Indices]:
    """Some of `count` heads, and which of the `shared` key heads they use.

    Kernels find a head's key by arithmetic. Where that would fail, whole groups are taken.
    """

    def keys_of(count: int, shared: int) -> Indices:
        return np.arange(count) % shared if tiled else np.arange(count) // (count // shared)

    key_of = keys_of(count, shared)
    keys, local = np.unique(key_of[heads], return_inverse=True)
    if len(heads) % len(keys) or (local != keys_of(len(heads), len(keys))).any():
        heads = np.flatnonzero(np.isin(key_of, keys))
    return heads, keys


def _slice_attention(op: ops.Attention, wanted: Indices) -> Slice:
    count = op.inputs[0].width // op.head_dim
    heads, keys = _groups(_heads(wanted, op.value_dim), count, op.kv_heads, tiled=False)
    alibi = op.alibi and replace(op.alibi, slopes=tuple(op.alibi.slopes[head] for head in heads))
    reads = _columns(heads, op.head_dim), _columns(keys, op.head_dim), _columns(keys, op.value_dim)
    kept = replace(op, kv_heads=len(keys), alibi=alibi)
    return Slice(kept, reads[: len(op.inputs)], [_columns(heads, op.value_dim)])


def _slice_delta_rule(op: ops.DeltaRule, wanted: Indices) -> Slice:
    h = op.heads
    heads, keys = _groups(_heads(wanted, h.value_dim), h.value_heads, h.key_heads, h.tiled)
    queries, values = _columns(keys, h.key_dim), _columns(heads, h.value_dim)
    key_width = h.key_heads * h.key_dim
    qkv = np.concatenate([queries, key_width + queries, 2 * key_width + values])
    kept = replace(
        op,
        heads=replace(h, key_heads=len(keys), value_heads=len(heads)),
        decay_rate=take_rows(op.decay_rate, heads),
        decay_bias=take_rows(op.decay_bias, heads),
    )
    return Slice(kept, [qkv, heads, heads], [values])
