"""The cores and memory that this process may really use, inside a container or not."""

import os
import resource
from collections.abc import Iterator
from pathlib import Path

from treadle.system.topology import physical_cores

_ROOT = Path("/")
# The ulimits on memory, each with the line of /proc/self/status that it limits.
_ULIMITS = {resource.RLIMIT_AS: "VmSize:", resource.RLIMIT_DATA: "VmData:"}


def default_threads(root: Path = _ROOT) -> int:
    """Physical cores, within the affinity mask and the cgroup's CPU quota."""
    cores = len(physical_cores(root))
    for group in _cgroups(root, "cpu"):
        version_1 = [_read(group / "cpu.cfs_quota_us"), _read(group / "cpu.cfs_period_us")]
        quota, period = _read(group / "cpu.max").split() or version_1
        if quota.isdigit() and period.isdigit():
            # Rounded down: a thread too many gets all of them throttled.
            cores = min(cores, max(1, int(quota) // int(period)))
    return cores


def available_memory(root: Path = _ROOT) -> int:
    """The bytes that can still be taken without swapping, within cgroup limits and ulimits."""
    physical, room = physical_memory(root), ulimit_room(root)
    return physical if room is None else min(physical, room)


def physical_memory(root: Path = _ROOT) -> int:
    """The bytes that can still be taken without swapping, within cgroup limits.

    It ignores ulimits, which also count what is only reserved.
    """
    available = _fields(root / "proc/meminfo").get("MemAvailable:", 0) * 1024
    available = available or os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    for group in _cgroups(root, "memory"):
        limit = _read(group / "memory.max") or _read(group / "memory.limit_in_bytes")
        used = _read(group / "memory.current") or _read(group / "memory.usage_in_bytes")
        if limit.isdigit() and used.isdigit():
            stat = _fields(group / "memory.stat")
            # Cached files count as used, but the kernel drops them on demand.
            kinds = ("active_file", "inactive_file")
            cached = sum(stat.get(f"total_{kind}", stat.get(kind, 0)) for kind in kinds)
            available = min(available, max(0, int(limit) - int(used) + cached))
    return available


def ulimit_room(root: Path = _ROOT) -> int | None:
    """The bytes that ulimits let this process still map, used or not. None without a ulimit."""
    status = _fields(root / "proc/self/status")
    rooms = [
        max(0, most - status.get(usage, 0) * 1024)
        for kind, usage in _ULIMITS.items()
        if (most := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY
    ]
    return min(rooms, default=None)


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """The folders of this process's cgroup and its ancestors, whose limits all apply."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):  # version 2, or version 1
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            group = Path(path.lstrip("/"))
            yield from (mount / folder for folder in (group, *group.parents))


def _fields(path: Path) -> dict[str, int]:
    lines = (line.split() for line in _read(path).splitlines())
    return {words[0]: int(words[1]) for words in lines if len(words) > 1 and words[1].isdigit()}


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
