"""Messages between the driver and one follower."""

import pickle
import socket
import struct
import threading
from contextlib import suppress
from typing import Any, NamedTuple

_LENGTH = struct.Struct("<Q")


class Command(NamedTuple):
    """A method of the follower."""

    name: str
    arguments: tuple[Any, ...] = ()
    is_question: bool = False


class Want(NamedTuple):
    """A follower asks for a tensor's bytes."""

    tensor: int


class Answer(NamedTuple):
    value: Any


class Failure(NamedTuple):
    """A follower's last word."""

    cause: str
    is_out_of_memory: bool


class Link:
    """Any thread may send, and one may receive. Once it is cut, both raise `OSError`."""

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
        """Wakes whoever waits at either end."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._socket.close()


def read_exactly(connection: socket.socket, count: int) -> bytearray:
    data = bytearray(count)
    rest = memoryview(data)
    while rest:
        if not (received := connection.recv_into(rest)):
            raise ConnectionError("the other end has closed")
        rest = rest[received:]
    return data
