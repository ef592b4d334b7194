"""Rewrites a trace into fewer, larger ops. No rewrite changes a bit of the logits."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace

from treadle.graph.ops import (
    Activate,
    Add,
    Columns,
    HeadLinear,
    Linear,
    Mixture,
    Norm,
    Op,
    Route,
    Rows,
    Select,
    Trace,
    Value,
)

# Gives one op that does the work of two neighbours, or None. It is told how often a value is read.
Rule = Callable[[Op, Op, Mapping[Value, int]], Op | None]
_ROW_BY_ROW = (Norm, Linear, HeadLinear, Activate, Add, Columns, Route, Mixture)


def fuse(trace: Trace) -> Trace:
    ops = list(narrow_to_logit_rows(trace).ops)
    for rule in (_share_input, _fold_gate, _fold_residual, _fold_norm):
        ops = _apply(rule, ops)
    return Trace(tuple(ops))


def narrow_to_logit_rows(trace: Trace) -> Trace:
    """After the last op that mixes rows, computes only the rows whose logits are wanted."""
    if trace.result.rows is Rows.LOGITS:
        return trace
    split = len(trace.ops)
    while isinstance(trace.ops[split - 1], _ROW_BY_ROW):
        split -= 1
    ops = list(trace.ops[:split])
    narrowed: dict[Value, Value] = {}
    for op in trace.ops[split:]:
        for value in (*op.inputs, *op.outputs):
            if value not in narrowed:
                narrowed[value] = replace(value, rows=Rows.LOGITS)
                if value in op.inputs:
                    ops.insert(split, Select((value,), (narrowed[value],)))
        inputs, outputs = (tuple(narrowed[v] for v in side) for side in (op.inputs, op.outputs))
        ops.append(replace(op, inputs=inputs, outputs=outputs))
    if not narrowed:
        ops.append(Select((trace.result,), (replace(trace.result, rows=Rows.LOGITS),)))
    return Trace(tuple(ops))


def _apply(rule: Rule, ops: list[Op]) -> list[Op]:
    reads = Counter(value for op in ops for value in op.inputs)
    result = ops[:1]
    for op in ops[1:]:
        fused = rule(result[-1], op, reads)
        if fused is None:
            result.append(op)
        else:
            result[-1] = fused
    return result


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
    is_swiglu = (
        second.function == "silu"
        and [v.width for v in second.inputs] == [second.outputs[0].width] * 2
    )
    if is_swiglu and first.outputs == second.inputs and _feeds_only(first, second, reads):
        return replace(first, outputs=second.outputs, gated=True)
    return None


def _fold_residual(first: Op, second: Op, reads: Mapping[Value, int]) -> Op | None:
    if not (isinstance(first, Linear) and isinstance(second, Add)):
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
