"""Gets the driver a link to each follower: by starting them, or by meeting those of torchrun."""

import ipaddress
import os
import secrets
import socket
import subprocess
import sys
import time
from datetime import timedelta
from functools import cache
from importlib import import_module
from typing import Any, NamedTuple

from treadle.backends.torch.parallel.link import Link, read_exactly
from treadle.errors import InputError, TreadleError

Store = Any  # torch.distributed's, which exports no types
_TOKEN_BYTES = 32
_ADDRESS_KEY, _SERVED_KEY = "driver", "served"


class Job(NamedTuple):
    """This process's place among those of torchrun."""

    rank: int
    local_rank: int
    size: int
    host: str  # rank 0's

    @property
    def is_local(self) -> bool:
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host == "localhost"


def find_job(size: int) -> Job | None:
    env = os.environ
    if not {"RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"} <= env.keys():
        return None
    if env["WORLD_SIZE"] == "1":
        return None
    if env["WORLD_SIZE"] != str(size):
        raise InputError(
            f"tensor_parallel={size}, but torchrun started {env['WORLD_SIZE']} ranks (WORLD_SIZE)"
        )
    return Job(int(env["RANK"]), int(env.get("LOCAL_RANK", env["RANK"])), size, env["MASTER_ADDR"])


def start_follower() -> tuple[Link, subprocess.Popen[bytes]]:
    """In a session of its own, so that an interrupt at the terminal reaches only the driver."""
    ours, theirs = socket.socketpair()
    with theirs:
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", f"{__package__}.follower", str(theirs.fileno())],
            pass_fds=[theirs.fileno()],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            start_new_session=True,
        )
    return Link(ours), process


def file_store(path: str, size: int) -> Store:
    """For ranks of our own. Unlike torchrun's store, it opens no port."""
    return import_module("torch.distributed").FileStore(path, size)


@cache
def job_store(timeout: float) -> Store:
    """Torchrun's store outlasts a restart of the ranks, so each attempt has its own keys."""
    dist = import_module("torch.distributed")
    store, _, _ = next(dist.rendezvous("env://", timeout=timedelta(seconds=timeout)))
    return dist.PrefixStore(f"treadle/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)


def meet_followers(job: Job, timeout: float) -> list[Link]:
    """A caller must show the token from torchrun's store before anything of its is unpickled."""
    store, token = job_store(timeout), secrets.token_bytes(_TOKEN_BYTES)
    if store.add(_SERVED_KEY, 1) > 1:
        raise InputError("torchrun's ranks serve one model, and have been given one already")
    links: dict[int, Link] = {}
    family, deadline = socket.getaddrinfo(job.host, 0)[0][0], time.monotonic() + timeout
    with socket.create_server((job.host, 0), family=family) as server:
        store.set(_ADDRESS_KEY, f"{server.getsockname()[1]} {token.hex()}")
        while missing := [rank for rank in range(1, job.size) if rank not in links]:
            if (left := deadline - time.monotonic()) <= 0:
                raise TreadleError(f"rank {missing[0]} did not call load within {timeout:g} s")
            server.settimeout(left)
            try:
                connection = server.accept()[0]
            except TimeoutError:
                continue
            if (rank := _greeting(connection, token)) in missing:
                links[rank] = Link(connection)
            else:
                connection.close()
    return [links[rank] for rank in sorted(links)]


def _greeting(connection: socket.socket, token: bytes) -> int:
    """The caller's rank, or 0 for a stranger."""
    connection.settimeout(10)
    try:
        greeting = read_exactly(connection, _TOKEN_BYTES + 1)
    except OSError:
        return 0
    return greeting[-1] if secrets.compare_digest(greeting[:-1], token) else 0


def meet_driver(job: Job, timeout: float) -> Link:
    try:
        port, token = job_store(timeout).get(_ADDRESS_KEY).decode().split()
        connection = socket.create_connection((job.host, int(port)), timeout)
    except (RuntimeError, OSError) as error:
        raise TreadleError(f"rank {job.rank} did not reach rank 0 in {timeout:g} s") from error
    connection.sendall(bytes.fromhex(token) + bytes([job.rank]))
    return Link(connection)
