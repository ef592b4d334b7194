"""The recorder that an architecture runs on, once, with symbolic values."""

from treadle.config import Rope
from treadle.graph import ops
from treadle.graph.ops import Op, Projection, Rows, Trace, Value
from treadle.weights import Tensor


class Graph:
    def __init__(self) -> None:
        self._ops: list[Op] = []
        self._angles: dict[Rope, Value] = {}

    def embed(self, table: Tensor) -> Value:
        return self._record(ops.Embed((), self._output(table.shape[1]), table))

    def rms_norm(self, x: Value, weight: Tensor, eps: float) -> Value:
        return self._record(ops.Norm((x,), self._output(x.width), ops.RmsNorm(weight, eps)))

    def linear(self, x: Value, projection: Projection) -> Value:
        output = self._output(projection.matrix.shape[0])
        return self._record(ops.Linear((x,), output, (projection,)))

    def swiglu(self, gate: Value, x: Value) -> Value:
        return self._record(ops.Gate((gate, x), self._output(x.width)))

    def rope(self, x: Value, rope: Rope, head_dim: int) -> Value:
        if rope not in self._angles:  # computed once a step, for all the layers
            self._angles[rope] = self._record(ops.Angles((), self._output(rope.dims), rope))
        inputs = (x, self._angles[rope])
        return self._record(ops.Rotate(inputs, self._output(x.width), head_dim, rope.interleaved))

    def attention(self, query: Value, key: Value, value: Value, head_dim: int) -> Value:
        inputs, output = (query, key, value), self._output(query.width)
        kv_heads = key.width // head_dim
        return self._record(ops.Attention(inputs, output, kv_heads, head_dim, head_dim**-0.5))

    def finish(self, logits: Value) -> Trace:
        """The ops up to the one that gives `logits`."""
        last = next(i for i, op in enumerate(self._ops) if logits in op.outputs)
        return Trace(tuple(self._ops[: last + 1]))

    def _output(self, width: int) -> tuple[Value]:
        return (Value(Rows.TOKENS, width, self._ops.append),)

    def _record(self, op: Op) -> Value:
        self._ops.append(op)
        return op.outputs[0]
