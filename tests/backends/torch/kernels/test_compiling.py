"""Every Triton kernel compiles for real cards, with no GPU."""

import importlib
import json
import os
import pkgutil
import subprocess
import sys
from pathlib import Path

import pytest

SHARED_MEMORY = 99 * 1024  # the least that a block may have, of all cards since the A100


def kernel_names():
    """Every Triton function that the package launches or, by its name, means to."""
    from treadle.backends.torch.kernels import fused

    names = set()
    for found in pkgutil.iter_modules(fused.__path__, f"{fused.__name__}."):
        module = importlib.import_module(found.name)
        source = Path(module.__file__).read_text()
        functions = (name for name, value in vars(module).items() if hasattr(value, "fn"))
        names |= {name for name in functions if name.endswith("_kernel") or f" {name}[" in source}
    return names


@pytest.mark.extended
@pytest.mark.parametrize("capability", ["80", pytest.param("90", marks=pytest.mark.thorough)])
def test_every_kernel_compiles_and_fits(capability, request, tmp_path):
    pytest.importorskip("triton")
    # Whether Triton compiles or interprets is fixed when it is imported, hence another process.
    done = subprocess.run(
        [sys.executable, "-m", "tests.backends.torch.kernels.ahead_of_time", capability],
        env=os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)},
        cwd=request.config.rootpath,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    kernels = [json.loads(line) for line in done.stdout.splitlines()]
    assert {kernel["name"] for kernel in kernels} == kernel_names()
    for kernel in kernels:
        assert kernel["shared"] <= SHARED_MEMORY, kernel
        assert kernel["stack"] <= 1024, f"spills many registers: {kernel}"
        assert kernel["tensor_cores"] == kernel["name"].startswith(("attention", "tile_product"))
