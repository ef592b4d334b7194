"""The models that are served, and the swap from one version to the next.

Apart from loading and closing, all of this runs on the event loop.
"""

import asyncio
import logging
import math
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import treadle
from treadle.server import model_files
from treadle.server.allocator import release_free_memory
from treadle.server.errors import ApiError
from treadle.server.settings import ServerSettings
from treadle.weights import Progress

PROBE_SALT = "treadle probe"  # so that no client is told of a cache hit on a check
_log = logging.getLogger("treadle.server")


class Version:
    """One load of a model, which has shown that it can generate."""

    def __init__(
        self, source: str, settings: ServerSettings, number: int, progress: Progress | None = None
    ) -> None:
        self.number, self.created = number, int(time.time())
        self.users = 0
        self.is_suspect = False  # a reply has failed, and no probe has succeeded since
        self.fault: str | None = None  # why the last probe failed
        # Reading a mapping of a file that has been cut short kills the process.
        options = {**settings.load_options, "mmap": bool(settings.load_options.get("mmap"))}
        may_change = settings.watch or number > 1
        with ExitStack() as owned:
            if may_change:
                source = owned.enter_context(model_files.private_copy(source))
            self.model = owned.enter_context(treadle.load(source, **options, progress=progress))
            _check(self.model)
            self.manager = self.model.manager(max_queue_size=settings.max_queue_size)
            if self.model.stats().device != "cpu":  # which has no kernels to compile
                self.manager.warmup()
            self.close = owned.pop_all().close


def _check(model: treadle.Model) -> None:
    out = model.generate([0], max_new_tokens=1, logprobs=1, cache_salt=PROBE_SALT)
    [(_, best)] = (out.logprobs or [])[0].top
    if not best > 1e-3 - math.log(model.config.vocab_size):  # nor is a NaN
        raise treadle.ModelError("its weights are damaged: its logits are not finite, or all alike")


class Served:
    """A name, and the version that answers to it."""

    def __init__(
        self, name: str, source: str, settings: ServerSettings, progress: Progress | None
    ) -> None:
        self.name, self.source, self._settings = name, source, settings
        self.tried = model_files.signature(source)  # of the files, at the last attempt to load
        self.current = Version(source, settings, 1, progress)
        self.failed_reloads = 0
        self._retired: set[Version] = set()
        self._reloading = asyncio.Lock()
        self._tasks: set[asyncio.Task[None]] = set()  # the loop holds its tasks only weakly

    @property
    def versions_loaded(self) -> int:
        return 1 + len(self._retired)

    @contextmanager
    def use(self) -> Iterator[Version]:
        """The current version, which stays open to the end of the block."""
        version = self.current
        version.users += 1
        try:
            yield version
        finally:
            version.users -= 1
            self._free_if_unused(version)

    async def reload(self) -> None:
        """Loads the files again, and swaps them in if they work. A cancel stops only the wait."""
        await asyncio.shield(self._keep(asyncio.create_task(self._reload())))

    async def close(self) -> None:
        await asyncio.gather(*self._tasks, return_exceptions=True)
        for version in (self.current, *self._retired):
            await asyncio.to_thread(version.close)

    async def _reload(self) -> None:
        async with self._reloading:
            old = self.current
            self.tried = model_files.signature(self.source)
            try:
                new = await asyncio.to_thread(Version, self.source, self._settings, old.number + 1)
            except Exception as error:  # a broken file can fail in any way
                self.failed_reloads += 1
                if isinstance(error, model_files.UnsettledError):
                    self.tried = {}
                message = f"{self.name} stays at version {old.number}: {error}"
                _log.warning("%s", message)
                raise ApiError(message, 409, code="reload_failed") from None
            self.current = new
            self._retired.add(old)
            self._free_if_unused(old)
            _log.info("%s is now at version %d", self.name, new.number)

    def _free_if_unused(self, version: Version) -> None:
        if version is not self.current and not version.users:
            self._keep(asyncio.create_task(self._free(version)))

    async def _free(self, version: Version) -> None:
        await asyncio.to_thread(version.close)
        await asyncio.to_thread(release_free_memory)
        self._retired.discard(version)
        _log.info("%s version %d is freed", self.name, version.number)

    def _keep(self, task: asyncio.Task[None]) -> asyncio.Task[None]:
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task


class Host:
    """Loads every model at once."""

    def __init__(self, settings: ServerSettings, progress: Progress | None) -> None:
        self._served: dict[str, Served] = {}
        with ExitStack() as on_failure:
            for name, source in settings.models.items():
                self._served[name] = Served(name, source, settings, progress)
                version = self._served[name].current
                on_failure.callback(version.close)
                stats, context = version.model.stats(), version.model.config.context
                threads = f"{stats.threads} thread{'' if stats.threads == 1 else 's'}"
                _log.info("%s: context %d, %s, %s", name, context, threads, stats.kernels)
            on_failure.pop_all()
        self.names = list(self._served)

    def __iter__(self) -> Iterator[Served]:
        return iter(self._served.values())

    def find(self, name: str | None) -> Served:
        """With one model any name reaches it. No name reaches the first."""
        if not name or len(self.names) == 1:
            return self._served[self.names[0]]
        found = self._served.get(name) or next((s for s in self if s.source == name), None)
        if found is None:
            message = f"there is no model {name!r:.100}: the models are {', '.join(self.names)}"
            raise ApiError(message, 404, code="model_not_found", param="model")
        return found
