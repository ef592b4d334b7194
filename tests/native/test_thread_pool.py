import shutil
import subprocess
from pathlib import Path

import pytest

HERE = Path(__file__).parent
NATIVE = HERE.parents[1] / "native"
SHARE = 400  # items for each thread

pytestmark = pytest.mark.skipif(not shutil.which("g++"), reason="needs GCC")


@pytest.fixture(scope="module")
def slow_core(tmp_path_factory):
    program = tmp_path_factory.mktemp("pool") / "slow_core"
    sources = HERE / "slow_core.cpp", NATIVE / "runtime" / "thread_pool.cpp"
    flags = "-std=c++20", "-pthread", f"-I{NATIVE}"
    subprocess.run(["g++", *flags, *sources, "-o", program], check=True)
    return program


@pytest.mark.parametrize(("threads", "slow"), [(2, 0), (2, 1), (64, 0), (64, 37)])
def test_fast_cores_take_three_quarters_of_a_slow_ones_share(slow_core, threads, slow):
    """Otherwise the program never ends."""
    arguments = map(str, (threads, slow, threads * SHARE, SHARE // 4))
    done_once = subprocess.check_output([slow_core, *arguments], timeout=120)
    assert int(done_once) == threads * SHARE
