"""The module that native/bindings.cpp builds. native/runtime/ops.h describes the ops."""

from array import array
from collections.abc import Sequence
from enum import Enum

import numpy as np
from numpy.typing import NDArray

MAX_SIDE: int
MAX_HEAD_DIM: int
NO_TOKEN: int

def instruction_sets() -> list[str]: ...
def packed_bytes(type: str, rows: int, columns: int, /) -> int: ...
def tile_elements(head_dim: int, /) -> int: ...

class Rows(Enum):
    TOKENS = 0
    LOGITS = 1

class Matrix:
    def __init__(
        self, data: NDArray[np.uint8], type: str, rows: int, columns: int, /, *, packed: bool
    ) -> None: ...

class Floats:
    def __init__(self, data: NDArray[np.float32] = ...) -> None: ...

class Buffer:
    def __init__(self, data: NDArray[np.float32], rows: Rows) -> None: ...

class KvCache:
    def __init__(self, data: NDArray[np.floating], head_dim: int) -> None: ...

class Norm:
    def __init__(self, weight: Floats, eps: float, /) -> None: ...

class Projection:
    def __init__(self, matrix: Matrix, bias: Floats, /) -> None: ...

class EmbedOp:
    def __init__(self, table: Matrix, output: Buffer, /) -> None: ...

class NormOp:
    def __init__(self, input: Buffer, norm: Norm, output: Buffer, /) -> None: ...

class LinearOp:
    def __init__(
        self,
        input: Buffer,
        norm: Norm | None,
        projections: Sequence[Projection],
        gated: bool,
        residual: Buffer | None,
        outputs: Sequence[Buffer],
        /,
    ) -> None: ...

class GateOp:
    def __init__(self, gate: Buffer, input: Buffer, output: Buffer, /) -> None: ...

class AddOp:
    def __init__(self, left: Buffer, right: Buffer, output: Buffer, /) -> None: ...

class SelectOp:
    def __init__(self, input: Buffer, output: Buffer, /) -> None: ...

class AnglesOp:
    def __init__(self, frequencies: Floats, magnitude: float, output: Buffer, /) -> None: ...

class RopeOp:
    def __init__(
        self, input: Buffer, angles: Buffer, head_dim: int, interleaved: bool, output: Buffer, /
    ) -> None: ...

class AttentionOp:
    def __init__(
        self,
        query: Buffer,
        key: Buffer,
        value: Buffer,
        cache: KvCache,
        scale: float,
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
        /,
    ) -> None: ...

class Logprobs:
    chosen: float
    top: list[tuple[int, float]]

class Cpu:
    def __init__(self, instruction_set: str, threads: int, /) -> None: ...
    def pack(self, source: Matrix, to: NDArray[np.uint8]) -> None: ...
    def read(self, values: NDArray[np.float32], /) -> None: ...
    def sample(
        self, logits: NDArray[np.float32], draws: Sequence[tuple[int, Sampling, array[int], int]], /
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
    def __init__(self, cpu: Cpu, max_rows: int, page_size: int, pages: int, /) -> None: ...
    def add(self, op: object, /) -> None: ...
    def begin(
        self,
        tokens: Sequence[int],
        positions: Sequence[int],
        sequences: Sequence[tuple[int, int, Sequence[int]]],
        logit_rows: Sequence[int],
        /,
    ) -> None: ...
    def resume(self, seconds: float, /) -> bool: ...
