"""Runs copies of the server on Ray Serve, behind one address."""

import logging
import re
import secrets
import signal
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from treadle.cluster.connection import check_extra, explained
from treadle.cluster.workers import WorkerPlan, anchored, connect, reserved
from treadle.errors import InputError

if TYPE_CHECKING:
    from starlette.types import ASGIApp

    from treadle.server import ServerSettings

_log = logging.getLogger("treadle.server")
_ANY_NUMBER = 1 << 16  # of requests in a replica: its own queue has the limit, and answers 429


def serve(settings: "ServerSettings", address: str, replicas: int | None) -> None:
    """Listens and routes in this process until a signal, and then removes the replicas."""
    if settings.on_demand:  # each node has other models, and other memory
        raise InputError("--on-demand does not run on Ray: give the models with -m")
    check_extra()
    from treadle import server

    with ExitStack() as stack:

        def start(settings: "ServerSettings") -> "ASGIApp":
            on_sigterm = signal.getsignal(signal.SIGTERM)
            workers = stack.enter_context(connect(address, settings.load_options, replicas))
            signal.signal(signal.SIGTERM, on_sigterm)  # Ray has put its own there
            _log.info("Starting %s", workers)
            # This imports Ray, which must wait until `connect` has set the variables that it reads.
            from treadle.cluster.load_balancer import LoadBalancer

            return LoadBalancer(settings, stack.enter_context(_deployed(settings, workers)))

        server.serve(settings, start)


@contextmanager
def _deployed(settings: "ServerSettings", workers: WorkerPlan) -> Iterator[list[Any]]:
    """Starts the replicas, and yields their handles.

    Each is a Ray Serve application of its own, since a call cannot be aimed at one replica of many.
    """
    import ray
    from ray import serve

    from treadle.cluster.replica import Replica
    from treadle.server.middleware import is_loopback

    logging.getLogger("ray.serve").disabled = True
    sources = tuple(map(anchored, settings.sources))
    deployment = serve.deployment(
        Replica,
        ray_actor_options=workers.ray_options(),
        max_ongoing_requests=_ANY_NUMBER,
        max_constructor_retry_count=1,
        health_check_period_s=2,
        graceful_shutdown_wait_loop_s=0.1,  # the load balancer has drained by then
        logging_config={"enable_access_log": False},
    )
    hosts = settings.allowed_hosts
    if not is_loopback(settings.host) and (hosts or not settings.api_key):
        hosts += (socket.gethostname(),)  # a replica checks it too, and its machine has another
    own = replace(settings, sources=sources, names=tuple(settings.models), allowed_hosts=hosts)
    bound = deployment.bind(own, workers)
    # We hold this port, so whatever has this name was left by a server that was killed.
    place = ray.get_runtime_context().get_node_id()[:12], settings.host
    prefix = f"treadle-{'-'.join(place)}-{settings.port or secrets.token_hex(4)}-"
    prefix = re.sub(r"[^\w-]", "_", prefix)  # Ray makes a class's name of it

    def remove() -> None:
        for name in serve.status().applications:
            if name.startswith(prefix):
                serve.delete(name)

    try:
        remove()
        with reserved(workers):
            pass  # there is room
        serve.start(proxy_location="Disabled")  # Ray's proxies would open ports with no guards
        names = [f"{prefix}{number}" for number in range(workers.count)]
        try:
            handles = serve.run_many([serve.RunTarget(bound, name, None) for name in names])
        except RuntimeError as error:
            apps = [each for name, each in serve.status().applications.items() if name in names]
            causes = [each.message for app in apps for each in app.deployments.values()]
            raise explained("starting a replica", "\n".join([str(error), *causes])) from error
        yield handles
    finally:
        remove()
        status = serve.status()
        if not (status.applications or status.proxies):  # or the next user would get no proxies
            serve.shutdown()  # type: ignore[no-untyped-call]
