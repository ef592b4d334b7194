import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.checkpoints.helpers import assert_same_weights, edit_json, edit_weights, open_model
from tests.support.awq import pack_awq, quantise
from tests.support.tiny import tiny_llama
from treadle.architectures.families import llama
from treadle.checkpoints import safetensors_file
from treadle.checkpoints.quantized import awq
from treadle.checkpoints.quantized.decoding import decode
from treadle.checkpoints.settings import Settings
from treadle.errors import ModelError

UP = "model.layers.0.mlp.up_proj"


def read_linear(tmp_path, parts, group_size):
    save_file({f"m.{name}": part for name, part in parts.items()}, tmp_path / "m.safetensors")
    stored = {t.name: t for t in safetensors_file.read_tensors(tmp_path / "m.safetensors")}
    awq.merger(Settings({"group_size": group_size}, "config.json"))(stored)
    return stored["m.weight"]


@pytest.fixture
def packed(folder, tmp_path):
    pack_awq(folder, tmp_path / "awq", 32)
    return tmp_path / "awq"


def test_nibble_order_on_a_written_out_word(tmp_path):
    parts = {
        "qweight": torch.full((32, 1), 0xFDB9ECA8 - 2**32, dtype=torch.int32),  # 8 to 15
        "qzeros": torch.tensor([[0x00010000]], dtype=torch.int32),  # 1 for output 1
        "scales": torch.full((1, 8), 0.5, dtype=torch.float16),
    }
    assert decode(read_linear(tmp_path, parts, 32))[:, 0].tolist() == [4, 4, 5, 5.5, 6, 6.5, 7, 7.5]


@pytest.mark.parametrize(
    ("group_size", "block"),
    [(16, 16), (48, 16), (32, 32), (64, 64), (96, 32), (128, 128), (192, 64), (-1, 128)],
)
def test_a_model_decodes_exactly(tmp_path, group_size, block):
    sizes = {"hidden_size": 384, "intermediate_size": 768, "num_hidden_layers": 1}
    tiny_llama(tmp_path, dtype=torch.float16, attention_bias=True, **sizes)
    expected = pack_awq(tmp_path, tmp_path / "awq", group_size, skip=["v_proj"])
    tensors = open_model(tmp_path / "awq").tensors
    assert len(tensors) == len(expected)
    for name, tensor in tensors.items():
        tensor.release()
        np.testing.assert_array_equal(
            decode(tensor), expected[llama.FAMILY.table.stored_name(name, "hf")], err_msg=name
        )
    assert tensors["layers.0.value"].type.name == "F16"
    assert tensors["layers.0.down"].type.name == f"AWQ{block}"


def test_real_weights_decode_exactly(smol, tmp_path):
    weight = load_file(smol / "model.safetensors")[f"{UP}.weight"].float()
    parts, expected = quantise(weight, 64)
    np.testing.assert_array_equal(decode(read_linear(tmp_path, parts, 64)), expected)
    assert (expected - weight).norm() < 0.12 * weight.norm()  # four bits leave about a tenth


def test_odd_groups_are_expanded_with_a_warning(folder, tmp_path):
    expected = pack_awq(folder, tmp_path / "awq", 8)
    with pytest.warns(UserWarning, match="14 matrices, .* expanded to float32"):
        assert_same_weights(open_model(tmp_path / "awq").tensors, expected)


def test_early_autoawq_config(packed):
    expected = open_model(packed).config
    edit_json(packed / "config.json", quantization_config=None)
    early = {"zero_point": True, "q_group_size": 32, "w_bit": 4, "version": "GEMM"}
    (packed / "quant_config.json").write_text(json.dumps(early))
    assert open_model(packed).config == expected


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"version": "GEMV"}, "'gemv' layout"),
        ({"format": "marlin"}, "'marlin' layout"),
        ({"backend": "llm-awq"}, "'llm-awq' layout"),
        ({"bits": 8}, "bits = 8"),
        ({"zero_point": False}, "zero_point = False"),
        ({"group_size": 0}, "group_size in .* is 0"),
        ({"group_size": 128}, "no multiple of AWQ's group size, 128"),
        ({"group_size": -1}, "3 scales for its 96 inputs, .* calls for 1"),
    ],
)
def test_other_variants_are_refused(packed, changes, message):
    config = json.loads((packed / "config.json").read_text())["quantization_config"]
    edit_json(packed / "config.json", quantization_config=config | changes)
    with pytest.raises(ModelError, match=message):
        open_model(packed)


@pytest.mark.parametrize(
    ("part", "value", "message"),
    [
        ("qzeros", None, "no tensor .*qzeros"),
        ("qweight", torch.ones(64, 12), "qweight is F32"),
        ("scales", torch.ones(96, 2), r"scales is F32 \[96, 2\]"),
        ("weight", torch.ones(96, 64), "stored twice"),
    ],
)
def test_bad_tensors(packed, part, value, message):
    edit_weights(packed, {f"{UP}.{part}": value})
    with pytest.raises(ModelError, match=message):
        open_model(packed)
