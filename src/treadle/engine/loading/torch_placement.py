"""Places a model on a torch device, whole or in part. Importing this takes seconds."""

from dataclasses import replace
from typing import Any

from treadle.backends import Backend, Footprint
from treadle.backends.cpu import footprint
from treadle.backends.split import SplitBackend, count_layers, split_trace
from treadle.backends.torch import devices, memory
from treadle.backends.torch.backend import TorchBackend
from treadle.backends.torch.settings import Settings
from treadle.engine.loading import promises
from treadle.engine.loading.budget import DEFAULT_SHARE, Budget, Device, plan
from treadle.engine.loading.placement import Placement
from treadle.engine.loading.traced import TracedModel
from treadle.graph import Trace
from treadle.options.loading import LoadOptions
from treadle.scheduling import Limits
from treadle.weights import Progress

_CUDA_SHARE = 0.8  # the rest is for a vision tower, new weights and fragmentation
_AMPLE = 2**60


class TorchPlacement(Placement):
    """On one torch device."""

    has_lazy_pool = False

    def __init__(self, setup: LoadOptions, settings: Settings) -> None:
        super().__init__(setup)
        self.settings = settings

    def for_model(self, traced: TracedModel) -> Placement:
        layers = self.setup.gpu_layers
        if layers == 0:
            return Placement(replace(self.setup, device="cpu", backend="native"))
        if layers is not None and layers < count_layers(traced.trace):
            return SplitPlacement(self.setup, self.settings)
        return self

    def footprint(self, traced: TracedModel) -> Footprint:
        return self._footprint(traced.trace)

    def host_footprint(self, traced: TracedModel) -> Footprint:
        return Footprint(0, 0, 0, 0)

    def available(self) -> int:
        free = devices.free_memory(self.settings.device)
        return free if self.settings.is_cuda else min(free, promises.available_memory())

    def plan(self, traced: TracedModel, available: int) -> Budget:
        context, need = traced.checkpoint.config.context, self.footprint(traced)
        return self._plan(traced.trace, need, self.setup, context, available)

    def backend(
        self, traced: TracedModel, limits: Limits, mmap: bool, progress: Progress | None
    ) -> Backend:
        return TorchBackend(traced.trace, limits, self.settings, progress=progress)

    def successor(self, old: Backend, traced: TracedModel, limits: Limits, mmap: bool) -> Backend:
        """It takes over the pool, as there is no room for two."""
        if not isinstance(old, TorchBackend):
            return super().successor(old, traced, limits, mmap)
        return TorchBackend(traced.trace, limits, self.settings, caches=old.caches)

    def for_draft(self, target: Backend | None = None) -> Placement:
        return TorchPlacement(self.setup, self.settings)

    def stamps(self) -> tuple[str, ...]:
        return (devices.stamp(self.settings.device),)

    def facts(self) -> dict[str, Any]:
        s = self.settings
        own = {"backend": "torch", "device": s.device, "dtype": s.dtype, "kernels": s.kernels}
        return super().facts() | own

    def gauges(self) -> dict[str, Any]:
        return devices.gauges(self.settings.device)

    def _footprint(self, trace: Trace) -> Footprint:
        return memory.footprint(trace, self.settings)

    def _plan(
        self, trace: Trace, need: Footprint, setup: LoadOptions, context: int, available: int
    ) -> Budget:
        device = Device(self.settings.device, DEFAULT_SHARE)
        if self.settings.is_cuda:
            device = Device(self.settings.device, _CUDA_SHARE, promises.available_memory())
        available -= memory.scratch_bytes(trace, self.settings, setup.max_active)
        return plan(need, setup, context, available, device)


class SplitPlacement(TorchPlacement):
    """The first `gpu_layers` on a torch device, and the rest on the native kernels."""

    def footprint(self, traced: TracedModel) -> Footprint:
        return Footprint(*map(sum, zip(*self._needs(traced), strict=True)))

    def host_footprint(self, traced: TracedModel) -> Footprint:
        return self._needs(traced)[1]

    def plan(self, traced: TracedModel, available: int) -> Budget:
        """The pool has as many pages as the tighter side has room for."""
        setup, context = self.setup, traced.checkpoint.config.context
        if setup.kv_cache_mib:  # which is the size of both sides together
            whole = plan(self.footprint(traced), setup, context, _AMPLE)
            slots = whole.state_slots or None
            setup = replace(setup, kv_cache_mib=None, kv_cache_pages=whole.pages, state_slots=slots)
        near, far = self._needs(traced)
        device = self._plan(self._halves(traced.trace)[0], near, setup, context, available)
        left = promises.available_memory()
        if not self.settings.is_cuda:  # both sides draw on one memory
            pool = device.pages * setup.page_size * near.per_cached_token
            left -= near.weights + pool + device.state_slots * near.per_state
        host = plan(far, setup, context, left)
        share = far.per_cached_token / max(near.per_cached_token + far.per_cached_token, 1)
        return Budget(
            mmap=host.mmap,
            context=min(device.context, host.context),
            pages=min(device.pages, host.pages),
            state_slots=min((b.state_slots for b in (device, host) if b.state_slots), default=0),
            swap_pages=int(host.swap_pages * share),  # a swapped page holds both sides
        )

    def backend(
        self, traced: TracedModel, limits: Limits, mmap: bool, progress: Progress | None
    ) -> Backend:
        return self._build(traced, limits, mmap, progress, None)

    def successor(self, old: Backend, traced: TracedModel, limits: Limits, mmap: bool) -> Backend:
        return self._build(traced, limits, mmap, None, old)

    def facts(self) -> dict[str, Any]:
        return super().facts() | {"gpu_layers": self.setup.gpu_layers}

    def _halves(self, trace: Trace) -> tuple[Trace, Trace]:
        return split_trace(trace, self.setup.gpu_layers or 0)

    def _needs(self, traced: TracedModel) -> tuple[Footprint, Footprint]:
        first, second = self._halves(traced.trace)
        return self._footprint(first), footprint(second, self.setup.kv_type)

    def _build(
        self,
        traced: TracedModel,
        limits: Limits,
        mmap: bool,
        progress: Progress | None,
        old: Backend | None,
    ) -> SplitBackend:
        trace, mapped = traced.mapped_trace(progress) if mmap else (traced.trace, [])
        first, second = self._halves(trace)
        before = old.first if isinstance(old, SplitBackend) else None
        caches = before.caches if isinstance(before, TorchBackend) else None
        device = TorchBackend(first, limits, self.settings, progress=progress, caches=caches)
        host = self._native(second, limits, mapped, progress)
        return SplitBackend(device, host, self._footprint(first))
