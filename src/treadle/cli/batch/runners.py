"""Where a batch job runs: in this process, or on Ray."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Annotated, NamedTuple

import treadle
from treadle.cli.declaring import Flag, FlagGroup
from treadle.cli.flags import LoadFlags
from treadle.cli.terminal import say

if TYPE_CHECKING:
    from treadle.cluster.jobs import OnReply, Request

_WINDOW = 2048  # requests handed to the engine at a time, which bounds a long job's memory

_flag = partial(Flag, section="Cluster")


@dataclass(frozen=True)
class ClusterFlags(FlagGroup):
    ray: Annotated[
        str | None,
        _flag("Run on Ray: HOST:PORT, or local.", metavar="ADDRESS", variable=True),
    ] = None
    workers: Annotated[
        int | None, _flag("Copies of the model. By default, one a node or a GPU.", least=1)
    ] = None

    def __post_init__(self) -> None:
        if self.workers is not None and self.ray is None:
            raise treadle.InputError("--workers needs --ray, such as --ray local")


class Runner(NamedTuple):
    fingerprint: str
    chat_template: str | None
    answer: "Callable[[Sequence[Request], OnReply], None]"


@contextmanager
def open_runner(
    source: str, loading: LoadFlags, options: treadle.GenerationOptions, flags: ClusterFlags
) -> Iterator[Runner]:
    """Refuses a bad model or shared option on entry, and so before any file is made."""
    if flags.ray is None:
        with loading.load(source) as model:
            model.generate_batch([], **options)
            answer = partial(_answer_here, model, options)
            yield Runner(model.fingerprint, model.tokenizer.chat_template, answer)
        return

    from treadle import cluster

    load_options = loading.options()
    with cluster.connect(flags.ray, load_options, flags.workers) as workers:
        job = cluster.Job(cluster.anchored(source), load_options, options, workers)
        identity = job.check()
        say(f"{source}: {workers}")
        yield Runner(*identity, job.answer)


def _answer_here(
    model: treadle.Model,
    options: treadle.GenerationOptions,
    requests: "Sequence[Request]",
    on_reply: "OnReply",
) -> None:
    def record(indices: Sequence[int], place: int, reply: treadle.Generation) -> None:
        on_reply(indices[place], reply)

    for first in range(0, len(requests), _WINDOW):
        indices, prompts, own = zip(*requests[first : first + _WINDOW], strict=True)
        model.generate_batch(prompts, own, on_result=partial(record, indices), **options)
