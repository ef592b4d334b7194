"""Joins a Ray cluster, or starts a private one that contacts nothing outside this machine."""

import ipaddress
import logging
import os
import re
import secrets
import socket
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from typing import Any

from treadle import errors
from treadle.errors import InputError, ResourceError, TreadleError

LOCAL = "local"
_ANSWER_SECONDS = 10
_OBJECT_STORE_BYTES = 256 << 20  # it holds only prompts and replies, and spills to disk
_PACKAGES = ("ray", "grpc", "pyarrow", "aiohttp", "cryptography")  # of the `ray` extra
# Ray reads these variables when it is imported, and its processes inherit them.
_ANY_CLUSTER = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # or `uv run` uploads the current folder
}
_LOOPBACK_CLUSTER = {
    # Despite its name, this holds on Linux too. Without it, Ray listens on every interface, and
    # learns its own address by connecting a socket to a public DNS server.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_SERVE_USE_GRPC_BY_DEFAULT": "0",  # our replicas close the port that this would use
}
_PRIVATE_CLUSTER = {
    "RAY_AUTH_MODE": "token",  # or any user of this machine could run code as us
    "RAY_enable_metrics_collection": "false",
    "RAY_worker_niceness": "0",  # at Ray's 15, any other busy program would starve the model
}
_COLOURS = re.compile(r"\x1b\[\d+m")
_QUIET: dict[str, Any] = {"logging_level": logging.CRITICAL, "log_to_driver": False}


def check_extra() -> None:
    """Raises unless the packages of the `ray` extra are installed."""
    if missing := [name for name in _PACKAGES if find_spec(name) is None]:
        raise InputError(f"--ray needs {missing[0]}, which is missing: pip install 'treadle[ray]'")


@contextmanager
def private_cluster(cpus: int) -> Iterator[None]:
    """Runs one node on loopback, with a token of its own. Nothing of it outlives the block."""
    if "ray" in sys.modules and not _LOOPBACK_CLUSTER.items() <= os.environ.items():
        raise ResourceError("cannot keep Ray on loopback: this process has already imported it")
    with ExitStack() as stack:
        # Not the usual temporary folder: it will hold sockets, whose paths must be short.
        parent = os.environ.get("RAY_TMPDIR", "/tmp")
        folder = tempfile.TemporaryDirectory(prefix="ray", dir=parent, ignore_cleanup_errors=True)
        os.environ["RAY_TMPDIR"] = stack.enter_context(folder)
        stack.callback(os.environ.update, RAY_TMPDIR=parent)
        os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))
        os.environ.update(_ANY_CLUSTER | _LOOPBACK_CLUSTER | _PRIVATE_CLUSTER)
        import ray

        stack.callback(ray.shutdown)
        # Even with the dashboard and usage reports off, Ray starts the dashboard's process, which
        # queries three clouds' metadata services. Ray goes without it if its port is taken.
        with _trying_to("start Ray"), socket.create_server(("127.0.0.1", 0)) as taken:
            ray.init(
                LOCAL,
                num_cpus=cpus,
                resources={"TPU": 0},  # a TPU that Ray finds is looked up in Google's metadata
                object_store_memory=_OBJECT_STORE_BYTES,
                include_dashboard=False,
                dashboard_host="127.0.0.1",
                dashboard_port=taken.getsockname()[1],
                **_QUIET,
            )
        if not is_node_on_loopback():
            raise ResourceError(f"Ray {ray.__version__} does not keep its cluster on loopback")
        yield


@contextmanager
def joined_cluster(address: str) -> Iterator[None]:
    """Connects to the cluster whose head node is at `address`, a HOST:PORT."""
    _check_answers(address)
    os.environ.update(_ANY_CLUSTER | (_LOOPBACK_CLUSTER if _is_loopback(_host(address)) else {}))
    import ray

    try:
        with _trying_to(f"join Ray at {address} (run this on one of the cluster's nodes)"):
            ray.init(address, **_QUIET)
        yield
    finally:
        ray.shutdown()


def explained(what: str, report: object) -> TreadleError:
    """Our own error from the tracebacks that Ray's `report` quotes, or else their last error."""
    text = _COLOURS.sub("", str(report))
    if ours := re.findall(r"^\s*treadle\.errors\.(\w+): (.*)", text, re.MULTILINE):
        kind: type[TreadleError] = getattr(errors, ours[-1][0])
        return kind(ours[-1][1])
    others = re.findall(r"^[\w.]*(?:Error|Exception): .*", text, re.MULTILINE)
    return ResourceError(
        f"{what} failed on Ray: {others[-1] if others else ' '.join(text.split())}"
    )


def is_node_on_loopback() -> bool:
    """Whether this process's Ray node is meant to be out of other machines' reach."""
    import ray

    return _is_loopback(ray.util.get_node_ip_address())  # type: ignore[no-untyped-call]


def _host(address: str) -> str:
    host, _, port = address.rpartition(":")
    if not (host and "/" not in host and port.isascii() and port.isdigit() and int(port) < 2**16):
        raise InputError(f"--ray takes local, or the HOST:PORT of a head node, not {address!r}")
    return host.strip("[]")


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _check_answers(address: str) -> None:
    """Raises unless a Ray head answers at the address. Ray itself would try for many minutes."""
    place = _host(address), int(address.rpartition(":")[2])
    try:
        with socket.create_connection(place, _ANSWER_SECONDS) as head:
            if os.environ.get("RAY_USE_TLS", "0").lower() in ("1", "true"):
                return
            # Ray speaks HTTP/2. A server answers this greeting with a frame of type 4.
            head.sendall(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + b"\0\0\0\4\0\0\0\0\0")
            answer = head.recv(4, socket.MSG_WAITALL)
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", None) or error
        raise ResourceError(f"cannot reach Ray at {address}: {cause}") from None
    if answer[3:] != b"\4":
        raise ResourceError(f"what answers at {address} is not Ray's head, usually on port 6379")


@contextmanager
def _trying_to(action: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Ray raises many kinds, and plain Exception too
        cause = " ".join(str(error.__cause__ or error).split())
        raise ResourceError(f"cannot {action}: {cause}") from error
