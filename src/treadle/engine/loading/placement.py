"""Where a model runs: what it needs there, what there is, and how its back end is built."""

from typing import Any

from treadle.backends import Backend, Footprint
from treadle.backends.cpu import CpuBackend, footprint, instruction_set
from treadle.checkpoints.held import HeldFile
from treadle.engine.loading import promises
from treadle.engine.loading.budget import Budget, plan
from treadle.engine.loading.traced import TracedModel
from treadle.graph import Trace
from treadle.options.loading import LoadOptions
from treadle.scheduling import Limits
from treadle.system import machine
from treadle.weights import Progress


def warm_up(backend: Backend) -> None:
    """The native back end has nothing to prepare."""
    if prepare := getattr(backend, "warmup", None):
        prepare()


class Placement:
    """On the native kernels."""

    has_lazy_pool = True  # all of whose pages take memory only once they are used

    def __init__(self, setup: LoadOptions, beside: CpuBackend | None = None) -> None:
        """`beside` is a back end whose threads to share."""
        self.setup, self._beside = setup, beside
        self._isa, self._threads = instruction_set(), setup.threads or machine.default_threads()

    def for_model(self, traced: TracedModel) -> "Placement":
        """Itself, unless the model's size calls for another."""
        return self

    def footprint(self, traced: TracedModel) -> Footprint:
        return footprint(traced.trace, self.setup.kv_type)

    def host_footprint(self, traced: TracedModel) -> Footprint:
        """The part that the native kernels take. A torch back end fills its pool as it loads."""
        return self.footprint(traced)

    def available(self) -> int:
        return promises.available_memory(with_spare=True)

    def plan(self, traced: TracedModel, available: int) -> Budget:
        context = traced.checkpoint.config.context
        borrowed = promises.spare_memory()
        return plan(self.footprint(traced), self.setup, context, available, borrowed=borrowed)

    def promise(self, traced: TracedModel, limits: Limits, mmap: bool) -> promises.Promise:
        need, whole = self.host_footprint(traced), self.footprint(traced)
        return promises.Promise(
            need._replace(weights=0) if mmap else need,
            limits,
            swap_bytes=limits.swap_pages * limits.page_size * whole.per_cached_token,
            is_elastic=self.has_lazy_pool and not self.setup.sizes_pool,
        )

    def backend(
        self, traced: TracedModel, limits: Limits, mmap: bool, progress: Progress | None
    ) -> Backend:
        trace, mapped = traced.mapped_trace(progress) if mmap else (traced.trace, [])
        return self._native(trace, limits, mapped, progress)

    def successor(self, old: Backend, traced: TracedModel, limits: Limits, mmap: bool) -> Backend:
        """With new weights. The old back end must go on working if this fails."""
        return self.backend(traced, limits, mmap, None)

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
        self, trace: Trace, limits: Limits, mapped: list[HeldFile], progress: Progress | None
    ) -> CpuBackend:
        """`mapped` has the files that the weights stay in, if they do."""
        threads, kv_types = self._beside or self._threads, self.setup.kv_type
        if mapped:
            from treadle.engine.loading.mapped_backend import MappedBackend

            return MappedBackend(
                mapped, trace, limits, threads=threads, kv_types=kv_types, progress=progress
            )
        return CpuBackend(
            trace, limits, threads=threads, kv_types=kv_types, mmap=False, progress=progress
        )
