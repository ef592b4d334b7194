"""What a trace is made of: values, caches, and coarse ops over packed activations.

Only the row counts change from one step to the next.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from treadle.config import DeltaHeads, Rope, Routing
from treadle.errors import ModelError
from treadle.weights import Tensor

ActivationName = Literal["silu", "gelu", "gelu_tanh", "relu", "relu2", "sigmoid", "tanh"]
Operator = Literal["add", "subtract", "multiply", "divide", "minimum", "maximum"]
Operand: TypeAlias = "Value | Tensor | float"

LOGITS = "logits"  # the output that tokens are drawn from
# Inputs that a request may supply to any model, besides those that its trace declares.
EMBEDDINGS = "embeddings"  # [hidden], in place of the token's own
POSITION_OFFSETS = "position_offsets"  # [3] integers: added to the token's index, on each axis
LOOKAHEAD = "lookahead"  # [1] integer: the later tokens that it sees, in the layers that allow it


class Rows(Enum):
    """Which rows of a step a value has."""

    TOKENS = auto()  # every token (or image patch) of the step, one sequence after another
    LOGITS = auto()  # the rows whose results someone wants


@dataclass(frozen=True, eq=False)
class Value:
    """A symbolic float32 array, [rows, width].

    `+`, `-`, `*` and `/` work element by element with a number, a weight vector or another value.
    An operand of width 1 stands for every column.
    """

    rows: Rows
    width: int
    record: Callable[["Op"], None] = field(repr=False)

    def __add__(self, other: Operand) -> "Value":
        return self.combine("add", other)

    def __sub__(self, other: Operand) -> "Value":
        return self.combine("subtract", other)

    def __mul__(self, other: Operand) -> "Value":
        return self.combine("multiply", other)

    def __truediv__(self, other: Operand) -> "Value":
        return self.combine("divide", other)

    __radd__, __rmul__ = __add__, __mul__

    def __rsub__(self, other: Tensor | float) -> "Value":
        return self.combine("subtract", other, reflected=True)

    def __rtruediv__(self, other: Tensor | float) -> "Value":
        return self.combine("divide", other, reflected=True)

    def __neg__(self) -> "Value":
        return self * -1.0

    def combine(self, operator: Operator, other: Operand, reflected: bool = False) -> "Value":
        """Applies an operator element by element. If `reflected`, a constant is on its left."""
        inputs: tuple[Value, ...]
        if isinstance(other, Value):
            inputs, constant, width = (self, other), None, other.width
        else:
            inputs, constant = (self,), _as_vector(other, operator)
            width = constant.shape[0]
        if 1 not in (width, self.width) and width != self.width:
            raise ModelError(f"cannot {operator} values of widths {self.width} and {width}")
        result = replace(self, width=max(width, self.width))
        self.record(Arithmetic(inputs, (result,), operator, constant, reflected))
        return result


def _as_vector(constant: object, operator: Operator) -> Tensor:
    if isinstance(constant, Tensor):
        if len(constant.shape) == 1:
            return constant
        raise ModelError(
            f"cannot {operator} a value and {constant.name}, whose shape is "
            f"{list(constant.shape)}: it must be a vector"
        )
    if not isinstance(constant, int | float | np.integer | np.floating):
        raise ModelError(f"cannot {operator} a value and {constant!r}, which is not a number")
    return Tensor.of(np.array([constant], np.float32))


@dataclass(frozen=True, eq=False)
class KvCache:
    """The paged keys and values of each sequence. One layer stores them, and any later may attend.

    Caches with the same window form a group, and a sequence has a block table for each group.
    """

    kv_heads: int
    head_dim: int
    window: int | None = None  # the tokens that a query sees, its own included
    latent_dim: int | None = None  # if set, a value is that many of its key's first features

    def __post_init__(self) -> None:
        if any(size is not None and size < 1 for size in vars(self).values()):
            raise ModelError(f"the sizes of a cache must be positive, unlike those of {self}")

    @property
    def value_dim(self) -> int:
        return self.latent_dim or self.head_dim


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
    """The weights of one expert: down(f(gate(x)) * up(x)) or, with no gate, down(f(up(x)))."""

    gate: Tensor | None
    up: Tensor
    down: Tensor
    gate_bias: Tensor | None = None
    up_bias: Tensor | None = None
    down_bias: Tensor | None = None

    @property
    def projections(self) -> tuple[Projection | None, Projection, Projection]:
        gate = Projection(self.gate, self.gate_bias) if self.gate else None
        return gate, Projection(self.up, self.up_bias), Projection(self.down, self.down_bias)


@dataclass(frozen=True)
class ClampedSwiglu:
    """g * sigmoid(alpha * g) * (u + 1), where the gate g is at most `limit`, and u is within it."""

    limit: float
    alpha: float


@dataclass(frozen=True, kw_only=True)
class ScanHeads:
    """The heads of a selective scan. Neighbours share the B and C of one group."""

    heads: int
    head_dim: int
    groups: int
    state_dim: int

    @property
    def width(self) -> int:
        return self.heads * self.head_dim

    @property
    def xbc_width(self) -> int:
        """x, B and C, side by side."""
        return self.width + 2 * self.groups * self.state_dim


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
        """The weight matrices that it multiplies by, or looks rows up in."""
        return iter(())


@dataclass(frozen=True, eq=False)
class Input(Op):
    """Rows that the caller provides: each request by name, or a `Function`'s caller in order."""

    name: str | None = None


@dataclass(frozen=True, eq=False)
class Embed(Op):
    """The table's row for each token, or for each position."""

    table: Tensor
    by_position: bool = False
    suppliable: bool = False  # a request may supply rows, such as an image's, in place of these
    supplied_as: int | None = None  # in a later table, the id that such tokens are looked up as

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
    gate: ActivationName | None = None  # two projections give one output, gate(first) * second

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
    """An activation function of the first input, times the second if there is one."""

    function: ActivationName


@dataclass(frozen=True, eq=False)
class Arithmetic(Op):
    """Combines two inputs, or one input and a constant, element by element."""

    operator: Operator
    constant: Tensor | None = None  # a vector: the same in every row
    reflected: bool = False  # the constant is the left operand

    @property
    def is_residual_sum(self) -> bool:
        """Whether it adds two inputs of one width, which a neighbouring kernel can do as well."""
        widths = [value.width for value in self.inputs]
        return self.operator == "add" and widths == [self.outputs[0].width] * 2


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
class PositionScale(Op):
    """1 + beta * log(1 + position // period), for each token."""

    beta: float
    period: int


@dataclass(frozen=True, eq=False)
class Rotate(Op):
    """Rotates each head of the first input by the angles in the second."""

    head_dim: int
    interleaved: bool


@dataclass(frozen=True, eq=False)
class Attention(Op):
    """Stores the step's keys and values in the cache, and attends to all that it holds.

    The inputs are (query, key, value); for a latent cache (query, latent); and only (query,) where
    an earlier op has stored into the same cache.
    """

    cache: KvCache
    scale: float
    alibi: Alibi | None = None
    causal: bool = True  # if not, a sequence must come whole, and nothing outlasts the step
    soft_cap: float | None = None  # scaled scores become cap * tanh(score / cap)
    sinks: Tensor | None = None  # for each head, one more score in the softmax, which has no value
    lookahead: bool = False  # a token also sees as many later ones as `LOOKAHEAD` says
    bias: Tensor | None = None  # [heads, distances]: see `Graph.attention`

    @property
    def stores(self) -> bool:
        return len(self.inputs) > 1


@dataclass(frozen=True, eq=False)
class Route(Op):
    """From a router's logits, the chosen experts' numbers and then their weights."""

    routing: Routing
    bias: Tensor | None  # added to the scores to choose, but not to weigh
    scales: Tensor | None = None  # for each expert: multiplies its final weight
    epsilon: float = 1e-20  # added to the sum that normalises the weights


@dataclass(frozen=True, eq=False)
class Mixture(Op):
    """The weighted sum of the experts that the second input routes each row of the first to."""

    experts: tuple[Expert, ...]
    activation: ActivationName | ClampedSwiglu = "silu"

    @property
    def hidden_width(self) -> int:
        return self.experts[0].up.shape[0]

    def matrices(self) -> Iterator[Tensor]:
        return (matrix for expert in self.experts for matrix in expert[:3] if matrix)


@dataclass(frozen=True, eq=False)
class Convolve(Op):
    """A causal depthwise convolution. Each sequence's state is its last inputs."""

    weight: Tensor  # [channels, taps], the newest tap last
    bias: Tensor | None = None
    silu: bool = True  # of the result

    @property
    def state_shape(self) -> tuple[int, ...]:
        channels, taps = self.weight.shape
        return taps - 1, channels


@dataclass(frozen=True, eq=False)
class DeltaRule(Op):
    """The gated delta rule of (queries, keys and values side by side; a; b), with a state."""

    heads: DeltaHeads
    decay_rate: Tensor  # -exp(A_log), for each value head
    decay_bias: Tensor  # dt_bias

    @property
    def state_shape(self) -> tuple[int, ...]:
        return self.heads.value_heads, self.heads.key_dim, self.heads.value_dim


@dataclass(frozen=True, eq=False)
class Scan(Op):
    """Mamba-2's selective scan of (x, B and C side by side; time steps), with a state."""

    heads: ScanHeads
    decay_rate: Tensor  # -exp(A_log), for each head
    step_bias: Tensor  # dt_bias
    skip: Tensor  # D
    step_limits: tuple[float, float] = (0.0, np.inf)

    @property
    def state_shape(self) -> tuple[int, ...]:
        return self.heads.heads, self.heads.state_dim, self.heads.head_dim


Recurrent = Convolve | DeltaRule | Scan  # ops that keep a float32 state for each sequence


@dataclass(frozen=True)
class Trace:
    """A model: its ops in order, and the values that it gives, by name."""

    ops: tuple[Op, ...]
    outputs: Mapping[str, Value]

    @property
    def result(self) -> Value:
        """The logits or, if it has none, the first output."""
        return self.outputs.get(LOGITS) or next(iter(self.outputs.values()))

    @property
    def inputs(self) -> dict[str, Value]:
        """What requests may supply for their rows, by name."""
        return {op.name: op.outputs[0] for op in self.ops if isinstance(op, Input) and op.name}

    @property
    def caches(self) -> list[KvCache]:
        """The caches that last from step to step, each once, in the order of their first use."""
        return [
            op.cache for op in self.ops if isinstance(op, Attention) and op.causal and op.stores
        ]

    @property
    def states(self) -> list[Recurrent]:
        """The ops that keep a state for each sequence."""
        return [op for op in self.ops if isinstance(op, Recurrent)]

    @property
    def is_causal(self) -> bool:
        """Whether a sequence may come in chunks: only `LOOKAHEAD` lets a row see a later one."""
        return all(op.causal for op in self.ops if isinstance(op, Attention))

    @property
    def looks_ahead(self) -> bool:
        """Whether any layer reads `LOOKAHEAD`."""
        return any(op.lookahead for op in self.ops if isinstance(op, Attention))

    def matrices(self) -> Iterator[Tensor]:
        """Every matrix, as often as it is used."""
        return (matrix for op in self.ops for matrix in op.matrices())
