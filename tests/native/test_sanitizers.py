"""The tests of the native modules, again under AddressSanitizer and UndefinedBehaviorSanitizer.

The sanitizer sees the ends of buffers, caches and states. It does not see where one matrix ends in
the weights' arena or in a mapped file; the tests of single products give each its own array.

Instrumenting takes minutes for each instruction set, so this takes the best, or TREADLE_ISA's.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from treadle.backends.cpu import instruction_set

ROOT = Path(__file__).parents[2]
SUITES = "tests/backends/cpu", "tests/test_ops.py", "tests/conversion/test_quantizers.py"
# The first runs in QEMU, where the sanitizers cannot. The second only compares accuracy.
LEFT_OUT = "older_processors", "llama_cpp"

pytestmark = [
    pytest.mark.extended,
    pytest.mark.skipif(
        sys.platform != "linux" or not all(map(shutil.which, ["cmake", "g++"])),
        reason="needs CMake and GCC on Linux",
    ),
]


def library(name):
    return subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()


@pytest.fixture(scope="module")
def sanitized(tmp_path_factory):
    """Runs Python with the sanitized modules at hand."""
    nanobind, build = pytest.importorskip("nanobind"), tmp_path_factory.mktemp("sanitized")
    settings = {
        "TREADLE_SANITIZE": instruction_set(),
        "CMAKE_CXX_COMPILER": "g++",
        "Python_EXECUTABLE": sys.executable,
        "nanobind_DIR": nanobind.cmake_dir(),
    }
    options = [f"-D{name}={value}" for name, value in settings.items()]
    subprocess.run(["cmake", "-S", ROOT, "-B", build, *options], check=True)
    subprocess.run(["cmake", "--build", build, "--parallel", "2"], check=True)
    variables = {
        "SANITIZED_BUILD": str(build),
        "SANITIZED_ISA": instruction_set(),
        # Python is not linked with either, and the sanitizer must find C++'s `throw` as it starts.
        "LD_PRELOAD": f"{library('libasan.so')} {library('libstdc++.so')}",
        "ASAN_OPTIONS": "detect_leaks=0",  # Python does not free everything as it exits
        "UBSAN_OPTIONS": "print_stacktrace=1",
    }

    def python(*arguments):
        # Like ThreadSanitizer, it may not start where the kernel randomises addresses widely.
        line = ["setarch", "-R", sys.executable, *arguments]
        return subprocess.run(
            line, cwd=ROOT, env=os.environ | variables, capture_output=True, text=True
        )

    return python


def test_the_native_tests_trip_no_sanitizer(sanitized, tmp_path):
    done = sanitized(
        *("-m", "pytest", "-p", "tests.native.sanitized", "-p", "no:cacheprovider", "-n0", "-q"),
        "--capture=sys",  # or the report would be lost with the process
        f"--basetemp={tmp_path}",
        *("-k", f"not ({' or '.join(LEFT_OUT)})", *SUITES),
    )
    assert done.returncode == 0, done.stdout + done.stderr


def test_a_kernel_that_overruns_reserved_memory_is_caught(sanitized):
    done = sanitized(
        "-c",
        """
from tests.native import sanitized
sanitized.pytest_configure()
import numpy as np
from tests.support import kernels
from treadle import _native
from treadle.backends.cpu.memory import reserve

x, short = np.ones((2, 64), np.float32), reserve((2, 63), np.float32, dense=False)
out = np.lib.stride_tricks.as_strided(short, x.shape, x.strides)
op = _native.ArithmeticOp(x := kernels.buffer(x), _native.Operator.add, x, kernels.buffer(out))
kernels.run_op(_native.Cpu(kernels.ISAS[0], 1), op, [0, 0])
""",
    )
    assert done.returncode != 0
    assert "ERROR: AddressSanitizer" in done.stderr
    assert "0 bytes to the right of 504-byte" in done.stderr.replace("after", "to the right of")
