"""How many workers a model gets, what each asks Ray for, and how each opens the model."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, redirect_stdout, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from treadle.cluster.connection import LOCAL, check_extra, joined_cluster, private_cluster
from treadle.errors import InputError, ResourceError
from treadle.system import machine

Resources = Mapping[str, float]  # in Ray's terms, such as {"CPU": 8, "GPU": 1}
_WAIT_VARIABLE, _WAIT_SECONDS = "TREADLE_RAY_WAIT", 60


@dataclass(frozen=True)
class WorkerPlan:
    """How many workers there are, and what each reserves. `folder` is where the command runs."""

    count: int
    cpus: int  # of each
    gpus: int
    folder: Path = field(default_factory=Path.cwd, compare=False)

    def __str__(self) -> str:
        gpus = f" and {_counted(self.gpus, 'GPU')}" if self.gpus else ""
        return f"{_counted(self.count, 'worker')} with {_counted(self.cpus, 'CPU')}{gpus} each"

    def ray_options(self) -> dict[str, Any]:
        """One worker's resources, as options for a Ray task or actor."""
        return {"num_cpus": self.cpus, "num_gpus": self.gpus}

    def prepare_worker(self, options: Mapping[str, Any]) -> dict[str, Any]:
        """In a worker: moves to the command's folder, and returns the options to load with."""
        with suppress(OSError):  # this node has no such folder
            os.chdir(self.folder)
        # Ray counts hyperthreads as CPUs, and the kernels gain nothing from them.
        threads = options.get("threads") or min(self.cpus, machine.default_threads())
        return {**options, "threads": threads}


def anchored(source: str) -> str:
    """Makes a local path absolute, so that a worker that lacks it does not take it for a hub id."""
    is_path = source and any(os.path.lexists(text) for text in (source, source.partition(":")[0]))
    return str(Path(source).absolute()) if is_path else source


@contextmanager
def connect(address: str, options: Mapping[str, Any], count: int | None) -> Iterator[WorkerPlan]:
    """Plans `count` workers that load with these options, on the cluster at `address`."""
    check_extra()
    _wait_seconds()
    cores = machine.default_threads()
    alone = plan(options, count, [{"CPU": cores}])
    with ExitStack() as stack:
        # Ray prints its own affairs, such as each retry, where a command's results belong.
        stack.enter_context(redirect_stdout(stack.enter_context(Path(os.devnull).open("w"))))
        if address == LOCAL:  # as many CPUs as were asked for, just as `threads` may exceed them
            stack.enter_context(private_cluster(max(cores, alone.count * alone.cpus)))
        else:
            stack.enter_context(joined_cluster(address))
        import ray

        nodes = ray.nodes()  # type: ignore[no-untyped-call]
        workers = plan(options, count, [node["Resources"] for node in nodes if node["Alive"]])
        total = ray.cluster_resources()
        if address == LOCAL and workers.count * workers.gpus > total.get("GPU", 0):
            raise ResourceError(_no_room(workers, total))  # at once, since this one cannot grow
        yield workers


def plan(options: Mapping[str, Any], count: int | None, nodes: Sequence[Resources]) -> WorkerPlan:
    """Sizes the workers. By default each GPU, or else each node, gets one, and CPUs are shared."""
    threads, ranks = options.get("threads"), options.get("tensor_parallel") or 1
    sizes = {"the number of workers": count, "threads": threads, "tensor_parallel": ranks}
    for name, value in sizes.items():
        if value is not None and not 1 <= value <= 1024:
            raise InputError(f"{name} must be from 1 to 1024, not {value}")
    device = options.get("device") or "cpu"
    if device.startswith("cuda:"):
        raise InputError(f"Ray gives each worker its GPU: use --device cuda, not {device}")
    has_gpus = any(node.get("GPU", 0) >= ranks for node in nodes)
    gpus = ranks if device == "cuda" or (device == "auto" and has_gpus) else 0

    def room(cpus: int) -> list[int]:
        return [
            int(min(node.get("CPU", 0) // cpus, node.get("GPU", 0) // gpus if gpus else 1024))
            for node in nodes
        ]

    if count is None:
        places = room(threads or 1)
        count = max(1, sum(places) if gpus else sum(map(bool, places)))
    if threads is None and gpus and options.get("gpu_layers") is None:
        threads = ranks  # the CPUs only drive the GPUs
    if threads is None:
        most = int(max((node.get("CPU", 0) for node in nodes), default=0))
        threads = next((n for n in range(most, 0, -1) if sum(room(n)) >= count), 1)
    return WorkerPlan(count, threads, gpus)


@contextmanager
def reserved(workers: WorkerPlan) -> Iterator[Any]:
    """Holds a placement group for all the workers, or fails where Ray would wait for ever."""
    import ray
    from ray.util import placement_group, remove_placement_group

    bundle: dict[str, float] = {"CPU": workers.cpus, "GPU": workers.gpus}
    group = placement_group([bundle] * workers.count, strategy="SPREAD")
    try:
        if not group.wait(_wait_seconds()):
            raise ResourceError(_no_room(workers, ray.available_resources()))
        yield group
    finally:
        remove_placement_group(group)


def _no_room(workers: WorkerPlan, free: Resources) -> str:
    cpus, gpus = (_counted(int(free.get(kind, 0)), kind) for kind in ("CPU", "GPU"))
    return (
        f"the cluster has no room for {workers} ({cpus} and {gpus} are free): "
        "ask for fewer, or change --threads or --device"
    )


def _wait_seconds() -> int:
    text = os.environ.get(_WAIT_VARIABLE) or str(_WAIT_SECONDS)
    if not (text.isdecimal() and len(text) < 8):
        raise InputError(f"{_WAIT_VARIABLE} must be a whole number of seconds, not {text!r}")
    return int(text)


def _counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
