"""Vision towers whose matrices are quantised, against Transformers on the same values."""

import re
import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

import treadle
from tests.architectures.test_towers import IMAGES, TEXT, logits_of
from tests.checkpoints.quantized.test_models import GPTQ, gptq
from tests.support import towers
from tests.support.families import edit_config
from tests.support.pictures import features, relative_error

LINEAR = re.compile(
    r"(?!.*(pos_embed|position_embed|embed_tokens))(.*(vis|modal|connector).*)\.weight"
)


def packed(model, packer, config):
    """A copy with its tower packed, and the model with the values that the copy stands for."""
    folder = shutil.copytree(model.folder, model.folder.with_name("packed"))
    floats = load_file(folder / "model.safetensors")
    tensors = dict(floats)
    for name, weight in floats.items():
        fits = weight.ndim == 2 and len(weight) % 8 == 0 and weight.shape[1] % 32 == 0
        if fits and (found := LINEAR.fullmatch(name)):
            stored, floats[name] = packer(found[2], tensors.pop(name))
            stored.pop("bias", None)
            tensors |= {f"{found[2]}.{part}": value for part, value in stored.items()}
    assert len(tensors) > len(floats)
    for each, where in ((tensors, folder), (floats, model.folder)):
        save_file({n: t.contiguous().clone() for n, t in each.items()}, where / "model.safetensors")
    edit_config(folder, quantization_config=config)
    reference = type(model.reference).from_pretrained(model.folder).requires_grad_(False)
    return folder, replace(model, reference=reference)


@pytest.fixture(autouse=True)
def whole_blocks(monkeypatch):
    monkeypatch.setattr(
        towers, "VISION", towers.VISION | {"hidden_size": 96, "intermediate_size": 64}
    )


@pytest.mark.parametrize("family", ["idefics3", "qwen3_vl", "gemma3", "gemma4", "mistral3"])
def test_a_tower_in_activation_order_runs_and_is_not_converted(family, tmp_path):
    if family == "gemma4":  # its heads fix its width, so only its MLPs' last matrices are packed
        towers.VISION["hidden_size"] = 48
    folder, twin = packed(getattr(towers, family)(tmp_path / "model"), gptq, GPTQ)
    _, expected = twin.expected(TEXT, IMAGES)
    assert relative_error(logits_of(folder, twin, backend="torch"), expected) < 1e-4
    encoder = treadle.load_vision_encoder(folder, threads=1)  # multiplies 8-bit activations
    assert relative_error(features(encoder, IMAGES[0]), twin.features(IMAGES[0])) < 0.05
    with pytest.raises(treadle.ModelError, match=r"already quantised .* is GPTQ-4bit"):
        treadle.convert(folder, tmp_path / "model.gguf", "q8_0")
    assert not list(tmp_path.glob("*.gguf"))


def mxfp4(name, weight):
    """As compressed-tensors stores it, with every scale 1/16."""
    levels = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6]) / 16
    levels = torch.cat([levels, -levels])
    codes = (weight[..., None] - levels).abs().argmin(-1)
    scales = torch.full((len(weight), weight.shape[1] // 32), 127 - 4, dtype=torch.uint8)
    pairs = (codes[:, ::2] | codes[:, 1::2] << 4).byte()
    return {"weight_packed": pairs, "weight_scale": scales}, levels[codes]


def test_a_tower_in_mxfp4_is_converted_as_it_is(tmp_path):
    weights = {"num_bits": 4, "type": "float", "strategy": "group", "group_size": 32}
    config = {"quant_method": "compressed-tensors", "config_groups": {"all": {"weights": weights}}}
    folder, twin = packed(towers.mistral3(tmp_path / "model"), mxfp4, config)
    output = treadle.convert(folder, tmp_path / "model.gguf", "q8_0", allow_differences=True)
    before, after = (
        features(treadle.load_vision_encoder(each, threads=1), IMAGES[0])
        for each in (folder, output)
    )
    assert relative_error(before, twin.features(IMAGES[0])) < 0.05
    assert (after == before).all()
