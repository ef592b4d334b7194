"""One rank's part of a trace, for tensor parallelism. It knows ops, and no architecture.

The product that ends a block is cut along its inputs, and the ranks' results are summed. Walking
back from each cut, every other op then keeps only the columns that this rank still reads. So heads,
features and caches divide by themselves, and whatever several ranks read is on each of them.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from treadle.graph import ops
from treadle.graph.ops import Expert, KvCache, Op, Projection, Trace, Value
from treadle.weights import Tensor

Indices = NDArray[np.intp]  # ascending, each once
KvHeads = dict[KvCache, Indices]  # the heads of each cache that this rank keeps

_FEATURES = 16  # are kept together where the width allows, as kernels load that many at once


class Slice(NamedTuple):
    """An op that computes only some columns of its outputs."""

    op: Op  # with its weights and sizes cut down, but still between the whole values
    reads: Sequence[Indices]  # columns, for each input
    writes: Sequence[Indices]  # for each output: those that were wanted, and perhaps more
    is_term: bool = False  # of a sum over the ranks


def shard(trace: Trace, rank: int, ranks: int) -> Trace:
    """The part of a trace that one rank runs.

    Rank 0 alone has the embedding and the outputs. The others take token 0, whatever the token.
    """
    kept: KvHeads = {}
    while True:
        slices = _slice_trace(trace, rank, ranks, kept)
        # An earlier layer may have added heads to a cache that a later one shares.
        if all(
            part.op.cache.kv_heads == len(kept[op.cache])
            for op, part in slices.items()
            if isinstance(op, ops.Attention) and isinstance(part.op, ops.Attention)
        ):
            return _connect(trace, slices)


def _slice_trace(trace: Trace, rank: int, ranks: int, kept: KvHeads) -> dict[Op, Slice]:
    """Each op that this rank needs, last first, with the part of it that is needed."""
    grains = _grains(trace)
    wanted = {
        value: _every(value)[: _FEATURES if rank else None] for value in trace.outputs.values()
    }
    slices: dict[Op, Slice] = {}
    for op in reversed(trace.ops):
        cut = _cut(op, grains, rank, ranks)
        is_attended = isinstance(op, ops.Attention) and op.cache in kept
        if not (cut or is_attended or any(value in wanted for value in op.outputs)):
            continue
        part = cut or _slice_op(op, [wanted.get(v, _every(v)) for v in op.outputs], kept)
        for value, columns in zip(part.op.inputs, part.reads, strict=True):
            wanted[value] = np.union1d(wanted.get(value, columns), columns)
        slices[op] = part
    return slices


def _grains(trace: Trace) -> dict[Value, int]:
    """The values inside a block, each with the number of its columns that belong together."""
    grains: dict[Value, int] = {}
    for op in trace.ops:
        output, inherited = op.outputs[0], [grains[x] for x in op.inputs if x in grains]
        match op:
            case ops.Attention():
                grains[output] = op.cache.value_dim
            case ops.DeltaRule():
                grains[output] = op.heads.value_dim
            case ops.Scan():
                grains[output] = op.heads.head_dim
            case ops.HeadLinear():
                grains[output] = op.heads[0].shape[0]
            case ops.Norm() | ops.Select() | ops.Activate() | ops.Arithmetic() if inherited:
                grains[output] = math.lcm(*inherited)
            case ops.Columns(inputs=(x,)) if inherited and len(op.runs) == x.width == output.width:
                grains[output] = 1  # gathered for a matrix in activation order
            case ops.Activate() | ops.Linear(gate=str()):
                grains[output] = math.gcd(output.width, _FEATURES)
    return grains


def _cut(op: Op, grains: dict[Value, int], rank: int, ranks: int) -> Slice | None:
    """This rank's term of a sum, or None if the op is not divided. All ranks agree on which are."""

    def share(width: int, *sizes: int) -> range | None:
        unit = math.lcm(*sizes)
        units = width // unit
        if width % unit or units < ranks:
            return None
        return range(units * rank // ranks * unit, units * (rank + 1) // ranks * unit)

    reads, writes = [*map(_every, op.inputs)], [*map(_every, op.outputs)]
    match op:
        case ops.Embed(by_position=False):
            nothing = Tensor.of(np.zeros((1, op.outputs[0].width), np.float32))
            return Slice(replace(op, table=nothing) if rank else op, reads, writes, is_term=True)
        case ops.Linear(inputs=(x, *_), projections=(p,), norm=None) if x in grains:
            if not (own := share(x.width, grains[x], p.matrix.type.block_size)):
                return None
            # The bias and the residual must be in the sum once.
            part = Projection(_take_blocks(p.matrix, own), None if rank else p.bias)
            cut = replace(op, inputs=(x,) if rank else op.inputs, projections=(part,))
            return Slice(cut, [np.array(own), *reads[1 : len(cut.inputs)]], writes, is_term=True)
        case ops.Mixture():
            size = op.hidden_width
            blocks = {expert.down.type.block_size for expert in op.experts}
            if own := share(size, math.gcd(size, _FEATURES), *blocks):
                experts = tuple(_expert_features(expert, own, rank) for expert in op.experts)
                return Slice(replace(op, experts=experts), reads, writes, is_term=True)
    return None


def _expert_features(expert: Expert, own: range, rank: int) -> Expert:
    def rows(tensor: Tensor | None) -> Tensor | None:
        return tensor and tensor.rows(own.start, own.stop)

    up, down = expert.up.rows(own.start, own.stop), _take_blocks(expert.down, own)
    biases = rows(expert.gate_bias), rows(expert.up_bias), None if rank else expert.down_bias
    return Expert(rows(expert.gate), up, down, *biases)


def _connect(trace: Trace, slices: dict[Op, Slice]) -> Trace:
    """Gives the ops values and caches of their new sizes, and sums the outputs that are terms."""
    held: dict[Value, tuple[Value, Indices]] = {}  # what stands for a whole value, and its columns
    caches: dict[KvCache, KvCache] = {}
    result: list[Op] = []
    for original, (op, reads, writes, is_term) in reversed(slices.items()):
        inputs = []
        for whole, columns in zip(op.inputs, reads, strict=True):
            value, has = held[whole]
            if len(has) > len(columns):  # another reader needs the rest
                runs = _runs_of(np.zeros_like(columns), np.searchsorted(has, columns))
                source, value = value, replace(value, width=len(columns))
                result.append(ops.Columns((source,), (value,), runs))
            inputs.append(value)
        outputs = [replace(v, width=len(c)) for v, c in zip(op.outputs, writes, strict=True)]
        if isinstance(op, ops.Attention) and isinstance(original, ops.Attention):
            op = replace(op, cache=caches.setdefault(original.cache, op.cache))
        if isinstance(op, ops.Columns) and op.runs == ((0, 0, inputs[0].width),):
            outputs = inputs[:1]
        else:
            result.append(replace(op, inputs=tuple(inputs), outputs=tuple(outputs)))
        if is_term:
            term, outputs = outputs[0], [replace(outputs[0])]
            result.append(ops.AllReduce((term,), tuple(outputs)))
        held.update(zip(op.outputs, zip(outputs, writes, strict=True), strict=True))
    return Trace(tuple(result), {name: held[value][0] for name, value in trace.outputs.items()})


def _every(value: Value) -> Indices:
    return np.arange(value.width)


def _slice_op(op: Op, wanted: Sequence[Indices], kept: KvHeads) -> Slice:
    """The part of an op that gives the wanted columns. One that has no rule here stays whole."""
    if isinstance(op, ops.Attention):
        return _slice_attention(op, wanted[0], kept)
    whole = Slice(op, [*map(_every, op.inputs)], [*map(_every, op.outputs)])
    if all(len(part) == value.width for part, value in zip(wanted, op.outputs, strict=True)):
        return whole
    columns = wanted[0]
    match op:
        case ops.Linear():
            rows = [columns] * 2 if op.gate else wanted
            projections = tuple(map(_projection_rows, op.projections, rows))
            reads = [whole.reads[0], columns][: len(op.inputs)]
            return Slice(replace(op, projections=projections), reads, wanted)
        case ops.Arithmetic(constant=constant):
            if constant and constant.shape[0] > 1:
                op = replace(op, constant=_take_rows(constant, columns))
            return Slice(op, [_every(x) if x.width == 1 else columns for x in op.inputs], wanted)
        case ops.Activate() | ops.Select() if _is_by_column(op):
            reads = [_every(x) if x.width == 1 else columns for x in op.inputs]
            return Slice(op, reads, wanted)
        case ops.Norm():
            columns = _whole_heads(columns, op.norm.weight.shape[0])
            return Slice(op, [columns], [columns])
        case ops.Rotate():
            columns = _whole_heads(columns, op.head_dim)
            return Slice(op, [columns, whole.reads[1]], [columns])
        case ops.Convolve():
            weight, bias = _take_rows(op.weight, columns), op.bias and _take_rows(op.bias, columns)
            return Slice(replace(op, weight=weight, bias=bias), wanted, wanted)
        case ops.HeadLinear():
            outputs, inputs = op.heads[0].shape
            heads = _heads(columns, outputs)
            part = replace(op, heads=tuple(op.heads[head] for head in heads))
            return Slice(part, [_columns(heads, inputs)], [_columns(heads, outputs)])
        case ops.Columns():
            return _slice_columns(op, columns) or whole
        case ops.DeltaRule():
            return _slice_delta_rule(op, columns)
        case ops.Scan():
            return _slice_scan(op, columns)
    return whole


def _runs_of(sources: Indices, columns: Indices) -> tuple[tuple[int, int, int], ...]:
    """The runs of a `Columns` op, from each output column's input and its column there."""
    breaks = (np.diff(sources) != 0) | (np.diff(columns) != 1)
    starts = [0, *(np.flatnonzero(breaks) + 1).tolist()]
    return tuple(
        (int(sources[start]), int(columns[start]), end - start)
        for start, end in zip(starts, [*starts[1:], len(columns)], strict=True)
    )


def _take_rows(tensor: Tensor, rows: Indices) -> Tensor:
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


def _take_blocks(matrix: Tensor, columns: range) -> Tensor:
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
    return Projection(_take_rows(projection.matrix, rows), bias and _take_rows(bias, rows))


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
    return Slice(replace(op, runs=_runs_of(sources, columns)), reads, [wanted])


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


def _slice_attention(op: ops.Attention, wanted: Indices, kept: KvHeads) -> Slice:
    """Adds the KV heads that it needs to `kept`. All the layers of a cache must have the same."""
    cache, count = op.cache, op.inputs[0].width // op.cache.head_dim
    heads, own = _groups(_heads(wanted, cache.value_dim), count, cache.kv_heads, tiled=False)
    keys = kept[cache] = np.union1d(kept.get(cache, own), own)
    if len(keys) > len(own):
        heads = _columns(keys, count // cache.kv_heads)
    alibi = op.alibi and replace(op.alibi, slopes=tuple(op.alibi.slopes[head] for head in heads))
    reads = [_columns(heads, cache.head_dim), *[_columns(keys, cache.head_dim)] * 2]
    sinks, bias = (each and _take_rows(each, heads) for each in (op.sinks, op.bias))
    own_cache = replace(cache, kv_heads=len(keys))
    part = replace(op, cache=own_cache, alibi=alibi, sinks=sinks, bias=bias)
    return Slice(part, reads[: len(op.inputs)], [_columns(heads, cache.value_dim)])


def _slice_delta_rule(op: ops.DeltaRule, wanted: Indices) -> Slice:
    h = op.heads
    heads, keys = _groups(_heads(wanted, h.value_dim), h.value_heads, h.key_heads, h.tiled)
    queries, values = _columns(keys, h.key_dim), _columns(heads, h.value_dim)
    key_width = h.key_heads * h.key_dim
    qkv = np.concatenate([queries, key_width + queries, 2 * key_width + values])
    kept = replace(
        op,
        heads=replace(h, key_heads=len(keys), value_heads=len(heads)),
        decay_rate=_take_rows(op.decay_rate, heads),
        decay_bias=_take_rows(op.decay_bias, heads),
    )
    return Slice(kept, [qkv, heads, heads], [values])


def _slice_scan(op: ops.Scan, wanted: Indices) -> Slice:
    h = op.heads
    heads, groups = _groups(_heads(wanted, h.head_dim), h.heads, h.groups, tiled=False)
    x, b = _columns(heads, h.head_dim), h.width + _columns(groups, h.state_dim)
    kept = replace(
        op,
        heads=replace(h, heads=len(heads), groups=len(groups)),
        decay_rate=_take_rows(op.decay_rate, heads),
        step_bias=_take_rows(op.step_bias, heads),
        skip=_take_rows(op.skip, heads),
    )
    return Slice(kept, [np.concatenate([x, b, b + h.groups * h.state_dim]), heads], [x])
