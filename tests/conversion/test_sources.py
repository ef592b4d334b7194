"""Which quantised checkpoints can be converted."""

import gguf
import pytest

import treadle
from tests.checkpoints.quantized.test_fp8 import quantized
from tests.support.awq import pack_awq
from tests.support.prediction import predicting_model


@pytest.mark.filterwarnings("ignore:.*expanded to float32")
@pytest.mark.parametrize("group_size", [32, 8])  # groups of 8 are held as floats
def test_awq_is_refused_however_it_is_held(source, output, tmp_path, group_size):
    pack_awq(source, folder := tmp_path / "awq", group_size)
    with pytest.raises(treadle.ModelError, match=r"already quantised .* is AWQ"):
        treadle.convert(folder, output, "q8_0")
    with pytest.raises(treadle.ModelError, match=r"already quantised .* is AWQ"):
        treadle.load(folder, quantize="q8_0")


@pytest.mark.filterwarnings("ignore:.*expanded to float32")
def test_fp8_keeps_its_prediction_layer(output, tmp_path):
    def shapes(folder):
        treadle.convert(folder, output, "q8_0", allow_differences=True)
        return {each.name: each.shape.tolist() for each in gguf.GGUFReader(output).tensors}

    floats = predicting_model(tmp_path / "model", "qwen3_5", hidden_size=32).folder
    quantized(floats, tmp_path / "fp8", [32, 32])
    expected = shapes(floats)
    assert any(".nextn." in name for name in expected)
    assert shapes(tmp_path / "fp8") == expected
