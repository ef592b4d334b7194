"""Clients that connect and then stall, against a server with few descriptors."""

import json
import os
import resource
import select
import socket
from contextlib import ExitStack, suppress

import httpx
import psutil
import pytest

from tests.support.exchanges import HELLO
from tests.support.server import Server, wait_for

CHAT = "/v1/chat/completions"
SHORT = {"messages": HELLO, "max_tokens": 1}
HEALTH = b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n"
LIMIT = 2**17  # bytes of a body


def head(length, path=CHAT):
    return f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length}\r\n\r\n".encode()


def connect(server):
    url = httpx.URL(server.url)
    return socket.create_connection((url.host, url.port), timeout=60)


def rest_of(client):
    """All that comes before the server closes the connection."""
    data = b""
    with suppress(ConnectionError):
        while chunk := client.recv(2**16):
            data += chunk
    return data


def without_uvloop(folder):
    """Variables for a server. Uvicorn takes uvloop where that is installed, as Ray does."""
    (folder / "uvloop.py").write_text("raise ImportError")
    return {"PYTHONPATH": os.pathsep.join(filter(None, [str(folder), os.getenv("PYTHONPATH")]))}


@pytest.fixture(scope="module")
def impatient(endless_folder, private_cache):
    with Server("-m", endless_folder, "--kv-cache-mib", 32, "--client-seconds", 0.5) as server:
        yield server


@pytest.fixture(
    scope="module", params=["asyncio", pytest.param("auto", marks=pytest.mark.extended)]
)
def cramped(request, tiny, tmp_path_factory, private_cache):
    env = without_uvloop(tmp_path_factory.mktemp("path")) if request.param == "asyncio" else {}
    flags = "--kv-cache-mib", 8, "--client-seconds", 1000, "--max-body-mib", LIMIT / 2**20
    with Server("-m", tiny.folder, *flags, env=env, descriptors=256) as server:
        yield server


def test_a_request_that_stalls_at_any_point_is_closed(impatient):
    stalls = {
        b"": b"408",
        b"POST /v1/chat/comp": b"408",
        head(100) + b'{"messages"': b"408",
        head(100, "/absent") + b"{": b"404",
    }
    with ExitStack() as stack:
        clients = [stack.enter_context(connect(impatient)) for _ in stalls]
        for client, sent in zip(clients, stalls, strict=True):
            client.sendall(sent)
        assert [rest_of(client)[9:12] for client in clients] == list(stalls.values())


def test_a_trickle_after_a_whole_request_is_closed_too(impatient):
    with connect(impatient) as client:
        client.sendall(HEALTH)
        assert b"200 OK" in client.recv(4096)

        def is_closed():
            try:
                client.sendall(b"\r\n")
            except ConnectionError:
                return True

        wait_for(is_closed)  # each try is a drop of the trickle


def test_a_long_answer_and_an_idle_connection_are_no_stall(impatient):
    endless = {"prompt": [20], "max_tokens": 10**6, "ignore_eos": True}
    data = json.dumps(endless).encode()
    with connect(impatient) as waiting, connect(impatient) as idle:
        waiting.sendall(head(len(data), "/generate") + data)
        idle.sendall(HEALTH)
        for _ in range(2):  # each outlasts --client-seconds
            with connect(impatient) as silent:
                assert b"408" in rest_of(silent)
        assert impatient.metric("treadle_requests_running") == 1
        idle.sendall(HEALTH.replace(b"\r\n\r\n", b"\r\nConnection: close\r\n\r\n"))
        assert rest_of(idle).count(b"200 OK") == 2


@pytest.mark.extended
def test_a_client_that_never_reads_its_answer_is_closed(impatient):
    echoed = {"input": "Hi", "max_output_tokens": 1, "metadata": {"a": "x" * 2**24}}
    data = json.dumps(echoed).encode()
    with connect(impatient) as client:
        client.sendall(head(len(data), "/v1/responses") + data)
        assert client.recv(12) == b"HTTP/1.1 200"
        sockets = psutil.Process(impatient.process.pid).net_connections
        wait_for(lambda: all(each.raddr != client.getsockname() for each in sockets()))
        assert len(rest_of(client)) < 2**24


def test_endless_headers_are_refused(cramped):
    with connect(cramped) as client:
        client.sendall(b"GET /health HTTP/1.1\r\nCookie: " + b"x" * 2**16)
        assert rest_of(client).startswith(b"HTTP/1.1 431")


@pytest.mark.parametrize("sent", [b"", head(100) + b"{"], ids=["silent", "half a body"])
def test_stalled_connections_give_way_at_the_descriptor_limit(cramped, sent):
    with ExitStack() as stack:
        first = stack.enter_context(connect(cramped))
        for _ in range(400):
            stack.enter_context(connect(cramped)).sendall(sent)
        assert httpx.post(cramped.url + CHAT, json=SHORT, trust_env=False, timeout=60).is_success
        assert rest_of(first).startswith(b"HTTP/1.1 503")
        assert psutil.Process(cramped.process.pid).num_fds() < 200
    cramped.logged("connections are open")
    assert sum("connections are open" in line for line in cramped.log) in (1, 2)
    assert not any("accept" in line for line in cramped.log)


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="it changes another process's limit")
def test_running_out_of_descriptors_is_one_line_of_the_log(tiny, tmp_path):
    with Server("-m", tiny.folder, "--kv-cache-mib", 8, env=without_uvloop(tmp_path)) as server:
        pid = server.process.pid
        limits = resource.prlimit(pid, resource.RLIMIT_NOFILE)
        resource.prlimit(pid, resource.RLIMIT_NOFILE, (3, limits[1]))
        with connect(server) as client:
            server.logged("accept")
            resource.prlimit(pid, resource.RLIMIT_NOFILE, limits)
            client.sendall(HEALTH)
            assert b"200 OK" in client.recv(4096)
    assert sum("accept" in line for line in server.log) == 1


def test_bodies_in_progress_share_a_budget(cramped):
    large = SHORT | {"user": "x" * (LIMIT // 2)}
    path = "/v1/completions"  # which no other test's line of the log has
    with ExitStack() as stack:
        clients = [stack.enter_context(connect(cramped)) for _ in range(33)]
        for client in clients:
            client.sendall(head(LIMIT, path) + b" " * (LIMIT - 1))
        [refused, *_], _, _ = select.select(clients, [], [], 60)
        assert refused.recv(4096).startswith(b"HTTP/1.1 429")
        assert cramped.http.post(CHAT, json=SHORT).status_code == 200
    cramped.logged(f"POST {path} (429|499)", count=len(clients))
    assert cramped.http.post(CHAT, json=large).status_code == 200
