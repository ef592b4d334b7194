"""Finds the model that a request names, among those given at the start and those on demand."""

import asyncio
import logging
import math
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import ExitStack, asynccontextmanager, nullcontext, suppress
from dataclasses import dataclass
from typing import Literal, TypeAlias

import treadle
from treadle.server.api_error import ApiError, without_paths
from treadle.server.on_demand import OnDemandModels
from treadle.server.served_model import LoadedModel, ServedModel
from treadle.server.settings import MAX_NAME_LENGTH, MIB, ServerSettings, local_path
from treadle.weights import Progress

_PROBE_SECONDS = 30
_BUDGET_SHARE = 0.9  # of the memory that is available at the start
_log = logging.getLogger("treadle.server")
_Named: TypeAlias = "ServedModel | treadle.LocalModel"


@dataclass(frozen=True)
class Lease:
    """A request's hold on a loaded model."""

    served: ServedModel
    version: LoadedModel
    load_seconds: float  # for which the request waited

    @property
    def name(self) -> str:
        return self.served.name

    @property
    def model(self) -> treadle.Model:
        return self.version.model


@dataclass(frozen=True)
class ModelStatus:
    """A model that requests may name, and whether it is in memory."""

    name: str
    source: str  # for `treadle.load`, and never for a client
    state: Literal["unloaded", "loading", "loaded"]
    local: "treadle.LocalModel | None"
    is_pinned: bool = False  # it was given at the start, and is never unloaded
    served: ServedModel | None = None
    memory_bytes: int = 0
    expires_at: float | None = None  # in Unix time. None is never


class ModelRegistry:
    """All the models that requests may name. Making it loads the pinned ones."""

    def __init__(self, settings: ServerSettings, progress: Progress | None = None) -> None:
        for source in settings.sources if settings.watch else ():
            if local_path(source) is None:
                message = f"--watch needs a file or a folder, and {source} is neither"
                raise treadle.InputError(message)
        self._watches = settings.watch
        self._probe: asyncio.Task[str | None] | None = None
        self._pinned: dict[str, ServedModel] = {}
        self._locals: dict[str, treadle.LocalModel] = {}  # what pinned models are in the catalogue
        self.budget = _budget(settings)  # bytes
        left = self.budget
        with ExitStack() as on_failure:
            for number, (name, source) in enumerate(settings.models.items(), start=1):
                options = dict(settings.load_options)
                options["adapters"] = settings.adapters if number == 1 else {}
                if settings.on_demand:
                    copies = 2 if settings.watch else 1  # its next version loads beside it
                    options |= {"reloadable": settings.watch, "tokenizer_process": True}
                    try:
                        plan = treadle.plan_memory(source, left // copies, progress, **options)
                    except treadle.ResourceError as error:
                        message = f"{name} cannot be loaded: {error}. See --memory-budget-mib"
                        raise treadle.ResourceError(message) from None
                    options, left = plan.options, left - copies * plan.size
                else:
                    options["later_models"] = len(settings.models) - number
                self._pinned[name] = ServedModel(name, source, settings, options, progress)
                version = self._pinned[name].current
                on_failure.callback(version.close)
                if settings.on_demand and local_path(source) is None:  # it is downloaded by now
                    with suppress(treadle.TreadleError):
                        self._locals[name] = treadle.LocalModel.of(source)
                stats, context = version.model.stats(), version.model.config.context
                threads = f"{stats.threads} thread{'' if stats.threads == 1 else 's'}"
                _log.info("%s: context %d, %s, %s", name, context, threads, stats.kernels)
            on_failure.pop_all()
        self.names = list(self._pinned)
        self.on_demand = OnDemandModels(settings, left) if settings.on_demand else None
        if self.on_demand:
            _log.info("Local models load on demand, within %d MiB", left // MIB)

    def __iter__(self) -> Iterator[ServedModel]:
        """The models that are loaded."""
        residents = list(self.on_demand.residents.values()) if self.on_demand else []
        return iter([*self._pinned.values(), *filter(None, (each.served for each in residents))])

    def find(self, name: str | None) -> ServedModel:
        """The loaded model that has this name or an adapter of it, or without a name the first."""
        found = self.pinned(name) or next((s for s in self if not name or name == s.name), None)
        if found is None:
            message = f"the model {name!r:.100} is not loaded" if name else "no model is loaded"
            raise ApiError(message, 404, code="model_not_loaded", param="model")
        return found

    def pinned(self, name: str | None) -> ServedModel | None:
        """The pinned model that has this name. None if it is left to those on demand.

        Without those, a lone model has every name, unless one might be meant for an adapter.
        """
        pinned = list(self._pinned.values())
        is_lone = len(pinned) == 1 and not (self.on_demand or pinned[0].has_had_adapters)
        if not name or is_lone:
            return pinned[0] if pinned else None
        found = self._pinned.get(name) or next((s for s in pinned if s.adapter_named(name)), None)
        found = found or next((s for s in pinned if s.source == name), None)
        found = found or self._pinned.get(name.removesuffix(":latest"))  # as Ollama's apps write it
        if found is None and not self.on_demand:
            names = [*self.names, *(adapter for served in pinned for adapter in served.adapters)]
            message = f"there is no model {name!r:.100}: the models are {', '.join(names)}"
            raise ApiError(message, 404, code="model_not_found", param="model")
        return found

    @asynccontextmanager
    async def use(self, name: str | None, keep_alive: float | None = None) -> AsyncIterator[Lease]:
        """Loads a model if need be, and keeps it to the end of the block.

        Blocks must not nest: the inner might wait for room that the outer holds.
        """
        started, found = time.monotonic(), await self._look_up(name)
        async with (
            nullcontext(found)
            if isinstance(found, ServedModel)
            else self._on_demand.use(_runnable(found), keep_alive)
        ) as served:
            with served.use() as version:
                yield Lease(served, version, time.monotonic() - started)

    async def unload(self, name: str | None) -> None:
        """Frees a model now or, if it is busy, when its requests have ended. A pinned one stays."""
        if self.on_demand and name in self.on_demand.residents:  # its files may be gone
            await self.on_demand.unload(name or "")
        elif not isinstance(found := await self._look_up(name), ServedModel):
            await self._on_demand.unload(found.name)

    async def reload(self, name: str | None) -> None:
        """Loads a model's files again. Requests that have begun end on the old version."""
        if isinstance(found := await self._look_up(name), ServedModel):
            await found.reload()
        else:
            self._on_demand.retire(found.name)
            async with self.use(found.name):
                pass

    async def status(self, name: str | None) -> ModelStatus:
        """The state of the model that has this name. It loads nothing."""
        return self._status(await self._look_up(name))

    async def statuses(self) -> list[ModelStatus]:
        """The pinned models, and then all that can be loaded on demand. It loads nothing."""
        others: dict[str, treadle.LocalModel] = {}
        if self.on_demand:
            listed = await asyncio.to_thread(treadle.local_models)
            others = {local.name: local for local in listed if not local.problem}
            others |= {name: each.local for name, each in self.on_demand.residents.items()}
        unpinned = (local for local in others.values() if not self._pinned_copy(local))
        return [*map(self._status, self._pinned.values()), *map(self._status, unpinned)]

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Watches the models' files, if the settings say so, and closes the models at the end."""
        stop, pinned = asyncio.Event(), self._pinned.values()
        watchers = [asyncio.create_task(served.watch(stop)) for served in pinned if self._watches]
        try:
            yield
        finally:
            stop.set()
            await asyncio.gather(*watchers, return_exceptions=True)
            if self.on_demand:
                await self.on_demand.close()
            for served in pinned:
                await served.close()

    def known_fault(self) -> str | None:
        """Says at once why a pinned model cannot generate, or None. Any other is just replaced.

        A failed reply may be its own fault or the engine's, so it starts a probe to tell.
        """
        if any(served.current.is_suspect for served in self._pinned.values()):
            self._shared_probe()
        for served in self._pinned.values():
            if part := served.current.stopped_part():
                return f"the {part} of {served.name} has stopped: reload it, or restart the server"
            if served.current.fault:
                return served.current.fault
        return None

    async def probe(self) -> str | None:
        """Has every loaded model generate a token, and gives a pinned one's fault, or None."""
        return await asyncio.shield(self._shared_probe())

    @property
    def _on_demand(self) -> OnDemandModels:
        assert self.on_demand, "only with it does a name lead to the catalogue"
        return self.on_demand

    async def _look_up(self, name: str | None) -> _Named:
        """A client's name is only ever looked up in the catalogue, and never opened or fetched."""
        if served := self.pinned(name):
            return served
        wanted = (name or treadle.DEFAULT_MODEL)[:MAX_NAME_LENGTH]
        try:
            local = await asyncio.to_thread(treadle.find_local_model, wanted)
        except treadle.TreadleError as error:
            if not name:
                message = "model is required: /v1/models lists the models"
                raise ApiError(message, param="model") from None
            message = without_paths(str(error))
            raise ApiError(message, 404, code="model_not_found", param="model") from None
        return self._pinned_copy(local) or local

    def _pinned_copy(self, local: "treadle.LocalModel") -> ServedModel | None:
        """The pinned model that has a local one's name, or was loaded from it."""
        names = (name for name, own in self._locals.items() if own.name == local.name)
        return self.pinned(next(names, local.name))

    def _status(self, found: _Named) -> ModelStatus:
        if isinstance(found, ServedModel):
            stats, local = found.current.model.stats(), self._locals.get(found.name)
            size = int((stats.weights_mib + stats.pool_mib) * MIB)
            return ModelStatus(found.name, found.source, "loaded", local, True, found, size)
        resident = self._on_demand.residents.get(found.name)
        if not (resident and resident.served):
            return ModelStatus(
                found.name, found.source, "loading" if resident else "unloaded", found
            )
        left = resident.seconds_left
        return ModelStatus(
            found.name,
            found.source,
            "loaded",
            found,
            served=resident.served,
            memory_bytes=resident.size,
            expires_at=None if left == math.inf else time.time() + left,
        )

    def _shared_probe(self) -> asyncio.Task[str | None]:
        """One runs at a time: `/health` needs no key, so its callers must not fill the queue."""
        if self._probe is None or self._probe.done():
            self._probe = asyncio.create_task(self._probe_all())
        return self._probe

    async def _probe_all(self) -> str | None:
        try:
            async with asyncio.timeout(_PROBE_SECONDS):
                faults = [await served.probe() for served in self._pinned.values()]
                if self.on_demand:
                    await self.on_demand.probe()
        except TimeoutError:  # a busy engine is not a broken one, so this is not remembered
            return f"no token came in {_PROBE_SECONDS} seconds"
        return next(filter(None, faults), None)


def _budget(settings: ServerSettings) -> int:
    if not settings.on_demand:
        return 0
    available = treadle.available_memory(**settings.on_demand_options)  # which also checks them
    given = settings.memory_budget_mib
    return int(given * MIB if given else available * _BUDGET_SHARE)


def _runnable(local: "treadle.LocalModel") -> "treadle.LocalModel":
    if local.problem:
        message = f"{local.name} cannot run: {without_paths(local.problem)}"
        raise ApiError(message, code="model_not_supported", param="model")
    return local
