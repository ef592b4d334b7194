"""Where a model runs: what it needs there, what there is, and how its back end is built."""

from dataclasses import replace
from typing import Any

from treadle import machine
from treadle.backends import Backend, Footprint
from treadle.backends.cpu import CpuBackend, footprint, instruction_set
from treadle.backends.split import SplitBackend, split_trace
from treadle.backends.torch.settings import Settings
from treadle.engine.loading.blueprint import Blueprint
from treadle.engine.loading.budget import DEFAULT_SHARE, Budget, Device, plan
from treadle.engine.loading.setup import Setup
from treadle.graph import Trace
from treadle.scheduling import Limits
from treadle.weights import Progress

_CUDA_SHARE = 0.8  # the rest is for a vision tower, new weights and fragmentation
_AMPLE = 2**60


def warm_up(backend: Backend) -> None:
    """The native back end has nothing to prepare."""
    if prepare := getattr(backend, "warmup", None):
        prepare()


class Placement:
    """On the native kernels."""

    def __init__(self, setup: Setup, beside: CpuBackend | None = None) -> None:
        """`beside` is a back end whose threads to share."""
        self.setup, self._beside = setup, beside
        self._isa, self._threads = instruction_set(), setup.threads or machine.default_threads()

    def footprint(self, blueprint: Blueprint) -> Footprint:
        return footprint(blueprint.trace, self.setup.kv_type)

    def available(self) -> int:
        return machine.available_memory()

    def plan(self, blueprint: Blueprint, available: int) -> Budget:
        context = blueprint.checkpoint.config.context
        return plan(self.footprint(blueprint), self.setup, context, available)

    def backend(
        self, blueprint: Blueprint, limits: Limits, mmap: bool, progress: Progress | None
    ) -> Backend:
        trace = blueprint.mapped_trace(progress) if mmap else blueprint.trace
        return self._native(trace, limits, mmap, progress)

    def successor(self, old: Backend, blueprint: Blueprint, limits: Limits, mmap: bool) -> Backend:
        """With new weights. The old back end must go on working if this fails."""
        return self.backend(blueprint, limits, mmap, None)

    def for_draft(self, target: Backend | None = None) -> "Placement":
        """Where a draft model runs. It takes its memory from what is `available` here."""
        return Placement(self.setup, target if isinstance(target, CpuBackend) else None)

    def stamps(self) -> tuple[str, ...]:
        """What else decides how stored keys and values were rounded."""
        return ()

    def facts(self) -> dict[str, Any]:
        """Fields of `Stats` that never change."""
        return {"threads": self._threads, "kernels": self._isa}

    def gauges(self) -> dict[str, Any]:
        """And those that do."""
        return {}

    def _native(
        self, trace: Trace, limits: Limits, mmap: bool, progress: Progress | None
    ) -> CpuBackend:
        threads, kv_types = self._beside or self._threads, self.setup.kv_type
        return CpuBackend(
            trace, limits, threads=threads, kv_types=kv_types, mmap=mmap, progress=progress
        )


class TorchPlacement(Placement):
    """On one torch device. Its imports wait until here, as they take seconds."""

    def __init__(self, setup: Setup, settings: Settings) -> None:
        super().__init__(setup)
        self.settings = settings

    def footprint(self, blueprint: Blueprint) -> Footprint:
        return self._footprint(blueprint.trace)

    def available(self) -> int:
        from treadle.backends.torch import devices

        return devices.free_memory(self.settings.device)

    def plan(self, blueprint: Blueprint, available: int) -> Budget:
        context, need = blueprint.checkpoint.config.context, self.footprint(blueprint)
        return self._plan(blueprint.trace, need, self.setup, context, available)

    def backend(
        self, blueprint: Blueprint, limits: Limits, mmap: bool, progress: Progress | None
    ) -> Backend:
        from treadle.backends.torch.backend import TorchBackend

        return TorchBackend(blueprint.trace, limits, self.settings, progress=progress)

    def successor(self, old: Backend, blueprint: Blueprint, limits: Limits, mmap: bool) -> Backend:
        """It takes over the pool, as there is no room for two."""
        from treadle.backends.torch.backend import TorchBackend

        if not isinstance(old, TorchBackend):
            return super().successor(old, blueprint, limits, mmap)
        return TorchBackend(blueprint.trace, limits, self.settings, caches=old.caches)

    def for_draft(self, target: Backend | None = None) -> Placement:
        return TorchPlacement(self.setup, self.settings)

    def stamps(self) -> tuple[str, ...]:
        from treadle.backends.torch import devices

        return (devices.stamp(self.settings.device),)

    def facts(self) -> dict[str, Any]:
        s = self.settings
        own = {"backend": "torch", "device": s.device, "dtype": s.dtype, "kernels": s.kernels}
        return super().facts() | own

    def gauges(self) -> dict[str, Any]:
        from treadle.backends.torch import devices

        return devices.gauges(self.settings.device)

    def _footprint(self, trace: Trace) -> Footprint:
        from treadle.backends.torch import memory

        return memory.footprint(trace, self.settings)

    def _plan(
        self, trace: Trace, need: Footprint, setup: Setup, context: int, available: int
    ) -> Budget:
        from treadle.backends.torch import memory

        device = Device(self.settings.device, DEFAULT_SHARE)
        if self.settings.is_cuda:
            device = Device(self.settings.device, _CUDA_SHARE, machine.available_memory())
        available -= memory.scratch_bytes(trace, self.settings, setup.max_active)
        return plan(need, setup, context, available, device)


class SplitPlacement(TorchPlacement):
    """The first `gpu_layers` on a torch device, and the rest on the native kernels."""

    def footprint(self, blueprint: Blueprint) -> Footprint:
        return Footprint(*map(sum, zip(*self._needs(blueprint), strict=True)))

    def plan(self, blueprint: Blueprint, available: int) -> Budget:
        """The pool has as many pages as the tighter side has room for."""
        setup, context = self.setup, blueprint.checkpoint.config.context
        if setup.kv_cache_mib:  # which is the size of both sides together
            whole = plan(self.footprint(blueprint), setup, context, _AMPLE)
            slots = whole.state_slots or None
            setup = replace(setup, kv_cache_mib=None, kv_cache_pages=whole.pages, state_slots=slots)
        near, far = self._needs(blueprint)
        device = self._plan(self._halves(blueprint.trace)[0], near, setup, context, available)
        left = machine.available_memory()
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
        self, blueprint: Blueprint, limits: Limits, mmap: bool, progress: Progress | None
    ) -> Backend:
        return self._build(blueprint, limits, mmap, progress, None)

    def successor(self, old: Backend, blueprint: Blueprint, limits: Limits, mmap: bool) -> Backend:
        return self._build(blueprint, limits, mmap, None, old)

    def facts(self) -> dict[str, Any]:
        return super().facts() | {"gpu_layers": self.setup.gpu_layers}

    def _halves(self, trace: Trace) -> tuple[Trace, Trace]:
        return split_trace(trace, self.setup.gpu_layers or 0)

    def _needs(self, blueprint: Blueprint) -> tuple[Footprint, Footprint]:
        first, second = self._halves(blueprint.trace)
        return self._footprint(first), footprint(second, self.setup.kv_type)

    def _build(
        self,
        blueprint: Blueprint,
        limits: Limits,
        mmap: bool,
        progress: Progress | None,
        old: Backend | None,
    ) -> SplitBackend:
        from treadle.backends.torch.backend import TorchBackend

        first, second = self._halves(blueprint.mapped_trace(progress) if mmap else blueprint.trace)
        before = old.first if isinstance(old, SplitBackend) else None
        caches = before.caches if isinstance(before, TorchBackend) else None
        device = TorchBackend(first, limits, self.settings, progress=progress, caches=caches)
        host = self._native(second, limits, mmap, progress)
        return SplitBackend(device, host, self._footprint(first))
