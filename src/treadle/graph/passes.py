"""Prepares a trace for a back end: fuses its ops, and plans its buffers. No bit changes."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from dataclasses import replace

from treadle.graph.ops import (
    LOGITS,
    Activate,
    Arithmetic,
    Attention,
    Columns,
    Embed,
    HeadLinear,
    Input,
    Linear,
    Mixture,
    Norm,
    Op,
    Rotate,
    Route,
    Rows,
    Select,
    Trace,
    Value,
)
from treadle.graph.prediction import HIDDEN_STATES, PredictingTrace

# Gives one op that does the work of two neighbours, or None. It is told how often a value is read.
Rule = Callable[[Op, Op, Mapping[Value, int]], Op | None]
_ROW_BY_ROW = (Norm, Linear, HeadLinear, Activate, Arithmetic, Columns, Route, Mixture)


def fuse(trace: Trace) -> Trace:
    """The same computation in fewer, larger ops, whose outputs have only the logit rows."""
    trace = narrow_to_logit_rows(trace)
    for rule in (_share_input, _fold_gate, _fold_residual, _fold_norm):
        trace = _apply(rule, trace)
    if isinstance(trace, PredictingTrace):
        return replace(trace, predictor=fuse(trace.predictor))
    return trace


def narrow_to_logit_rows(trace: Trace) -> Trace:
    """After the last op that mixes rows, computes only the rows whose results are wanted."""
    if all(v.rows is Rows.LOGITS for name, v in trace.outputs.items() if name != HIDDEN_STATES):
        return trace
    if isinstance(trace, PredictingTrace):  # its hidden states keep a row for every token
        hidden = trace.outputs[HIDDEN_STATES]
        narrow = _narrow(Trace(trace.ops, {LOGITS: trace.result}), lambda op: hidden in op.inputs)
        return replace(trace, ops=narrow.ops, outputs={**narrow.outputs, HIDDEN_STATES: hidden})
    return _narrow(trace, lambda op: isinstance(op, _ROW_BY_ROW))


def narrow_shared_attention(trace: Trace) -> Trace:
    """Narrows a fused trace further, through last layers that only attend to earlier caches.

    They store nothing, so a row whose result is not wanted need not pass through them at all.
    """
    selects = [op for op in trace.ops if isinstance(op, Select)]
    before = trace.ops[: trace.ops.index(selects[0])] if selects else ()
    merges = any(op.inputs[0].width != op.outputs[0].width for op in selects)
    if merges or not (before and _only_attends(before[-1])):
        return trace
    whole = {op.outputs[0]: op.inputs[0] for op in selects}
    tail = []
    for op in trace.ops[len(before) :]:
        if not isinstance(op, Select):
            whole |= {value: replace(value, rows=Rows.TOKENS) for value in op.outputs}
            inputs, outputs = (tuple(whole[v] for v in each) for each in (op.inputs, op.outputs))
            tail.append(replace(op, inputs=inputs, outputs=outputs))
    wide = Trace((*before, *tail), {name: whole[value] for name, value in trace.outputs.items()})
    return _narrow(wide, lambda op: isinstance(op, (*_ROW_BY_ROW, Rotate)) or _only_attends(op))


def _only_attends(op: Op) -> bool:
    return isinstance(op, Attention) and not op.stores


def _narrow(trace: Trace, is_by_row: Callable[[Op], bool]) -> Trace:
    split = len(trace.ops)
    while is_by_row(trace.ops[split - 1]):
        split -= 1
    selects: list[Op] = []
    narrowed: dict[Value, Value] = {}

    def select(value: Value) -> Value:
        if value.rows is Rows.TOKENS and value not in narrowed:
            narrowed[value] = replace(value, rows=Rows.LOGITS)
            selects.append(Select((value,), (narrowed[value],)))
        return narrowed.get(value, value)

    tail = []
    for op in trace.ops[split:]:
        inputs = tuple(map(select, op.inputs))
        narrowed |= {value: replace(value, rows=Rows.LOGITS) for value in op.outputs}
        tail.append(replace(op, inputs=inputs, outputs=tuple(narrowed[v] for v in op.outputs)))
    outputs = {name: select(value) for name, value in trace.outputs.items()}
    return Trace((*trace.ops[:split], *reversed(selects), *tail), outputs)


def assign_buffers(trace: Trace) -> dict[Value, Value]:
    """Lets values share memory, so that a deep model needs no more of it than a shallow one.

    Maps each value to the first value that used its buffer. No op writes where it reads.
    """
    last_use = {value: op for op in trace.ops for value in (*op.inputs, *op.outputs)}
    owners: dict[Value, Value] = {}
    free: defaultdict[int, list[Value]] = defaultdict(list)  # by width
    for op in trace.ops:
        is_filled_early = isinstance(op, Input | Embed)  # by the caller, before any op runs
        for value in op.outputs:
            spare = free[value.width]
            owners[value] = spare.pop() if spare and not is_filled_early else value
        for value in dict.fromkeys((*op.inputs, *op.outputs)):
            if last_use[value] is op and value not in trace.outputs.values():
                free[value.width].append(owners[value])
    return owners


def _apply(rule: Rule, trace: Trace) -> Trace:
    reads = Counter(value for op in trace.ops for value in op.inputs)
    reads.update(trace.outputs.values())
    ops = list(trace.ops[:1])
    for op in trace.ops[1:]:
        fused = rule(ops[-1], op, reads)
        if fused is None:
            ops.append(op)
        else:
            ops[-1] = fused
    return replace(trace, ops=tuple(ops))


def _feeds_only(first: Op, second: Op, reads: Mapping[Value, int]) -> bool:
    return all(value in second.inputs and reads[value] == 1 for value in first.outputs)


def _share_input(first: Op, second: Op, reads: Mapping[Value, int]) -> Op | None:
    if isinstance(first, Linear) and isinstance(second, Linear) and first.inputs == second.inputs:
        projections = first.projections + second.projections
        return Linear(first.inputs, first.outputs + second.outputs, projections)
    return None


def _fold_gate(first: Op, second: Op, reads: Mapping[Value, int]) -> Op | None:
    if not (isinstance(first, Linear) and isinstance(second, Activate)):
        return None
    is_gate = [v.width for v in second.inputs] == [second.outputs[0].width] * 2
    if is_gate and first.outputs == second.inputs and _feeds_only(first, second, reads):
        return replace(first, outputs=second.outputs, gate=second.function)
    return None


def _fold_residual(first: Op, second: Op, reads: Mapping[Value, int]) -> Op | None:
    if not (
        isinstance(first, Linear) and isinstance(second, Arithmetic) and second.is_residual_sum
    ):
        return None
    if len(first.inputs) == len(first.outputs) == 1 and _feeds_only(first, second, reads):
        residual = tuple(value for value in second.inputs if value not in first.outputs)
        return replace(first, inputs=first.inputs + residual, outputs=second.outputs)
    return None


def _fold_norm(first: Op, second: Op, reads: Mapping[Value, int]) -> Op | None:
    if not (isinstance(first, Norm) and isinstance(second, Linear)):
        return None
    is_whole_row = first.norm.weight.shape[0] == first.inputs[0].width
    if is_whole_row and first.outputs == second.inputs[:1] and _feeds_only(first, second, reads):
        return replace(second, inputs=first.inputs + second.inputs[1:], norm=first.norm)
    return None
