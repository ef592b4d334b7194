"""AWQ's GEMM layout, rearranged into rows of blocks like every other weight type.

A linear is stored as `qweight` [inputs, outputs / 8], `qzeros` [groups, outputs / 8] and `scales`
[groups, outputs]. Each 32-bit word holds the nibbles of eight outputs.

AWQ multiplies a matrix's inputs by scales, and divides the weights that come before it by them. In
an MLP without a gate an activation comes before it, so those scales are stored.
"""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import NDArray

from treadle.checkpoints.settings import Settings
from treadle.checkpoints.transforms import computed
from treadle.errors import ModelError
from treadle.weights import WEIGHT_TYPES, Tensor

_SHIFTS = (0, 16, 4, 20, 8, 24, 12, 28)  # where a word keeps each of its outputs
_STRIP_WORDS = 32  # columns of words that are rearranged at a time, to stay in the cache


def read_group_size(settings: Settings, method: str | None = None) -> int:
    """The inputs that share a scale, or -1 for all. Any other quantisation is refused."""
    method = settings.text("quant_method", method).lower()
    if method != "awq":
        raise ModelError(
            f"quantisation method {method!r:.80} is not supported: use an AWQ, GGUF or float model"
        )
    for key in ("version", "format"):
        if (variant := settings.text(key, "gemm").lower()) != "gemm":
            raise ModelError(f"AWQ's {variant!r:.80} layout is not supported, only 'gemm'")
    if settings.text("backend", "").lower() == "llm-awq":
        raise ModelError("AWQ's 'llm-awq' layout is not supported, only 'gemm'")
    settings.require("bits", (4,))
    settings.require("w_bit", (4,))
    settings.require("zero_point", (True,))
    key = "q_group_size" if "q_group_size" in settings else "group_size"
    return -1 if settings.get(key) == -1 else settings.integer(key, 128)


def merge_linears(stored: Mapping[str, Tensor], group_size: int) -> dict[str, Tensor]:
    """Replaces each linear's three tensors with one `.weight`. Float modules stay as they are."""
    tensors = dict(stored)
    expanded = []
    for module in (name.removesuffix(".qweight") for name in stored if name.endswith(".qweight")):
        if f"{module}.weight" in tensors:
            raise ModelError(f"{module} is stored twice, as a weight and as a qweight")
        linear = _take_linear(tensors, module, group_size)
        block = next((size for size in (128, 64, 32) if linear.group_size % size == 0), None)
        if block is None:
            expanded.append(linear.group_size)
        tensors[f"{module}.weight"] = linear.tensor(block)
    if expanded:
        warnings.warn(
            f"AWQ group size {expanded[0]} is no multiple of 32, so {len(expanded)} matrices "
            "are expanded to float32 and take up to 8 times the memory",
            stacklevel=2,
        )
    return tensors


def apply_activation_scales(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Folds each layer's activation scales into its `down` matrix. The names are ours.

    A 4-bit matrix cannot take them in, so there they become the tensor `activation_factors`.
    """
    result = dict(tensors)
    for name, scales in tensors.items():
        layer, _, last = name.rpartition(".")
        down = tensors.get(f"{layer}.down")
        if last != "activation_scales" or down is None or scales.shape != down.shape[1:]:
            continue  # one that fits nothing is refused as unused
        del result[name]
        if np.all(scales.floats() == 1):  # as AutoAWQ leaves Falcon's
            continue
        factors = computed(scales, partial(_reciprocals, scales.name))
        if down.type.is_float:
            result[f"{layer}.down"] = computed(down, partial(_times, factors))
        else:
            result[f"{layer}.activation_factors"] = factors
    return result


def _reciprocals(name: str, scales: NDArray[np.float32]) -> NDArray[np.float32]:
    if not np.all(np.isfinite(scales) & (scales > 0)):
        raise ModelError(f"tensor {name} must hold positive numbers only")
    return np.reciprocal(scales)


def _times(factors: Tensor, matrix: NDArray[np.float32]) -> NDArray[np.float32]:
    return matrix * factors.floats()


@dataclass(frozen=True, eq=False, repr=False)
class _Linear:
    """The three tensors that AWQ stores for one matrix."""

    weights: Tensor
    zeros: Tensor
    scales: Tensor
    group_size: int

    @property
    def shape(self) -> tuple[int, int]:
        return self.scales.shape[1], self.weights.shape[0]

    def tensor(self, block: int | None) -> Tensor:
        kind = WEIGHT_TYPES[f"AWQ{block}" if block else "F32"]

        def read() -> NDArray[np.uint8]:
            data = (self._blocks(block) if block else self._floats()).reshape(-1).view(np.uint8)
            data.flags.writeable = False
            return data

        return Tensor(self.weights.name, kind, self.shape, read, self._release, rearranged=True)

    def _blocks(self, block: int) -> NDArray[np.uint8]:
        outputs, inputs = self.shape
        blocks = np.empty((outputs, inputs // block, 4 + block // 2), np.uint8)
        repeats = self.group_size // block
        heads = blocks.view(np.float16)
        heads[..., 0] = self._scales().repeat(repeats, axis=1)
        heads[..., 1] = _nibbles(self.zeros).repeat(repeats, axis=1)

        # Input i shares a byte with input i + 16.
        words = _words(self.weights).reshape(-1, 2, 16, outputs // 8)
        nibbles = blocks.reshape(outputs // 8, 8, *blocks.shape[1:])[..., 4:]
        for start in range(0, outputs // 8, _STRIP_WORDS):
            strip = slice(start, start + _STRIP_WORDS)
            low, high = words[..., strip].copy().transpose(1, 3, 0, 2).copy()
            # Whole words are paired, which makes the bytes of four outputs at once.
            even = low & 0x0F0F0F0F | (high & 0x0F0F0F0F) << 4
            odd = low >> 4 & 0x0F0F0F0F | high & 0xF0F0F0F0
            for output, shift in enumerate(_SHIFTS):
                paired = (odd if shift % 8 else even) >> shift // 8 * 8
                nibbles[strip, output] = paired.astype(np.uint8).reshape(len(low), -1, block // 2)
        return blocks

    def _floats(self) -> NDArray[np.float32]:
        """Exact: a difference of nibbles times a float16 fits in a float32."""
        outputs, _ = self.shape
        values = _nibbles(self.weights).astype(np.float32).reshape(outputs, -1, self.group_size)
        values -= _nibbles(self.zeros)[..., None]
        values *= self._scales()[..., None]
        return values

    def _scales(self) -> NDArray[np.float16]:
        """[outputs, groups]. AWQ's own kernels also make them float16."""
        return self.scales.floats().astype(np.float16).T

    def _release(self) -> None:
        for tensor in (self.weights, self.zeros, self.scales):
            tensor.release()


def _take_linear(tensors: dict[str, Tensor], module: str, group_size: int) -> _Linear:
    def take(part: str, types: tuple[str, ...], shape: tuple[int, ...] | None = None) -> Tensor:
        tensor = tensors.pop(f"{module}.{part}", None)
        if tensor is None:
            raise ModelError(f"the AWQ model has no tensor {module}.{part}")
        fits = tensor.shape == shape if shape else len(tensor.shape) == 2 and all(tensor.shape)
        if tensor.type.name not in types or not fits:
            raise ModelError(
                f"tensor {tensor.name} is {tensor.type.name} {list(tensor.shape)}, but AWQ with "
                f"group size {group_size} calls for {types[0]} {list(shape or []) or 'rows'}"
            )
        return tensor

    weights = take("qweight", ("I32",))
    inputs, words = weights.shape
    size = inputs if group_size == -1 else group_size
    if inputs % size:
        raise ModelError(f"{module} has {inputs} inputs, no multiple of AWQ's group size, {size}")
    zeros = take("qzeros", ("I32",), (inputs // size, words))
    scales = take("scales", ("F16", "BF16", "F32"), (inputs // size, words * 8))
    return _Linear(weights, zeros, scales, size)


def _words(tensor: Tensor) -> NDArray[np.uint32]:
    return tensor.read().view(np.uint32).reshape(tensor.shape)


def _nibbles(tensor: Tensor) -> NDArray[np.uint8]:
    """[rows, outputs / 8] words as [outputs, rows] values."""
    words = _words(tensor).T
    values = np.stack([(words >> shift & 0xF).astype(np.uint8) for shift in _SHIFTS], axis=1)
    return np.ascontiguousarray(values.reshape(-1, tensor.shape[0]))
