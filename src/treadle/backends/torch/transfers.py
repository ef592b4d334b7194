"""Copies between the host and the device that do not wait for the work in hand."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray


def _staged(array: NDArray[Any], device: torch.device) -> torch.Tensor:
    """A host tensor from which to copy. For CUDA it is pinned, or the copy would wait.

    Torch reuses pinned memory only once the copies that read it are done.
    """
    tensor = torch.from_numpy(np.require(array, requirements=("C", "W")))
    return tensor.pin_memory() if device.type == "cuda" else tensor


def upload(array: NDArray[Any], device: torch.device) -> torch.Tensor:
    return _staged(array, device).to(device, non_blocking=device.type == "cuda")


def upload_to(target: torch.Tensor, array: NDArray[Any]) -> None:
    target.copy_(_staged(array, target.device), non_blocking=target.is_cuda)


def download_later(tensor: torch.Tensor) -> Callable[[], NDArray[Any]]:
    """Starts a copy into pinned memory. The function waits for that copy, and for no later work."""
    if not tensor.is_cuda:
        return tensor.to("cpu", copy=True).numpy
    host = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True)
    host.copy_(tensor, non_blocking=True)
    copied = torch.cuda.current_stream(tensor.device).record_event()

    def wait() -> NDArray[Any]:
        copied.synchronize()
        return host.numpy()

    return wait


def download(tensor: torch.Tensor) -> NDArray[Any]:
    return download_later(tensor)()
