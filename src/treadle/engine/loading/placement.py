"""Where a model runs: which device, what it needs there, and how its back end is built."""

import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from typing import Any, NamedTuple

from treadle.backends import Backend, Footprint, Inputs
from treadle.backends.cpu import CpuBackend, footprint, instruction_set
from treadle.backends.cpu.memory import packed_bytes
from treadle.checkpoints.held import HeldFile
from treadle.engine.adapters import planned_bytes
from treadle.engine.loading import reservations
from treadle.engine.loading.budget import (
    MIB,
    USEFUL_CONTEXT,
    Budget,
    plan,
    with_best_groups,
    working_bytes,
)
from treadle.engine.loading.traced import TracedModel
from treadle.errors import InputError, ModelError, ResourceError
from treadle.graph import LOGITS, Trace, ops
from treadle.options.loading import LoadOptions
from treadle.scheduling import Batch, Limits
from treadle.system import gpus, machine
from treadle.weights import Progress, Tensor

_DRAFT_SHARE = 0.1  # of the free memory, for a draft model's pool


class Placement:
    """Runs a model on the native kernels. Subclasses run it on torch devices."""

    has_lazy_pool = True  # its pages take memory only once they are used
    borrows = True  # the bytes that it plans for include what other models' pools could give back

    def __init__(self, options: LoadOptions, beside: CpuBackend | None = None) -> None:
        """`beside` is a back end whose threads to share."""
        self.options, self._beside = options, beside
        self._isa, self._threads = instruction_set(), options.threads or machine.default_threads()
        self._measured: tuple[weakref.ref[Trace], Footprint] | None = None

    def for_model(self, traced: TracedModel) -> "Placement":
        """The placement for this model: itself, unless `gpu_layers` calls for another."""
        return self

    def footprint(self, traced: TracedModel) -> Footprint:
        """The memory that the model needs here."""
        # A load asks five times, and each answer walks the whole trace.
        if self._measured is None or self._measured[0]() is not traced.trace:
            need = footprint(traced.trace, self.options.kv_type)
            unread = sum(map(packed_bytes, self._left_in_file(traced.trace)))
            need = replace(need, weights=need.weights - unread)
            self._measured = weakref.ref(traced.trace), need
        return self._measured[1]

    def host_footprint(self, traced: TracedModel) -> Footprint:
        """The part of the footprint that the native kernels take. Torch takes its own at once."""
        return self.footprint(traced)

    def available(self) -> int:
        """The bytes that a model may take here."""
        return reservations.available_memory(with_spare=True)

    def plan(self, traced: TracedModel, available: int) -> Budget:
        """Divides `available` bytes between the weights and the pools."""
        context = traced.checkpoint.config.text_limit()
        borrowed = reservations.spare_memory() if self.borrows else 0
        return with_best_groups(
            self.footprint(traced),
            lambda need: plan(need, self.options, context, available, borrowed=borrowed),
        )

    def reserve(self, traced: TracedModel, limits: Limits, mmap: bool) -> reservations.Reservation:
        """Keeps the host memory that the model will take from the process's other models."""
        need, whole = self.host_footprint(traced), self.footprint(traced)
        return reservations.Reservation(
            replace(need, weights=0) if mmap else need,
            limits,
            swap_bytes=limits.swap_pages * limits.page_size * whole.per_cached_token,
            is_elastic=self.has_lazy_pool and not self.options.sizes_pool,
        )

    def backend(
        self, traced: TracedModel, limits: Limits, mmap: bool, progress: Progress | None
    ) -> Backend:
        """Reads the weights, and makes a back end with pools of these sizes."""
        if not mmap and (tables := self._left_in_file(traced.trace)):
            options = self._native_options(progress) | {"mmap": False, "in_file": tables}
            return MappedBackend(traced.weight_files, traced.trace, limits, **options)
        trace, mapped = traced.mapped_trace(progress) if mmap else (traced.trace, [])
        return self._native(trace, limits, mapped, progress)

    def successor(self, old: Backend, traced: TracedModel, limits: Limits, mmap: bool) -> Backend:
        """Makes a back end with new weights. The `old` one must go on working if this fails."""
        return self.backend(traced, limits, mmap, None)

    def for_draft(self, target: Backend | None = None) -> "Placement":
        """Where a draft model runs. It takes its memory from what is `available` here."""
        return Placement(self.options, target if isinstance(target, CpuBackend) else None)

    def stamps(self) -> tuple[str, ...]:
        """What decides how keys and values are rounded here, beyond the model and the build."""
        return ()

    def facts(self) -> dict[str, Any]:
        """Fields of `Stats` that never change."""
        return {"threads": self._threads, "kernels": self._isa}

    def gauges(self) -> dict[str, Any]:
        """Fields of `Stats` that give the device's state now."""
        return {}

    def _native(
        self, trace: Trace, limits: Limits, mapped: list[HeldFile], progress: Progress | None
    ) -> CpuBackend:
        """Makes a native back end. `mapped` has the files that the weights stay in, if they do."""
        if mapped:
            return MappedBackend(mapped, trace, limits, mmap=True, **self._native_options(progress))
        return CpuBackend(trace, limits, mmap=False, **self._native_options(progress))

    def _native_options(self, progress: Progress | None) -> dict[str, Any]:
        threads = self._beside or self._threads
        return {"threads": threads, "kv_types": self.options.kv_type, "progress": progress}

    def _left_in_file(self, trace: Trace) -> set[Tensor]:
        """Further tables of token embeddings, which are large, and of which a token reads one row.

        A model that is to outlive its files copies them too.
        """
        if self.options.mmap is not None or self.options.reloadable:
            return set()
        embeds = (op for op in trace.ops if isinstance(op, ops.Embed))
        tables = {op.table for op in embeds if not (op.suppliable or op.by_position)}
        uses = Counter(trace.matrices() if tables else ())
        return {table for table in tables if uses[table] == 1 and not table.rearranged}


class MappedBackend(CpuBackend):
    """The native back end for mapped weights. It gives out nothing computed from changed files.

    A step that raises publishes no token and no page, so the check belongs inside it.
    """

    def __init__(
        self, files: Sequence[HeldFile], trace: Trace, limits: Limits, **options: Any
    ) -> None:
        from treadle.engine.loading.digests import hash_aside

        super().__init__(trace, limits, **options)
        self._files = files
        size = sum(file.stamp.size for file in files)
        hash_aside(partial(_learn_digests, files, weakref.ref(self)), size)

    def forward(self, batch: Batch, inputs: Inputs, abandon: Callable[[], bool]) -> bool:
        while True:
            before = self._checked_rewrites()
            is_done = super().forward(batch, inputs, abandon)
            if self._checked_rewrites() == before:
                return is_done
            # The bytes are right again, but may not have been throughout the step.
            if self.caches.states:  # which the step has moved on, so it cannot run twice
                raise ModelError("the model's files were touched during a step: try again")

    def _checked_rewrites(self) -> int:
        for file in self._files:
            file.check()
        return sum(file.rewrites for file in self._files)


def _learn_digests(files: Sequence[HeldFile], backend: weakref.ref[MappedBackend]) -> None:
    """Hashes mapped files, so that a later check can tell a touch from a write."""
    from treadle.engine.loading.digests import digest_of

    for file in files:
        with suppress(ModelError):  # the next step reports it
            digest_of(file, stop=lambda: backend() is None)


class Candidates(NamedTuple):
    """The placements that the options of `load` allow."""

    first: Placement
    fallback: Placement | None = None  # for `device="auto"`, if the model does not fit


class Fit(NamedTuple):
    """The placement that a model gets, and how its memory is divided."""

    placement: Placement
    budget: Budget
    draft_memory: int  # bytes, for a draft model's weights and pool


def candidates(options: LoadOptions, *, has_batch_size: bool) -> Candidates:
    """Finds the devices to try, so that an absent one is refused before any download."""
    if options.device != "auto":
        return Candidates(_placement_for(options, has_batch_size))
    # What was asked of a GPU does not bind the CPU.
    on_cpu = replace(options, device="cpu", gpu_layers=None, kernels=None)
    cpu = _placement_for(replace(on_cpu, decode_graphs=None, prefill_graphs=None), has_batch_size)
    try:
        _find_device("cuda", "a GPU")
    except InputError as error:
        _log_choice(f"using the CPU: {error}")
        return Candidates(cpu)
    return Candidates(_placement_for(replace(options, device="cuda"), has_batch_size), cpu)


def fit(candidates: Candidates, traced: TracedModel, draft: TracedModel | None) -> Fit:
    """Plans the memory on the first of the candidates that has room for the model."""
    first, fallback = candidates
    try:
        chosen = _fit(first, traced, draft)
        if fallback:
            _check_room(chosen, traced)
    except ResourceError as error:
        if fallback is None:
            raise
        _log_choice(f"using the CPU: {error}")
        return _fit(fallback, traced, draft)
    if fallback:
        from treadle.backends.torch import devices

        _log_choice(f"using {devices.name(chosen.placement.options.device)}")
    return chosen


def _check_room(chosen: Fit, traced: TracedModel) -> None:
    """Weights that leave room for only a few tokens do not count as fitting."""
    options, context = chosen.placement.options, chosen.budget.context
    is_sized = options.context or options.sizes_pool
    if not is_sized and context < min(traced.checkpoint.config.text_limit(), USEFUL_CONTEXT):
        raise ResourceError(f"{options.device} has room for a context of only {context:,} tokens")


def _fit(placement: Placement, traced: TracedModel, draft: TracedModel | None) -> Fit:
    placement = placement.for_model(traced)
    if LOGITS not in traced.trace.outputs:
        placement = _without_generation(placement, traced)
    available, draft_memory = placement.available() - planned_bytes(traced), 0
    if draft:
        need = placement.for_draft().footprint(draft)
        own = need.weights + working_bytes(need, draft.options.max_batch_tokens)
        draft_memory = own + int((available - own) * _DRAFT_SHARE)
    return Fit(placement, _plan(placement, traced, available - draft_memory), draft_memory)


def check_fit(devices: Candidates, traced: TracedModel) -> None:
    """Refuses a model that is too large for the CPU before it is downloaded, or warns of it."""
    if type(devices.first) is Placement:
        _fit(devices.first, traced, None)


def warn_unless_fitting(traced: TracedModel) -> None:
    """Says what would fit, if the model would not at its defaults."""
    try:
        _fit(Placement(traced.options), traced, None)
    except ResourceError as error:
        _warn(str(error))


def _plan(placement: Placement, traced: TracedModel, available: int) -> Budget:
    """Plans the memory. If the weights do not fit in it, the error or a warning says what would."""
    weights = placement.footprint(traced).weights

    def fits(options: LoadOptions, share: float) -> bool:
        other = copy(placement)
        other.options, other._measured = options, None
        with suppress(InputError, ResourceError):
            freed = 0 if options.mmap else int(weights * (1 - share))
            budget = other.plan(traced, available + freed)
            least = min(options.context or USEFUL_CONTEXT, traced.checkpoint.config.text_limit())
            is_roomy = options.sizes_pool or budget.context >= least
            return is_roomy and (options.mmap or not budget.mmap)
        return False

    def advice() -> str:
        from treadle.engine.loading.fitting import what_would_fit

        return what_would_fit(traced, placement.options, fits)

    try:
        budget = placement.plan(traced, available)
    except ResourceError as error:
        error.args = (f"{error}{advice()}",)
        raise
    if budget.mmap and placement.options.mmap is None:
        _warn(
            f"{traced.source.name} does not fit in the {available / MIB:,.0f} MiB that are "
            f"available, so its {weights / MIB:,.0f} MiB of weights stay in their file, "
            f"which is slower{advice()}"
        )
    return budget


def _without_generation(placement: Placement, traced: TracedModel) -> Placement:
    """Drops drafts. If tokens see both ways, a step must also have room for the longest text."""
    options, placement = placement.options, copy(placement)
    tokens = options.max_batch_tokens
    if not traced.trace.is_causal:
        tokens = max(tokens, options.context or traced.checkpoint.config.text_limit())
    placement.options = replace(options, max_batch_tokens=tokens, speculate=None)
    return placement


def _placement_for(options: LoadOptions, has_batch_size: bool) -> Placement:
    if options.device == "cpu" and options.backend != "torch":
        return Placement(options)
    asked = "backend='torch'" if options.device == "cpu" else f"device={options.device!r}"
    device = _find_device(options.device, asked)
    from treadle.engine.loading.torch_placement import place_on

    return place_on(device, options, asked, has_batch_size)


def _find_device(device: str, asked: str) -> str:
    if find_spec("torch") is None:
        raise InputError(f"{asked} needs torch, which is not installed: {gpus.INSTALL}")
    from treadle.backends.torch import devices

    return devices.find(device)


def _log_choice(message: str) -> None:
    """Logs what `device="auto"` chose, as a warning, which Python shows by default."""
    _warn(f"device='auto': {message}")


def _warn(message: str) -> None:
    import logging

    logging.getLogger("treadle").warning("%s", message)
