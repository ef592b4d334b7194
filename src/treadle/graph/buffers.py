"""Lets values share memory, so that a deep model needs no more of it than a shallow one."""

from collections import defaultdict

from treadle.graph.ops import Trace, Value


def assign_buffers(trace: Trace) -> dict[Value, Value]:
    """Maps each value to the first value that used its buffer. No op writes where it reads."""
    last_use = {value: op for op in trace.ops for value in (*op.inputs, *op.outputs)}
    owners: dict[Value, Value] = {}
    free: defaultdict[int, list[Value]] = defaultdict(list)  # by width
    for op in trace.ops:
        for value in op.outputs:
            owners[value] = free[value.width].pop() if free[value.width] else value
        for value in dict.fromkeys((*op.inputs, *op.outputs)):
            if last_use[value] is op:
                free[value.width].append(owners[value])
    return owners
