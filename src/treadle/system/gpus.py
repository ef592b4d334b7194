"""Notices a GPU from a few files, without importing torch or starting a driver."""

import os
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

INSTALL = "pip install 'treadle[gpu]'"
_ROOT = Path("/")


class Gpu(NamedTuple):
    """A GPU that this machine seems to have."""

    name: str  # for a sentence, such as "an Apple GPU"
    device: str  # the value of `--device` that uses it

    def advice(self) -> str:
        """A hint on how to use it."""
        first = "" if find_spec("torch") else f", after {INSTALL}"
        return f"This machine has {self.name}: --device {self.device} uses it{first}"


def sighted(root: Path | None = None) -> Gpu | None:
    """This machine's GPU, if there are signs of one."""
    root = root or _ROOT
    if sys.platform == "darwin" and os.uname().machine == "arm64":
        return Gpu("an Apple GPU", "mps")
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return None
    # In a container /proc lists the host's cards too, so only a device file counts.
    signs = "dev/nvidiactl", "usr/lib/wsl/lib/libcuda.so.1"
    if not any(os.access(root / sign, os.F_OK) for sign in signs):
        return None
    return Gpu(f"a GPU ({model})" if (model := _model(root)) else "an NVIDIA GPU", "cuda")


def _model(root: Path) -> str | None:
    try:
        cards = sorted(root.glob("proc/driver/nvidia/gpus/*/information"))
        lines = cards[0].read_text(errors="replace").splitlines() if cards else []
    except OSError:
        return None
    return next((line[6:].strip() for line in lines if line.startswith("Model:")), None)
