"""Weights in device memory, and how they get there from a mapped file."""

import warnings
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from treadle import weights
from treadle.backends.torch.kernels.codebooks import codebook
from treadle.backends.torch.kernels.formats import FORMATS, TYPES
from treadle.backends.torch.kernels.planes import Format, Planes, empty_planes, to_floats, to_planes
from treadle.errors import ModelError

SLAB = 1 << 24  # the most weights that are converted at once, which bounds temporary memory
_FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


class Matrix(NamedTuple):
    """A weight matrix on a device, [rows, columns] as in PyTorch. It stays quantised if it was."""

    planes: Planes
    format: Format | None  # None for floats, which are held in `dtype`
    columns: int
    dtype: torch.dtype  # the model's

    @property
    def rows(self) -> int:
        return self.planes.low.shape[0]

    @property
    def nbytes(self) -> int:
        return sum(plane.nbytes for plane in self.planes.by_row if plane is not None)

    def part(self, choose: Callable[[Tensor], Tensor]) -> "Matrix":
        """Some of the rows, chosen in the same way from each plane."""
        planes = (None if plane is None else choose(plane) for plane in self.planes.by_row)
        return self._replace(planes=Planes._make((*planes, self.planes.codebook)))

    def slice(self, start: int, stop: int) -> "Matrix":
        return self.part(lambda plane: plane[start:stop])

    def dense(self) -> Tensor:
        """The weights in `dtype`. Mind the size: take a part of a large matrix first."""
        if self.format is None:
            return self.planes.low
        return to_floats(self.format, self.planes).to(self.dtype)


def matrix_bytes(tensor: weights.Tensor, dtype: torch.dtype) -> int:
    """What a matrix will take on the device."""
    return empty([tensor], torch.device("meta"), dtype).nbytes


def upload(tensors: Sequence[weights.Tensor], device: torch.device, dtype: torch.dtype) -> Matrix:
    """One matrix with the rows of all of these, which have one type and width.

    The bytes go to the device a slab at a time as they are, and are converted there. The caller
    may then release the tensors.
    """
    matrix, done = empty(tensors, device, dtype), 0
    for tensor in tensors:
        kind = tensor.type
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The given NumPy array is not writable")
            mapped = torch.from_numpy(tensor.read()).view(tensor.shape[0], -1)
        for rows in mapped.split(max(SLAB // matrix.columns, 1)):
            slab = rows.to(device, copy=True)  # which also aligns it
            if kind.is_float:
                planes = Planes(slab.view(_FLOATS[kind.name]))
            else:
                form, parse = TYPES[kind.name]
                planes = to_planes(form, parse(slab.view(-1, kind.block_bytes)))
            for target, plane in zip(matrix.planes.by_row, planes.by_row, strict=True):
                if target is not None and plane is not None:
                    target[done : done + len(rows)] = plane.reshape(len(rows), -1)
            done += len(rows)
    return matrix


def empty(tensors: Sequence[weights.Tensor], device: torch.device, dtype: torch.dtype) -> Matrix:
    """An uninitialised matrix with room for the rows of all of these tensors."""
    first = tensors[0]
    rows, columns = sum(tensor.shape[0] for tensor in tensors), first.shape[1]
    for other in tensors:
        alike = other.type == first.type or (other.type.is_float and first.type.is_float)
        if not alike or other.shape[1] != columns:
            raise ModelError(
                f"tensors {first.name} ({first.type.name}, {columns} wide) and {other.name} "
                f"({other.type.name}, {other.shape[1]} wide) must be alike to run on this back end"
            )
    if first.type.is_float:
        data = torch.empty(rows, columns, dtype=dtype, device=device)
        return Matrix(Planes(data), None, columns, dtype)
    form = FORMATS[first.type.name]
    planes = empty_planes(form, rows, columns, device)
    planes = planes._replace(codebook=codebook(first.type.name, form, device))
    return Matrix(planes, form, columns, dtype)
