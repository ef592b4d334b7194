"""Keeps other machines out of the gRPC port that Ray Serve opens in every replica.

Ray Serve opens it on every interface, even in a cluster that is otherwise on loopback, and has no
setting for that. It unpickles what arrives there. Our calls do not use it.
"""

import os
import socket
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

_TLS_FILES = ("RAY_TLS_SERVER_CERT", "RAY_TLS_SERVER_KEY", "RAY_TLS_CA_CERT")


@contextmanager
def sealed() -> Iterator[None]:
    """A port that Ray opens in this block admits no client, and is closed at the block's end.

    Closing alone would come too late, so the port demands a certificate that no client has.
    """
    earlier = _public_listeners()
    with tempfile.NamedTemporaryFile(suffix=".pem", buffering=0) as pem:
        pem.write(_throwaway_certificate())
        with _environment({"RAY_USE_TLS": "1", **dict.fromkeys(_TLS_FILES, pem.name)}):
            yield
    for descriptor in _public_listeners() - earlier:
        # gRPC will close the descriptor itself, so it must stay open, on a socket that is idle.
        with socket.socket(type=socket.SOCK_DGRAM) as idle:
            os.dup2(idle.fileno(), descriptor, inheritable=False)


def _public_listeners() -> set[int]:
    """The descriptors of this process's TCP sockets that are bound to every interface."""
    found = set()
    for entry in Path("/dev/fd").iterdir():
        with suppress(OSError):  # it is no socket, or has been closed
            borrowed = socket.socket(fileno=int(entry.name))
            try:
                match borrowed.type, borrowed.getsockname():
                    case socket.SOCK_STREAM, ("::" | "0.0.0.0", port, *_) if port:
                        found.add(borrowed.fileno())
            finally:
                borrowed.detach()
    return found


def _throwaway_certificate() -> bytes:
    """A new key and its self-signed certificate, as PEM. It expires at once."""
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
    name = x509.Name.from_rfc4514_string("CN=treadle")
    certificate = x509.CertificateBuilder(name, name, key.public_key(), 1, now, now)
    pem = serialization.Encoding.PEM
    return certificate.sign(key, hashes.SHA256()).public_bytes(pem) + key.private_bytes(
        pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )


@contextmanager
def _environment(values: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in values if name in os.environ}
    os.environ.update(values)
    try:
        yield
    finally:
        for name in values:
            del os.environ[name]
        os.environ.update(before)
