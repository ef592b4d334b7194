"""Which tensors a conversion may start from."""

from collections.abc import Mapping

from treadle.checkpoints.quantized.decoding import fp8_as_bf16
from treadle.errors import ModelError
from treadle.weights import Tensor

# Weights are published in this type, with no float original, so every recipe copies them.
TRAINED_TYPE = "MXFP4"
_EXPANDED = " as F32"  # ends the label of a matrix whose groups fit no kernel's blocks


def convertible(model: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The tensors, with FP8 widened. Any that was rounded from a float original is refused."""
    widened = {name: fp8_as_bf16(tensor) for name, tensor in tensors.items()}
    for tensor in widened.values():
        kind = tensor.label or tensor.type.name
        is_expanded = kind.endswith(_EXPANDED) and "FP8" not in kind
        if is_expanded or not (tensor.type.is_float or tensor.type.name == TRAINED_TYPE):
            raise ModelError(
                f"{model} is already quantised ({tensor.name} is {kind.removesuffix(_EXPANDED)}), "
                "and converting it would keep that error: start from its F32, F16 or BF16 original"
            )
    return widened
