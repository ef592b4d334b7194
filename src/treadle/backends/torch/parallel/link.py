"""Messages between the driver and one follower.

A trace travels without its weights, which the follower then asks for one at a time. So it opens no
file and knows no architecture, and holds one tensor in transit at most.
"""

import io
import pickle
import socket
import struct
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from treadle.graph import Trace, Value
from treadle.weights import Tensor

CLOSE = "close"  # the driver's last message
_LENGTH = struct.Struct("<Q")


class RankCommand(NamedTuple):
    """The driver tells a follower to call one of its methods."""

    method: Callable[..., Any]  # of `Follower`, unbound
    arguments: tuple[Any, ...] = ()
    is_question: bool = False  # the driver waits for the result


class TensorRequest(NamedTuple):
    """A follower asks for a tensor's bytes."""

    tensor: int


class RankAnswer(NamedTuple):
    """What a follower's method returned."""

    value: Any


class RankFailure(NamedTuple):
    """Why a follower has stopped."""

    cause: str
    is_out_of_memory: bool


class RankLink:
    """A socket for messages. Any thread may send, and one may receive, until it is cut."""

    def __init__(self, connection: socket.socket) -> None:
        connection.settimeout(None)
        if connection.family != socket.AF_UNIX:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, True)
        self._socket, self._sending = connection, threading.Lock()

    def send(self, message: object) -> None:
        data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        with self._sending:
            self._socket.sendall(_LENGTH.pack(len(data)) + data)

    def receive(self) -> Any:
        [length] = _LENGTH.unpack(read_exactly(self._socket, _LENGTH.size))
        return pickle.loads(read_exactly(self._socket, length))

    def cut(self) -> None:
        """Makes both ends raise `OSError`, which wakes whoever waits there."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._socket.close()


def read_exactly(connection: socket.socket, count: int) -> bytearray:
    """Waits for so many bytes. It is a `ConnectionError` if the other end closes first."""
    data = bytearray(count)
    rest = memoryview(data)
    while rest:
        if not (received := connection.recv_into(rest)):
            raise ConnectionError("the other end has closed")
        rest = rest[received:]
    return data


def pack(trace: Trace) -> tuple[bytes, list[Tensor]]:
    """The trace without its weights, and those by the numbers that `unpack` asks for."""
    tensors: dict[Tensor, int] = {}
    values: dict[Value, int] = {}

    class Packer(pickle.Pickler):
        def persistent_id(self, obj: Any) -> tuple[Any, ...] | None:
            if isinstance(obj, Tensor):
                number = tensors.setdefault(obj, len(tensors))
                order = b"" if obj.input_order is None else obj.input_order.tobytes()
                return Tensor, number, obj.name, obj.type, obj.shape, order
            if isinstance(obj, Value):
                return Value, values.setdefault(obj, len(values)), obj.rows, obj.width
            return None

    Packer(file := io.BytesIO()).dump(trace)
    return file.getvalue(), list(tensors)


def unpack(data: bytes, read: Callable[[int], NDArray[np.uint8]]) -> Trace:
    """The trace that `pack` gave. `read` fetches a tensor's bytes by its number."""

    @cache  # tensors and values are known by their identity
    def make(kind: type, number: int, *fields: Any) -> object:
        if kind is not Tensor:
            return kind(*fields, lambda op: None)
        name, stored_as, shape, order = fields
        input_order = np.frombuffer(order, np.intp) if order else None
        return Tensor(name, stored_as, shape, partial(read, number), input_order=input_order)

    class Unpacker(pickle.Unpickler):
        def persistent_load(self, pid: Any) -> object:
            return make(*pid)

    trace: Trace = Unpacker(io.BytesIO(data)).load()
    return trace
