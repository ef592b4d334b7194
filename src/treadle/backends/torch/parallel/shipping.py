"""Sends a trace to another process, which then asks for the weights one at a time.

So a follower opens no file and knows no architecture, and holds one tensor in transit at most.
"""

import io
import pickle
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treadle.graph import Trace, Value
from treadle.weights import Tensor


def pack(trace: Trace) -> tuple[bytes, list[Tensor]]:
    """The trace without its weights, and those by the numbers that `unpack` asks for."""
    tensors: dict[Tensor, int] = {}
    values: dict[Value, int] = {}

    class Packer(pickle.Pickler):
        def persistent_id(self, obj: Any) -> tuple[Any, ...] | None:
            if isinstance(obj, Tensor):
                return Tensor, tensors.setdefault(obj, len(tensors)), obj.name, obj.type, obj.shape
            if isinstance(obj, Value):
                return Value, values.setdefault(obj, len(values)), obj.rows, obj.width
            return None

    Packer(file := io.BytesIO()).dump(trace)
    return file.getvalue(), list(tensors)


def unpack(data: bytes, read: Callable[[int], NDArray[np.uint8]]) -> Trace:
    @cache  # tensors and values are known by their identity
    def make(kind: type, number: int, *fields: Any) -> object:
        return kind(*fields, partial(read, number) if kind is Tensor else lambda op: None)

    class Unpacker(pickle.Unpickler):
        def persistent_load(self, pid: Any) -> object:
            return make(*pid)

    trace: Trace = Unpacker(io.BytesIO(data)).load()
    return trace
