"""Finds and checks the several tensors in which a format stores one matrix."""

import re
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treadle.errors import ModelError
from treadle.weights import Tensor

Merge = Callable[[dict[str, Tensor]], None]  # works in place
Shape = tuple[int, ...]

FLOATS = ("F16", "BF16", "F32")
_INTEGERS = {"U8": "u1", "I8": "i1", "U32": "<u4", "I32": "<i4", "I64": "<i8"}
_OF_ACTIVATIONS = re.compile(
    r"[._](activation|input|output|input_global)_(scale|zero_point)$"
    r"|\.(q|k|v|kv|prob)_(scale|zero_point)$|\.input_scale_ub$"
)


class StoredMatrix:
    """Takes the tensors whose names begin with `name` out of a model's."""

    def __init__(self, tensors: dict[str, Tensor], name: str, method: str) -> None:
        self.name, self.method = name, method
        self._tensors = tensors
        self._taken: list[Tensor] = []

    def has(self, ending: str) -> bool:
        return self.name + ending in self._tensors

    def take(self, ending: str, types: tuple[str, ...], *shapes: Shape) -> Tensor:
        """A tensor that must have one of these types and, if any are given, of these shapes."""
        tensor = self._tensors.pop(self.name + ending, None)
        if tensor is None:
            raise ModelError(f"the {self.method} model has no tensor {self.name}{ending}")
        if tensor.type.name not in types:
            raise self.misfit(tensor, " or ".join(types))
        if shapes and tensor.shape not in shapes:
            wanted = " or ".join(str(list(shape)) for shape in dict.fromkeys(shapes))
            raise self.misfit(tensor, f"{tensor.type.name} {wanted}")
        self._taken.append(tensor)
        return tensor

    def take_matrix(self, ending: str, types: tuple[str, ...], *, stack: bool = False) -> Tensor:
        """A matrix of any size. With `stack`, it may be several along a first axis."""
        tensor = self.take(ending, types)
        if len(tensor.shape) not in (2, 2 + stack) or not all(tensor.shape):
            raise self.misfit(tensor, "a matrix")
        return tensor

    def put(self, ending: str, matrix: Tensor) -> None:
        """Adds what the taken tensors have become."""
        if self.has(ending):
            raise ModelError(f"{self.name} is stored twice, as {self.method} and as floats")
        self._tensors[self.name + ending] = matrix

    def group_size(self, inputs: int, groups: int, stated: list[int]) -> int:
        """Which of the config's group sizes makes so many groups. A size of -1 is a whole row."""
        sizes = [inputs if size == -1 else size for size in stated]
        if inputs % groups == 0 and inputs // groups in sizes:
            return inputs // groups
        size = next((size for size in sizes if -(-inputs // size) == groups), sizes[0])
        if inputs % size:
            raise ModelError(
                f"{self.name} has {inputs} inputs, no multiple of {self.method}'s "
                f"group size, {size}"
            )
        raise ModelError(
            f"{self.name} has {groups} scales for its {inputs} inputs, "
            f"but {self.method} with group size {size} calls for {inputs // size}"
        )

    def misfit(self, tensor: Tensor, wanted: str) -> ModelError:
        return ModelError(
            f"tensor {tensor.name} is {tensor.type.name} {list(tensor.shape)}, "
            f"but {self.method} calls for {wanted}"
        )

    def release(self) -> None:
        for tensor in self._taken:
            tensor.release()


def stored_matrices(
    tensors: dict[str, Tensor], ending: str, method: str, *types: str
) -> Iterator[StoredMatrix]:
    """One for each tensor whose name has this ending and, if any are given, one of these types."""
    for name, tensor in list(tensors.items()):
        if name in tensors and name.endswith(ending) and (not types or tensor.type.name in types):
            yield StoredMatrix(tensors, name.removesuffix(ending), method)


def integers(tensor: Tensor) -> NDArray[Any]:
    """The values of an integer tensor, without a copy."""
    return tensor.read().view(np.dtype(_INTEGERS[tensor.type.name])).reshape(tensor.shape)


def drop_activation_scales(tensors: dict[str, Tensor]) -> None:
    """Activations and the KV cache are not rounded as the packer planned, so these go unused."""
    for name in list(filter(_OF_ACTIVATIONS.search, tensors)):
        del tensors[name]
