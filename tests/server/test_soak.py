"""The soak's verdict, and the leak that it found."""

import platform
from pathlib import Path

import pytest

from benchmarks.soak import judge
from tests.support.server import Server

STEADY = {"MiB": 150, "threads": 7, "descriptors": 30}


@pytest.mark.parametrize("name", STEADY)
def test_steady_growth_fails_and_warming_up_does_not(name):
    judge([STEADY | {name: min(number, 20)} for number in range(100)])
    with pytest.raises(SystemExit, match=name):
        judge([STEADY | {name: number // 5} for number in range(100)])


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it is about glibc's allocator")
def test_reloads_make_no_more_heaps(tiny):
    def heaps():
        """A thread's heap is a mapping without a file, at a multiple of 64 MiB."""
        lines = Path(f"/proc/{server.process.pid}/maps").read_text().splitlines()
        starts = [line.partition("-")[0] for line in lines if len(line.split()) == 5]
        return sum(int(start, 16) % 2**26 == 0 for start in starts)

    with Server(
        "-m", tiny.folder, "--kv-cache-mib", 8, env={"OPENBLAS_NUM_THREADS": "1"}
    ) as server:
        for _ in range(3):
            server.http.post("/admin/reload").raise_for_status()
            server.http.post("/generate", json={"prompt": "a", "max_tokens": 1}).raise_for_status()
        assert heaps() <= 2  # other mappings may lie at such places by chance
