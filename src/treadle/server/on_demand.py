"""Loads models when requests name them, and unloads them to stay within a memory budget.

Apart from planning, loading and closing, all of this runs on the event loop.
"""

import asyncio
import logging
import math
import time
from collections.abc import AsyncIterator, Coroutine, Iterable, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import treadle
from treadle.server.allocator import release_free_memory
from treadle.server.api_error import ApiError, without_paths
from treadle.server.keep_alive import DURATION_RULE
from treadle.server.served_model import ServedModel
from treadle.server.settings import ServerSettings

_log = logging.getLogger("treadle.server")


@dataclass(eq=False)
class Resident:
    """A model that is in memory, or on its way there."""

    local: "treadle.LocalModel"
    keep_alive: float  # seconds
    size: int = 0  # bytes, once it is planned
    served: ServedModel | None = None  # once it is loaded
    users: int = 0  # requests that are using it, or waiting for its load
    last_used: float = field(default_factory=time.monotonic)
    loading: asyncio.Task[None] = field(init=False)
    closing: asyncio.Task[None] | None = None
    failure: ApiError | None = None
    timer: asyncio.TimerHandle | None = None

    @property
    def seconds_left(self) -> float:
        """Until it is unloaded. The count starts when its last request ends."""
        is_idle = self.served and not self.users
        return self.keep_alive - (time.monotonic() - self.last_used if is_idle else 0)


class OnDemandModels:
    """The models that come and go. They load one at a time, in the order that they were asked for.

    A load that needs the memory of a busy model holds that model's new requests back, so it waits
    only for those that had begun. Meanwhile later loads pass it, if they leave it its room.
    """

    def __init__(self, settings: ServerSettings, budget: int) -> None:
        self._settings, self.budget = settings, budget
        self.residents: dict[str, Resident] = {}  # by name: those that take requests
        self.loads = self.failed_loads = self.unloads = 0
        self._in_memory: set[Resident] = set()  # from the start of a load to the end of a close
        self._waiting: list[Resident] = []  # to be loaded, in order of arrival
        self._giving_way: list[Resident] = []  # to the first of those
        self._is_loading = False
        self._change = asyncio.Event()
        self._tasks: set[asyncio.Task[None]] = set()  # the loop holds its tasks only weakly

    @property
    def reserved(self) -> int:
        """The bytes of the budget that are taken."""
        return sum(resident.size for resident in self._in_memory)

    @asynccontextmanager
    async def use(
        self, local: "treadle.LocalModel", keep_alive: float | None
    ) -> AsyncIterator[ServedModel]:
        """Gives a model, after loading it if need be, and keeps it to the end of the block."""
        if keep_alive is not None and math.isnan(keep_alive):
            raise ApiError(f"keep_alive: {DURATION_RULE}", param="keep_alive")
        while (resident := self.residents.get(local.name)) in self._giving_way:
            await self._change.wait()
        if resident is None or _is_outdated(resident, local):
            resident = self._add(local, resident)
        if keep_alive is not None:
            resident.keep_alive = keep_alive
        with self._held(resident):
            try:
                await asyncio.shield(resident.loading)
                if resident.served is None:
                    failure = resident.failure or ApiError("the server is shutting down", 503)
                    raise ApiError(str(failure), failure.status, code=failure.code, param="model")
                yield resident.served
            finally:
                resident.last_used = time.monotonic()
                if resident.served and resident.served.current.is_suspect:
                    self._spawn(self._probe(resident))

    async def unload(self, name: str) -> None:
        """Frees a model now or, if it is busy, when its requests have ended."""
        if resident := self.residents.get(name):
            resident.keep_alive = 0
            self._settle(resident)
            if resident.closing:
                await asyncio.shield(resident.closing)

    def retire(self, name: str) -> None:
        """Makes the next request load this model afresh."""
        if resident := self.residents.pop(name, None):
            self._settle(resident)

    async def probe(self) -> None:
        """Has each loaded model generate a token, and retires those that cannot."""
        for resident in list(self.residents.values()):
            await self._probe(resident)

    async def close(self) -> None:
        for name in list(self.residents):
            self.retire(name)
        while self._tasks:  # a load that ends starts its own close
            await asyncio.wait(self._tasks)

    def _add(self, local: "treadle.LocalModel", outdated: Resident | None) -> Resident:
        self.retire(local.name)
        keep_alive = outdated.keep_alive if outdated else self._settings.default_keep_alive
        resident = self.residents[local.name] = Resident(local, keep_alive)
        resident.loading = self._spawn(self._load(resident))
        return resident

    @contextmanager
    def _held(self, resident: Resident) -> Iterator[None]:
        resident.users += 1
        self._settle(resident)
        try:
            yield
        finally:
            resident.users -= 1
            self._settle(resident)

    def _settle(self, resident: Resident) -> None:
        """Decides the future of a model whose state has changed."""
        if resident.timer:
            resident.timer.cancel()
        if resident.users or resident.closing:
            return
        if resident not in self._in_memory:  # all have left before its load began
            resident.loading.cancel()
            self._forget(resident)
        elif resident.served:
            left = resident.seconds_left if self._takes_requests(resident) else 0
            if left <= 0:
                self._close(resident)
            elif left < math.inf:
                resident.timer = asyncio.get_running_loop().call_later(left, self._settle, resident)
        self._announce()

    async def _load(self, resident: Resident) -> None:
        name = resident.local.name
        try:
            plan = await asyncio.to_thread(self._plan, resident.local)
            resident.size = plan.size
            async with self._turn(resident):
                await self._relieve_system(plan.size)
                self._in_memory.add(resident)
                started = time.monotonic()
                resident.served = await asyncio.to_thread(self._open, resident.local, plan)
        except Exception as error:  # a broken file can fail in any way
            _log.warning("%s cannot be loaded: %s", name, error)
            self.failed_loads += 1
            resident.failure = _load_failure(name, error)
        else:
            self.loads += 1
            resident.last_used = time.monotonic()
            _log.info("%s loaded in %.2fs", name, resident.last_used - started)
            self._settle(resident)
        if resident.failure:  # out here, the error no longer holds what was half loaded
            self._close(resident)

    def _plan(self, local: "treadle.LocalModel") -> "treadle.MemoryPlan":
        options = self._settings.on_demand_options
        options["tokenizer_process"] = True
        if options.get("context") and local.context:
            options["context"] = min(options["context"], local.context)
        try:
            return treadle.plan_memory(local.source, self.budget, **options)
        except treadle.ResourceError as error:
            message = f"{error}. See --memory-budget-mib"
            raise ApiError(message, code="model_too_large") from None

    def _open(self, local: "treadle.LocalModel", plan: "treadle.MemoryPlan") -> ServedModel:
        settings = replace(self._settings, watch=False)
        return ServedModel(local.name, local.source, settings, plan.options)

    @asynccontextmanager
    async def _turn(self, resident: Resident) -> AsyncIterator[None]:
        """Waits until the budget has room for a model, and keeps other loads out of the block."""
        self._waiting.append(resident)
        try:
            while self._is_loading or not self._make_room(resident):
                await self._change.wait()
        finally:
            if resident is self._waiting[0]:
                self._giving_way = []
            self._waiting.remove(resident)
            self._announce()
        self._is_loading = True
        try:
            yield
        finally:
            self._is_loading = False
            self._announce()

    def _make_room(self, resident: Resident) -> bool:
        """Whether a model may load now. If not, this begins to unload what can go for it."""
        excess, first = self.reserved + resident.size - self.budget, self._waiting[0]
        if resident is first:
            chosen = self._giving_way = self._choose_to_unload(excess, self._in_memory)
            self._announce()
        elif any(each.users for each in self._giving_way):
            promised = self._in_memory.intersection(self._giving_way)
            excess += max(first.size - sum(each.size for each in promised), 0)
            chosen = self._choose_to_unload(excess, self._in_memory - promised)
        else:  # the first is about to load
            return False
        if sum(each.size for each in chosen) >= excess and not any(each.users for each in chosen):
            for each in chosen:
                self._close(each)
        return excess <= 0

    async def _relieve_system(self, size: int) -> None:
        """Unloads idle models if other programs have taken memory since the budget was set."""
        while self._in_memory and size > await asyncio.to_thread(self._available):
            idlest = min(self._in_memory, key=self._urgency, default=None)
            if idlest is None or idlest.users:
                break
            await asyncio.shield(self._close(idlest))

    def _choose_to_unload(self, excess: int, among: Iterable[Resident]) -> list[Resident]:
        """The first models in order of urgency that free `excess` bytes, less any not needed."""
        chosen: list[Resident] = []
        for resident in sorted(among, key=self._urgency):
            if excess > 0:
                chosen.append(resident)
                excess -= resident.size
        for resident in reversed(chosen.copy()):
            if excess + resident.size <= 0:
                chosen.remove(resident)
                excess += resident.size
        return chosen

    def _available(self) -> int:
        return treadle.available_memory(**self._settings.on_demand_options)

    def _urgency(self, resident: Resident) -> tuple[bool, bool, float]:
        """Orders models for unloading. Busy ones that were chosen stay so, or none might drain."""
        is_leaving = resident in self._giving_way or not self._takes_requests(resident)
        return resident.users > 0, not is_leaving, resident.last_used

    async def _probe(self, resident: Resident) -> None:
        if resident.served and self._takes_requests(resident):
            with self._held(resident):
                if await resident.served.probe():
                    self._forget(resident)

    def _close(self, resident: Resident) -> asyncio.Task[None]:
        async def free() -> None:
            try:
                if resident.served:
                    await resident.served.close()
                    # The last reference to a tokenizer takes a while to drop.
                    await asyncio.to_thread(setattr, resident, "served", None)
                    self.unloads += 1
                if resident in self._in_memory:
                    await asyncio.to_thread(release_free_memory)
            finally:
                self._in_memory.discard(resident)
                self._announce()
            if not resident.failure:
                _log.info("%s is unloaded", resident.local.name)

        self._forget(resident)
        if resident.timer:
            resident.timer.cancel()
        resident.closing = resident.closing or self._spawn(free())
        return resident.closing

    def _takes_requests(self, resident: Resident) -> bool:
        return self.residents.get(resident.local.name) is resident

    def _forget(self, resident: Resident) -> None:
        if self._takes_requests(resident):
            del self.residents[resident.local.name]
            self._announce()

    def _announce(self) -> None:
        """Wakes all who wait for a model to go, or for room."""
        self._change.set()
        self._change = asyncio.Event()

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task


def _is_outdated(resident: Resident, local: "treadle.LocalModel") -> bool:
    """Whether its files have changed, or a part of it has died."""
    if resident.served and resident.served.current.stopped_part():
        return True
    return resident.local.digest != local.digest


def _load_failure(name: str, error: Exception) -> ApiError:
    is_ours = isinstance(error, treadle.TreadleError)
    cause = without_paths(str(error)) if is_ours else "the server's log has the cause"
    message = f"{name} cannot be loaded: {cause}"
    if isinstance(error, ApiError):
        return ApiError(message, error.status, code=error.code)
    status = 503 if isinstance(error, treadle.ResourceError) else 500
    return ApiError(message, status, code="load_failed")
