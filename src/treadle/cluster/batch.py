"""Answers many prompts on Ray Data, which spreads the work and repeats what a dead worker had."""

import logging
import os
import pickle
import socket
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import treadle
from treadle.cluster.connection import explained
from treadle.cluster.workers import WorkerPlan, reserved

Requests = Sequence[tuple[int, Any]]  # each with its row's index
OnAnswer = Callable[[int, Any], None]
AnswerChunk = Callable[[treadle.Model, Requests, OnAnswer], None]  # what a worker does with a chunk
_Found = TypeVar("_Found")

_LARGEST_CHUNK = 128  # requests that travel, and are repeated after a death, together
_CHUNKS_AT_ONCE = 2  # in a worker, so that the next fills the batch as the last one's rows end
_CHUNKS_PER_WORKER = 4  # at least, so that workers finish at about the same time
_MOST_DEATHS = 3  # over one chunk, or in a row while loading


@dataclass(frozen=True)
class BatchJob:
    """A model, and the workers that will each load it."""

    source: str
    load_options: Mapping[str, Any]
    workers: WorkerPlan

    def on_each_node(self, check: Callable[[treadle.Model], _Found]) -> dict[str, _Found]:
        """Opens the model on each node that will work. It gives what `check` finds, by host."""
        import ray
        from ray.util import placement_group_table
        from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

        # `max_calls` ends the process, and so returns the model's memory.
        task: Any = ray.remote(max_calls=1, max_retries=0, **self.workers.ray_options())(_check)
        with _explaining("opening the model"), reserved(self.workers) as group:
            nodes = placement_group_table(group)["bundles_to_node_id"]
            places = [
                PlacementGroupSchedulingStrategy(group, bundle)
                for bundle in {node: bundle for bundle, node in nodes.items()}.values()
            ]
            tasks = [task.options(scheduling_strategy=p).remote(self, check) for p in places]
            return dict(ray.get(tasks))

    def answer(self, work: AnswerChunk, requests: Requests, on_answer: OnAnswer) -> None:
        """Runs `work` on the workers, and calls `on_answer` with each row's index and answer."""
        import ray.data

        _quieten(ray.data.DataContext.get_current())
        size = min(_LARGEST_CHUNK, -(-len(requests) // (_CHUNKS_PER_WORKER * self.workers.count)))
        # As bytes, since Arrow's columns cannot hold what users write: mixed types, huge numbers.
        chunks = [
            {"requests": pickle.dumps(requests[first : first + size])}
            for first in range(0, len(requests), size)
        ]
        pool = ray.data.ActorPoolStrategy(
            size=min(self.workers.count, len(chunks)),
            max_tasks_in_flight_per_actor=_CHUNKS_AT_ONCE,
            max_concurrent_calls_per_actor=_CHUNKS_AT_ONCE,
            enable_true_multi_threading=True,
        )
        with _explaining("the job"):
            answers = ray.data.from_items(chunks, override_num_blocks=len(chunks)).map(
                BatchWorker,
                fn_constructor_args=[self, work, _start_attempt_counter()],
                compute=pool,
                **self.workers.ray_options(),
            )
            for row in answers.iter_rows():
                for index, answer in pickle.loads(row["answers"]):
                    on_answer(index, answer)

    def load(self) -> treadle.Model:
        """In a worker: loads the model, and names the host in any error."""
        options = self.workers.prepare_worker(self.load_options)
        try:
            return treadle.load(self.source, **options)
        except treadle.TreadleError as error:
            raise type(error)(f"the worker on {socket.gethostname()}: {error}") from None


class _AttemptCounter:
    """An actor that counts each chunk's tries. Ray Data would retry a fatal chunk for ever."""

    def __init__(self, begun: Counter[int]) -> None:
        self._begun = begun

    def begin(self, first_row: int) -> int:
        self._begun[first_row] += 1
        return self._begun[first_row]


def _start_attempt_counter() -> Any:
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    here: Any = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=True)
    actor = ray.remote(num_cpus=0, max_restarts=-1, max_task_retries=-1, scheduling_strategy=here)
    # Ray's C++ prints a false alarm at a process's first actor that can restart and has a stored
    # argument, as all of Ray Data's do. Being the first, this one takes it out of sight.
    shown = os.dup(2)
    try:
        with Path(os.devnull).open("w") as nowhere:
            os.dup2(nowhere.fileno(), 2)
        return actor(_AttemptCounter).remote(ray.put(Counter()))
    finally:
        os.dup2(shown, 2)
        os.close(shown)


class BatchWorker:
    """The Ray Data actor that holds a model and answers chunks of requests."""

    def __init__(self, job: BatchJob, work: AnswerChunk, attempts: Any) -> None:
        self._model, self._work, self._attempts = job.load(), work, attempts

    def __call__(self, chunk: dict[str, Any]) -> dict[str, Any]:
        import ray

        requests = pickle.loads(chunk["requests"])
        indices = [index for index, _ in requests]
        if ray.get(self._attempts.begin.remote(indices[0])) > _MOST_DEATHS:
            raise treadle.ResourceError(
                f"{_MOST_DEATHS} workers died over rows {indices[0]} to {indices[-1]}: if memory "
                "ran out, lower --kv-cache-mib or --workers, and run the command again"
            )
        answers: dict[int, Any] = {}
        self._work(self._model, requests, answers.__setitem__)
        return {"answers": pickle.dumps(sorted(answers.items()))}


def _check(job: BatchJob, check: Callable[[treadle.Model], _Found]) -> tuple[str, _Found]:
    with job.load() as model:
        return socket.gethostname(), check(model)


def _quieten(context: Any) -> None:
    """Turns off Ray Data's own output, and limits how often a worker may die while it loads."""
    logging.getLogger("ray.data").setLevel(logging.CRITICAL)
    context.enable_progress_bars = False
    context.print_on_execution_start = False
    context.issue_detectors_config.detectors = []  # they only log, and ask the dashboard
    context.max_consecutive_actor_init_deaths = _MOST_DEATHS - 1


@contextmanager
def _explaining(what: str) -> Iterator[None]:
    from ray.data.exceptions import ExecutionTimeoutError
    from ray.exceptions import RayError

    try:
        yield
    except (RayError, ExecutionTimeoutError) as error:
        raise explained(what, error) from error
