"""A row of `WEIGHT_TYPES` is all that lists a type, so everything else must agree with it."""

import gguf
import numpy as np
import pytest

from treadle import _native
from treadle._quantize import quantize
from treadle.conversion import RECIPES
from treadle.weights import WEIGHT_TYPES

QUANTIZED = [name for name, kind in WEIGHT_TYPES.items() if not kind.is_float]


@pytest.mark.parametrize("name", WEIGHT_TYPES)
def test_every_row_has_a_native_kernel_for_blocks_of_its_size(name):
    shape = 32, 512  # whole strips and whole blocks, so that packing adds nothing
    assert _native.packed_bytes(name, *shape) == WEIGHT_TYPES[name].nbytes(shape)


def test_every_quantised_row_has_a_layout_for_the_gpu_kernels():
    pytest.importorskip("torch")
    from treadle.backends.torch.kernels.formats import FORMATS

    assert {name: form.block for name, form in FORMATS.items()} == {
        name: WEIGHT_TYPES[name].block_size for name in QUANTIZED
    } | {"AWQ16": 16}  # a block there has one scale, and a stored one has two


def test_the_rows_have_the_numbers_and_sizes_of_the_gguf_package():
    for name, kind in WEIGHT_TYPES.items():
        if name == "Q2_0":  # it is newer than the package, and is tested against llama.cpp
            continue
        theirs = gguf.GGMLQuantizationType.__members__.get(name)
        assert kind.gguf_id == theirs
        if theirs is not None:
            assert (kind.block_size, kind.block_bytes) == gguf.GGML_QUANT_SIZES[theirs]


def test_what_a_recipe_starts_from_or_falls_back_to_has_a_quantiser():
    bases = {recipe.base for recipe in RECIPES.values()} & set(QUANTIZED)
    fallbacks = {kind.fallback for kind in WEIGHT_TYPES.values()} - {None}
    for name in bases | fallbacks:
        data = quantize(np.ones((2, 512), np.float32), name)
        assert data.nbytes == WEIGHT_TYPES[name].nbytes((2, 512))
