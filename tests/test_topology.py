"""Threads are placed on made-up /sys trees, numbered as Linux numbers real machines."""

import os
import sys
from pathlib import Path

import pytest

from tests.support.kernels import ISAS
from treadle import _native
from treadle.system.topology import physical_cores, place_threads

# Each has its cores' lists of siblings, and its nodes' lists of CPUs.
RYZEN = [f"{i},{i + 8}" for i in range(8)], {0: "0-15"}
TWO_XEONS = [f"{i},{i + 16}" for i in range(16)], {0: "0-7,16-23", 1: "8-15,24-31", 2: ""}
ALTERNATING = [str(i) for i in range(8)], {0: "0,2,4,6", 1: "1,3,5,7"}  # two sockets, no SMT
ALDER_LAKE = [f"{i}-{i + 1}" for i in range(0, 12, 2)] + ["12", "13", "14", "15"], {0: "0-15"}
GRAVITON = [str(i) for i in range(64)], {0: "0-63"}


@pytest.fixture
def cores_of(tmp_path, monkeypatch):
    def write(name, text):
        path = tmp_path / "sys/devices/system" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{text}\n")

    def read(machine, mask=None):
        cores, nodes = machine
        cpus = {int(cpu): core for core in cores for cpu in core.replace("-", ",").split(",")}
        for cpu, siblings in cpus.items():
            write(f"cpu/cpu{cpu}/topology/thread_siblings_list", siblings)
        for node, members in nodes.items():
            write(f"node/node{node}/cpulist", members)
        write("node/online", f"0-{max(nodes)}")
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(mask or cpus), raising=False)
        return physical_cores(tmp_path)

    return read


def test_each_thread_gets_a_core_with_both_its_hardware_threads(cores_of):
    assert place_threads(8, cores_of(RYZEN)) == [(0, (i, i + 8)) for i in range(8)]


def test_threads_are_numbered_socket_by_socket(cores_of):
    assert place_threads(16, cores_of(TWO_XEONS)) == [(i // 8, (i, i + 16)) for i in range(16)]


def test_without_smt_a_thread_may_use_all_of_its_node(cores_of):
    expected = [(0, (0, 2, 4, 6))] * 4 + [(1, (1, 3, 5, 7))] * 4
    assert place_threads(8, cores_of(ALTERNATING)) == expected


def test_efficiency_cores_get_one_thread_each_and_never_a_second(cores_of):
    large, small = [(0, (i, i + 1)) for i in range(0, 12, 2)], [(0, (12, 13, 14, 15))] * 4
    assert place_threads(10, cores_of(ALDER_LAKE)) == large + small
    assert place_threads(16, cores_of(ALDER_LAKE)) == sorted(large * 2) + small


def test_nothing_is_placed_outside_the_affinity_mask_or_on_one_cpu(cores_of):
    cores = cores_of(TWO_XEONS, mask=[0, 16, 1, 8, 9])
    assert place_threads(4, cores) == [(0, (0, 16)), (0, (0, 1, 16)), (1, (8, 9)), (1, (8, 9))]


@pytest.mark.parametrize(
    ("machine", "threads"), [(TWO_XEONS, 8), (TWO_XEONS, 15), (RYZEN, 17), (GRAVITON, 64)]
)
def test_the_system_places_pools_that_share_a_machine_or_have_equal_cores(
    cores_of, machine, threads
):
    assert place_threads(threads, cores_of(machine)) == []


def test_without_sys_every_cpu_is_a_core(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {2, 3}, raising=False)
    assert physical_cores(tmp_path) == [(0, (2,)), (0, (3,))]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux places threads")
def test_workers_take_their_places_if_they_can_and_the_caller_stays_free():
    def threads():
        return {int(path.name) for path in Path("/proc/self/task").iterdir()}

    mask, before = os.sched_getaffinity(0), threads()
    cpu = _native.Cpu(ISAS[0], 3, [[min(mask)], [max(mask)], [10**6]])
    found = [os.sched_getaffinity(thread) for thread in threads() - before]
    assert sorted(found, key=len) == [{max(mask)}, mask]
    assert (os.sched_getaffinity(0), cpu.threads()) == (mask, 3)
