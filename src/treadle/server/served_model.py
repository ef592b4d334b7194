"""A model that is served: loading it, swapping in new versions, and checking its health.

Apart from loading and closing, all of this runs on the event loop.
"""

import asyncio
import logging
import math
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import watchfiles

import treadle
from treadle.server import model_files
from treadle.server.allocator import release_free_memory
from treadle.server.api_error import ApiError, without_paths
from treadle.server.settings import ServerSettings, local_path
from treadle.text.tokenizer.process import ProcessCodec
from treadle.weights import Progress

_PROBE_SALT = "treadle probe"  # so that no client is told of a cache hit on a check
_SETTLE_SECONDS = 1.0  # for which changed files must stay as they are
_POLL_MS = 2000  # no event comes from a network drive, nor when a link is pointed elsewhere
_log = logging.getLogger("treadle.server")


class LoadedModel:
    """One version of a served model, which has shown that it works."""

    def __init__(self, source: str, settings: ServerSettings, number: int, **options: Any) -> None:
        self.number, self.created = number, int(time.time())
        self.users = 0  # requests that are using it
        self.is_suspect = False  # a reply has failed, and no probe has succeeded since
        self.fault: str | None = None  # why the last probe failed
        if settings.watch or number > 1:
            options.setdefault("warmup", True)  # reads any vision tower, before it is overwritten
        with ExitStack() as owned:
            self.model = owned.enter_context(treadle.load(source, **options))
            _check_logits(self.model)
            self.manager = self.model.manager(max_queue_size=settings.max_queue_size)
            if self.model.stats().device != "cpu":  # the CPU has no kernels to compile
                self.manager.warmup()
            self.close = owned.pop_all().close

    def stopped_part(self) -> str | None:
        """The part that has died, and that only a new version brings back."""
        codec = self.model.tokenizer.codec
        if isinstance(codec, ProcessCodec) and not codec.is_running:
            return "tokenizer"
        return None if self.manager.is_running() else "engine"


def _check_logits(model: treadle.Model) -> None:
    if "generate" not in model.tasks:
        model.warmup()  # which fails if its result is not finite
        return
    out = model.generate([0], max_new_tokens=1, logprobs=1, cache_salt=_PROBE_SALT)
    [(_, best)] = (out.logprobs or [])[0].top
    if not best > 1e-3 - math.log(model.config.vocab_size):  # written so that a NaN fails too
        raise treadle.ModelError("its weights are damaged: its logits are not finite, or all alike")


async def _smallest_task(model: treadle.Model) -> None:
    if "generate" in model.tasks:
        await model.agenerate([0], max_new_tokens=1, cache_salt=_PROBE_SALT)
    else:
        await (model.aembed(["a"]) if "embed" in model.tasks else model.arerank("a", ["a"]))


class ServedModel:
    """A name that clients use, and the current version of the model behind it."""

    def __init__(
        self,
        name: str,
        source: str,
        settings: ServerSettings,
        options: Mapping[str, Any],
        progress: Progress | None = None,
    ) -> None:
        """`options` are for `treadle.load`."""
        self._options = {key: value for key, value in options.items() if value is not None}
        # Their sources, by name. Each new version loads them again.
        self.adapters: dict[str, str] = dict(self._options.pop("adapters", {}))
        self.has_had_adapters = bool(self.adapters)
        later_models = self._options.pop("later_models", 0)
        self.name, self.source, self._settings = name, source, settings
        self._tried = model_files.signature(source)  # the files at the last attempt to load
        self._whole = self._tried  # the files when they were last one whole model
        if settings.watch:
            model_files.check_finished(self._tried)
        self.current = self._load(
            1, later_models=later_models, reloadable=settings.watch, progress=progress
        )
        self._pool_mib = self.current.model.stats().pool_mib
        self.failed_reloads = 0
        self._retired: set[LoadedModel] = set()
        self._reloading = asyncio.Lock()
        self._tasks: set[asyncio.Task[None]] = set()  # the loop holds its tasks only weakly

    @property
    def versions_loaded(self) -> int:
        return 1 + len(self._retired)

    def adapter_named(self, name: str | None) -> str | None:
        """The adapter that a client means. Ollama's apps add a tag to a name that has none."""
        spellings = (name, name.removesuffix(":latest")) if name else ()
        return next((each for each in spellings if each in self.adapters), None)

    @contextmanager
    def use(self) -> Iterator[LoadedModel]:
        """Gives the current version, and keeps it open to the end of the block."""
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

    async def set_adapter(self, name: str, source: str | None) -> None:
        """Adds or replaces an adapter, or without a source removes it. A cancel stops the wait."""

        async def change() -> None:
            async with self._reloading:
                model = self.current.model
                if source is None:
                    model.remove_adapter(name)
                    del self.adapters[name]
                else:
                    await asyncio.to_thread(model.add_adapter, name, source)
                    self.adapters[name], self.has_had_adapters = source, True
            _log.info(
                "%s has %s the adapter %s", self.name, "loaded" if source else "dropped", name
            )

        await asyncio.shield(self._keep(asyncio.create_task(change())))

    async def watch(self, stop: asyncio.Event) -> None:
        """Reloads when the files change. Events only wake it: their signature says if they have."""
        while not stop.is_set():
            if local := local_path(self.source):
                try:
                    async for _ in watchfiles.awatch(
                        model_files.folder_of(local[0]),
                        stop_event=stop,
                        recursive=False,
                        rust_timeout=_POLL_MS,
                        yield_on_timeout=True,
                    ):
                        await self._reload_if_changed()
                except (OSError, RuntimeError) as error:  # no such folder, or no watches left
                    _log.debug("cannot watch %s: %s", self.name, error)
                    await self._reload_if_changed()
            with suppress(TimeoutError):
                await asyncio.wait_for(stop.wait(), _POLL_MS / 1000)

    async def probe(self) -> str | None:
        """Generates a token, or does its like. Gives the fault, and remembers it, if that fails."""
        with self.use() as version:
            fault = None
            try:
                if part := version.stopped_part():
                    raise treadle.ResourceError(f"its {part} has stopped")
                await _smallest_task(version.model)
            except treadle.TreadleError as error:
                fault = f"{self.name} cannot {version.model.tasks[0]}: {error}"
                if not version.fault:
                    _log.error("%s", fault)
                fault = without_paths(fault)
            version.fault, version.is_suspect = fault, bool(fault)
            return fault

    async def close(self) -> None:
        await asyncio.gather(*self._tasks, return_exceptions=True)
        for version in (self.current, *self._retired):
            await asyncio.to_thread(version.close)

    async def _reload_if_changed(self) -> None:
        seen = model_files.signature(self.source)
        if not seen or seen == self._tried:
            return
        await asyncio.sleep(_SETTLE_SECONDS)
        if await asyncio.to_thread(model_files.writer_of, seen):
            return  # the next look may find the same files closed
        if model_files.signature(self.source) == seen != self._tried:
            with suppress(ApiError):  # it has been logged, and the next change is tried anew
                await self.reload()

    async def _reload(self) -> None:
        async with self._reloading:
            old = self.current
            self._tried = model_files.signature(self.source)
            try:
                new = await asyncio.to_thread(self._load_next, self._tried)
            except Exception as error:  # a broken file can fail in any way
                self.failed_reloads += 1
                if isinstance(error, model_files.UnsettledError):
                    self._tried = {}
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

    def _load(self, number: int, **more_options: Any) -> LoadedModel:
        options = self._options | more_options | {"adapters": self.adapters}
        return LoadedModel(self.source, self._settings, number, **options)

    def _load_next(self, files: model_files.Signature) -> LoadedModel:
        model_files.check_all_replaced(files, self._whole)
        model_files.check_finished(files)
        try:
            new = self._load(
                self.current.number + 1,
                later_models=len(self._settings.sources),
                previous_pool_mib=self._pool_mib,
                tokenizer_process=True,  # or building it would pause every stream
            )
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

    def _free_if_unused(self, version: LoadedModel) -> None:
        if version is not self.current and not version.users:
            self._keep(asyncio.create_task(self._free(version)))

    async def _free(self, version: LoadedModel) -> None:
        await asyncio.to_thread(version.close)
        await asyncio.to_thread(release_free_memory)
        self._retired.discard(version)
        _log.info("%s version %d is freed", self.name, version.number)

    def _keep(self, task: asyncio.Task[None]) -> asyncio.Task[None]:
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task
