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

from treadle.backends.torch.parallel.link import RankLink, read_exactly
from treadle.errors import InputError, TreadleError

Store = Any  # torch.distributed's, which exports no types
_FOLLOWER = f"from {__package__}.follower import main; main()"
_TOKEN_BYTES = 32
_ADDRESS_KEY, _SERVED_KEY = "driver", "served"


class TorchrunJob(NamedTuple):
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


def find_job(size: int) -> TorchrunJob | None:
    """This process's place, if torchrun has started it among others."""
    env = os.environ
    if not {"RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"} <= env.keys():
        return None
    if env["WORLD_SIZE"] == "1":
        return None
    if env["WORLD_SIZE"] != str(size):
        raise InputError(
            f"tensor_parallel={size}, but torchrun started {env['WORLD_SIZE']} ranks (WORLD_SIZE)"
        )
    return TorchrunJob(
        int(env["RANK"]), int(env.get("LOCAL_RANK", env["RANK"])), size, env["MASTER_ADDR"]
    )


def start_follower() -> tuple[RankLink, subprocess.Popen[bytes]]:
    """Starts a follower in a session of its own, so that Ctrl-C reaches only the driver."""
    ours, theirs = socket.socketpair()
    with theirs:
        process = subprocess.Popen(
            [sys.executable, "-P", "-c", _FOLLOWER, str(theirs.fileno())],
            pass_fds=[theirs.fileno()],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            start_new_session=True,
        )
    return RankLink(ours), process


def file_store(path: str, size: int) -> Store:
    """Where ranks that we started meet. Unlike torchrun's store, it opens no port."""
    return import_module("torch.distributed").FileStore(path, size)


@cache
def job_store(timeout: float) -> Store:
    """Where torchrun's ranks meet. It outlasts their restart, so each attempt has its own keys."""
    dist = import_module("torch.distributed")
    store, _, _ = next(dist.rendezvous("env://", timeout=timedelta(seconds=timeout)))
    return dist.PrefixStore(f"treadle/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)


def meet_followers(job: TorchrunJob, timeout: float) -> list[RankLink]:
    """Waits for a link from each of torchrun's other ranks.

    A caller must show the token from torchrun's store before anything of its is unpickled.
    """
    store, token = job_store(timeout), secrets.token_bytes(_TOKEN_BYTES)
    if store.add(_SERVED_KEY, 1) > 1:
        raise InputError("torchrun's ranks serve one model, and have been given one already")
    links: dict[int, RankLink] = {}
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
                links[rank] = RankLink(connection)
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


def meet_driver(job: TorchrunJob, timeout: float) -> RankLink:
    """Connects one of torchrun's other ranks to rank 0."""
    try:
        port, token = job_store(timeout).get(_ADDRESS_KEY).decode().split()
        connection = socket.create_connection((job.host, int(port)), timeout)
    except (RuntimeError, OSError) as error:
        raise TreadleError(f"rank {job.rank} did not reach rank 0 in {timeout:g} s") from error
    connection.sendall(bytes.fromhex(token) + bytes([job.rank]))
    return RankLink(connection)
