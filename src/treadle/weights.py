"""Weights as every other layer sees them: a type tag, a shape and bytes."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from treadle.errors import ModelError

# Called with a stage ("download", "quantize", "load"), the bytes done and the bytes in all.
Progress = Callable[[str, int, int], None]


@dataclass(frozen=True)
class WeightType:
    """A storage format. A row is a run of blocks, laid out as in GGUF."""

    name: str
    block_size: int  # weights in a block
    block_bytes: int
    gguf_id: int | None = None  # its number in a GGUF file, if one can hold it
    fallback: str | None = None  # what a conversion writes for rows that are not whole blocks

    @property
    def is_float(self) -> bool:
        return self.block_size == 1

    def nbytes(self, shape: tuple[int, ...]) -> int:
        return math.prod(shape) // self.block_size * self.block_bytes


# The only list of types: the build reads each row's name and sizes for the kernels, too. A new
# type takes a row here, a trait in native/kernels/formats/, and for GPUs its layout in
# backends/torch/kernels/formats.py.
WEIGHT_TYPES = {
    kind.name: kind
    for kind in (
        WeightType("F32", 1, 4, gguf_id=0),
        WeightType("F16", 1, 2, gguf_id=1),
        WeightType("BF16", 1, 2, gguf_id=30),
        WeightType("Q4_0", 32, 18, gguf_id=2),
        WeightType("Q4_1", 32, 20, gguf_id=3),
        WeightType("Q5_0", 32, 22, gguf_id=6),
        WeightType("Q5_1", 32, 24, gguf_id=7),
        WeightType("Q8_0", 32, 34, gguf_id=8),
        WeightType("IQ4_NL", 32, 18, gguf_id=20),  # has Q4_0's size and less error
        WeightType("Q2_K", 256, 84, gguf_id=10, fallback="IQ4_NL"),
        WeightType("Q3_K", 256, 110, gguf_id=11, fallback="IQ4_NL"),
        WeightType("Q4_K", 256, 144, gguf_id=12, fallback="Q5_0"),
        WeightType("Q5_K", 256, 176, gguf_id=13, fallback="Q5_1"),
        WeightType("Q6_K", 256, 210, gguf_id=14, fallback="Q8_0"),
        WeightType("IQ4_XS", 256, 136, gguf_id=23),
        # Read, and never quantised to.
        WeightType("IQ1_S", 256, 50, gguf_id=19),
        WeightType("IQ1_M", 256, 56, gguf_id=29),
        WeightType("IQ2_XXS", 256, 66, gguf_id=16),
        WeightType("IQ2_XS", 256, 74, gguf_id=17),
        WeightType("IQ2_S", 256, 82, gguf_id=22),
        WeightType("IQ3_XXS", 256, 98, gguf_id=18),
        WeightType("IQ3_S", 256, 110, gguf_id=21),
        WeightType("TQ1_0", 256, 54, gguf_id=34),
        WeightType("TQ2_0", 256, 66, gguf_id=35),
        WeightType("Q1_0", 128, 18, gguf_id=41),
        WeightType("Q2_0", 64, 18, gguf_id=42),
        WeightType("MXFP4", 32, 17, gguf_id=39),
        WeightType("NVFP4", 64, 36, gguf_id=40),
        # What other layouts are rearranged into, row by row. For every 32 weights, "nibbles" are 16
        # bytes whose low halves are the first 16; "pairs" are 8 bytes, with weight i in byte i % 8
        # from bit i // 8 * 2; and "bits" are 4 bytes, with weight i at bit i.
        # An F16 scale, an F16 zero point of 0 to 16, and nibbles: (q - zero) * scale.
        WeightType("AWQ32", 32, 20),
        WeightType("AWQ64", 64, 36),
        WeightType("AWQ128", 128, 68),
        WeightType("INT8", 32, 36),  # the same, with unsigned bytes and any zero point
        # Two groups of 16: their F16 scales, nibbles, and a byte for each zero point of 0 to 15.
        WeightType("AWQ16", 32, 22),
        # An F16 scale, an F16 min, the low bits of every q, and then the high: q * scale + min.
        WeightType("AFFINE2_32", 32, 12),  # pairs
        WeightType("AFFINE2", 64, 20),
        WeightType("AFFINE3_32", 32, 16),  # pairs, then bits
        WeightType("AFFINE3", 64, 28),
        WeightType("AFFINE4", 64, 36),  # nibbles
        WeightType("AFFINE6", 32, 28),  # nibbles, then pairs
        WeightType("AFFINE8", 32, 36),  # unsigned bytes
        # An F32 scale, and what it multiplies.
        WeightType("NF4", 64, 36),  # nibbles that pick a level
        WeightType("NVFP4_SCALED", 64, 40),  # a block of NVFP4
        WeightType("FP8", 32, 36),  # E4M3 floats
    )
}

# The quantiles of a normal distribution that NF4's codes stand for.
NF4_VALUES = np.array(
    [
        *(-1.0, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036, 0.0),
        *(0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0),
    ],
    np.float32,
)


@dataclass(frozen=True, eq=False)
class Tensor:
    """A stored tensor. A matrix is [outputs, inputs], as in PyTorch."""

    name: str  # as the file spells it, for messages
    type: WeightType
    shape: tuple[int, ...]
    # Gives the flat bytes: a view of the mapped file or, where they must be rearranged, a copy.
    read: Callable[[], NDArray[np.uint8]] = field(repr=False)
    # Gives the mapped pages back to the system. `read` still works afterwards.
    release: Callable[[], None] = field(default=lambda: None, repr=False)
    rearranged: bool = False  # `read` makes its bytes from another layout, as for AWQ
    # For a matrix whose columns were sorted by group: column i multiplies input `input_order[i]`.
    input_order: NDArray[np.intp] | None = field(default=None, repr=False)
    label: str | None = None  # what its publisher calls its type, if not `type.name`

    @property
    def nbytes(self) -> int:
        return self.type.nbytes(self.shape)

    def floats(self) -> NDArray[np.float32]:
        """A float32 copy of a tensor that is not quantised."""
        if not self.type.is_float:
            raise ModelError(f"tensor {self.name} is {self.type.name}, but must be a float type")
        data = self.read()
        if self.type.name == "BF16":
            values = (data.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
        else:
            values = data.view(f"<f{self.type.block_bytes}").astype(np.float32)
        return values.reshape(self.shape)

    def rows(self, start: int, stop: int) -> "Tensor":
        """A range of the first axis, of any type, without a copy."""
        size = self.nbytes // self.shape[0]
        shape = (stop - start, *self.shape[1:])
        return replace(self, shape=shape, read=lambda: self.read()[start * size : stop * size])

    def reshaped(self, *shape: int) -> "Tensor":
        """The same bytes under another shape, whose rows must be whole blocks."""
        if math.prod(shape) != math.prod(self.shape) or shape[-1] % self.type.block_size:
            raise ModelError(
                f"tensor {self.name} has shape {list(self.shape)}, "
                f"but the model's config calls for {list(shape)}"
            )
        return replace(self, shape=shape)

    @staticmethod
    def of(values: NDArray[np.floating], name: str = "array") -> "Tensor":
        """An array as an F32 tensor."""
        data = np.ascontiguousarray(values, np.float32).reshape(-1).view(np.uint8)
        return Tensor(name, WEIGHT_TYPES["F32"], values.shape, lambda: data)


def to_bf16(values: NDArray[np.float32]) -> NDArray[np.uint16]:
    """The bits of the nearest BF16 values. Ties go to even."""
    bits = values.view(np.uint32)
    return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype("<u2")


class Weights:
    """Hands an architecture its tensors by canonical name, and remembers which it took."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self._tensors = tensors
        self._prefix = ""
        self._taken: set[str] = set()

    def scope(self, name: str) -> "Weights":
        """The tensors whose names start with `name` and a dot."""
        inner = Weights(self._tensors)
        inner._prefix, inner._taken = f"{self._prefix}{name}.", self._taken
        return inner

    def layers(self, count: int) -> Iterator["Weights"]:
        """The scopes "layers.0", "layers.1" and so on."""
        return (self.scope(f"layers.{index}") for index in range(count))

    def __contains__(self, name: str) -> bool:
        return self._prefix + name in self._tensors

    def take(self, name: str, *shape: int) -> Tensor:
        """The tensor of this name, which must exist and have this shape."""
        name = self._prefix + name
        tensor = self._tensors.get(name)
        if tensor is None:
            raise ModelError(f"the model has no tensor for {name}, which its config calls for")
        if tensor.shape != shape:
            raise ModelError(
                f"tensor {tensor.name} has shape {list(tensor.shape)}, "
                f"but the model's config calls for {list(shape)}"
            )
        self._taken.add(name)
        return tensor

    def check_all_taken(self) -> None:
        """Refuses a tensor that is left over: without it we would compute a different model."""
        unused = [tensor.name for name, tensor in self._tensors.items() if name not in self._taken]
        if unused:
            more = f" and {len(unused) - 3} more" if len(unused) > 3 else ""
            raise ModelError(
                f"the model has tensors that its config does not use: {', '.join(unused[:3])}{more}"
            )
