"""MXFP4 as gpt-oss is published: a layer's experts as `_blocks` and `_scales`.

A block is 32 weights of 4 bits and an exponent. Only the order of its nibbles differs from GGUF's.
"""

from treadle.checkpoints.quantized import blocks
from treadle.checkpoints.quantized.stored import Merge, stored_matrices
from treadle.checkpoints.settings import Settings
from treadle.checkpoints.transforms import MAX_STACKED, unstack
from treadle.weights import Tensor


def merger(settings: Settings) -> Merge:
    """The format has no variants."""
    return _merge


def _merge(tensors: dict[str, Tensor]) -> None:
    """Replaces `scope.name_blocks` and its scales with a matrix `scope.E.name.weight` an expert."""
    for stored in stored_matrices(tensors, "_blocks", "MXFP4"):
        scales = stored.take("_scales", ("U8",))
        if len(scales.shape) != 3 or not all(scales.shape) or scales.shape[0] > MAX_STACKED:
            raise stored.misfit(
                scales, f"U8 [experts, rows, blocks], with at most {MAX_STACKED:,} experts"
            )
        weights = stored.take("_blocks", ("U8",), (*scales.shape, 16))
        (scope, _, name), (count, rows, groups) = stored.name.rpartition("."), scales.shape
        pairs = zip(unstack(weights, count), unstack(scales, count), strict=True)
        for expert, (own, exponents) in enumerate(pairs):
            codes = blocks.Codes(stored, own, (rows, 32 * groups), 4, 32, "MXFP4")
            tensors[f"{scope}.{expert}.{name}.weight"] = blocks.mxfp4(codes, exponents)
