"""Joins a Ray cluster, or starts a private one that contacts nothing outside this machine."""

import ipaddress
import logging
import os
import re
import secrets
import socket
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any
from unittest.mock import patch

from treadle import errors
from treadle.errors import InputError, ResourceError, TreadleError

LOCAL = "local"
_ANSWER_SECONDS = 10
_OBJECT_STORE_BYTES = 256 << 20  # it holds only prompts and replies, and spills to disk
_PACKAGES = ("ray", "grpc", "pyarrow", "aiohttp")  # a bare `pip install ray` has only the first
_SYSTEM_CONFIG = {
    "enable_metrics_collection": False,
    "worker_niceness": 0,  # at Ray's 15, any other busy program would starve the model
}
_COLOURS = re.compile(r"\x1b\[\d+m")
_QUIET: dict[str, Any] = {"logging_level": logging.CRITICAL, "log_to_driver": False}


def check_extra() -> None:
    if missing := [name for name in _PACKAGES if find_spec(name) is None]:
        raise InputError(f"--ray needs {missing[0]}, which is missing: pip install 'treadle[ray]'")


@contextmanager
def private_cluster(cpus: int) -> Iterator[None]:
    """One node on loopback, with a token of its own. Nothing of it outlives the block."""
    _keep_on_loopback()
    os.environ["RAY_AUTH_MODE"] = "token"  # or any user of this machine could run code as us
    os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))
    ray = _import_ray()
    # Not the usual temporary folder: it will hold sockets, whose paths must be short.
    parent = os.environ.get("RAY_TMPDIR", "/tmp")
    with tempfile.TemporaryDirectory(prefix="ray", dir=parent, ignore_cleanup_errors=True) as logs:
        try:
            with _without_extras(), _trying_to("start Ray"):
                ray.init(
                    LOCAL,
                    num_cpus=cpus,
                    resources={"TPU": 0},  # a TPU that Ray finds is looked up in Google's metadata
                    object_store_memory=_OBJECT_STORE_BYTES,
                    include_dashboard=False,
                    _temp_dir=logs,
                    _system_config=dict(_SYSTEM_CONFIG),
                    **_QUIET,
                )
            yield
        finally:
            ray.shutdown()


@contextmanager
def joined_cluster(address: str) -> Iterator[None]:
    """`address` is the head node's HOST:PORT."""
    _check_answers(address)
    if _is_loopback(_host(address)):
        _keep_on_loopback()
    ray = _import_ray()
    try:
        with _trying_to(f"join Ray at {address} (run this on one of the cluster's nodes)"):
            ray.init(address, **_QUIET)
        yield
    finally:
        ray.shutdown()


def explained(what: str, report: object) -> TreadleError:
    """Ray's errors quote whole tracebacks. This finds one of ours there, or else the last error."""
    text = _COLOURS.sub("", str(report))
    if ours := re.findall(r"^\s*treadle\.errors\.(\w+): (.*)", text, re.MULTILINE):
        kind: type[TreadleError] = getattr(errors, ours[-1][0])
        return kind(ours[-1][1])
    others = re.findall(r"^[\w.]*(?:Error|Exception): .*", text, re.MULTILINE)
    return ResourceError(
        f"{what} failed on Ray: {others[-1] if others else ' '.join(text.split())}"
    )


@contextmanager
def _without_extras() -> Iterator[None]:
    """Ray has no options for these. If it renames one, the start fails, and nothing is sent."""
    with (
        # Even with the dashboard and usage reports off, this asks three clouds' metadata services.
        patch("ray._private.node.Node.start_api_server"),
        patch("ray._private.node.Node.start_monitor"),  # the autoscaler
        # The node's agent then starts as in a bare install, with no reporters or exporters.
        patch("ray._private.utils.get_dashboard_dependency_error", return_value=ImportError()),
    ):
        yield


def confine_replica() -> None:
    """For a replica's constructor. Ray Serve next opens a port on all interfaces, on any node."""
    ray = _import_ray()
    if _is_loopback(ray.util.get_node_ip_address()):
        module = ray.serve._private.replica
        listen = module.add_port_to_grpc_server
        module.add_port_to_grpc_server = lambda server, _: listen(server, "127.0.0.1:0")


def _keep_on_loopback() -> None:
    # Despite its name, this holds on Linux too. Without it, Ray listens on every interface, and
    # learns its own address by connecting a socket to a public DNS server.
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    _import_ray()._private.ray_constants.ENABLE_RAY_CLUSTER = False  # if it was imported earlier


def _import_ray() -> Any:
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    os.environ["RAY_ENABLE_UV_RUN_RUNTIME_ENV"] = "0"  # or `uv run` uploads the current folder
    import ray

    return ray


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
    """Ray itself would go on trying for many minutes."""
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
