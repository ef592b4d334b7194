"""Whether the models can generate."""

import asyncio
import logging

import treadle
from treadle.server.errors import without_paths
from treadle.server.hosting import PROBE_SALT, Host, Served

_DEEP_SECONDS = 30
_log = logging.getLogger("treadle.server")


class Health:
    """Each check gives what is wrong, or None."""

    def __init__(self, host: Host) -> None:
        self._host = host
        self._probe: asyncio.Task[str | None] | None = None

    def glance(self) -> str | None:
        """A failed reply may be its own fault or the engine's, so it starts a probe to tell."""
        if any(served.current.is_suspect for served in self._host):
            self._shared_probe()
        for served in self._host:
            version = served.current
            if not version.manager.is_running():
                return f"the engine of {served.name} has stopped: reload it, or restart the server"
            if version.fault:
                return version.fault
        return None

    async def deep(self) -> str | None:
        return await asyncio.shield(self._shared_probe())

    def _shared_probe(self) -> asyncio.Task[str | None]:
        """The route needs no key, so its callers must not be able to fill the queue."""
        if self._probe is None or self._probe.done():
            self._probe = asyncio.create_task(self._probe_all())
        return self._probe

    async def _probe_all(self) -> str | None:
        try:
            async with asyncio.timeout(_DEEP_SECONDS):
                faults = [await _fault_of(served) for served in self._host]
        except TimeoutError:  # a busy engine is not a broken one, so this is not remembered
            return f"no token came in {_DEEP_SECONDS} seconds"
        return next(filter(None, faults), None)


async def _fault_of(served: Served) -> str | None:
    with served.use() as version:
        fault = None
        try:
            await version.model.agenerate([0], max_new_tokens=1, cache_salt=PROBE_SALT)
        except treadle.TreadleError as error:
            fault = f"{served.name} cannot generate: {error}"
            if not version.fault:
                _log.error("%s", fault)
            fault = without_paths(fault)
        version.fault, version.is_suspect = fault, bool(fault)
        return fault
