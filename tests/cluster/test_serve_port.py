import os
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

pytestmark = pytest.mark.extended


@contextmanager
def echo_server(host):
    """Gives the port of a gRPC server that is opened as Ray Serve opens a replica's."""
    import grpc
    from ray._common.tls_utils import add_port_to_grpc_server

    echo = {"Echo": grpc.unary_unary_rpc_method_handler(lambda request, context: request)}
    server = grpc.server(ThreadPoolExecutor(1), [grpc.method_handlers_generic_handler("T", echo)])
    port = add_port_to_grpc_server(server, f"{host}:0")
    server.start()
    try:
        yield port
    finally:
        server.stop(None).wait()


def answers(port):
    import grpc

    with grpc.insecure_channel(f"127.0.0.1:{port}", [("grpc.enable_http_proxy", 0)]) as channel:
        try:
            return channel.unary_unary("/T/Echo")(b"hello", timeout=180) == b"hello"
        except grpc.RpcError:
            return False


def is_open(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


@pytest.fixture
def sealed():
    pytest.importorskip("ray")
    from treadle.cluster.serve_port import sealed

    return sealed


def test_a_port_takes_no_call_even_before_it_is_closed(sealed, monkeypatch):
    monkeypatch.setenv("RAY_USE_TLS", "0")
    with sealed(), echo_server("127.0.0.1") as port:
        assert is_open(port)
        assert not answers(port)
    assert os.environ["RAY_USE_TLS"] == "0"
    assert "RAY_TLS_CA_CERT" not in os.environ
    with echo_server("127.0.0.1") as port:
        assert answers(port)


def test_only_new_ports_on_every_interface_are_closed(sealed):
    with socket.create_server(("", 0)) as earlier:
        with sealed():
            new, local = socket.create_server(("", 0)), socket.create_server(("127.0.0.1", 0))
            ports = [each.getsockname()[1] for each in (earlier, new, local)]
        with new, local:
            assert list(map(is_open, ports)) == [True, False, True]
