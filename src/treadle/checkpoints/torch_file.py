"""PyTorch's .bin and .pth files. Only tensors are unpickled, so a file cannot run code."""

import ctypes
import mmap
import pickle
import sys
import zipfile
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, TypeGuard

import numpy as np
from numpy.typing import NDArray

from treadle.checkpoints.mapped import MappedFile
from treadle.errors import ModelError
from treadle.weights import Tensor, WeightType

if TYPE_CHECKING:
    import torch

_TYPE_NAMES = {"float32": "F32", "float16": "F16", "bfloat16": "BF16", "int32": "I32"}
_MADV_PAGEOUT = 21  # Linux's; the mmap module lacks it


def read_tensors(path: Path) -> list[Tensor]:
    """A file's tensors, mapped where its format allows. This imports torch."""
    file = MappedFile(path)  # for its messages about missing, empty and unfetched files
    try:
        import torch
    except ImportError as cause:
        raise ModelError(
            f"{path} is a PyTorch file, and reading one needs torch: run `pip install torch`, "
            "or use the model's safetensors or GGUF release"
        ) from cause
    try:
        mapped = zipfile.is_zipfile(path)  # the format from before PyTorch 1.6 cannot be mapped
        state = torch.load(path, map_location="cpu", weights_only=True, mmap=mapped)
    except pickle.UnpicklingError as cause:
        raise ModelError(
            f"{path} is corrupt or holds objects other than tensors, which are never loaded"
        ) from cause
    except Exception as cause:  # a damaged file makes torch raise almost anything
        reason = str(cause).partition("\n")[0][:120] or type(cause).__name__
        raise ModelError(f"{path} is cut off or corrupt: {reason}") from cause
    if not isinstance(state, dict):
        raise ModelError(f"{path} holds a {type(state).__name__}, not tensors by name")

    tensors, guard = [], _guard(file, state.values()) if mapped else None
    for name, value in state.items():
        if not (isinstance(name, str) and _is_plain(value)):
            raise ModelError(f"entry {name!r:.80} of {path} is not a plain tensor")
        if value.nbytes > value.untyped_storage().nbytes():
            raise ModelError(
                f"{path} is corrupt: tensor {name} of shape {list(value.shape)} needs "
                f"{value.nbytes:,} bytes, but has {value.untyped_storage().nbytes():,}"
            )
        dtype = str(value.dtype).removeprefix("torch.")
        kind = WeightType(_TYPE_NAMES.get(dtype, dtype), 1, value.element_size())
        read, release = partial(_read, value, guard), partial(_release, value, mapped)
        tensors.append(Tensor(name, kind, tuple(value.shape), read, release))
    return tensors


def _guard(file: MappedFile, values: Iterable[object]) -> object:
    """Keeps a truncation from being a bus error in torch's mapping, where all the tensors lie."""
    storages = [value.untyped_storage() for value in values if _is_plain(value)]
    spans = [(s.data_ptr(), s.data_ptr() + s.nbytes()) for s in storages if s.nbytes()]
    start = min((start for start, _ in spans), default=0)
    return file.held.guard(start, max(end for _, end in spans) - start) if spans else None


def _is_plain(value: object) -> "TypeGuard[torch.Tensor]":
    import torch

    return isinstance(value, torch.Tensor) and value.layout == torch.strided and value.is_cpu


def _read(tensor: "torch.Tensor", guard: object) -> NDArray[np.uint8]:
    """`guard` is only kept alive, for as long as the tensor can be read."""
    import torch

    data: NDArray[np.uint8] = tensor.detach().contiguous().view(-1).view(torch.uint8).numpy()
    data.flags.writeable = False
    return data


def _release(tensor: "torch.Tensor", mapped: bool) -> None:
    # The mapping is torch's and is private, so MADV_DONTNEED could lose data. Paging out cannot.
    if mapped and sys.platform == "linux":
        storage = tensor.untyped_storage()
        slack = storage.data_ptr() % mmap.PAGESIZE
        start, size = storage.data_ptr() - slack, storage.nbytes() + slack
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), _MADV_PAGEOUT)
