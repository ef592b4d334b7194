"""Places a model on several ranks, for `tensor_parallel`."""

import weakref
from dataclasses import replace
from functools import cached_property

from treadle.backends import Backend, Footprint
from treadle.backends.torch import devices
from treadle.backends.torch.parallel import launch
from treadle.backends.torch.parallel.backend import ParallelBackend
from treadle.backends.torch.parallel.follower import Follower, device_of
from treadle.backends.torch.parallel.ranks import LEAST_STARTUP, Ranks
from treadle.backends.torch.settings import TorchSettings
from treadle.engine.loading.budget import Budget
from treadle.engine.loading.torch_placement import TorchPlacement
from treadle.engine.loading.traced import TracedModel
from treadle.errors import InputError, TreadleError
from treadle.graph import Trace, ops
from treadle.graph.sharding import shard
from treadle.options.loading import LoadOptions
from treadle.scheduling import Limits
from treadle.weights import Progress


class RankPlacement(TorchPlacement):
    """Runs a shard of the model on each of `tensor_parallel` ranks."""

    def __init__(self, options: LoadOptions, settings: TorchSettings) -> None:
        """On torchrun's other ranks this never returns: they follow rank 0, and then exit."""
        if not options.threads and settings.device == "cpu":
            threads = max(settings.threads // options.tensor_parallel, 1)
            settings = replace(settings, threads=threads)
            devices.use_threads(threads)
        super().__init__(options, settings)
        self._size, self._job = options.tensor_parallel, launch.find_job(options.tensor_parallel)
        self._sharded: tuple[Trace, list[Trace]] | None = None
        if self._job and self._job.rank:
            _follow(self._job, max(options.rank_timeout, LEAST_STARTUP))
        elif self._job:
            _ = self._ranks  # the others are waiting, and a download could outlast their patience
        else:
            try:
                devices.find(device_of(settings.device, self._size - 1))
            except InputError as error:
                raise InputError(
                    f"tensor_parallel={self._size} needs as many GPUs: {error}"
                ) from None

    @cached_property
    def _ranks(self) -> Ranks:
        ranks = Ranks(self._size, self.settings, self.options.rank_timeout, self._job)
        weakref.finalize(self, ranks.close)
        return ranks

    def footprint(self, traced: TracedModel) -> Footprint:
        """The memory of all the ranks together, which is what stored tokens and states take."""
        return Footprint.combine(self._needs(traced))

    def available(self) -> int:
        """The bytes that each rank may take."""
        if not self.settings.is_cuda:
            return super().available() // self._size
        others = self._ranks.free_memory  # first, since NCCL takes some of the driver's
        return min(super().available(), *others)

    def plan(self, traced: TracedModel, available: int) -> Budget:
        """Every rank has the same pages, so the one that needs most decides how many."""
        most, whole = Footprint.combine(self._needs(traced), by=max), self.footprint(traced)
        context = traced.checkpoint.config.text_limit()
        return self._plan(traced.trace, most, self.options, context, available, whole)

    def backend(
        self, traced: TracedModel, limits: Limits, mmap: bool, progress: Progress | None
    ) -> Backend:
        shards = self._shards(traced.trace)
        return ParallelBackend(self._ranks, shards, limits, self.settings, progress)

    def successor(self, old: Backend, traced: TracedModel, limits: Limits, mmap: bool) -> Backend:
        assert isinstance(old, ParallelBackend)
        shards = self._shards(traced.trace)
        return ParallelBackend(self._ranks, shards, limits, self.settings, replaced=old)

    def _needs(self, traced: TracedModel) -> list[Footprint]:
        """The footprint of each rank."""
        return [*map(self._footprint, self._shards(traced.trace))]

    def _shards(self, trace: Trace) -> list[Trace]:
        if not (self._sharded and self._sharded[0] is trace):
            shards = [shard(trace, rank, self._size) for rank in range(self._size)]
            if sum(isinstance(op, ops.AllReduce) for op in shards[0].ops) < 2:  # the embedding's
                raise InputError(
                    f"tensor_parallel={self._size} would divide nothing: no layer of this model "
                    "has so many heads, or blocks of features"
                )
            self._sharded = trace, shards
        return self._sharded[1]


def _follow(job: launch.TorchrunJob, timeout: float) -> None:
    link = launch.meet_driver(job, timeout)
    if failure := Follower(link, job.local_rank, launch.job_store(timeout)).serve():
        raise TreadleError(f"rank {job.rank} failed: {failure}")
    raise SystemExit(0)
