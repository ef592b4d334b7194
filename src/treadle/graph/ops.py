"""Coarse ops over packed activations. Only the row counts change from one step to the next."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from enum import Enum, auto

from treadle.config import Rope
from treadle.weights import Tensor


class Rows(Enum):
    TOKENS = auto()  # every token of the step, one sequence after another
    LOGITS = auto()  # the tokens whose logits someone wants


@dataclass(frozen=True, eq=False)
class Value:
    """A symbolic float32 array, [rows, width]."""

    rows: Rows
    width: int
    record: Callable[["Op"], None] = field(repr=False)

    def __add__(self, other: "Value") -> "Value":
        total = Value(self.rows, self.width, self.record)
        self.record(Add((self, other), (total,)))
        return total


@dataclass(frozen=True)
class Projection:
    matrix: Tensor
    bias: Tensor | None = None


@dataclass(frozen=True)
class RmsNorm:
    weight: Tensor
    eps: float


@dataclass(frozen=True, eq=False)
class Op:
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]


@dataclass(frozen=True, eq=False)
class Embed(Op):
    """The table's row for each token."""

    table: Tensor


@dataclass(frozen=True, eq=False)
class Norm(Op):
    norm: RmsNorm


@dataclass(frozen=True, eq=False)
class Linear(Op):
    """Products of the first input, one output for each. A second input is added to the output."""

    projections: tuple[Projection, ...]  # their types may differ
    norm: RmsNorm | None = None  # applied to the input first
    gated: bool = False  # two projections give one output, silu(first) * second


class Gate(Op):
    """silu(first input) * second input."""


class Add(Op):
    """The sum of two inputs."""


class Select(Op):
    """The logit rows of a value that has token rows."""


@dataclass(frozen=True, eq=False)
class Angles(Op):
    """The cosines, then the sines, of each token's rotary position."""

    rope: Rope


@dataclass(frozen=True, eq=False)
class Rotate(Op):
    """Rotates each head of the first input by the angles in the second."""

    head_dim: int
    interleaved: bool


@dataclass(frozen=True, eq=False)
class Attention(Op):
    """Causal attention of (query, key, value) over a paged cache that is this op's own."""

    kv_heads: int
    head_dim: int
    scale: float


@dataclass(frozen=True)
class Trace:
    """A model: its ops in order. The last one's output is the logits."""

    ops: tuple[Op, ...]

    @property
    def logits(self) -> Value:
        return self.ops[-1].outputs[0]

    def matrices(self) -> Iterator[Tensor]:
        """Every matrix, as often as it is used."""
        for op in self.ops:
            if isinstance(op, Embed):
                yield op.table
            elif isinstance(op, Linear):
                yield from (projection.matrix for projection in op.projections)
