"""Turns a trace's ops into calls of the kernels, with their weights on the device."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import numpy as np
import torch

from treadle.backends.cpu.lowering import Smoothing
from treadle.backends.torch.caches import Caches
from treadle.backends.torch.inputs import Frame
from treadle.backends.torch.kernels import Experts, Kernels, Rotation
from treadle.backends.torch.weights import Uploader
from treadle.graph import Rows, Trace, Value, ops

Tensor = torch.Tensor
Collectives = Callable[[ops.Op, Tensor], Tensor]  # runs an op that involves other ranks
Call = Callable[..., Tensor | tuple[Tensor, ...]]  # of the frame, and a tensor for each input


class Instruction(NamedTuple):
    call: Call
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]


class Lowering:
    def __init__(
        self,
        trace: Trace,
        kernels: Kernels,
        weights: Uploader,
        caches: Caches,
        collectives: Collectives | None,
        smoothing: Mapping[ops.Op, Smoothing],
    ) -> None:
        self._trace, self._kernels, self._weights = trace, kernels, weights
        self._kv, self._states = iter(caches.kv), iter(caches.states)
        self._collectives, self._smoothing = collectives, smoothing
        self._makers = {value: op for op in trace.ops for value in op.outputs}
        self._readers = defaultdict[Value, list[ops.Op]](list)
        for op in trace.ops:
            for value in op.inputs:
                self._readers[value].append(op)

    def instructions(self) -> Iterator[Instruction]:
        all_ops = self._trace.ops
        absorbed: set[ops.Op] = {each for op in all_ops for each in self._rotations(op)}
        for op, after in itertools.zip_longest(all_ops, all_ops[1:]):
            if op in absorbed or isinstance(op, ops.Input):
                continue
            if isinstance(op, ops.Linear):
                yield from self._linear(op)
            elif isinstance(op, ops.Attention) and op.causal:
                yield self._attention(op)
            elif isinstance(after, ops.Norm) and _is_norm_of_sum(op, after):
                absorbed.add(after)
                yield self._add_norm(op, after)
            else:
                yield Instruction(self._call(op), op.inputs, op.outputs)

    def _call(self, op: ops.Op) -> Call:
        k, w = self._kernels, self._weights
        match op:
            case ops.Embed():
                return self._embed(op)
            case ops.Angles(rope=rope):
                frequencies = w.array(rope.frequencies())
                axes = w.array(rope.axes or [0] * (rope.dims // 2), np.int32)
                return lambda f: k.angles(f.positions, frequencies, axes, rope.magnitude)
            case ops.Norm():
                norm = w.norm(op.norm)
                return lambda f, x: k.norm(x, norm)
            case ops.HeadLinear():
                heads = w.matrix(op.heads)
                return lambda f, x: k.head_linear(x, heads)
            case ops.Activate(function=function):
                return lambda f, x, factor=None: k.activate(x, function, factor)
            case ops.Add():
                return lambda f, x, y: x + y
            case ops.Columns():
                return self._columns(op)
            case ops.Select(outputs=(Value(width=width),)):
                return lambda f, x: (
                    x.reshape(-1, width) if f.logit_rows is None else x[f.logit_rows]
                )
            case ops.Rotate(head_dim=size, interleaved=interleaved):
                return lambda f, x, angles: k.rotate(x, Rotation(angles, interleaved), size)
            case ops.Attention():
                return lambda f, query, key, value: k.attend_whole(query, key, value, op)
            case ops.Route(routing=routing):
                bias = w.floats(op.bias) if op.bias else None
                return lambda f, x: k.route(x, routing, bias)
            case ops.Mixture():
                gate, up, down = (w.matrix(kind) for kind in zip(*op.experts, strict=True))
                experts = Experts(gate, up, down, len(op.experts))
                return lambda f, x, routes: k.mixture(x, routes, experts, f.step)
            case ops.Convolve():
                taps, states = w.floats(op.weight), next(self._states)
                return lambda f, x: k.convolve(x, taps, states, f.step)
            case ops.DeltaRule():
                rule = op.heads, w.floats(op.decay_rate), w.floats(op.decay_bias)
                states = next(self._states)
                return lambda f, qkv, a, b: k.delta_rule(qkv, a, b, *rule, states, f.step)
            case ops.AllReduce() if collectives := self._collectives:
                return lambda f, x: collectives(op, x.contiguous())
        raise NotImplementedError(f"the torch back end has no {type(op).__name__} op")

    def _embed(self, op: ops.Embed) -> Call:
        k, table = self._kernels, self._weights.matrix([op.table])
        if op.by_position:
            return lambda f: k.embed(table, f.positions[0])

        def embed(f: Frame) -> Tensor:
            x = k.embed(table, f.tokens)
            for first, rows in f.supplied:
                x[first : first + len(rows)] = rows
            return x

        return embed

    def _add_norm(self, add: ops.Op, after: ops.Norm) -> Instruction:
        k, norm = self._kernels, self._weights.norm(after.norm)
        outputs = add.outputs + after.outputs
        return Instruction(lambda f, x, y: k.add_norm(x, y, norm), add.inputs, outputs)

    def _linear(self, op: ops.Linear) -> Iterator[Instruction]:
        """Neighbours of one type become one matrix, and their results are views of one product."""
        if op.gated:
            yield self._product(op, op.projections[:1], op.outputs, op.projections[1])
            return
        pairs = zip(op.projections, op.outputs, strict=True)
        for _, alike in itertools.groupby(pairs, lambda p: (p[0].matrix.type, self._dtype(p[1]))):
            projections, outputs = zip(*alike, strict=True)
            yield self._product(op, projections, outputs)

    def _product(
        self,
        op: ops.Linear,
        projections: tuple[ops.Projection, ...],
        outputs: tuple[Value, ...],
        gated: ops.Projection | None = None,
    ) -> Instruction:
        k, w = self._kernels, self._weights
        joined, up = w.projection(projections), w.projection([gated]) if gated else None
        norm = w.norm(op.norm) if op.norm else None
        dtype, widths = self._dtype(outputs[0]), [value.width for value in outputs]

        def product(f: Frame, x: Tensor, plus: Tensor | None = None) -> Tensor | tuple[Tensor, ...]:
            y = k.linear(x, joined, norm=norm, up=up, residual=plus, dtype=dtype)
            return y.split_with_sizes(widths, 1) if len(widths) > 1 else y

        return Instruction(product, op.inputs, outputs)

    def _dtype(self, value: Value) -> torch.dtype | None:
        """Logits are float32, a router's too. All else has the model's type."""
        is_routed = any(isinstance(op, ops.Route) for op in self._readers[value])
        is_logits = value is self._trace.result and value.rows is Rows.LOGITS
        return torch.float32 if is_routed or is_logits else None

    def _columns(self, op: ops.Columns) -> Call:
        if len(op.runs) == 1:
            [(which, first, count)] = op.runs
            return lambda f, *inputs: inputs[which][:, first : first + count]
        starts = [0, *itertools.accumulate(value.width for value in op.inputs)]
        runs = [starts[which] + first + np.arange(count) for which, first, count in op.runs]
        order = self._weights.array(np.concatenate(runs), np.int64)
        return lambda f, *x: (torch.cat(x, 1) if len(x) > 1 else x[0]).index_select(1, order)

    def _rotations(self, op: ops.Op) -> tuple[ops.Rotate, ...]:
        """Those of an attention's queries and keys, if it can do them as it stores the keys."""
        if not (isinstance(op, ops.Attention) and op.causal):
            return ()
        query, key = (self._makers[value] for value in op.inputs[:2])
        if not (isinstance(query, ops.Rotate) and isinstance(key, ops.Rotate)):
            return ()
        kinds = {(each.inputs[1], each.interleaved, each.head_dim) for each in (query, key)}
        is_alike = len(kinds) == 1 and key.head_dim == op.head_dim
        is_private = all(self._readers[value] == [op] for value in op.inputs[:2])
        return (query, key) if is_alike and is_private else ()

    def _attention(self, op: ops.Attention) -> Instruction:
        k, cache = self._kernels, next(self._kv)
        slopes = self._weights.array(op.alibi.slopes) if op.alibi else None
        offset, scales = self._smoothed(op)
        inputs, has_values, interleaved = op.inputs, len(op.inputs) == 3, None
        if rotations := self._rotations(op):
            query, key = rotations
            inputs = query.inputs[0], key.inputs[0], *inputs[2:], query.inputs[1]
            interleaved = query.interleaved

        def attention(f: Frame, query: Tensor, key: Tensor, *rest: Tensor) -> Tensor:
            rotation = None if interleaved is None else Rotation(rest[-1], interleaved)
            if scales:  # a pair's features share a scale, so it may come before they turn
                query, key = (query / scales[0]).to(query.dtype), key * scales[1]
            value = rest[0] if has_values else None
            query = k.append(query, key, value, cache, f.step, rotation, offset)
            return k.attend(query, cache, f.step, op, slopes)

        return Instruction(attention, inputs, op.outputs)

    def _smoothed(self, op: ops.Attention) -> tuple[Tensor | None, tuple[Tensor, Tensor] | None]:
        """The offset of keys that are already scaled, and the scales of queries and of keys."""
        if op not in self._smoothing:
            return None, None
        (offset, scale), array = self._smoothing[op], self._weights.array
        if scale is None:
            return array(offset), None
        group = op.inputs[0].width // op.inputs[1].width
        shared = scale.reshape(op.kv_heads, -1).repeat(group, 0).ravel()
        return array(offset * scale), (array(shared), array(scale))


def _is_norm_of_sum(op: ops.Op, after: ops.Norm) -> bool:
    is_whole_row = after.norm.weight.shape[0] == after.inputs[0].width
    return isinstance(op, ops.Add) and after.inputs == op.outputs and is_whole_row
