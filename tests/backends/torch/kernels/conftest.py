import pytest
import torch

from tests.backends.torch.kernels.rigs import Rig
from treadle.backends.torch.devices import has_bf16

_DTYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}


def _rig(kernels, device, dtype, *marks):
    return pytest.param((kernels, device, dtype), id=f"{kernels}-{device}-{dtype}", marks=marks)


@pytest.fixture(
    params=[
        _rig("plain", "cpu", "f32"),
        _rig("plain", "cpu", "f16", pytest.mark.extended),
        _rig("plain", "cpu", "bf16", pytest.mark.extended),
        # The interpreter's products of bf16 are wrong, so that type is left to a GPU.
        _rig("fused", "cpu", "f32"),
        _rig("fused", "cpu", "f16", pytest.mark.extended),
        *(_rig("plain", "cuda", dtype, pytest.mark.gpu) for dtype in _DTYPES),
        *(_rig("fused", "cuda", dtype, pytest.mark.gpu) for dtype in _DTYPES),
    ]
)
def rig(request):
    return _open(*request.param)


@pytest.fixture(
    params=[
        *(_rig(kernels, "cpu", "f32") for kernels in ("plain", "fused")),
        *(_rig(kernels, "cuda", "bf16", pytest.mark.gpu) for kernels in ("plain", "fused")),
    ]
)
def main_rig(request):
    """One dtype for each device, for cases that are many or long, and the same in every dtype."""
    return _open(*request.param)


def _open(kernels, device, dtype):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")
    if kernels == "fused":
        if device == "cuda" and not has_bf16(device):
            pytest.skip("needs Ampere or later")
        pytest.importorskip("triton")
        from treadle.backends.torch.kernels.fused import INTERPRETED

        if (device == "cpu") != INTERPRETED:
            pytest.skip("Triton is interpreted in every run but `-m gpu`")
    return Rig(kernels, torch.device(device), _DTYPES[dtype])
