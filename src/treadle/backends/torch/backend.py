"""Queues steps on a device. Only drawing tokens and reading results wait for it."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray

from treadle.backends import Draw, Media, TokenLogprob
from treadle.backends.torch.caches import Caches
from treadle.backends.torch.devices import working_on
from treadle.backends.torch.function import TorchFunction
from treadle.backends.torch.graphs import Graphs
from treadle.backends.torch.inputs import Frame, Inputs
from treadle.backends.torch.lowering import Collectives
from treadle.backends.torch.program import Program
from treadle.backends.torch.samplers import DeviceSampler, HostSampler
from treadle.backends.torch.sampling import NO_TOKEN
from treadle.backends.torch.settings import Settings
from treadle.backends.torch.shapes import Shape, Shapes
from treadle.backends.torch.transfers import download_later
from treadle.graph import Rows, Trace
from treadle.scheduling import Batch, Limits
from treadle.weights import Progress

_STEP_REMEDY = "lower kv_cache_share (or kv_cache_mib), max_batch_tokens or max_active"
_LOAD_REMEDY = "use quantize, a smaller dtype or gpu_layers"
_UPDATE_REMEDY = "they must fit beside the old ones, so lower kv_cache_share (or kv_cache_mib)"


class TorchBackend:
    """Its "logits" are the trace's result: for part of a model, every token's hidden state."""

    def __init__(
        self,
        trace: Trace,
        limits: Limits,
        settings: Settings,
        *,
        progress: Progress | None = None,
        collectives: Collectives | None = None,
        caches: Caches | None = None,
    ) -> None:
        """`caches` are those of a back end that this one is to replace."""
        self.settings, self._device = settings, torch.device(settings.device)
        self._working = partial(working_on, self._device, "a step", _STEP_REMEDY)
        self._per_token = trace.result.rows is Rows.TOKENS
        self.caches = caches or Caches(trace, limits, settings)
        with working_on(self._device, "the weights", _UPDATE_REMEDY if caches else _LOAD_REMEDY):
            self._program = Program(trace, self.caches, settings, progress, collectives)

        self._shapes, self.graphs = Shapes(limits, settings), Graphs()
        most, width = Shape.largest(limits), trace.result.width
        has_graphs = settings.decode_graphs or settings.prefill_graphs
        rows = (most.tokens if self._per_token else most.sequences) if has_graphs else 0
        with self._working():
            self._inputs = Inputs(limits, self._device, persistent=settings.persistent_buffers)
            self._graph_results = torch.empty(rows, width, dtype=torch.float32, device=self._device)
        self._sampler = (
            DeviceSampler()
            if settings.device_sampling
            else HostSampler(width, most.tokens, settings.threads)
        )
        self._queued: list[torch.cuda.Event] = []  # the ends of the latest steps

    def function(self, trace: Trace, max_rows: int) -> TorchFunction:
        return TorchFunction(trace, max_rows, self.settings)

    def warmup(self) -> None:
        """Steps of nothing but padding. Plain kernels have nothing to prepare for a prefill."""
        with self._working():
            for shape in self._shapes.to_warm():
                if shape.decode or self.settings.kernels == "fused":
                    self._run(self._inputs.load([], {}, shape), shape)
            if self.settings.is_cuda:
                torch.cuda.current_stream().synchronize()
                torch.cuda.empty_cache()

    def forward(
        self, batch: Batch, media: Mapping[Hashable, Media], abandon: Callable[[], bool]
    ) -> bool:
        """A step is queued whole, so it is never abandoned."""
        rows = batch.rows
        has_images = bool(media) and any(
            next(own.embeddings_of(row.start, len(row.tokens)), None)
            for row in rows
            if (own := media.get(row.request_id))
        )
        shape = self._shapes.of(rows, has_images=has_images)
        count = sum(len(row.tokens) if self._per_token else row.logit_count for row in rows)
        with self._working():
            self._sampler.take(self._graph_results[:0])  # so no failure leaves old logits behind
            result = self._run(self._inputs.load(rows, media, shape), shape)
            self._sampler.take(result[:count])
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

    def logits(self, rows: range) -> NDArray[np.float32]:
        with self._working():
            return self._sampler.logits(rows)

    def set_logits(self, row: int, values: NDArray[np.float32]) -> None:
        with self._working():
            self._sampler.set_logits(row, values)

    def _run(self, frame: Frame, shape: Shape) -> torch.Tensor:
        if not shape.is_fixed:
            return self._program(frame)

        def work() -> None:
            result = self._program(frame)
            self._graph_results[: len(result)].copy_(result)

        self.graphs.run(shape, work)
        return self._graph_results

    def _stay_close(self) -> None:
        """A long prompt draws nothing for many steps. Queued at once, they would block all else."""
        if self.settings.is_cuda:
            self._queued.append(torch.cuda.current_stream().record_event())
            if len(self._queued) > 2:
                self._queued.pop(0).synchronize()
