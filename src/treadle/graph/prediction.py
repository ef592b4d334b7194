"""A trace with a prediction layer, which is a second program on the same weights and pages."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from treadle.graph.ops import Attention, KvCache, Linear, Op, Trace
from treadle.weights import Tensor

# The model's output, with a row for every token, and the prediction layer's input.
HIDDEN_STATES = "hidden states"
# The layer's output, for logit rows: its input for the token after.
NEXT_STATES = "next hidden states"


@dataclass(frozen=True, eq=False)
class PredictingTrace(Trace):
    """Its `caches` and `matrices` include the layer's, so memory is planned for both at once."""

    predictor: Trace

    @property
    def caches(self) -> list[KvCache]:
        return [*super().caches, *self.predictor.caches]

    def matrices(self) -> Iterator[Tensor]:
        yield from super().matrices()
        yield from self.predictor.matrices()


def programs(trace: Trace) -> list[Trace]:
    """The trace, and any prediction layer's. Each has buffers of its own."""
    return [trace, trace.predictor] if isinstance(trace, PredictingTrace) else [trace]


def predictor_caches(trace: Trace) -> list[KvCache]:
    """Those of a trace's caches that are a prediction layer's. They are its last."""
    return trace.predictor.caches if isinstance(trace, PredictingTrace) else []


def store_first(predictor: Trace, unread: KvCache) -> Trace:
    """Moves all that keys and values do not need behind their storing, so that it can be narrowed.

    An op that stores must also attend. It does so over `unread`, which stands for the same cache
    with a window of one token, and with the keys for queries.
    """
    [attention] = (op for op in predictor.ops if isinstance(op, Attention))
    query, *stored = attention.inputs
    at, needed = predictor.ops.index(attention), set(stored)
    early: list[Op] = []
    late: list[Op] = []
    for op in reversed([part for fused in predictor.ops[:at] for part in _apart(fused)]):
        if needed.isdisjoint(op.outputs):
            late.insert(0, op)
        else:
            early.insert(0, op)
            needed.update(op.inputs)
    unused = replace(attention.outputs[0], width=unread.kv_heads * unread.value_dim)
    store = Attention((stored[0], *stored), (unused,), unread, attention.scale)
    attend = replace(attention, inputs=(query,))
    return replace(predictor, ops=(*early, store, *late, attend, *predictor.ops[at + 1 :]))


def _apart(op: Op) -> list[Op]:
    """Undoes the fusion of products that share an input."""
    if not isinstance(op, Linear) or len(op.outputs) == 1:
        return [op]
    pairs = zip(op.outputs, op.projections, strict=True)
    return [replace(op, outputs=(value,), projections=(each,)) for value, each in pairs]
