"""A read-only mapping of a file, and the tensors that lie in it."""

import mmap
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from treadle.checkpoints.held import hold
from treadle.errors import ModelError
from treadle.weights import Tensor, WeightType


class TensorInfo(NamedTuple):
    """What a header says of one tensor."""

    name: str
    type: WeightType
    shape: tuple[int, ...]
    start: int  # bytes from the beginning of the file

    @property
    def end(self) -> int:
        return self.start + self.type.nbytes(self.shape)


class MappedFile:
    """A file's bytes. The mapping lasts as long as this, or any tensor or array taken from it."""

    def __init__(self, path: Path, data: bytes | None = None) -> None:
        """`data` stands in for a file that is not on this machine."""
        self.path = path
        self.data: bytes | mmap.mmap
        if data is None:
            self.held = hold(path)
            self.data = self.held.mapping()
        else:
            self.data = data
        if self.data[:23] == b"version https://git-lfs":
            raise ModelError(f"{path} is only a Git LFS pointer: run `git lfs pull` in its folder")

    def corrupt(self, reason: str) -> ModelError:
        """The error to raise for a fault in this file."""
        return ModelError(f"{self.path} is corrupt: {reason}")

    def release(self, start: int, end: int) -> None:
        """Gives the pages of a range back to the system. They can still be read."""
        # A page shared with a neighbour is simply mapped again when the neighbour reads it.
        if isinstance(self.data, mmap.mmap) and hasattr(mmap, "MADV_DONTNEED") and end > start:
            start -= start % mmap.PAGESIZE
            self.data.madvise(mmap.MADV_DONTNEED, start, end - start)

    def tensors(self, infos: Iterable[TensorInfo]) -> list[Tensor]:
        """The tensors in file order, once each is known to have bytes of its own in the file."""
        tensors = []
        previous = None
        for info in sorted(infos, key=lambda info: (info.start, info.end)):
            if (end := info.end) > len(self.data):
                raise ModelError(
                    f"{self.path} is cut off or corrupt: tensor {info.name} ends at byte "
                    f"{end:,}, but the file has {len(self.data):,}"
                )
            if previous and info.start < previous.end:
                raise self.corrupt(
                    f"tensor {info.name} starts at byte {info.start:,}, "
                    f"overlapping {previous.name}, which ends at {previous.end:,}"
                )
            read, release = partial(self._read, info), partial(self.release, info.start, end)
            tensors.append(Tensor(info.name, info.type, info.shape, read, release))
            previous = info
        return tensors

    def _read(self, info: TensorInfo) -> NDArray[np.uint8]:
        data = np.frombuffer(self.data, np.uint8, info.end - info.start, info.start)
        # Old safetensors writers did not pad the header, and kernels need whole numbers aligned.
        if info.start % (info.type.block_bytes if info.type.is_float else 2):
            data = data.copy()
            data.flags.writeable = False
        return data


def by_name(tensors: Iterable[Tensor], where: Path) -> dict[str, Tensor]:
    """The tensors of the model in `where` by their stored names, none of which may repeat."""
    named: dict[str, Tensor] = {}
    for tensor in tensors:
        if named.setdefault(tensor.name, tensor) is not tensor:
            raise ModelError(f"tensor {tensor.name} is stored twice in {where}")
    return named
