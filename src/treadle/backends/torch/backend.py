"""Queues steps on a device. Only drawing tokens and reading results wait for it."""

from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray

from treadle.backends import (
    EMBEDDINGS,
    LOOKAHEAD,
    Backend,
    Draw,
    Inputs,
    TokenLogprob,
    gather_inputs,
)
from treadle.backends.adapters import rows_by_adapter
from treadle.backends.torch.adapters import DeviceUpdate, step_adapters
from treadle.backends.torch.devices import DTYPES, download_later, upload, working_on
from treadle.backends.torch.graphs import CudaGraphs
from treadle.backends.torch.inputs import InputBuffers, ShapeBuckets, StepInputs, StepShape
from treadle.backends.torch.memory import TorchStorage
from treadle.backends.torch.program import SumOverRanks, TorchProgram
from treadle.backends.torch.sampling import NO_TOKEN, DeviceSampler, HostSampler
from treadle.backends.torch.settings import TorchSettings
from treadle.graph import LOGITS, Rows, Trace, fuse, ops
from treadle.graph.prediction import PredictingTrace
from treadle.graph.sites import Site, find_sites
from treadle.lora import WeightUpdate
from treadle.scheduling import Batch, Limits, Row
from treadle.weights import Progress

_SLICE = 16  # instructions that a function runs at a time: about two layers
_STEP_REMEDY = "lower kv_cache_share (or kv_cache_mib), max_batch_tokens or max_active"
_LOAD_REMEDY = "use quantize, a smaller dtype or gpu_layers"
_ADAPTER_REMEDY = "remove another, or lower kv_cache_share (or kv_cache_mib)"
_UPDATE_REMEDY = "they must fit beside the old ones, so lower kv_cache_share (or kv_cache_mib)"


class TorchBackend(Backend):
    """Runs a trace on one device. For a model's first part, outputs have a row for every token."""

    can_overlap = True

    def __init__(
        self,
        trace: Trace,
        limits: Limits,
        settings: TorchSettings,
        *,
        progress: Progress | None = None,
        all_reduce: SumOverRanks | None = None,
        caches: TorchStorage | None = None,
        program: TorchProgram | None = None,
    ) -> None:
        """`caches` are those of a back end that this one is to replace.

        A prediction layer has its model's `caches`, and the `program` that was made with it.
        """
        if not trace.is_causal:  # such attention launches kernels for each sequence
            settings = replace(settings, decode_graphs=False, prefill_graphs=False)
        self.settings, self._device = settings, torch.device(settings.device)
        self._working = partial(working_on, self._device, "a step", _STEP_REMEDY)
        self._storage = caches or TorchStorage(trace, limits, settings)
        with working_on(self._device, "the weights", _UPDATE_REMEDY if caches else _LOAD_REMEDY):
            self._program = program or TorchProgram(
                trace, self._storage, settings, progress, all_reduce
            )
        if isinstance(trace, PredictingTrace):
            # It has few kernels to launch, which is not worth the memory of graphs.
            plain = replace(settings, decode_graphs=False, prefill_graphs=False)
            self.predictor = TorchPredictor(
                trace.predictor,
                limits,
                plain,
                caches=self._storage,
                program=self._program.predictor,
            )

        self._shapes, self.graphs = ShapeBuckets(limits, settings), CudaGraphs()
        most = StepShape.largest(limits)
        has_graphs = settings.decode_graphs or settings.prefill_graphs
        rows = {Rows.TOKENS: most.tokens, Rows.LOGITS: most.sequences}
        self._declared = trace.inputs.keys()
        self._sites = set(find_sites(trace).values())
        self._rows_of = {name: value.rows for name, value in trace.outputs.items()}
        with self._working():
            self._inputs = InputBuffers(
                trace, limits, self._storage, self._device, persistent=settings.persistent_buffers
            )
            self._graph_outputs = {
                name: torch.empty(
                    rows[value.rows] if has_graphs else 0,
                    value.width,
                    dtype=torch.float32,
                    device=self._device,
                )
                for name, value in trace.outputs.items()
            }
        self._sampler: DeviceSampler | HostSampler = DeviceSampler()
        if LOGITS in trace.outputs and not settings.device_sampling:
            self._sampler = HostSampler(trace.result.width, most.tokens, settings.threads)
        self._keep(self._graph_outputs, ())
        self._queued: list[torch.cuda.Event] = []  # the ends of the latest steps

    @property
    def caches(self) -> TorchStorage:
        return self._storage

    def function(self, trace: Trace, max_rows: int) -> "TorchFunction":
        return TorchFunction(trace, max_rows, self.settings)

    def load_adapter(self, updates: Mapping[Site, WeightUpdate]) -> Mapping[Site, object]:
        dtype, own = DTYPES[self.settings.dtype], self._sites.intersection(updates)
        with working_on(self._device, "the adapter", _ADAPTER_REMEDY):
            return {site: DeviceUpdate.of(updates[site], self._device, dtype) for site in own}

    def warmup(self) -> None:
        """Runs steps of nothing but padding. Plain kernels have no prefill to prepare."""
        with self._working():
            for shape in self._shapes.to_warm():
                if shape.decode or self.settings.kernels == "fused":
                    self._run(self._inputs.load([], {}, shape), shape)
            if self.settings.is_cuda:
                torch.cuda.current_stream().synchronize()
                torch.cuda.empty_cache()
        if self.predictor:
            self.predictor.warmup()

    def forward(self, batch: Batch, inputs: Inputs, abandon: Callable[[], bool]) -> bool:
        """Queues the whole step, which is therefore never abandoned."""
        rows, given = batch.rows, gather_inputs(batch.rows, inputs, self._declared)
        shape = self._shapes.of(rows, has_images=EMBEDDINGS in given or LOOKAHEAD in given)
        with self._working():
            self._keep(self._graph_outputs, ())  # so that no failure leaves old outputs behind
            step = self._inputs.load(rows, given, shape)
            if adapters := rows_by_adapter(rows, inputs):  # no graph has their products
                step = step._replace(adapters=step_adapters(adapters, self._device))
                shape = shape._replace(is_fixed=False)
            self._keep(self._run(step, shape), rows)
            self._stay_close()
        return True

    def start_sampling(self, draws: Sequence[Draw]) -> Callable[[], list[int | None]]:
        if not draws:
            return list
        with self._working():
            drawn = self._sampler.sample(draws)
            fetch = download_later(drawn)
            self._inputs.remember(drawn)
        return lambda: [None if token == NO_TOKEN else token for token in fetch().tolist()]

    def sample(self, draws: Sequence[Draw]) -> list[int | None]:
        return self.start_sampling(draws)()

    def logprobs(
        self, rows: Sequence[int], tokens: Sequence[int], top: Sequence[int]
    ) -> list[TokenLogprob]:
        with self._working():
            return self._sampler.logprobs(rows, tokens, top)

    def output(self, name: str, rows: range) -> NDArray[np.float32]:
        with self._working():
            if name == LOGITS:
                return self._sampler.logits(rows)
            return self.outputs[name][rows.start : rows.stop].to("cpu", copy=True).numpy()

    def set_logits(self, row: int, values: NDArray[np.float32]) -> None:
        with self._working():
            self._sampler.set_logits(row, values)

    def _run(self, step: StepInputs, shape: StepShape) -> dict[str, torch.Tensor]:
        if not shape.is_fixed:
            return self._program(step)

        def work() -> None:
            for name, result in self._program(step).items():
                self._graph_outputs[name][: len(result)].copy_(result)

        self.graphs.run(shape, work)
        return self._graph_outputs

    def _keep(self, outputs: dict[str, torch.Tensor], rows: Sequence[Row]) -> None:
        """Holds a step's outputs, less their padding, until the next step."""
        counts = {
            Rows.TOKENS: sum(len(row.tokens) for row in rows),
            Rows.LOGITS: sum(row.logit_count for row in rows),
        }
        self.outputs = {name: each[: counts[self._rows_of[name]]] for name, each in outputs.items()}
        if LOGITS in outputs:
            self._sampler.take(self.outputs[LOGITS])

    def _stay_close(self) -> None:
        """Keeps at most two steps queued, or a long prompt's would hold up every other request."""
        if self.settings.is_cuda:
            self._queued.append(torch.cuda.current_stream().record_event())
            if len(self._queued) > 2:
                self._queued.pop(0).synchronize()


class TorchPredictor(TorchBackend):
    """Runs a prediction layer. Most of its steps only fill its cache, and skip the head."""

    def forward(self, batch: Batch, inputs: Inputs, abandon: Callable[[], bool]) -> bool:
        rows = batch.rows
        if any(row.logit_count for row in rows):
            return super().forward(batch, inputs, abandon)
        given = gather_inputs(rows, inputs, self._declared)
        with self._working():
            self._program.fill_caches(self._inputs.load(rows, given, self._shapes.of(rows)))
        return True


class TorchFunction:
    """A `Function` on a device. A call is one sequence, and one runs at a time."""

    def __init__(self, trace: Trace, max_rows: int, settings: TorchSettings) -> None:
        trace = fuse(trace)
        self._device, self._dtype = torch.device(settings.device), DTYPES[settings.dtype]
        remedy = "lower max_image_tokens or kv_cache_share"
        self._working = partial(working_on, self._device, "the vision tower", remedy)
        self._arguments = [op.outputs[0] for op in trace.ops if isinstance(op, ops.Input)]
        self._named = trace.inputs  # here they are arguments like the others
        limits = Limits(max_active=1, max_batch_tokens=max_rows, page_size=max_rows, pages=1)
        with self._working():
            storage = TorchStorage(trace, limits, settings)
            self._program, self._result = TorchProgram(trace, storage, settings), trace.result
            self._inputs = InputBuffers(trace, limits, storage, self._device, persistent=False)

    def slices(
        self, inputs: Sequence[NDArray[np.floating]], positions: NDArray[np.integer] | None = None
    ) -> Generator[NDArray[np.float32] | None]:
        """Yields None while there is more to do, and then the result."""
        rows = len(inputs[0])
        with self._working():
            shape = StepShape(rows, 1, 0, rows, decode=False, is_fixed=False)
            step = self._inputs.load([Row(0, [0] * rows, 0, ((0,),), 0)], {}, shape)
            step = step._replace(logit_rows=None)
            if positions is not None:
                step.positions.copy_(upload(positions.astype(np.int32), self._device))
            values = {
                value: upload(np.asarray(x, np.float32), self._device).to(self._dtype)
                for value, x in zip(self._arguments, inputs, strict=True)
            }
            step = step._replace(named={name: values[x] for name, x in self._named.items()})
        for first in range(0, len(self._program), _SLICE):
            with self._working():
                self._program.advance(step, values, slice(first, first + _SLICE))
            yield None
        with self._working():
            result = values[self._result].float().cpu().numpy()
        yield result
