"""Brings a trace's weights to the device, each once, and gives the file's pages back."""

from collections.abc import Iterable, Sequence

import numpy as np
import torch
from numpy.typing import ArrayLike, DTypeLike

from treadle.backends.torch.kernels import Matrix, Norm, Projection, upload, upload_floats
from treadle.graph import Trace, ops
from treadle.weights import Progress, Tensor


class Uploader:
    def __init__(
        self, trace: Trace, device: torch.device, dtype: torch.dtype, progress: Progress | None
    ) -> None:
        self._device, self._dtype, self._progress = device, dtype, progress
        self._matrices: dict[tuple[Tensor, ...], Matrix] = {}
        self._done, self._total = 0, sum(matrix.nbytes for matrix in set(trace.matrices()))

    def matrix(self, tensors: Iterable[Tensor]) -> Matrix:
        """One matrix with the rows of all of these."""
        parts = tuple(tensors)
        if parts not in self._matrices:
            self._matrices[parts] = upload(parts, self._device, self._dtype)
            for part in parts:
                part.release()
            self._done = min(self._done + sum(part.nbytes for part in parts), self._total)
            if self._progress:
                self._progress("load", self._done, self._total)
        return self._matrices[parts]

    def projection(self, parts: Sequence[ops.Projection]) -> Projection:
        matrix = self.matrix(part.matrix for part in parts)
        if not any(part.bias for part in parts):
            return Projection(matrix)
        biases = [p.bias.floats() if p.bias else np.zeros(p.matrix.shape[0]) for p in parts]
        return Projection(matrix, self.array(np.concatenate(biases)))

    def norm(self, norm: ops.Normalization) -> Norm:
        bias = self.floats(norm.bias) if norm.bias else None
        return Norm(self.floats(norm.weight), norm.eps, bias, norm.centered)

    def floats(self, tensor: Tensor) -> torch.Tensor:
        return upload_floats(tensor, self._device)

    def array(self, values: ArrayLike, dtype: DTypeLike = np.float32) -> torch.Tensor:
        return torch.from_numpy(np.array(values, dtype)).to(self._device)
