import gguf
import numpy as np
import pytest

from tests.checkpoints.helpers import finish
from tests.support.blocks import block_values, e4m3, random_blocks
from tests.support.peer import add_raw_tensor
from treadle.checkpoints.gguf_file import read_header, read_tensors
from treadle.errors import ModelError

SHAPE = 3, 2, 128  # experts, rows, columns
NVFP4 = random_blocks("NVFP4", 12), SHAPE, 40
FP8 = random_blocks("FP8", 24)[:, 4:].copy(), SHAPE, 43


def tensors_of(folder, matrix, **vectors):
    writer = gguf.GGUFWriter(path := folder / "m.gguf", "llama")
    add_raw_tensor(writer, "w.weight", *matrix)
    for name, values in vectors.items():
        writer.add_tensor(f"w.{name}", np.array(values, np.float32))
    finish(writer)
    return read_tensors([path], read_header(path))


def values_of(tensor):
    blocks = tensor.read().reshape(-1, tensor.type.block_bytes)
    return block_values(tensor.type.name, blocks).reshape(tensor.shape)


@pytest.mark.parametrize("scale", [[0.3], [0.5, 2, 3]])
@pytest.mark.parametrize("matrix", [NVFP4, FP8], ids=["NVFP4", "FP8"])
def test_a_scale_moves_into_its_matrix_or_expert(tmp_path, matrix, scale):
    [tensor] = tensors_of(tmp_path, matrix, scale=scale, input_scale=[7]).values()
    stored = block_values("NVFP4", matrix[0]) if matrix is NVFP4 else e4m3(matrix[0])
    expected = stored.reshape(SHAPE) * np.float32(scale)[:, None, None]
    np.testing.assert_array_equal(values_of(tensor), expected)
    assert tensor.nbytes < 1.15 * matrix[0].size


def test_without_a_scale_the_values_are_as_stored(tmp_path):
    tensor = tensors_of(tmp_path, FP8)["w.weight"]
    np.testing.assert_array_equal(values_of(tensor), e4m3(FP8[0]).reshape(SHAPE))
    assert not tensors_of(tmp_path, NVFP4)["w.weight"].rearranged


def test_the_scale_of_another_type_is_left_to_the_model(tmp_path):
    assert "w.scale" in tensors_of(tmp_path, (random_blocks("Q8_0", 24), SHAPE, 8), scale=[2])


def test_bad_scales_and_weights_are_refused(tmp_path):
    with pytest.raises(ModelError, match=r"w.scale is F32 \[2\], but w.weight calls for one float"):
        tensors_of(tmp_path, NVFP4, scale=[1, 2])
    with pytest.raises(ModelError, match=r"w\.weight holds a NaN"):
        tensors_of(tmp_path, (np.full(SHAPE, 0xFF, np.uint8), SHAPE, 43))["w.weight"].read()
    with pytest.raises(ModelError, match=r"w\.scale holds a scale that is not finite"):
        tensors_of(tmp_path, NVFP4, scale=[1, np.inf, 2])["w.weight"].read()
