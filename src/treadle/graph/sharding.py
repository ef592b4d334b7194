"""One rank's part of a trace, for tensor parallelism. It knows ops, and no architecture.

The product that ends a block is cut along its inputs, and the ranks' results are summed. Walking
back from each cut, every other op then keeps only the columns that this rank still reads. So heads,
features and caches divide by themselves, and whatever several ranks read is on each of them.
"""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from treadle.graph import ops
from treadle.graph.ops import Expert, Op, Projection, Trace, Value
from treadle.graph.slicing import Indices, Slice, every, runs_of, slice_op, take_blocks
from treadle.weights import Tensor

_FEATURES = 16  # are kept together where the width allows, as kernels load that many at once


def shard(trace: Trace, rank: int, ranks: int) -> Trace:
    """Rank 0 alone has the embedding and the head. The others take token 0, whatever the token."""
    grains = _grains(trace)
    result = every(trace.result)
    wanted = {trace.result: result[:_FEATURES] if rank else result}
    slices: list[tuple[Slice, bool]] = []
    for op in reversed(trace.ops):
        cut = _cut(op, grains, rank, ranks)
        if not (cut or any(value in wanted for value in op.outputs)):
            continue
        part = cut or slice_op(op, [wanted.get(value, every(value)) for value in op.outputs])
        for value, columns in zip(part.op.inputs, part.reads, strict=True):
            wanted[value] = np.union1d(wanted.get(value, columns), columns)
        slices.append((part, cut is not None))
    return Trace(tuple(_connect(slices[::-1])))


def _grains(trace: Trace) -> dict[Value, int]:
    """The values inside a block, each with the number of its columns that belong together."""
    grains: dict[Value, int] = {}
    for op in trace.ops:
        output, inherited = op.outputs[0], [grains[x] for x in op.inputs if x in grains]
        match op:
            case ops.Attention():
                grains[output] = op.value_dim
            case ops.DeltaRule():
                grains[output] = op.heads.value_dim
            case ops.HeadLinear():
                grains[output] = op.heads[0].shape[0]
            case ops.Norm() | ops.Select() | ops.Activate() if inherited:
                grains[output] = math.lcm(*inherited)
            case ops.Activate() | ops.Linear(gated=True):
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

    reads, writes = [*map(every, op.inputs)], [*map(every, op.outputs)]
    match op:
        case ops.Embed(by_position=False):
            nothing = Tensor.of(np.zeros((1, op.outputs[0].width), np.float32))
            return Slice(replace(op, table=nothing) if rank else op, reads, writes)
        case ops.Linear(inputs=(x, *_), projections=(p,), norm=None) if x in grains:
            if not (own := share(x.width, grains[x], p.matrix.type.block_size)):
                return None
            # The bias and the residual must be in the sum once.
            part = Projection(take_blocks(p.matrix, own), None if rank else p.bias)
            cut = replace(op, inputs=(x,) if rank else op.inputs, projections=(part,))
            return Slice(cut, [np.array(own), *reads[1 : len(cut.inputs)]], writes)
        case ops.Mixture():
            size = op.experts[0].gate.shape[0]
            blocks = {expert.down.type.block_size for expert in op.experts}
            if own := share(size, math.gcd(size, _FEATURES), *blocks):
                experts = tuple(_expert_features(expert, own) for expert in op.experts)
                return Slice(replace(op, experts=experts), reads, writes)
    return None


def _expert_features(expert: Expert, own: range) -> Expert:
    gate, up = (matrix.rows(own.start, own.stop) for matrix in expert[:2])
    return Expert(gate, up, take_blocks(expert.down, own))


def _connect(slices: list[tuple[Slice, bool]]) -> Iterator[Op]:
    """Gives the ops values of their new widths, and sums those that are terms."""
    held: dict[Value, tuple[Value, Indices]] = {}  # what stands for a whole value, and its columns
    for (op, reads, writes), is_term in slices:
        inputs = []
        for whole, columns in zip(op.inputs, reads, strict=True):
            value, has = held[whole]
            if len(has) > len(columns):  # another reader needs the rest
                runs = runs_of(np.zeros_like(columns), np.searchsorted(has, columns))
                source, value = value, replace(value, width=len(columns))
                yield ops.Columns((source,), (value,), runs)
            inputs.append(value)
        outputs = [replace(v, width=len(c)) for v, c in zip(op.outputs, writes, strict=True)]
        if isinstance(op, ops.Columns) and op.runs == ((0, 0, inputs[0].width),):
            outputs = inputs[:1]
        else:
            yield replace(op, inputs=tuple(inputs), outputs=tuple(outputs))
        if is_term:
            term, outputs = outputs[0], [replace(outputs[0])]
            yield ops.AllReduce((term,), tuple(outputs))
        held.update(zip(op.outputs, zip(outputs, writes, strict=True), strict=True))
