"""Builds a placed model's back end: when it is loaded, and again for each update of its weights."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

from treadle.backends import Backend
from treadle.engine.adapters import AdapterSet
from treadle.engine.engine import Engine
from treadle.engine.loading.budget import MIB
from treadle.engine.loading.placement import Placement
from treadle.engine.loading.reservations import Reservation
from treadle.engine.loading.traced import TracedModel
from treadle.scheduling import Limits
from treadle.weights import Progress


class ModelLoader:
    """Knows which weights a model has now, and holds the memory that was reserved for them."""

    def __init__(
        self,
        traced: TracedModel,
        placement: Placement,
        limits: Limits,
        reservation: Reservation,
        *,
        mmap: bool,
    ) -> None:
        self.traced, self.footprint = traced, placement.footprint(traced)
        self.identity = traced.identity()  # read now, as the files may change
        self.stamps = placement.stamps()  # what else decides how keys and values are rounded
        self._placement, self._limits = placement, limits
        self._reservation, self._mmap = reservation, mmap
        activations = placement.host_footprint(traced).per_batch_token * limits.max_batch_tokens
        self.adapters = AdapterSet(reservation, activations)

    def load_backend(self, progress: Progress | None) -> Backend:
        """Reads the weights, and makes the model's first back end."""
        return self._placement.backend(self.traced, self._limits, self._mmap, progress)

    def update_weights(self, engine: Engine, arrays: object) -> None:
        """Gives an engine a back end with these arrays for weights. A failure changes nothing."""
        traced, old = self.traced.updated(arrays), engine.runner.backend
        self.adapters.check_fit(self.traced, traced)
        with traced.reading():
            backend = self._placement.successor(old, traced, self._limits, self._mmap)
            identity = traced.identity()
        numerics = traced.numerics(*self.stamps)

        def commit() -> None:
            self.traced, self.identity = traced, identity
            engine.replace_backend(backend, numerics)

        with ThreadPoolExecutor(1) as other:  # an interrupt cannot land on another thread
            other.submit(commit).result()

    def stats(self, limits: Limits) -> dict[str, Any]:
        """The fields of `Stats` that describe the device and a pool with these limits."""
        need = self.footprint
        pool = limits.pool_tokens * need.per_cached_token + limits.state_slots * need.per_state
        return {
            **self._placement.facts(),
            **self._placement.gauges(),
            "mmap": self._mmap,
            "weights_mib": need.weights / MIB,
            "pool_mib": pool / MIB,
            "pool_pages": limits.pages,
            "page_size": limits.page_size,
            "state_slots": limits.state_slots,
        }

    def release_memory(self) -> None:
        """Lets the process's other models have what was reserved for this one."""
        self._reservation.release()
