"""The adapters that a model has loaded, by name."""

import hashlib
import threading
from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

from treadle.backends.adapters import Adapter
from treadle.errors import InputError, ModelError, ResourceError
from treadle.graph import LOGITS
from treadle.graph.sites import Site, find_sites
from treadle.lora import WeightUpdate
from treadle.options import checks
from treadle.options.loading import Source

if TYPE_CHECKING:  # a model without adapters reads none
    from treadle.checkpoints.adapter_files import AdapterFiles
    from treadle.engine.engine import EngineThread
    from treadle.engine.loading.reservations import Reservation
    from treadle.engine.loading.traced import TracedModel


class AdapterSet:
    """Any thread may use it. A request keeps the adapter that its name meant when it was made."""

    def __init__(self, reservation: "Reservation", working_bytes: int) -> None:
        """`working_bytes` are for the activations of steps with adapters, from the first one on."""
        self.loaded: Mapping[str, Adapter] = {}  # replaced, and never changed
        self._own: Adapter | None = None  # part of the model, by its Ollama manifest
        self._reservation, self._working_bytes = reservation, working_bytes
        self._lock = threading.Lock()

    def find(self, name: object) -> Adapter | None:
        """The adapter of this name. No name means the model's own, or none."""
        loaded = self.loaded
        if name is not None and checks.text("adapter", name) not in loaded:
            known = f"the adapters are {', '.join(loaded)}" if loaded else "the model has none"
            raise InputError(f"there is no adapter {name!r:.80}: {known}")
        return self._own if name is None else loaded[str(name)]

    def add(
        self, name: str | None, source: Source, traced: "TracedModel", thread: "EngineThread"
    ) -> None:
        """Reads an adapter while steps go on. It takes the place of any of the same name.

        Without a name it is the model's own, which every request has.
        """
        from treadle.engine.loading import reservations

        thread.check_open()
        if self._own:
            raise InputError(f"{traced.source.name} has an adapter of its own, and takes no other")
        files = _open(source, traced)
        # While it is packed, its weights are in memory as float32 too.
        need = 4 * files.size + _loaded_bytes(files, traced) + self._working_bytes
        with reservations.planning():
            if need > (room := reservations.available_memory(with_spare=True)):
                raise ResourceError(
                    f"the adapter {files.name} needs {need / 2**20:,.0f} MiB of memory, "
                    f"and {max(room, 0) / 2**20:,.0f} MiB are free"
                )
            self._reservation.add_fixed(need)  # so that pools make room
        try:
            with traced.reading():
                updates = _by_site(files, traced)
            thread.check_open()
            backend = thread.engine.runner.backend
            if backend.can_overlap:  # a device takes work from one thread at a time
                with thread.exclusive():
                    weights = backend.load_adapter(updates)
            else:
                weights = backend.load_adapter(updates)
            adapter = Adapter(_digest(updates), weights)
            with self._lock:
                if name is None:
                    self._own = adapter
                else:
                    self.loaded = {**self.loaded, name: adapter}
                need, self._working_bytes = need - self._working_bytes, 0  # these stay reserved
        finally:
            with reservations.planning():
                self._reservation.add_fixed(-need)

    def remove(self, name: str) -> None:
        with self._lock:
            self.find(checks.text("name", name))
            self.loaded = {other: each for other, each in self.loaded.items() if other != name}

    def check_fit(self, old: "TracedModel", new: "TracedModel") -> None:
        """Refuses new weights that lack a matrix which an adapter updates, as by untying a head,
        or that have its columns in another order."""
        adapters = {"of its manifest": self._own} if self._own else self.loaded
        sites = _input_orders(old).items() & _input_orders(new).items() if adapters else ()
        kept = {site for site, _ in sites}
        for name, adapter in adapters.items():
            if not kept.issuperset(adapter.weights):
                raise InputError(f"these weights do not fit the adapter {name}: remove it first")


def planned_bytes(traced: "TracedModel") -> int:
    """The memory of the adapters that `load` was given, which the KV pool must leave them."""
    own = traced.source.manifest and traced.source.manifest.adapter
    sources = [*(traced.options.adapters or {}).values(), *([own] if own else [])]
    return sum(_loaded_bytes(_open(source, traced), traced) for source in sources)


def _open(source: Source, traced: "TracedModel") -> "AdapterFiles":
    """Finds an adapter's files and checks its settings, for a model that can take adapters."""
    from treadle.checkpoints.adapter_files import open_adapter

    remedy = "merge the adapter with `treadle convert --adapter`"
    if traced.options.tensor_parallel > 1:
        raise InputError(f"adapters do not run with tensor_parallel: {remedy}")
    if LOGITS not in traced.trace.outputs:
        raise InputError(f"adapters run only on models that generate: {remedy}")
    return open_adapter(source)


def _loaded_bytes(files: "AdapterFiles", traced: "TracedModel") -> int:
    """The memory that an adapter takes once it is loaded."""
    options = traced.options
    return files.size * (4 if str(options.kv_type) == "f32" or options.dtype == "f32" else 2)


def _by_site(files: "AdapterFiles", traced: "TracedModel") -> dict[Site, WeightUpdate]:
    from treadle.architectures.adapters import EMBEDDING, matrix_of, read_updates

    model, sites, found = traced.checkpoint, find_sites(traced.trace), {}
    updates = read_updates(files, model, traced.files)
    for name, update in updates.items():
        matrix = matrix_of(model, name)
        assert matrix
        if (site := sites.get((matrix, name == EMBEDDING))) is None:
            raise ModelError(
                f"the adapter {files.name} updates {matrix.name}, which is not a plain product "
                "here: merge it with `treadle convert --adapter`"
            )
        if matrix.input_order is not None:
            update = update._replace(down=update.down[:, matrix.input_order])
        found[site] = update
    return found


def _input_orders(traced: "TracedModel") -> dict[Site, bytes]:
    return {
        site: b"" if matrix.input_order is None else matrix.input_order.tobytes()
        for (matrix, _), site in find_sites(traced.trace).items()
    }


def _digest(updates: Mapping[Site, WeightUpdate]) -> str:
    digest = hashlib.sha256()
    for site, update in sorted(updates.items(), key=lambda item: item[0]):
        arrays = [each for each in (update.down, update.up, update.bias) if each is not None]
        digest.update(ascii((*site, update.scale, [each.shape for each in arrays])).encode())
        for each in arrays:
            digest.update(np.ascontiguousarray(each).data)
    return digest.hexdigest()[:32]
