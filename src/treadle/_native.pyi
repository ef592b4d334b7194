"""The module that native/bindings.cpp builds. native/runtime/ops.h describes the ops."""

from array import array
from collections.abc import Sequence
from enum import Enum

import numpy as np
from numpy.typing import NDArray

MAX_SIDE: int
STRIP: int
MAX_HEAD_DIM: int
MAX_INT16_HEAD_DIM: int
MAX_EXPERTS: int
MAX_DELTA_DIM: int
NO_TOKEN: int

def instruction_sets() -> list[str]: ...
def packed_bytes(type: str, rows: int, columns: int, /, *, int16: bool = False) -> int: ...
def slot_bytes(
    head_dim: int, value_dim: int, keys: CacheType, values: CacheType | None, /
) -> int: ...

class Rows(Enum):
    TOKENS = 0
    LOGITS = 1

class CacheType(Enum):
    f32 = 0
    f16 = 1
    bf16 = 2
    q8_0 = 3

class Activation(Enum):
    silu = 0
    gelu = 1
    gelu_tanh = 2
    relu = 3
    relu2 = 4
    sigmoid = 5
    tanh = 6

class Operator(Enum):
    add = 0
    subtract = 1
    multiply = 2
    divide = 3
    minimum = 4
    maximum = 5

class Lookup(Enum):
    token = 0
    unsupplied_token = 1
    position = 2

class Matrix:
    def __init__(
        self,
        data: NDArray[np.uint8],
        type: str,
        rows: int,
        columns: int,
        /,
        *,
        packed: bool,
        int16: bool = False,
    ) -> None: ...

class Floats:
    def __init__(self, data: NDArray[np.float32] = ...) -> None: ...

class Buffer:
    def __init__(self, data: NDArray[np.float32], rows: Rows) -> None: ...

class KvCache:
    def __init__(
        self,
        data: NDArray[np.uint8],
        head_dim: int,
        value_dim: int,
        keys: CacheType,
        values: CacheType | None,
        /,
    ) -> None: ...
    def read(self, slots: NDArray[np.int32], to: NDArray[np.uint8], /) -> None: ...
    def write(self, slots: NDArray[np.int32], data: NDArray[np.uint8], /) -> None: ...

class Norm:
    def __init__(self, weight: Floats, bias: Floats, eps: float, centered: bool, /) -> None: ...

class Expert:
    def __init__(
        self,
        gate: Projection | None,
        up: Projection,
        down: Projection,
        input_order: Sequence[int],
        /,
    ) -> None: ...

class ClampedSwiglu:
    def __init__(self, limit: float, alpha: float, /) -> None: ...

class Projection:
    def __init__(self, matrix: Matrix, bias: Floats, /) -> None: ...

class EmbedOp:
    def __init__(
        self, table: Matrix, by: Lookup, output: Buffer, supplied_as: int | None, /
    ) -> None: ...

class NormOp:
    def __init__(self, input: Buffer, norm: Norm, output: Buffer, /) -> None: ...

class LinearOp:
    def __init__(
        self,
        input: Buffer,
        norm: Norm | None,
        projections: Sequence[Projection],
        gate: Activation | None,
        residual: Buffer | None,
        outputs: Sequence[Buffer],
        /,
    ) -> None: ...

class WeightUpdate:
    def __init__(
        self,
        rows: int,
        columns: int,
        rank: int,
        halves: bool,
        scale: float,
        down: NDArray[np.uint8],
        up: NDArray[np.uint8] | None,
        bias: Floats,
    ) -> None: ...

class AdapterWeights:
    def __init__(self, updates: Sequence[WeightUpdate | None], /) -> None: ...

class AdapterRows:
    def __init__(self, shapes: Sequence[tuple[int, ...]], /) -> None: ...
    def clear(self) -> None: ...
    def assign(
        self, adapter: AdapterWeights, tokens: Sequence[int], logits: Sequence[int], /
    ) -> None: ...

class AdaptOp:
    def __init__(
        self,
        input: Buffer | None,
        outputs: Sequence[Buffer],
        sites: Sequence[int],
        adapters: AdapterRows,
        /,
    ) -> None: ...

class HeadLinearOp:
    def __init__(self, input: Buffer, matrices: Sequence[Matrix], output: Buffer, /) -> None: ...

class ActivateOp:
    def __init__(
        self, input: Buffer, function: Activation, factor: Buffer | None, output: Buffer, /
    ) -> None: ...

class ColumnsOp:
    def __init__(
        self, inputs: Sequence[Buffer], runs: Sequence[tuple[int, int, int]], output: Buffer, /
    ) -> None: ...

class ArithmeticOp:
    def __init__(
        self, left: Buffer | Floats, operation: Operator, right: Buffer | Floats, output: Buffer, /
    ) -> None: ...

class SelectOp:
    def __init__(self, input: Buffer, output: Buffer, /) -> None: ...

class AnglesOp:
    def __init__(
        self, frequencies: Floats, axes: Sequence[int], magnitude: float, output: Buffer, /
    ) -> None: ...

class PositionScaleOp:
    def __init__(self, beta: float, period: int, output: Buffer, /) -> None: ...

class RopeOp:
    def __init__(
        self, input: Buffer, angles: Buffer, head_dim: int, interleaved: bool, output: Buffer, /
    ) -> None: ...

class AttentionOp:
    def __init__(
        self,
        query: Buffer,
        key: Buffer | None,
        value: Buffer | None,
        cache: KvCache,
        table: int,
        scale: float,
        window: int,
        causal: bool,
        alibi_slopes: Floats,
        alibi_factor: float,
        key_offset: Floats,
        key_scale: Floats,
        output: Buffer,
        soft_cap: float,
        sinks: Floats,
        lookahead: bool,
        distance_bias: Floats,
        /,
    ) -> None: ...

class Int16AttentionOp:
    def __init__(
        self,
        query: Buffer,
        key: Buffer,
        value: Buffer,
        head_dim: int,
        scale: float,
        output: Buffer,
        /,
    ) -> None: ...

class RouteOp:
    def __init__(
        self,
        logits: Buffer,
        bias: Floats,
        sigmoid: bool,
        groups: int,
        top_groups: int,
        ranked_by: int,
        normalize: bool,
        scale: float,
        output: Buffer,
        expert_scales: Floats,
        epsilon: float,
        /,
    ) -> None: ...

class MixtureOp:
    def __init__(
        self,
        input: Buffer,
        routes: Buffer,
        experts: Sequence[Expert],
        hidden: Buffer,
        results: Buffer,
        output: Buffer,
        activation: Activation | ClampedSwiglu,
        /,
    ) -> None: ...

class ConvolveOp:
    def __init__(
        self,
        input: Buffer,
        weight: Floats,
        states: Buffer,
        output: Buffer,
        bias: Floats,
        silu: bool,
        /,
    ) -> None: ...

class DeltaRuleOp:
    def __init__(
        self,
        qkv: Buffer,
        a: Buffer,
        b: Buffer,
        key_heads: int,
        key_dim: int,
        tiled: bool,
        decay_rate: Floats,
        decay_bias: Floats,
        states: Buffer,
        output: Buffer,
        /,
    ) -> None: ...

class ScanOp:
    def __init__(
        self,
        xbc: Buffer,
        steps: Buffer,
        groups: int,
        state_dim: int,
        decay_rate: Floats,
        step_bias: Floats,
        skip: Floats,
        least_step: float,
        most_step: float,
        states: Buffer,
        output: Buffer,
        /,
    ) -> None: ...

class Sampling:
    def __init__(
        self,
        temperature: float,
        top_k: int,
        top_p: float,
        min_p: float,
        repetition_penalty: float,
        presence_penalty: float,
        frequency_penalty: float,
        logit_bias: Sequence[tuple[int, float]],
        seed: int,
        sample: int,
        penalty_window: int,
        /,
    ) -> None: ...

class Logprobs:
    chosen: float
    top: list[tuple[int, float]]

class Cpu:
    def __init__(
        self, instruction_set: str, threads: int, places: Sequence[Sequence[int]] = ()
    ) -> None: ...
    def threads(self) -> int: ...
    def waits(self) -> int: ...
    def pack_all(self, pairs: Sequence[tuple[Matrix, NDArray[np.uint8]]]) -> None: ...
    def read(self, data: NDArray[np.uint8], streams: int, prefetching: bool, /) -> int: ...
    def fill(self, data: NDArray[np.uint8], /) -> None: ...
    def multiply(self, parts: int, /) -> int: ...
    def sample(
        self,
        logits: NDArray[np.float32],
        draws: Sequence[tuple[int, Sampling, array[int], int, NDArray[np.int32] | None]],
        /,
    ) -> list[int]: ...
    def logprobs(
        self,
        logits: NDArray[np.float32],
        rows: Sequence[int],
        tokens: Sequence[int],
        top: Sequence[int],
        /,
    ) -> list[Logprobs]: ...

class Program:
    def __init__(
        self, cpu: Cpu, max_rows: int, page_size: int, pages: Sequence[int], /
    ) -> None: ...
    def add(self, op: object, /) -> None: ...
    def begin(
        self,
        tokens: Sequence[int],
        positions: Sequence[int],
        sequences: Sequence[tuple[int, int, Sequence[Sequence[int]], int, int]],
        logit_rows: Sequence[int],
        lookahead: Sequence[int] = (),
        /,
    ) -> None: ...
    def seconds(self) -> list[float]: ...
    def resume(self, seconds: float, /) -> bool: ...
