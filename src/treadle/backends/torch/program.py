"""Turns a trace into calls of the kernels, with its weights on the device, and runs them."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np
import torch
from numpy.typing import ArrayLike, DTypeLike
from torch import Tensor

from treadle import weights
from treadle.backends.cpu.smoothing import smooth_keys
from treadle.backends.torch.adapters import adapt_lookup, adapt_products, has_updates
from treadle.backends.torch.devices import DTYPES
from treadle.backends.torch.inputs import StepInputs
from treadle.backends.torch.kernels import (
    ExpertWeights,
    Kernels,
    LinearWeights,
    NormWeights,
    Rotation,
    ScanWeights,
    load_kernels,
    plain,
)
from treadle.backends.torch.kernels.matrices import Matrix, upload
from treadle.backends.torch.memory import TorchStorage
from treadle.backends.torch.settings import TorchSettings
from treadle.graph import Rows, Trace, Value, ops
from treadle.graph.prediction import PredictingTrace
from treadle.graph.sites import find_sites
from treadle.graph.tracing import input_order

SumOverRanks = Callable[[Tensor], Tensor]  # it may reuse its argument
Call = Callable[
    ..., Tensor | tuple[Tensor, ...]
]  # of the step's inputs, and a tensor for each value
_Kernel = TypeVar("_Kernel", bound=Callable[..., Any])
_VARIANTS = 64  # that one op may be compiled in: its options, weight types, and one row or many


class TorchProgram:
    """A trace as a list of instructions."""

    def __init__(
        self,
        trace: Trace,
        storage: TorchStorage,
        settings: TorchSettings,
        progress: weights.Progress | None = None,
        all_reduce: SumOverRanks | None = None,
        lowering: "_Lowering | None" = None,
    ) -> None:
        """A prediction layer's program gets the `lowering` of its model, to share its weights."""
        lowering = lowering or _Lowering(trace, storage, settings, progress, all_reduce)
        instructions = list(lowering.instructions(trace))
        self.predictor: TorchProgram | None = None
        if isinstance(trace, PredictingTrace):
            self.predictor = TorchProgram(trace.predictor, storage, settings, lowering=lowering)
        self._outputs = trace.outputs
        last_use = {
            v: i for i, each in enumerate(instructions) for v in (*each.inputs, *each.outputs)
        }
        spent = defaultdict(list)
        for value in last_use.keys() - trace.outputs.values():
            spent[last_use[value]].append(value)
        self._instructions = [(*each, spent[i]) for i, each in enumerate(instructions)]

    def __len__(self) -> int:
        return len(self._instructions)

    def __call__(self, step: StepInputs) -> dict[str, Tensor]:
        """Runs a step, and gives its outputs in float32."""
        values: dict[Value, Tensor] = {}
        self.advance(step, values, slice(None))
        return {name: values[value].float() for name, value in self._outputs.items()}

    def fill_caches(self, step: StepInputs) -> None:
        """Runs a step as far as its last op on every token, for a step that wants no outputs."""
        rows = [outputs[0].rows for _, _, outputs, _ in self._instructions]
        self.advance(step, {}, slice(rows.index(Rows.LOGITS)))

    def advance(self, step: StepInputs, values: dict[Value, Tensor], part: slice) -> None:
        """Runs some of the instructions. A value is freed as soon as nothing more will read it."""
        for call, inputs, outputs, spent in self._instructions[part]:
            results = call(step, *[values[value] for value in inputs])
            if isinstance(results, Tensor):
                values[outputs[0]] = results
            else:
                values.update(zip(outputs, results, strict=True))
            for value in spent:
                del values[value]


class _CompiledKernels:
    """A set of kernels, with what `torch.compile` makes of the plain ones in place of some.

    Level 1 compiles the ops between products; 2 the products too; 3 also tunes them.
    """

    def __init__(self, kernels: Kernels, level: int) -> None:
        config = torch._dynamo.config
        config.recompile_limit = max(config.recompile_limit, _VARIANTS)
        mode = "max-autotune-no-cudagraphs" if level == 3 else None  # the graphs are our own

        def compiled(function: _Kernel) -> _Kernel:
            return cast(_Kernel, torch.compile(function, dynamic=True, mode=mode))

        self.normalize, self.add_norm = compiled(plain.normalize), compiled(plain.add_norm)
        self.activate, self.route = compiled(plain.activate), compiled(plain.route)
        self.angles, self.rotate = compiled(plain.angles), compiled(plain.rotate)
        self.linear = compiled(plain.linear) if level > 1 else kernels.linear
        self.head_linear = compiled(plain.head_linear) if level > 1 else kernels.head_linear
        self.embed, self.arithmetic = kernels.embed, kernels.arithmetic
        self.append, self.attend = kernels.append, kernels.attend
        self.attend_whole, self.mixture = kernels.attend_whole, kernels.mixture
        self.convolve, self.delta_rule = kernels.convolve, kernels.delta_rule
        self.scan = kernels.scan


class _Uploader:
    """Brings a trace's weights to the device, each once, and gives the file's pages back."""

    def __init__(
        self,
        trace: Trace,
        device: torch.device,
        dtype: torch.dtype,
        progress: weights.Progress | None,
    ) -> None:
        self._device, self._dtype, self._progress = device, dtype, progress
        self._matrices: dict[tuple[weights.Tensor, ...], Matrix] = {}
        self._done, self._total = 0, sum(matrix.nbytes for matrix in set(trace.matrices()))

    def matrix(self, tensors: Iterable[weights.Tensor]) -> Matrix:
        """One matrix with the rows of all of these."""
        parts = tuple(tensors)
        if parts not in self._matrices:
            self._matrices[parts] = upload(parts, self._device, self._dtype)
            for part in parts:
                part.release()
            self._done = min(self._done + sum(part.nbytes for part in parts), self._total)
            if self._progress:
                self._progress("load", self._done, self._total)
        return self._matrices[parts]

    def projection(self, parts: Sequence[ops.Projection]) -> LinearWeights:
        matrix = self.matrix(part.matrix for part in parts)
        if not any(part.bias for part in parts):
            return LinearWeights(matrix)
        biases = [p.bias.floats() if p.bias else np.zeros(p.matrix.shape[0]) for p in parts]
        return LinearWeights(matrix, self.array(np.concatenate(biases)))

    def experts(self, op: ops.Mixture) -> ExpertWeights:
        gates, ups, downs = zip(*(each.projections for each in op.experts), strict=True)
        gate = self.projection(gates) if gates[0] else None
        up, down = self.projection(ups), self.projection(downs)
        orders = None
        if any(each.up.input_order is not None for each in op.experts):
            orders = self.array([input_order(each.up) for each in op.experts], np.int64)
        return ExpertWeights(gate, up, down, len(op.experts), op.activation, orders)

    def norm(self, norm: ops.Normalization) -> NormWeights:
        bias = self.floats(norm.bias) if norm.bias else None
        return NormWeights(self.floats(norm.weight), norm.eps, bias, norm.centered)

    def floats(self, tensor: weights.Tensor) -> Tensor:
        return torch.from_numpy(tensor.floats()).to(self._device)

    def array(self, values: ArrayLike, dtype: DTypeLike = np.float32) -> Tensor:
        return torch.from_numpy(np.array(values, dtype)).to(self._device)


class _Instruction(NamedTuple):
    call: Call
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]


class _Lowering:
    """Makes a trace's instructions. Some do two or three of its ops in one kernel."""

    def __init__(
        self,
        trace: Trace,
        storage: TorchStorage,
        settings: TorchSettings,
        progress: weights.Progress | None,
        all_reduce: SumOverRanks | None,
    ) -> None:
        self._all_reduce, self._model_dtype = all_reduce, DTYPES[settings.dtype]
        self._weights = _Uploader(trace, torch.device(settings.device), self._model_dtype, progress)
        self._kv_types = settings.kv_types
        self._kernels = load_kernels(settings.kernels)
        if settings.compile_level:
            self._kernels = _CompiledKernels(self._kernels, settings.compile_level)
        self._kv = dict(
            zip(trace.caches, zip(storage.kv, storage.groups, strict=True), strict=True)
        )
        self._states = dict(zip(trace.states, storage.states, strict=True))

    def instructions(self, trace: Trace) -> Iterator[_Instruction]:
        """Those of the trace that it was made for, or of that one's prediction layer."""
        self._trace, self._smoothing = trace, smooth_keys(trace, self._kv_types)
        self._sites = find_sites(trace)
        self._makers = {value: op for op in trace.ops for value in op.outputs}
        self._readers = defaultdict[Value, list[ops.Op]](list)
        for op in trace.ops:
            for value in op.inputs:
                self._readers[value].append(op)
        all_ops = trace.ops
        absorbed: set[ops.Op] = {each for op in all_ops for each in self._rotations(op)}
        for op, after in itertools.zip_longest(all_ops, all_ops[1:]):
            if op in absorbed or (isinstance(op, ops.Input) and not op.name):
                continue
            if isinstance(op, ops.Linear):
                yield from self._linear(op)
            elif isinstance(op, ops.Attention) and op.causal:
                yield self._attention(op)
            elif isinstance(after, ops.Norm) and _is_norm_of_sum(op, after):
                absorbed.add(after)
                yield self._add_norm(op, after)
            else:
                yield _Instruction(self._call(op), op.inputs, op.outputs)

    def _call(self, op: ops.Op) -> Call:
        k, w = self._kernels, self._weights
        match op:
            case ops.Input(name=str(name)):
                dtype = self._model_dtype
                return lambda f: f.named[name].to(dtype)
            case ops.Embed():
                return self._embed(op)
            case ops.Angles(rope=rope):
                frequencies = w.array(rope.frequencies())
                axes = w.array(rope.axes or [0] * (rope.dims // 2), np.int32)
                return lambda f: k.angles(f.positions, frequencies, axes, rope.magnitude)
            case ops.PositionScale(beta=beta, period=period):
                dtype = self._model_dtype
                return lambda f: (
                    1 + beta * (f.positions[0, :, None] // period).float().log1p()
                ).to(dtype)
            case ops.Norm():
                norm = w.norm(op.norm)
                return lambda f, x: k.normalize(x, norm)
            case ops.HeadLinear():
                heads = w.matrix(op.heads)
                return lambda f, x: k.head_linear(x, heads)
            case ops.Activate(function=function):
                return lambda f, x, factor=None: k.activate(x, function, factor)
            case ops.Arithmetic():
                return self._arithmetic(op)
            case ops.Columns():
                return self._columns(op)
            case ops.Select(outputs=(Value(width=width),)):
                return lambda f, x: (
                    x.reshape(-1, width) if f.logit_rows is None else x[f.logit_rows]
                )
            case ops.Rotate(head_dim=size, interleaved=interleaved):
                return lambda f, x, angles: k.rotate(x, Rotation(angles, interleaved), size)
            case ops.Attention():
                return self._whole_attention(op)
            case ops.Route(routing=routing):
                bias, scales = (w.floats(each) if each else None for each in (op.bias, op.scales))
                return lambda f, x: k.route(x, routing, bias, scales, op.epsilon)
            case ops.Mixture():
                experts = w.experts(op)
                return lambda f, x, routes: k.mixture(x, routes, experts, f.layouts[0])
            case ops.Convolve():
                taps, states = w.floats(op.weight), self._states[op]
                bias = w.floats(op.bias) if op.bias else None
                return lambda f, x: k.convolve(x, taps, states, f.layouts[0], bias, op.silu)
            case ops.Scan():
                vectors = w.floats(op.decay_rate), w.floats(op.step_bias), w.floats(op.skip)
                scan, states = ScanWeights(op.heads, *vectors, op.step_limits), self._states[op]
                return lambda f, xbc, steps: k.scan(xbc, steps, scan, states, f.layouts[0])
            case ops.DeltaRule():
                rule = op.heads, w.floats(op.decay_rate), w.floats(op.decay_bias)
                states = self._states[op]
                return lambda f, qkv, a, b: k.delta_rule(qkv, a, b, *rule, states, f.layouts[0])
            case ops.AllReduce() if all_reduce := self._all_reduce:
                return lambda f, x: all_reduce(x.contiguous())
        raise NotImplementedError(f"the torch back end has no {type(op).__name__} op")

    def _embed(self, op: ops.Embed) -> Call:
        k, table = self._kernels, self._weights.matrix([op.table])
        if op.by_position:
            return lambda f: k.embed(table, f.positions[0])
        site = self._sites[op.table, True]

        def embed(f: StepInputs) -> Tensor:
            tokens = f.tokens
            if op.supplied_as is not None and f.embeddings:
                tokens = tokens.clone()
                for rows, _ in f.embeddings:
                    tokens[rows] = op.supplied_as
            x = k.embed(table, tokens)
            adapt_lookup(f.adapters, site, tokens, x)
            for rows, values in f.embeddings if op.suppliable else ():
                x[rows] = values
            return x

        return embed

    def _arithmetic(self, op: ops.Arithmetic) -> Call:
        if op.is_residual_sum:
            return lambda f, x, y: x + y
        k, operator = self._kernels, op.operator
        if op.constant is None:
            return lambda f, x, y: k.arithmetic(x, operator, y, torch.result_type(x, y))
        constant = self._weights.floats(op.constant)
        if op.reflected:
            return lambda f, x: k.arithmetic(constant, operator, x, x.dtype)
        return lambda f, x: k.arithmetic(x, operator, constant, x.dtype)

    def _add_norm(self, add: ops.Op, after: ops.Norm) -> _Instruction:
        k, norm = self._kernels, self._weights.norm(after.norm)
        outputs = add.outputs + after.outputs
        return _Instruction(lambda f, x, y: k.add_norm(x, y, norm), add.inputs, outputs)

    def _linear(self, op: ops.Linear) -> Iterator[_Instruction]:
        """Neighbours of one type become one matrix, and their results are views of one product."""
        if op.gate:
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
    ) -> _Instruction:
        k, w = self._kernels, self._weights
        joined, up = w.projection(projections), w.projection([gated]) if gated else None
        norm, gate = w.norm(op.norm) if op.norm else None, op.gate or "silu"
        dtype, widths = self._dtype(outputs[0]), [value.width for value in outputs]
        sites = [self._sites[each.matrix, False] for each in (*projections, gated) if each]

        def adapted(f: StepInputs, x: Tensor, plus: Tensor | None) -> Tensor:
            """The same in several kernels, as adapters act between them."""
            x = x if norm is None else k.normalize(x, norm)
            y = k.linear(x, joined, dtype=dtype)
            parts = (y, k.linear(x, up, dtype=dtype)) if up else y.split_with_sizes(widths, 1)
            adapt_products(f.adapters, zip(sites, parts, strict=True), x, outputs[0].rows)
            y = k.activate(y, gate, parts[1]) if up else y
            return y if plus is None else y.add_(plus)

        def product(
            f: StepInputs, x: Tensor, plus: Tensor | None = None
        ) -> Tensor | tuple[Tensor, ...]:
            if f.adapters and has_updates(f.adapters, sites):
                y = adapted(f, x, plus)
            else:
                y = k.linear(x, joined, norm=norm, up=up, gate=gate, residual=plus, dtype=dtype)
            return y.split_with_sizes(widths, 1) if len(widths) > 1 else y

        return _Instruction(product, op.inputs, outputs)

    def _dtype(self, value: Value) -> torch.dtype | None:
        """The type of a product's result, or None for the model's own."""
        return torch.float32 if self._is_precise(value) else None

    def _is_precise(self, value: Value) -> bool:
        """Whether it is an output or a router's logits, or only scaled or capped on the way."""
        readers = self._readers[value]
        if any(isinstance(op, ops.Route) for op in readers):
            return True
        return (bool(readers) or value.rows is Rows.LOGITS) and all(
            isinstance(op, ops.Arithmetic | ops.Activate) and self._is_precise(op.outputs[0])
            for op in readers
        )

    def _columns(self, op: ops.Columns) -> Call:
        if len(op.runs) == 1:
            [(which, first, count)] = op.runs
            return lambda f, *inputs: inputs[which][:, first : first + count]
        starts = [0, *itertools.accumulate(value.width for value in op.inputs)]
        runs = [starts[which] + first + np.arange(count) for which, first, count in op.runs]
        order = self._weights.array(np.concatenate(runs), np.int64)
        return lambda f, *x: (torch.cat(x, 1) if len(x) > 1 else x[0]).index_select(1, order)

    def _rotations(self, op: ops.Op) -> tuple[ops.Rotate, ...]:
        """The rotations of an attention's queries and keys, if it can do them as it stores."""
        if not (isinstance(op, ops.Attention) and op.causal and op.stores):
            return ()
        query, key = (self._makers[value] for value in op.inputs[:2])
        if not (isinstance(query, ops.Rotate) and isinstance(key, ops.Rotate)):
            return ()
        kinds = {(each.inputs[1], each.interleaved, each.head_dim) for each in (query, key)}
        is_alike = len(kinds) == 1 and key.head_dim == op.cache.head_dim
        outputs = self._trace.outputs.values()
        is_private = all(self._readers[v] == [op] and v not in outputs for v in op.inputs[:2])
        return (query, key) if is_alike and is_private else ()

    def _attention(self, op: ops.Attention) -> _Instruction:
        k, (cache, group) = self._kernels, self._kv[op.cache]
        slopes = self._weights.array(op.alibi.slopes) if op.alibi else None
        sinks = self._weights.floats(op.sinks) if op.sinks else None
        offset, scales = self._smoothed(op)
        inputs, has_values, interleaved = op.inputs, len(op.inputs) == 3, None
        if rotations := self._rotations(op):
            query, key = rotations
            inputs = query.inputs[0], key.inputs[0], *inputs[2:], query.inputs[1]
            interleaved = query.interleaved

        def attend(f: StepInputs, query: Tensor) -> Tensor:
            if scales:
                query = (query / scales[0]).to(query.dtype)
            return k.attend(query, cache, f.layouts[group], op, slopes, sinks)

        def store_and_attend(f: StepInputs, query: Tensor, key: Tensor, *rest: Tensor) -> Tensor:
            rotation = None if interleaved is None else Rotation(rest[-1], interleaved)
            if scales:  # a pair's features share a scale, so it may come before they turn
                query, key = (query / scales[0]).to(query.dtype), key * scales[1]
            value, layout = rest[0] if has_values else None, f.layouts[group]
            query = k.append(query, key, value, cache, layout, rotation, offset)
            return k.attend(query, cache, layout, op, slopes, sinks)

        return _Instruction(store_and_attend if op.stores else attend, inputs, op.outputs)

    def _whole_attention(self, op: ops.Attention) -> Call:
        """Attention that is not causal, over each sequence by itself."""
        k, bias = self._kernels, self._weights.floats(op.bias) if op.bias else None

        def attend(f: StepInputs, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            spans = f.layouts[0].spans
            if spans and spans[0].rows == len(query):
                return k.attend_whole(query, key, value, op, bias)
            result = query.new_zeros(query.shape)
            for span in spans:
                own = slice(span.first_row, span.first_row + span.rows)
                result[own] = k.attend_whole(query[own], key[own], value[own], op, bias)
            return result

        return attend

    def _smoothed(self, op: ops.Attention) -> tuple[Tensor | None, tuple[Tensor, Tensor] | None]:
        """The offset of keys that are already scaled, and the scales of queries and of keys."""
        if op.cache not in self._smoothing:
            return None, None
        (offset, scale), array = self._smoothing[op.cache], self._weights.array
        if scale is None:
            return array(offset), None
        group = op.inputs[0].width // len(scale)
        shared = scale.reshape(op.cache.kv_heads, -1).repeat(group, 0).ravel()
        return array(offset * scale), (array(shared), array(scale))


def _is_norm_of_sum(op: ops.Op, after: ops.Norm) -> bool:
    is_whole_row = after.norm.weight.shape[0] == after.inputs[0].width
    is_sum = isinstance(op, ops.Arithmetic) and op.is_residual_sum
    return is_sum and after.inputs == op.outputs and is_whole_row
