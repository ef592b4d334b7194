import os
import resource

import pytest

from treadle.system.machine import available_memory, default_threads

GIB = 2**30


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Writes files into a made-up machine of 4 cores, 8 hardware threads and 16 GiB."""

    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")
        return tmp_path

    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)
    monkeypatch.setattr(resource, "getrlimit", lambda _: (resource.RLIM_INFINITY,) * 2)
    siblings = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    write({siblings.format(cpu): f"{cpu % 4},{cpu % 4 + 4}" for cpu in range(8)})
    write({"proc/meminfo": f"MemTotal: 99999999 kB\nMemAvailable: {16 * 2**20} kB"})
    return write


def test_without_limits_the_physical_cores_and_free_memory_count(machine):
    assert default_threads(machine({})) == 4
    assert available_memory(machine({})) == 16 * GIB


def test_the_affinity_mask_counts(machine, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 4, 5})
    assert default_threads(machine({})) == 2


def test_version_2_limits_apply_from_any_ancestor(machine):
    root = machine(
        {
            "proc/self/cgroup": "0::/pod/app",
            "sys/fs/cgroup/pod/app/cpu.max": "max 100000",
            "sys/fs/cgroup/pod/app/memory.max": "max",
            "sys/fs/cgroup/pod/cpu.max": "250000 100000",
            "sys/fs/cgroup/pod/memory.max": 4 * GIB,
            "sys/fs/cgroup/pod/memory.current": 3 * GIB,
            "sys/fs/cgroup/pod/memory.stat": f"anon {2 * GIB}\ninactive_file {GIB}",
        }
    )
    assert (default_threads(root), available_memory(root)) == (2, 2 * GIB)


def test_version_1_limits_apply_where_only_the_root_is_mounted(machine):
    root = machine(
        {
            "proc/self/cgroup": "4:memory:/docker/1\n2:cpu,cpuacct:/docker/1",
            "sys/fs/cgroup/cpu/cpu.cfs_quota_us": 50000,
            "sys/fs/cgroup/cpu/cpu.cfs_period_us": 100000,
            "sys/fs/cgroup/memory/memory.limit_in_bytes": 2 * GIB,
            "sys/fs/cgroup/memory/memory.usage_in_bytes": GIB,
        }
    )
    assert (default_threads(root), available_memory(root)) == (1, GIB)


@pytest.mark.parametrize(("kind", "left"), [(resource.RLIMIT_AS, 1), (resource.RLIMIT_DATA, 2)])
def test_a_ulimit_counts_less_what_is_already_taken(machine, monkeypatch, kind, left):
    root = machine({"proc/self/status": f"VmSize: {2 * 2**20} kB\nVmData: {2**20} kB"})
    limits = {kind: 3 * GIB}
    monkeypatch.setattr(resource, "getrlimit", lambda k: (limits.get(k, resource.RLIM_INFINITY), 0))
    assert available_memory(root) == left * GIB
