"""Where a batch job runs: in this process, or on Ray."""

import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import treadle
from treadle.cli.batch.answering import Identity, OnAnswer, Requests, Work
from treadle.cli.batch.flags import ClusterFlags
from treadle.cli.flags import LoadFlags
from treadle.cli.terminal import say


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
