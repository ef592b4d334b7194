"""The soak's verdict, and the leak that it found."""

import platform
import re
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
        """A thread's heap is 64 MiB at a multiple of that: a used part, and then a barred one.

        The place alone would not tell, since the kernel aligns other large mappings too.
        """
        maps = Path(f"/proc/{server.process.pid}/maps").read_text()
        pairs = re.findall(r"^(\w+)-(\w+) rw-p 0+ 00:00 0 *\n\2-(\w+) ---p", maps, re.MULTILINE)
        spans = [(int(start, 16), int(end, 16)) for start, _, end in pairs]
        return sum(start % 2**26 == 0 and end - start >= 2**26 for start, end in spans)

    with Server(
        "-m", tiny.folder, "--kv-cache-mib", 8, env={"OPENBLAS_NUM_THREADS": "1"}
    ) as server:
        for _ in range(3):
            server.http.post("/admin/reload").raise_for_status()
            server.http.post("/generate", json={"prompt": "a", "max_tokens": 1}).raise_for_status()
        assert heaps() == 0
