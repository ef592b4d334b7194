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
from treadle.system.machine import Company
from treadle.weights import Progress

PROBE_SALT = "treadle probe"  # so that no client is told of a cache hit on a check
_log = logging.getLogger("treadle.server")


class Version:
    """One load of a model, which has shown that it can generate."""

    def __init__(
        self,
        source: str,
        settings: ServerSettings,
        number: int,
        company: Company,
        progress: Progress | None = None,
    ) -> None:
        self.number, self.created = number, int(time.time())
        self.users = 0
        self.is_suspect = False  # a reply has failed, and no probe has succeeded since
        self.fault: str | None = None  # why the last probe failed
        given = {name: value for name, value in settings.load_options.items() if value is not None}
        options = {**given, "_company": company}
        if settings.watch or number > 1:
            options.setdefault("warmup", True)  # reads any vision tower, before it is overwritten
        with ExitStack() as owned:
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
        self,
        name: str,
        source: str,
        settings: ServerSettings,
        more_models: int,
        progress: Progress | None,
    ) -> None:
        self.name, self.source, self._settings = name, source, settings
        self.tried = model_files.signature(source)  # of the files, at the last attempt to load
        self._whole = self.tried  # the last that were one model's, by which new shards are known
        if settings.watch:
            model_files.check_finished(self.tried)
        company = Company(more_models, will_be_swapped=settings.watch)
        self.current = Version(source, settings, 1, company, progress)
        self._pool_mib = self.current.model.stats().pool_mib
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
                new = await asyncio.to_thread(self._load_next, self.tried)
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
            if (context := new.model.config.context) != old.model.config.context:
                _log.info("%s now has a context of %d", self.name, context)
            if new.model.stats().mmap > old.model.stats().mmap:
                _log.warning("%s is now mapped, as it did not fit beside the old one", self.name)

    def _load_next(self, files: model_files.Signature) -> Version:
        model_files.check_all_replaced(files, self._whole)
        model_files.check_finished(files)
        company = Company(len(self._settings.sources), earlier_pool_mib=self._pool_mib)
        try:
            new = Version(self.source, self._settings, self.current.number + 1, company)
        except treadle.TreadleError:
            # If no shard is missing, short or changing, what comes next must replace them all.
            is_full = model_files.weight_sizes(files) == model_files.weight_sizes(self._whole)
            if is_full and model_files.signature(self.source) == files:
                self._whole = files
            raise
        if model_files.signature(self.source) != files:  # so it may not have read the checked ones
            new.close()
            raise model_files.UnsettledError("its files are still being written")
        self._whole = files
        return new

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
            for number, (name, source) in enumerate(settings.models.items(), start=1):
                more = len(settings.models) - number
                self._served[name] = Served(name, source, settings, more, progress)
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
