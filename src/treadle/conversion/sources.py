"""Which tensors a conversion may start from."""

from collections.abc import Mapping

from treadle.checkpoints.quantized.decoding import fp8_as_bf16
from treadle.errors import ModelError
from treadle.weights import Tensor

# Weights are published in this type, with no float original, so every recipe copies them.
TRAINED_TYPE = "MXFP4"
_EXPANDED = " as F32"  # ends the label of a matrix whose groups fit no kernel's blocks


def is_convertible(tensor: Tensor) -> bool:
    """Whether it is in floats, or in a type that models are published in with no float original."""
    kind = tensor.label or tensor.type.name
    if kind.endswith(_EXPANDED):
        return "FP8" in kind
    return tensor.type.is_float or tensor.type.name in ("FP8", TRAINED_TYPE)


def convertible(model: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The tensors, with FP8 widened. Any that was rounded from a float original is refused."""
    for tensor in tensors.values():
        if not is_convertible(tensor):
            kind = (tensor.label or tensor.type.name).removesuffix(_EXPANDED)
            raise ModelError(
                f"{model} is already quantised ({tensor.name} is {kind}), and "
                "converting it would keep that error: start from its F32, F16 or BF16 original"
            )
    return {name: fp8_as_bf16(tensor) for name, tensor in tensors.items()}
