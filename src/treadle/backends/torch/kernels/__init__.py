"""What a program asks of a set of kernels, and the tensors that they work on.

There are two sets, each a module: `plain` in torch ops, and `fused` in Triton.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from treadle.backends.torch.kernels.matrices import Matrix
from treadle.config import DeltaHeads, Routing
from treadle.errors import InputError
from treadle.graph import KvCache, ops
from treadle.options.loading import KvTypes

PADDING = -1  # the cache slot of a row that is in no sequence
CACHE_BLOCK = 32  # features that share a scale in q8_0
_DTYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16, "q8_0": torch.int8}


class PagePool(NamedTuple):
    """Keys or values. A token's slot is page * page_size + offset. Slots may lie apart."""

    data: Tensor  # [slots, heads, features]
    scales: Tensor | None  # for q8_0: float16 [slots, heads, blocks]


class KvPages(NamedTuple):
    """The memory of one cache. Its last slot is spare: padding writes there."""

    keys: PagePool
    values: PagePool | None  # None where a value is the start of its key
    page_size: int

    @staticmethod
    def new(
        cache: KvCache, kv_types: KvTypes, pages: int, page_size: int, device: torch.device
    ) -> "KvPages":
        """Zeros for so many pages, and a spare one."""

        def pool(name: str) -> PagePool:
            shape = (pages + 1) * page_size, cache.kv_heads
            data = torch.zeros(*shape, cache.head_dim, dtype=_DTYPES[name], device=device)
            if name != "q8_0":
                return PagePool(data, None)
            blocks = -(-cache.head_dim // CACHE_BLOCK)
            return PagePool(data, torch.zeros(*shape, blocks, dtype=torch.float16, device=device))

        values = None if cache.latent_dim else pool(kv_types.values)
        return KvPages(pool(kv_types.keys), values, page_size)

    @property
    def tensors(self) -> list[Tensor]:
        """All that it holds, for copying and swapping. The first axis of each is the slot."""
        return [each for each in (*self.keys, *(self.values or ())) if each is not None]

    def map(self, function: Callable[[Tensor], Tensor]) -> "KvPages":
        """The pages with each of their `tensors` replaced, in that order."""

        def pool(old: PagePool) -> PagePool:
            return PagePool(
                function(old.data), None if old.scales is None else function(old.scales)
            )

        return KvPages(pool(self.keys), self.values and pool(self.values), self.page_size)


def new_states(op: ops.Recurrent, slots: int, device: torch.device) -> Tensor:
    """Zeros for so many sequences' states, and a spare one at the end, where padding writes."""
    return torch.zeros(slots + 1, *op.state_shape, dtype=torch.float32, device=device)


class Span(NamedTuple):
    """One sequence of a step, as the host knows it."""

    first_row: int
    rows: int
    start: int
    state_slot: int = 0
    kept: int = 0


class StepLayout(NamedTuple):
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
    lookahead: Tensor | None = None  # [rows]: the later rows that each sees. Never in decode


class NormWeights(NamedTuple):
    """An RMS norm or, if centred, a layer norm, of each run of features as long as `weight`."""

    weight: Tensor  # float32
    eps: float
    bias: Tensor | None = None
    centered: bool = False


class LinearWeights(NamedTuple):
    """A matrix on the device, and its bias."""

    matrix: Matrix
    bias: Tensor | None = None  # float32


class Rotation(NamedTuple):
    """The rotary angles of each row, and how features pair up."""

    angles: Tensor  # float32 [rows, dims], from `Kernels.angles`
    interleaved: bool


class ExpertWeights(NamedTuple):
    """A layer's experts. Each matrix and bias holds the rows of all of them, one after another."""

    gate: LinearWeights | None
    up: LinearWeights
    down: LinearWeights
    number: int
    activation: ops.ActivationName | ops.ClampedSwiglu = "silu"
    input_orders: Tensor | None = None  # int64 [experts, inputs]: see `Tensor.input_order`


class ScanWeights(NamedTuple):
    """The fields of an `ops.Scan`. The tensors are float32, [heads]."""

    heads: ops.ScanHeads
    decay_rate: Tensor
    step_bias: Tensor
    skip: Tensor
    step_limits: tuple[float, float]


class Kernels(Protocol):
    """The ops of a trace, on torch tensors.

    Activations are [rows > 0, width] in the model's dtype, or any range of such columns.
    Results are new tensors, and only caches and states are changed in place. No shape depends on
    data and nothing is read back to the host, so a CUDA graph can capture every op. The exception
    is a step that is not `decode`, with the plain kernels.
    """

    def embed(self, table: Matrix, indices: Tensor) -> Tensor:
        """The table's row for each index. Indices are clamped to the table."""

    def normalize(self, x: Tensor, norm: NormWeights) -> Tensor:
        """The norm of each row, or of each head."""

    def add_norm(self, x: Tensor, residual: Tensor, norm: NormWeights) -> tuple[Tensor, Tensor]:
        """x + residual, and the norm of that sum."""

    def linear(
        self,
        x: Tensor,
        projection: LinearWeights,
        *,
        norm: NormWeights | None = None,
        up: LinearWeights | None = None,
        gate: ops.ActivationName = "silu",
        residual: Tensor | None = None,
        dtype: torch.dtype | None = None,
    ) -> Tensor:
        """projection(norm(x)) + residual or, with `up`, gate(projection(..)) * up(..) + residual.

        `dtype` is the result's: float32 for logits, a router's too.
        """

    def head_linear(self, x: Tensor, heads: Matrix) -> Tensor:
        """Each head times its own matrix. `heads` holds their rows, one head after another."""

    def activate(
        self, x: Tensor, function: ops.ActivationName, factor: Tensor | None = None
    ) -> Tensor:
        """function(x) * factor. An `x` of width 1 scales the whole row."""

    def arithmetic(
        self, left: Tensor, operator: ops.Operator, right: Tensor, dtype: torch.dtype
    ) -> Tensor:
        """Combines operands that broadcast, such as a float32 vector, into a result of `dtype`."""

    def angles(self, positions: Tensor, frequencies: Tensor, axes: Tensor, scale: float) -> Tensor:
        """Float32 cosines, then sines, times `scale`.

        Positions are int32 [axes, rows]. Each float32 frequency has an int32 axis.
        """

    def rotate(self, x: Tensor, rotation: Rotation, head_dim: int) -> Tensor:
        """Rotates the first features of each head, as many as there are angles."""

    def append(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor | None,
        cache: KvPages,
        step: StepLayout,
        rotation: Rotation | None = None,
        key_offset: Tensor | None = None,
    ) -> Tensor:
        """Rotates queries and keys, stores keys and values, and gives the queries.

        `key_offset`, a float32 row, is subtracted from the rotated keys before they are rounded.
        """

    def attend(
        self,
        query: Tensor,
        cache: KvPages,
        step: StepLayout,
        op: ops.Attention,
        slopes: Tensor | None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        """Causal attention over what `append` has stored. ALiBi's slopes and sinks are float32."""

    def attend_whole(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        op: ops.Attention,
        bias: Tensor | None = None,
    ) -> Tensor:
        """Rows see both ways, as in an encoder: no cache or padding. `bias` is the op's own."""

    def route(
        self,
        logits: Tensor,
        routing: Routing,
        bias: Tensor | None,
        scales: Tensor | None = None,
        epsilon: float = 1e-20,
    ) -> Tensor:
        """Float32 [rows, 2 * top_k]: the chosen experts' numbers, and then their weights."""

    def mixture(
        self, x: Tensor, routes: Tensor, experts: ExpertWeights, step: StepLayout
    ) -> Tensor:
        """The weighted sum of the experts that `route` chose for each row."""

    def convolve(
        self,
        x: Tensor,
        weight: Tensor,
        states: Tensor,
        step: StepLayout,
        bias: Tensor | None = None,
        silu: bool = True,
    ) -> Tensor:
        """`ops.Convolve`, with a float32 weight of [channels, taps] and `new_states`."""

    def delta_rule(
        self,
        qkv: Tensor,
        a: Tensor,
        b: Tensor,
        heads: DeltaHeads,
        decay_rate: Tensor,
        decay_bias: Tensor,
        states: Tensor,
        step: StepLayout,
    ) -> Tensor:
        """`ops.DeltaRule`, with a float32 rate and bias of [value heads] and `new_states`."""

    def scan(
        self, xbc: Tensor, steps: Tensor, weights: ScanWeights, states: Tensor, step: StepLayout
    ) -> Tensor:
        """`ops.Scan`, with `new_states`."""


def load_kernels(name: str) -> Kernels:
    """The set of kernels with this name. Only "fused" imports Triton."""
    if name == "plain":
        from treadle.backends.torch.kernels import plain

        return plain
    if name == "fused":
        from treadle.backends.torch.kernels import fused

        return fused
    raise InputError(f"kernels must be 'fused' or 'plain', not {name!r}")
