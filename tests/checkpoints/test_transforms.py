from dataclasses import replace

import numpy as np
import pytest

from treadle.checkpoints import transforms
from treadle.errors import ModelError
from treadle.weights import WEIGHT_TYPES, Tensor

VALUES = np.arange(2 * 37 * 5, dtype=np.float32).reshape(2, 37, 5)


def test_transposing_swaps_the_last_two_axes():
    turned = transforms.transposed(Tensor.of(VALUES))
    np.testing.assert_array_equal(turned.floats(), VALUES.swapaxes(1, 2))


def test_parts_share_one_rearrangement_and_can_be_read_again():
    reads, source = [], Tensor.of(VALUES)
    counted = replace(source, read=lambda: reads.append(1) or source.read(), rearranged=True)
    parts = transforms.unstack(counted, 2)
    assert not reads
    for rounds in (1, 2):
        np.testing.assert_array_equal([part.floats() for part in parts], VALUES)
        assert len(reads) == rounds


def test_misshapen_or_quantised_tensors_are_refused():
    tensor = Tensor.of(VALUES[0], "w")
    with pytest.raises(ModelError, match=r"w has shape \[37, 5\].*\[36, ...\]"):
        transforms.split_rows(tensor, [30, 6])
    with pytest.raises(ModelError, match=r"w is Q8_0 .* floats"):
        transforms.transposed(replace(tensor, type=WEIGHT_TYPES["Q8_0"]))


def test_a_quantised_vector_is_not_cut_into_rows():
    bias = Tensor("qkv.bias", WEIGHT_TYPES["Q4_1"], (96,), lambda: np.zeros(60, np.uint8))
    with pytest.raises(ModelError, match=r"qkv\.bias is Q4_1, but must be a float type"):
        transforms.split_rows(bias, [32, 32, 32])
