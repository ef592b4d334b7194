"""Places a model on a torch device, whole or in part. Importing this takes seconds."""

import logging
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from typing import Any, TypeVar

from treadle.backends import Backend, Footprint
from treadle.backends.cpu import footprint
from treadle.backends.split import SplitBackend, count_layers, split_trace
from treadle.backends.torch import devices, memory
from treadle.backends.torch.backend import TorchBackend
from treadle.backends.torch.settings import TorchSettings
from treadle.engine.loading import reservations
from treadle.engine.loading.budget import (
    DEFAULT_SHARE,
    Budget,
    Device,
    plan,
    pool_page_bytes,
    pool_within,
    scheduler_limits,
    with_best_groups,
)
from treadle.engine.loading.placement import Placement
from treadle.engine.loading.traced import TracedModel
from treadle.errors import InputError
from treadle.graph import Trace
from treadle.options.loading import LoadOptions
from treadle.scheduling import Limits
from treadle.system import gpus, machine
from treadle.weights import Progress

_CUDA_SHARE = 0.8  # the rest is for a vision tower, new weights and fragmentation
_CUDA_BATCH_TOKENS = 2048
_DECODE_PADDING, _PREFILL_PADDING = 16, 128  # about twenty graphs of each kind
_T = TypeVar("_T")


class TorchPlacement(Placement):
    """Runs a model on one torch device."""

    has_lazy_pool = False

    def __init__(self, options: LoadOptions, settings: TorchSettings) -> None:
        super().__init__(options)
        self.settings = settings

    def for_model(self, traced: TracedModel) -> Placement:
        layers = self.options.gpu_layers
        if layers == 0:
            return Placement(replace(self.options, device="cpu", backend="native"))
        if layers is not None and layers < count_layers(traced.trace):
            return SplitPlacement(self.options, self.settings)
        return self

    def footprint(self, traced: TracedModel) -> Footprint:
        return self._footprint(traced.trace)

    def host_footprint(self, traced: TracedModel) -> Footprint:
        return Footprint()

    def available(self) -> int:
        free = devices.free_memory(self.settings.device)
        return free if self.settings.is_cuda else min(free, reservations.available_memory())

    def plan(self, traced: TracedModel, available: int) -> Budget:
        context, need = traced.checkpoint.config.text_limit(), self.footprint(traced)
        return self._plan(traced.trace, need, self.options, context, available)

    def backend(
        self, traced: TracedModel, limits: Limits, mmap: bool, progress: Progress | None
    ) -> Backend:
        return TorchBackend(traced.trace, limits, self.settings, progress=progress)

    def successor(self, old: Backend, traced: TracedModel, limits: Limits, mmap: bool) -> Backend:
        """The new back end takes over the pool, as there is no room for two."""
        if not isinstance(old, TorchBackend):
            return super().successor(old, traced, limits, mmap)
        return TorchBackend(traced.trace, limits, self.settings, caches=old.caches)

    def for_draft(self, target: Backend | None = None) -> Placement:
        return TorchPlacement(self.options, self.settings)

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
        self,
        trace: Trace,
        need: Footprint,
        options: LoadOptions,
        context: int,
        available: int,
        whole: Footprint | None = None,
    ) -> Budget:
        device = Device(self.settings.device, DEFAULT_SHARE)
        if self.settings.is_cuda:
            device = Device(self.settings.device, _CUDA_SHARE, reservations.available_memory())
        available -= memory.scratch_bytes(trace, self.settings, options.max_active)
        return plan(need, options, context, available, device, whole=whole)


class SplitPlacement(TorchPlacement):
    """Runs the first `gpu_layers` on a torch device, and the rest on the native kernels."""

    def footprint(self, traced: TracedModel) -> Footprint:
        return Footprint.combine(self._needs(traced))

    def host_footprint(self, traced: TracedModel) -> Footprint:
        return self._needs(traced)[1]

    def plan(self, traced: TracedModel, available: int) -> Budget:
        return with_best_groups(self.footprint(traced), partial(self._plan_both, traced, available))

    def _plan_both(self, traced: TracedModel, available: int, whole: Footprint) -> Budget:
        """The pool has as many pages as the tighter side has room for."""
        options, context = self.options, traced.checkpoint.config.text_limit()
        near, far = self._needs(traced)
        if options.kv_cache_mib:  # which is the size of both sides together
            pages, slots = pool_within(options.kv_cache_mib, [near, far], whole, options)
            options = replace(
                options, kv_cache_mib=None, kv_cache_pages=pages, state_slots=slots or None
            )
        device = self._plan(self._halves(traced.trace)[0], near, options, context, available, whole)
        left = reservations.available_memory()
        if not self.settings.is_cuda:  # both sides draw on one memory
            pool = device.pages * pool_page_bytes(near, scheduler_limits(options, whole, device))
            left -= near.weights + pool + device.state_slots * near.per_state
        host = plan(far, options, context, left, whole=whole)
        return host._replace(
            context=min(device.context, host.context),
            pages=min(device.pages, host.pages),
            state_slots=min((b.state_slots for b in (device, host) if b.state_slots), default=0),
        )

    def backend(
        self, traced: TracedModel, limits: Limits, mmap: bool, progress: Progress | None
    ) -> Backend:
        return self._build(traced, limits, mmap, progress, None)

    def successor(self, old: Backend, traced: TracedModel, limits: Limits, mmap: bool) -> Backend:
        return self._build(traced, limits, mmap, None, old)

    def facts(self) -> dict[str, Any]:
        return super().facts() | {"gpu_layers": self.options.gpu_layers}

    def _halves(self, trace: Trace) -> tuple[Trace, Trace]:
        return split_trace(trace, self.options.gpu_layers or 0)

    def _needs(self, traced: TracedModel) -> tuple[Footprint, Footprint]:
        first, second = self._halves(traced.trace)
        return self._footprint(first), footprint(second, self.options.kv_type)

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
        return SplitBackend(device, host)


def place_on(device: str, options: LoadOptions, asked: str, has_batch_size: bool) -> TorchPlacement:
    """Fills in the options that the caller left open. `asked` led here, and is for messages."""
    settings = _settings(options, device)
    if options.mmap and options.gpu_layers is None:
        raise InputError(f"mmap leaves the weights in their file, which {asked} cannot do")
    is_cuda = settings.is_cuda
    options = replace(
        options,
        backend="torch",
        device=settings.device,
        dtype=settings.dtype,
        kernels=settings.kernels,
        overlap=_either(options.overlap, is_cuda),
        warmup=_either(options.warmup, is_cuda),
        max_batch_tokens=(
            _CUDA_BATCH_TOKENS
            if is_cuda and not has_batch_size and options.gpu_layers is None
            else options.max_batch_tokens
        ),
    )
    if settings.device == "cpu" and options.threads:
        devices.use_threads(options.threads)
    if options.tensor_parallel > 1:
        from treadle.engine.loading.rank_placement import RankPlacement

        return RankPlacement(options, settings)
    return TorchPlacement(options, settings)


def _settings(options: LoadOptions, device: str) -> TorchSettings:
    is_cuda, kernels = device.startswith("cuda"), _kernels(options.kernels, device)
    persistent = _either(options.persistent_buffers, True)
    needs = {"a CUDA device": devices.has_graphs(device), "persistent_buffers": persistent}
    decode = _graphs("decode_graphs", options.decode_graphs, needs)
    needs["kernels='fused'"] = kernels == "fused"
    prefill = _graphs("prefill_graphs", options.prefill_graphs, needs)
    usual = "f32" if device == "cpu" else "bf16" if devices.has_bf16(device) else "f16"
    dtype = options.dtype or usual
    if kernels == "fused" and dtype == "bf16" and not devices.has_bf16(device):
        where = "this GPU" if is_cuda else "Triton's interpreter"
        raise InputError(f"{where} cannot multiply in bf16: use dtype='f16' or kernels='plain'")
    return TorchSettings(
        device=device,
        dtype=dtype,
        kv_types=options.kv_type,
        kernels=kernels,
        threads=options.threads or machine.default_threads(),
        # Metal shares the host's memory, where the native sampler is the quicker.
        device_sampling=_either(options.device_sampling, device != "mps"),
        persistent_buffers=persistent,
        decode_graphs=decode,
        prefill_graphs=prefill,
        compile_level=options.compile_level,
        decode_padding=options.decode_padding or (_DECODE_PADDING if decode else 1),
        prefill_padding=options.prefill_padding or (_PREFILL_PADDING if prefill else 1),
    )


def _kernels(asked: str | None, device: str) -> str:
    has_triton = find_spec("triton") is not None
    if asked == "plain" or not (asked or (has_triton and devices.has_bf16(device))):
        return "plain"
    if device == "mps":
        raise InputError("kernels='fused' are Triton's, which has no Metal: use kernels='plain'")
    if not has_triton:
        raise InputError(f"kernels='fused' needs Triton, on Linux: {gpus.INSTALL}")
    from treadle.backends.torch.kernels import fused

    if device == "cpu" and not fused.INTERPRETED:
        raise InputError(
            "kernels='fused' needs a CUDA device, or TRITON_INTERPRET=1 to try them on the CPU"
        )
    if not (obstacle := fused.obstacle()):
        return "fused"
    if asked:
        raise InputError(f"kernels='fused' cannot run. {obstacle}")
    logging.getLogger("treadle").warning("using kernels='plain', which are slower. %s", obstacle)
    return "plain"


def _graphs(name: str, asked: bool | None, needs: dict[str, bool]) -> bool:
    lacking = [need for need, is_met in needs.items() if not is_met]
    if asked and lacking:
        raise InputError(f"{name} needs {' and '.join(lacking)}")
    return _either(asked, not lacking)


def _either(asked: _T | None, usual: _T) -> _T:
    return usual if asked is None else asked
