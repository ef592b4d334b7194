"""A Ray cluster on loopback, for commands to join. Run as a module, this is its head."""

import os
import secrets
import subprocess
import sys
from contextlib import contextmanager, suppress
from types import SimpleNamespace

CPUS = 2
LOOPBACK = {"127.0.0.1", "::ffff:127.0.0.1", "::1"}


@contextmanager
def running_cluster():
    """Gives its `address`, the `env` that a command needs to join, and the head's `process`."""
    import psutil

    env = os.environ | {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
    command = [sys.executable, __file__]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, env=env, text=True, **pipes) as head:  # ends with its input
        address = head.stdout.readline().strip()
        assert address.startswith("127.0.0.1:")
        yield SimpleNamespace(address=address, env=env, process=psutil.Process(head.pid))


def workers_of(process, title):
    """Among its descendants, the processes that Ray has given this title."""
    import psutil

    found = []
    for child in process.children(recursive=True):
        with suppress(psutil.Error):
            if " ".join(child.cmdline()).startswith(f"ray::{title}"):
                found.append(child)
    return found


def hosts_of(process):
    """The addresses at both ends of every socket of a process and its descendants."""
    import psutil

    hosts = set()
    for each in [process, *process.children(recursive=True)]:
        with suppress(psutil.NoSuchProcess):
            hosts |= {end.ip for s in each.net_connections() for end in (s.laddr, s.raddr) if end}
    return hosts


def assert_all_end(processes):
    """Waits until they have exited. An orphan stays a zombie where nothing reaps it."""
    import psutil

    def is_alive(process):
        with suppress(psutil.NoSuchProcess):
            return process.status() != psutil.STATUS_ZOMBIE

    from tests.support.server import wait_for

    wait_for(lambda: not any(map(is_alive, processes)))


if __name__ == "__main__":
    del sys.path[0]  # the modules beside this one must not hide installed ones
    from treadle.cluster.connection import private_cluster

    with private_cluster(CPUS):
        import ray

        print(ray.get_runtime_context().gcs_address, flush=True)
        sys.stdin.read()
