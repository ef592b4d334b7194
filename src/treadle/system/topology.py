"""Which logical CPUs share a physical core or a NUMA node, and where a pool's threads belong."""

import os
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

_ROOT = Path("/")


class CpuSet(NamedTuple):
    """Logical CPUs, all of one NUMA node."""

    node: int
    cpus: tuple[int, ...]


def physical_cores(root: Path = _ROOT) -> list[CpuSet]:
    """The cores within the affinity mask, node by node. A cgroup's cpuset is part of that mask."""
    affinity = getattr(os, "sched_getaffinity", None)
    system = root / "sys/devices/system"
    nodes = {
        cpu: node
        for node in _numbers(system / "node/online")
        for cpu in _numbers(system / f"node/node{node}/cpulist")
    }
    cores = defaultdict(list)
    for cpu in sorted(affinity(0) if affinity else range(os.cpu_count() or 1)):
        siblings = _numbers(system / f"cpu/cpu{cpu}/topology/thread_siblings_list")
        cores[nodes.get(cpu, 0), min(siblings, default=cpu)].append(cpu)
    return [CpuSet(node, tuple(cpus)) for (node, _), cpus in sorted(cores.items())]


def place_threads(threads: int, cores: list[CpuSet]) -> list[CpuSet]:
    """Where each thread may run, node by node. Empty if that is best left to the system.

    Only a pool that fills every core is placed: smaller ones that all chose the same cores would
    leave the others idle. And a thread always has a choice of CPUs where its node offers one, so
    that it can move out of another program's way.
    """
    if not len(cores) <= threads <= sum(len(core.cpus) for core in cores):
        return []
    # Each core gets one thread before any gets a second.
    seats = sorted((rank, i) for i, core in enumerate(cores) for rank in range(len(core.cpus)))
    places = [_with_choice(cores[i], cores) for i in sorted(i for _, i in seats[:threads])]
    return places if len(set(places)) > 1 else []


def _with_choice(core: CpuSet, cores: list[CpuSet]) -> CpuSet:
    """A core's own CPUs or, if it has only one, those of all such cores in its node."""
    if len(core.cpus) > 1:
        return core
    near = [other.cpus for other in cores if other.node == core.node]
    singles = [cpus for cpus in near if len(cpus) == 1]
    chosen = singles if len(singles) > 1 else near
    return CpuSet(core.node, tuple(sorted(cpu for cpus in chosen for cpu in cpus)))


def _numbers(path: Path) -> list[int]:
    """Reads a list such as "0-3,8". Only Linux has these files."""
    try:
        runs = [run.split("-") for run in path.read_text().replace(",", " ").split()]
    except OSError:
        return []
    return [number for run in runs for number in range(int(run[0]), int(run[-1]) + 1)]
