"""Coarse ops over packed activations. Only the row counts change from one step to the next."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Literal, NamedTuple

from treadle.config import DeltaHeads, Rope, Routing
from treadle.errors import ModelError
from treadle.weights import Tensor

ActivationName = Literal["silu", "gelu", "gelu_tanh", "relu", "sigmoid"]


class Rows(Enum):
    TOKENS = auto()  # every token (or image patch) of the step, one sequence after another
    LOGITS = auto()  # the rows whose results someone wants


@dataclass(frozen=True, eq=False)
class Value:
    """A symbolic float32 array, [rows, width]."""

    rows: Rows
    width: int
    record: Callable[["Op"], None] = field(repr=False)

    def __add__(self, other: "Value") -> "Value":
        if other.width != self.width:
            raise ModelError(f"cannot add values of widths {self.width} and {other.width}")
        total = Value(self.rows, self.width, self.record)
        self.record(Add((self, other), (total,)))
        return total


@dataclass(frozen=True)
class Projection:
    """A matrix of [outputs, inputs], and a bias for each output."""

    matrix: Tensor
    bias: Tensor | None = None


@dataclass(frozen=True)
class Normalization:
    """An RMS norm or, if centred, a layer norm, of each run of features as long as `weight`."""

    weight: Tensor
    eps: float
    bias: Tensor | None = None
    centered: bool = False


class Expert(NamedTuple):
    """down(silu(gate(x)) * up(x))"""

    gate: Tensor
    up: Tensor
    down: Tensor


@dataclass(frozen=True)
class Alibi:
    """Adds slope * key position * factor to the scores. All but the factor are rounded to BF16."""

    slopes: tuple[float, ...]  # one for each query head
    factor: float = 1.0


@dataclass(frozen=True, eq=False)
class Op:
    """One step of a trace. It reads its inputs, and makes its outputs."""

    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]

    def matrices(self) -> Iterator[Tensor]:
        return iter(())


class Input(Op):
    """Rows that the caller provides."""


@dataclass(frozen=True, eq=False)
class Embed(Op):
    """The table's row for each token, unless that row is supplied; or for each position."""

    table: Tensor
    by_position: bool = False

    def matrices(self) -> Iterator[Tensor]:
        yield self.table


@dataclass(frozen=True, eq=False)
class Norm(Op):
    """The input, normalised."""

    norm: Normalization


@dataclass(frozen=True, eq=False)
class Linear(Op):
    """Products of the first input, one output for each. A second input is added to the output."""

    projections: tuple[Projection, ...]  # their types may differ
    norm: Normalization | None = None  # applied to the input first
    gated: bool = False  # two projections give one output, silu(first) * second

    def matrices(self) -> Iterator[Tensor]:
        return (projection.matrix for projection in self.projections)


@dataclass(frozen=True, eq=False)
class HeadLinear(Op):
    """Each head of the input times a matrix of its own."""

    heads: tuple[Tensor, ...]

    def matrices(self) -> Iterator[Tensor]:
        return iter(self.heads)


@dataclass(frozen=True, eq=False)
class Activate(Op):
    """function(first input), times the second if there is one."""

    function: ActivationName


class Add(Op):
    """The sum of two inputs."""


@dataclass(frozen=True, eq=False)
class Columns(Op):
    """Runs of the inputs' columns, side by side."""

    runs: tuple[tuple[int, int, int], ...]  # which input, its first column, and how many


class AllReduce(Op):
    """The sum of a value over all the ranks. Nothing else reads the input, which may be reused."""


class Select(Op):
    """The logit rows of a value. A wider output takes the rows that follow each of them too."""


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
    """Attention of (query, key, value) over a paged cache that is this op's own.

    Without a third input, a value is the first `value_dim` features of its key, and is not stored.
    """

    kv_heads: int
    head_dim: int
    value_dim: int
    scale: float
    window: int | None = None
    alibi: Alibi | None = None
    causal: bool = True  # if not, a sequence must come whole, in one step


@dataclass(frozen=True, eq=False)
class Route(Op):
    """From a router's logits, the chosen experts' numbers and then their weights."""

    routing: Routing
    bias: Tensor | None  # added to the scores to choose, but not to weigh


@dataclass(frozen=True, eq=False)
class Mixture(Op):
    """The weighted sum of the experts that the second input routes each row of the first to."""

    experts: tuple[Expert, ...]

    def matrices(self) -> Iterator[Tensor]:
        return (matrix for expert in self.experts for matrix in expert)


@dataclass(frozen=True, eq=False)
class Convolve(Op):
    """SiLU of a causal depthwise convolution. Each sequence's state is its last inputs."""

    weight: Tensor  # [channels, taps], the newest tap last


@dataclass(frozen=True, eq=False)
class DeltaRule(Op):
    """The gated delta rule of (queries, keys and values side by side; a; b), with a state."""

    heads: DeltaHeads
    decay_rate: Tensor  # -exp(A_log), for each value head
    decay_bias: Tensor  # dt_bias


@dataclass(frozen=True)
class Trace:
    """A model: its ops in order. The last one's output is the result."""

    ops: tuple[Op, ...]

    @property
    def result(self) -> Value:
        return self.ops[-1].outputs[0]

    def matrices(self) -> Iterator[Tensor]:
        """Every matrix, as often as it is used."""
        return (matrix for op in self.ops for matrix in op.matrices())
