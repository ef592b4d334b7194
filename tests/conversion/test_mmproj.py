import json
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
from safetensors.torch import load_file, save_file

import treadle
from tests.support.commands import treadle_command
from tests.support.peer import peer_retype
from tests.support.pictures import (
    features,
    noise,
    peer_features,
    reference_features,
    relative_error,
)
from tests.support.qwen3_5 import PREPROCESSOR, tiny_qwen3_5
from tests.support.tiny import tiny_llama
from tests.support.towers import rewritten
from treadle import load_image_processor, load_vision_encoder
from treadle.checkpoints import locate
from treadle.errors import InputError, ModelError

TAPS = "clip.vision.is_deepstack_layers"
IMAGE = noise(256, 320)  # whole tokens, since llama.cpp scales in another way


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    folder = tmp_path_factory.mktemp("qwen")
    reference = tiny_qwen3_5(folder, vision=True)
    statistics = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.3, 0.5, 0.4]}
    (folder / "preprocessor_config.json").write_text(json.dumps(PREPROCESSOR | statistics))
    model = treadle.convert(
        folder, tmp_path_factory.mktemp("gguf") / "qwen.gguf", "f32", allow_differences=True
    )
    return SimpleNamespace(
        folder=folder,
        model=model,
        mmproj=model.with_name("mmproj-qwen.gguf"),
        expected=reference_features(reference, folder, IMAGE),
    )


def test_it_gives_the_features_of_its_source(qwen):
    assert locate(qwen.model).mmproj == qwen.mmproj
    source = load_vision_encoder(qwen.folder)
    for path in (qwen.model, qwen.mmproj):
        encoder = load_vision_encoder(path)
        assert relative_error(features(encoder, IMAGE), qwen.expected) < 1e-4
        for image in (IMAGE, noise(20, 30)):
            assert np.array_equal(features(encoder, image), features(source, image))
        patches = load_image_processor(path).process(IMAGE).patches
        assert np.array_equal(patches, source.processor.process(IMAGE).patches)


def test_a_quantised_conversion_does_not_round_the_tower(qwen, tmp_path):
    folder = shutil.copytree(qwen.folder, tmp_path / "bf16")
    tensors = load_file(folder / "model.safetensors")
    save_file({k: v.bfloat16() for k, v in tensors.items()}, folder / "model.safetensors")
    encoder = load_vision_encoder(treadle.convert(folder, tmp_path / "small.gguf", "q4_0"))
    assert np.array_equal(features(encoder, IMAGE), features(load_vision_encoder(folder), IMAGE))


def test_llama_cpp_reads_it(qwen, llama_cpp):
    """There, both GELUs are the tanh kind, and come from a table of F16 values."""
    actual = peer_features(qwen.model, qwen.mmproj, IMAGE)
    assert relative_error(actual, qwen.expected.ravel()) < 2e-3


def test_a_quantised_tower_runs(qwen, llama_cpp, tmp_path):
    path = peer_retype(qwen.mmproj, tmp_path / "mmproj-q8.gguf", "Q8_0")
    actual = features(load_vision_encoder(qwen.model, mmproj=path), IMAGE)
    assert 1e-4 < relative_error(actual, qwen.expected) < 0.03


def test_each_output_finds_its_own(qwen, tmp_path):
    (tmp_path / "mmproj-F16.gguf").write_bytes(b"another model's")
    for source, name in [(qwen.folder, "model"), (qwen.folder, "f16"), (qwen.model, "copy")] * 2:
        output = treadle.convert(source, tmp_path / f"{name}.gguf", "q8_0")
        assert locate(output).mmproj == tmp_path / f"mmproj-{name}.gguf"
        assert relative_error(features(load_vision_encoder(output), IMAGE), qwen.expected) < 1e-4
    assert (tmp_path / "mmproj-F16.gguf").read_bytes() == b"another model's"


def test_the_command_names_the_tower_only_when_it_wrote_one(qwen, tmp_path):
    tiny_llama(tmp_path / "text")
    flags = "--type", "f16", "-o", tmp_path / "out.gguf"
    assert "mmproj-out.gguf: " in treadle_command("convert", "-m", qwen.folder, *flags).stdout
    assert "mmproj" not in treadle_command("convert", "-m", tmp_path / "text", *flags).stdout


def test_another_file_is_never_replaced(qwen, tmp_path):
    taken = tmp_path / "mmproj-out.gguf"
    for content in (b"notes", qwen.mmproj.read_bytes()):
        taken.write_bytes(content)
        with pytest.raises(InputError, match=r"would replace .*mmproj-out\.gguf"):
            treadle.convert(qwen.folder, tmp_path / "out.gguf", "f16")
        assert list(tmp_path.iterdir()) == [taken]
        assert taken.read_bytes() == content


@pytest.mark.parametrize(
    ("changes", "drop", "message"),
    [
        ({"clip.projector_type": "llama4"}, None, "is 'llama4', but must be .*'qwen3vl_merger'"),
        ({TAPS: [False, True]}, None, "no tensor for taps.1"),
        ({"clip.vision.block_count": 1, TAPS: [False]}, None, "does not use: v.blk.1"),
        ({}, "v.patch_embd.weight.1", r"needs a tensor v.patch_embd.weight.1"),
        ({}, "mm.0.bias", "no tensor for merger.up.bias"),
    ],
)
def test_another_kind_of_tower_is_refused(qwen, tmp_path, changes, drop, message):
    with pytest.raises(ModelError, match=message):
        load_vision_encoder(rewritten(qwen.mmproj, tmp_path / "mmproj.gguf", changes, drop))
