"""What the executor asks of a set of kernels."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from treadle.backends.torch.kernels.caches import KvCache
from treadle.backends.torch.kernels.matrices import Matrix
from treadle.config import DeltaHeads, Routing
from treadle.graph import ops

PADDING = -1  # the cache slot of a row that is in no sequence


class Span(NamedTuple):
    """One sequence of a step, as the host knows it."""

    first_row: int
    rows: int
    start: int
    state_slot: int = 0
    kept: int = 0


class Step(NamedTuple):
    """Where a step's rows belong. The tensors are int32, on the device, with a last stride of 1.

    Both rows and sequences may be padded, at the end. A padding sequence has no rows, and its other
    entries may be stale. A padding row lies beyond the last offset. Its results may be anything,
    even NaN, but reach no other row, no page in use and no state in use.
    """

    slots: Tensor  # [rows]: page * page_size + offset, or PADDING
    row_offsets: Tensor  # [sequences + 1]: where each begins among the rows, and the last one's end
    starts: Tensor  # [sequences]: the tokens already cached. At 0, a state starts from zeros
    page_table: Tensor  # [sequences, pages]. Entries beyond a context or behind a window are unused
    state_slots: Tensor  # [sequences]
    kept: Tensor  # [sequences]: how many rows advance the state; the rest are drafts
    decode: bool  # sequence i is row i and no other, so there are as many of each
    max_context: int  # no sequence's start and rows add up to more. Plain decode reads this many
    spans: Sequence[Span] = ()  # the real sequences. Only plain kernels read it, and not in decode


class Norm(NamedTuple):
    """An RMS norm or, if centred, a layer norm, of each run of features as long as `weight`."""

    weight: Tensor  # float32
    eps: float
    bias: Tensor | None = None
    centered: bool = False


class Projection(NamedTuple):
    matrix: Matrix
    bias: Tensor | None = None  # float32


class Rotation(NamedTuple):
    angles: Tensor  # float32 [rows, dims], from `Kernels.angles`
    interleaved: bool


class Experts(NamedTuple):
    """Each matrix holds the rows of every expert, one expert after another."""

    gate: Matrix
    up: Matrix
    down: Matrix
    number: int


class Kernels(Protocol):
    """Activations are [rows > 0, width] in the model's dtype, or any range of such columns.

    Results are new tensors, and only caches and states are changed in place. No shape depends on
    data and nothing is read back to the host, so a CUDA graph can capture every op. The exception
    is a step that is not `decode`, with the plain kernels.
    """

    def embed(self, table: Matrix, indices: Tensor) -> Tensor:
        """Indices are clamped to the table, so the caller may overwrite rows that are supplied."""

    def norm(self, x: Tensor, norm: Norm) -> Tensor: ...

    def add_norm(self, x: Tensor, residual: Tensor, norm: Norm) -> tuple[Tensor, Tensor]:
        """The sum, and its norm."""

    def linear(
        self,
        x: Tensor,
        projection: Projection,
        *,
        norm: Norm | None = None,
        up: Projection | None = None,
        residual: Tensor | None = None,
        dtype: torch.dtype | None = None,
    ) -> Tensor:
        """projection(norm(x)) + residual or, with `up`, silu(projection(..)) * up(..) + residual.

        `dtype` is the result's: float32 for logits, a router's too.
        """

    def head_linear(self, x: Tensor, heads: Matrix) -> Tensor:
        """`heads` holds the rows of every head's matrix, one head after another."""

    def activate(
        self, x: Tensor, function: ops.ActivationName, factor: Tensor | None = None
    ) -> Tensor:
        """function(x) * factor. An `x` of width 1 scales the whole row."""

    def angles(self, positions: Tensor, frequencies: Tensor, axes: Tensor, scale: float) -> Tensor:
        """Float32 cosines, then sines, times `scale`.

        Positions are int32 [axes, rows]. Each float32 frequency has an int32 axis.
        """

    def rotate(self, x: Tensor, rotation: Rotation, head_dim: int) -> Tensor: ...

    def append(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor | None,
        cache: KvCache,
        step: Step,
        rotation: Rotation | None = None,
        key_offset: Tensor | None = None,
    ) -> Tensor:
        """Rotates queries and keys, stores keys and values, and gives the queries.

        `key_offset`, a float32 row, is subtracted from the rotated keys before they are rounded.
        """

    def attend(
        self, query: Tensor, cache: KvCache, step: Step, op: ops.Attention, slopes: Tensor | None
    ) -> Tensor:
        """Causal, over what `append` has stored. `slopes` are `op.alibi`'s, in float32."""

    def attend_whole(self, query: Tensor, key: Tensor, value: Tensor, op: ops.Attention) -> Tensor:
        """Every row sees every row, as in a vision tower: no cache, mask, ALiBi or padding."""

    def route(self, logits: Tensor, routing: Routing, bias: Tensor | None) -> Tensor:
        """Float32 [rows, 2 * top_k]: the chosen experts' numbers, and then their weights."""

    def mixture(self, x: Tensor, routes: Tensor, experts: Experts, step: Step) -> Tensor: ...

    def convolve(self, x: Tensor, weight: Tensor, states: Tensor, step: Step) -> Tensor:
        """The weight is float32 [channels, taps]. The states are from `new_states`."""

    def delta_rule(
        self,
        qkv: Tensor,
        a: Tensor,
        b: Tensor,
        heads: DeltaHeads,
        decay_rate: Tensor,
        decay_bias: Tensor,
        states: Tensor,
        step: Step,
    ) -> Tensor:
        """The rate and bias are float32 [value heads]. The states are from `new_states`."""
