"""Where a batch job runs: in this process, or on Ray."""

import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Annotated, NamedTuple

import treadle
from treadle.cli.batch.answering import Identity, OnAnswer, Requests, Work
from treadle.cli.declaring import Flag, FlagGroup
from treadle.cli.flags import LoadFlags
from treadle.cli.terminal import say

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
    model: Identity
    answer: Callable[[Requests, OnAnswer], None]


@contextmanager
def open_runner(work: Work, loading: LoadFlags, flags: ClusterFlags) -> Iterator[Runner]:
    """Refuses a bad model or shared option on entry, and so before any file is made."""
    if flags.ray is None:
        with loading.load(work.source) as model:
            yield Runner(work.identify(model), partial(work.answer, model))
        return

    from treadle import cluster

    load_options = loading.options()
    with cluster.connect(flags.ray, load_options, flags.workers) as workers:
        job = cluster.Job(cluster.anchored(work.source), load_options, workers)
        identity = _agreed(work.source, job.on_each_node(work.identify))
        say(f"{work.source}: {workers}")
        yield Runner(identity, partial(job.answer, work.answer))


def _agreed(source: str, nodes: dict[str, Identity]) -> Identity:
    # Fingerprints differ from copy to copy. This choice holds from run to run.
    first = socket.gethostname() if socket.gethostname() in nodes else min(nodes)
    for name, identity in nodes.items():
        if identity.digest != nodes[first].digest:
            raise treadle.ModelError(f"{source} is not the same model on {first} and on {name}")
    return nodes[first]._replace(room=min(identity.room for identity in nodes.values()))
