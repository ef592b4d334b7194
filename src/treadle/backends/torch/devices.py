"""Devices: finding them, their memory and its running out, and copies to and from them."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from treadle.errors import InputError, ResourceError
from treadle.system import machine

DTYPES = {"bf16": torch.bfloat16, "f16": torch.float16, "f32": torch.float32}
# Only CUDA's allocator has an error type of its own.
_OUT_OF_MEMORY = ("out of memory", "can't allocate memory", "CUBLAS_STATUS_ALLOC_FAILED")


def find(device: str) -> str:
    """The device's full name, if it is there."""
    if device == "mps" and not torch.backends.mps.is_available():
        raise InputError("device='mps' is not available: torch finds no Metal GPU")
    if not device.startswith("cuda"):
        return device
    if not torch.cuda.is_available():
        cause = "finds no CUDA GPU" if torch.version.cuda else "was built without CUDA"
        raise InputError(f"device={device!r} is not available: torch {torch.__version__} {cause}")
    number, count = device.partition(":")[2], torch.cuda.device_count()
    index = int(number) if number else torch.cuda.current_device()
    if index >= count:
        present = ", ".join(f"cuda:{each}" for each in range(count))
        raise InputError(f"device={device!r} is not available: torch finds only {present}")
    return f"cuda:{index}"


def name(device: str) -> str:
    """The device for messages, with its card if it has one."""
    is_cuda = device.startswith("cuda")
    return f"{device} ({torch.cuda.get_device_name(device)})" if is_cuda else device


def stamp(device: str) -> str:
    """A text that changes with whatever could round differently: the card, or torch."""
    card = torch.cuda.get_device_name(device) if device.startswith("cuda") else device
    return f"{card}, torch {torch.__version__}"


def use_threads(count: int) -> None:
    """Sets torch's threads, for the whole process: it has only one such setting."""
    torch.set_num_threads(count)


def has_graphs(device: str) -> bool:
    """Whether its steps can be captured as CUDA graphs."""
    return device.startswith("cuda")


def has_bf16(device: str) -> bool:
    """Whether it is a CUDA GPU whose tensor cores take bf16."""
    return device.startswith("cuda") and torch.cuda.get_device_capability(device) >= (8, 0)


def free_memory(device: str) -> int:
    """The bytes that a model may still take."""
    if device.startswith("cuda"):
        # Even asking takes memory, for the driver's context.
        with _naming_the_remedy(
            device, "this process", "free some of it, or choose another device"
        ):
            torch.cuda.empty_cache()  # or what an earlier model left would count as used
            return torch.cuda.mem_get_info(device)[0]
    if device == "mps":
        torch.mps.empty_cache()
        used, total = _usage(device)
        return min(total - used, machine.available_memory())
    return machine.available_memory()


def gauges(device: str) -> dict[str, float]:
    """The device's memory and utilisation, as fields of `Stats`."""
    if device == "cpu":
        return {}
    used, total = _usage(device)
    values = {"device_memory_mib": used / 2**20, "device_memory_total_mib": total / 2**20}
    if device.startswith("cuda"):
        with suppress(Exception):  # it needs nvidia-ml-py, and not every driver tells
            values["device_utilization"] = torch.cuda.utilization(device) / 100
    return values


def _usage(device: str) -> tuple[int, int]:
    if device == "mps":
        return torch.mps.driver_allocated_memory(), torch.mps.recommended_max_memory()
    free, total = torch.cuda.mem_get_info(device)
    return total - free, total


@contextmanager
def working_on(device: torch.device, what: str, remedy: str) -> Iterator[None]:
    """Makes the device this thread's current one, and names the option to change if it fills up.

    The thread may be the caller's. What it makes or queues, the engine's thread must be able to
    change, and in order: so no inference mode, and always the same stream.
    """
    with ExitStack() as stack:
        stack.enter_context(_naming_the_remedy(str(device), what, remedy))
        if torch.is_inference_mode_enabled():
            stack.enter_context(torch.inference_mode(False))
        if device.type == "cuda":
            stack.enter_context(torch.cuda.device(device))
            if torch.cuda.current_stream() != (stream := torch.cuda.default_stream()):
                stack.enter_context(torch.cuda.stream(stream))
        yield


@contextmanager
def _naming_the_remedy(device: str, what: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if not any(sign in str(error) for sign in _OUT_OF_MEMORY):
            raise
        # The frames hold the very tensors that filled it.
        cause = error.with_traceback(None)
        raise ResourceError(f"{device} ran out of memory for {what}: {remedy}") from cause


def _staged(array: NDArray[Any], device: torch.device) -> torch.Tensor:
    """A host tensor from which to copy. For CUDA it is pinned, or the copy would wait.

    Torch reuses pinned memory only once the copies that read it are done.
    """
    tensor = torch.from_numpy(np.require(array, requirements=("C", "W")))
    return tensor.pin_memory() if device.type == "cuda" else tensor


def upload(array: NDArray[Any], device: torch.device) -> torch.Tensor:
    """Copies an array to the device, without waiting for the work in hand."""
    return _staged(array, device).to(device, non_blocking=device.type == "cuda")


def upload_to(target: torch.Tensor, array: NDArray[Any]) -> None:
    """Copies an array into a tensor on the device, without waiting for the work in hand."""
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
    """Copies a tensor to the host, and waits for that."""
    return download_later(tensor)()
