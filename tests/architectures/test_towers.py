"""The families that take images, against Transformers and llama.cpp."""

import json
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import numpy as np
import pytest

import treadle
from tests.support import towers
from tests.support.families import IDS, check_peer, edit_tensors
from tests.support.peer_converter import peer_convert
from tests.support.pictures import features, noise, peer_features, relative_error
from tests.support.towers import rewritten

MODELS = {
    "idefics3": towers.idefics3,
    "smolvlm": partial(towers.idefics3, model_type="smolvlm", do_image_splitting=False),
    "qwen3_vl": towers.qwen3_vl,
    "qwen3_vl_moe": towers.qwen3_vl_moe,
    "gemma3": towers.gemma3,
    "gemma4": towers.gemma4,
    "gemma4_large": partial(towers.gemma4, large=True),
    "gemma4_unified": towers.gemma4_unified,
    "mistral3": towers.mistral3,
    "mistral_small": partial(towers.mistral3, text_type="mistral"),
}
# For each tower, a picture that llama.cpp does not scale, and the tokens that make it so.
UNSCALED = {
    "idefics3": (noise(52, 78), -1),
    "qwen3_vl": (noise(24, 40), 15),
    "gemma3": (noise(24, 24), -1),
    "gemma4": (noise(84, 120), 70),
    "gemma4_large": (noise(84, 120), 70),
    "gemma4_unified": (noise(84, 120), 70),
    "mistral3": (noise(24, 40), 15),
}
TEXT = "Look:\n@@\nand then @ tell me."
IMAGES = [noise(45, 70), noise(90, 31, seed=1), noise(17, 17, seed=2)]


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return cache(lambda name: MODELS[name](tmp_path_factory.mktemp(name) / "model"))


def mmproj_of(model):
    return model.gguf().with_name(f"mmproj-{model.gguf().name}")


def logits_of(source, model, **options):
    """Of `TEXT` and `IMAGES`."""
    with treadle.load(source, kv_type="f32", threads=1, **options) as loaded:
        ids = loaded._inputs.token_ids("text", TEXT.replace("@", model.mark), add_special=False)
        return loaded.logits(ids, images=IMAGES)


@pytest.mark.parametrize("name", MODELS)
def test_logits_are_those_of_transformers(tiny, name):
    model = tiny(name)
    _, expected = model.expected(TEXT, IMAGES)
    logits = logits_of(model.folder, model)
    assert relative_error(logits, expected) < 1e-4
    assert relative_error(logits_of(model.folder, model, backend="torch"), expected) < 1e-4
    assert relative_error(logits_of(model.gguf(), model), expected) < 1e-4
    chunked = logits_of(model.folder, model, max_batch_tokens=71 if "4" in name else 11)
    np.testing.assert_array_equal(chunked, logits)


@pytest.mark.parametrize("name", MODELS)
def test_a_chat_has_the_token_ids_of_transformers(tiny, name):
    model, image = tiny(name), {"type": "image"}
    parts = [image, image, {"type": "text", "text": "\nWhich?"}]
    text = "<|im_start|>user\n@@\nWhich?<|im_end|>\n<|im_start|>"
    with treadle.load(model.folder, threads=1) as loaded:
        session = loaded.session()
        session.chat([{"role": "user", "content": parts}], images=IMAGES[:2], max_new_tokens=1)
        assert session.token_ids[:-1] == model.inputs(text, IMAGES[:2])["input_ids"][0].tolist()
        session.save(path := model.folder.with_name("session"))
        assert loaded.load_session(path).token_ids == session.token_ids


@pytest.mark.parametrize("name", [*UNSCALED, "smolvlm"])
def test_features_are_those_of_transformers_for_any_shape(tiny, name):
    model = tiny(name)
    encoder = treadle.load_vision_encoder(model.folder, threads=1)
    converted = treadle.load_vision_encoder(mmproj_of(model), threads=1)
    for shape in (50, 51), (200, 133), (27, 80), (9, 5), (3, 150 if "qwen" not in name else 9):
        actual = features(encoder, image := noise(*shape))
        assert relative_error(actual, model.features(image)) < 1e-4, shape
        np.testing.assert_array_equal(features(converted, image), actual)


def unscaled_features(mmproj, name):
    image, tokens = UNSCALED[name]
    limit = tokens if tokens > 0 else None
    return features(treadle.load_vision_encoder(mmproj, max_image_tokens=limit, threads=1), image)


def check_peer_features(model, mmproj, name):
    image, tokens = UNSCALED[name]
    ours = unscaled_features(mmproj, name)
    theirs = peer_features(model.gguf(), mmproj, image, tokens).reshape(-1, ours.shape[1])
    if name == "mistral3":  # llama.cpp's features include the [IMG_BREAK] after a row
        embedding = model.reference.get_input_embeddings().weight[4].numpy()
        np.testing.assert_array_equal(theirs[5::6], [embedding] * 2)
        theirs = np.delete(theirs, np.s_[5::6], axis=0)
    assert relative_error(theirs, ours) < 5e-3  # its convolution and its GELU are in 16 bits


@pytest.mark.parametrize("name", UNSCALED)
@pytest.mark.extended
def test_llama_cpp_reads_our_mmproj_files(tiny, name, llama_cpp):
    check_peer_features(tiny(name), mmproj_of(tiny(name)), name)


@pytest.mark.skipif("LLAMA_CPP_SOURCE" not in os.environ, reason="needs llama.cpp's source")
@pytest.mark.parametrize("name", UNSCALED)
def test_we_read_the_mmproj_files_of_llama_cpps_converter(tiny, name, llama_cpp):
    model = tiny(name)
    script = Path(os.environ["LLAMA_CPP_SOURCE"], "convert_hf_to_gguf.py")
    written = model.folder.with_name("mmproj-peer.gguf")
    options = "--mmproj", "--outtype", "f32", "--outfile", written
    subprocess.run([sys.executable, "-B", script, model.folder, *options], check=True)
    if name != "mistral3":  # the converter leaves out [IMG_BREAK], which llama.cpp itself needs
        check_peer_features(model, written, name)
    ours = unscaled_features(written, name)
    # It rounds Gemma 3's projection to 16 bits.
    most = 1e-3 if name == "gemma3" else 1e-4
    assert relative_error(ours, model.features(UNSCALED[name][0])) < most


@pytest.mark.parametrize("name", ["idefics3", "qwen3_vl", "mistral3"])
def test_we_read_the_language_models_of_llama_cpps_converter(tiny, name):
    model = tiny(name)
    [written] = peer_convert([model.folder])
    logits = logits_of(written, model, mmproj=mmproj_of(model))
    assert relative_error(logits, model.expected(TEXT, IMAGES)[1]) < 1e-4


@pytest.mark.parametrize("name", ["idefics3", "qwen3_vl", "qwen3_vl_moe", "mistral_small"])
def test_llama_cpp_runs_our_language_models(tiny, name, tmp_path, llama_cpp):
    # llama.cpp does not rotate the frequencies that uneven sections leave over.
    model = MODELS[name](tmp_path / "even", sections=(4, 4, 4)) if "qwen" in name else tiny(name)
    check_peer(replace(model, ids=[max(token, 20) for token in IDS]))


@pytest.mark.parametrize("name", ["gemma3", "gemma4_large"])
def test_tokens_that_see_each_other_keep_their_bits_in_a_busy_engine(tiny, name):
    model = tiny(name)
    texts = [f"{start}{model.mark} and {model.mark} so" for start in ("a", "a", "a b c d e", "xyz")]
    sampling = {"images": IMAGES[:2], "max_new_tokens": 40, "ignore_eos": True, "logprobs": 1}
    options = {"threads": 1, "max_image_tokens": 9, "speculate": None}
    with treadle.load(model.folder, prefix_cache=False, **options) as alone:
        expected = [alone.generate(text, temperature=0, **sampling).logprobs for text in texts]
    tight = {"max_batch_tokens": 10, "page_size": 4, "kv_cache_mib": 0.06, "context": 100}
    with treadle.load(model.folder, **options | tight) as busy:
        outs = busy.generate_batch(texts * 2, temperature=0, **sampling)
        assert [out.logprobs for out in outs] == expected * 2
        assert busy.stats().preemptions > 0
        assert any(out.cached_tokens for out in outs)


def test_an_image_that_no_step_holds_is_refused(tiny):
    with pytest.raises(treadle.InputError, match=r"9 tokens of an image .* max_batch_tokens is 8"):
        logits_of(tiny("gemma3").folder, tiny("gemma3"), max_batch_tokens=8)


@pytest.mark.parametrize(
    ("name", "limit", "tokens"),
    [
        ("idefics3", None, 28),
        ("idefics3", 27, 20),
        ("idefics3", 19, 4),
        ("idefics3", 1, 4),  # a tile is the least
        ("gemma4", None, 60),
        ("gemma4", 12, 8),
        ("mistral3", None, 48),
        ("mistral3", 20, 20),
        ("mistral3", 1, 1),
    ],
)
def test_max_image_tokens_bounds_the_features(tiny, name, limit, tokens):
    encoder = treadle.load_vision_encoder(tiny(name).folder, max_image_tokens=limit, threads=1)
    assert len(features(encoder, IMAGES[0])) == tokens <= encoder.processor.max_tokens


def test_a_tile_of_another_size_is_refused(tiny):
    encoder = treadle.load_vision_encoder(tiny("idefics3").folder, threads=1)
    with pytest.raises(treadle.InputError, match=r"grid must be \(tiles, 6, 6\)"):
        encoder.encode(np.zeros((36, 48), np.float32), (1, 3, 12))


def test_a_plain_llama_file_takes_the_tower_beside_it_but_not_a_strangers(tiny, tmp_path):
    model = tiny("idefics3")
    plain = rewritten(model.gguf(), tmp_path / "plain.gguf", {"treadle.family": "llama"})
    shutil.copy(mmproj_of(tiny("qwen3_vl")), tmp_path / "mmproj-plain.gguf")
    with pytest.raises(treadle.InputError, match="a llama model takes no images"):
        logits_of(plain, model)
    shutil.copy(mmproj_of(model), tmp_path / "mmproj-plain.gguf")
    again = treadle.convert(plain, tmp_path / "again.gguf", "f32")
    for path in (plain, again):
        np.testing.assert_array_equal(logits_of(path, model), logits_of(model.gguf(), model))


def test_any_gemma_4_file_takes_the_12b_models_tower(tiny, tmp_path):
    model = tiny("gemma4_unified")
    plain = rewritten(model.gguf(), tmp_path / "plain.gguf", {"treadle.family": "gemma4"})
    # llama.cpp's converter states the patches before they are merged.
    sizes = {"clip.vision.patch_size": 4, "clip.vision.projector.scale_factor": 3}
    rewritten(mmproj_of(model), tmp_path / "mmproj-plain.gguf", sizes)
    np.testing.assert_array_equal(logits_of(plain, model), logits_of(model.gguf(), model))


def test_a_tower_without_the_layers_that_its_model_adds_is_refused(tiny, tmp_path):
    model, taps = tiny("qwen3_vl"), {"clip.vision.is_deepstack_layers": [False] * 4}
    other = rewritten(mmproj_of(model), tmp_path / "other.gguf", taps)
    with pytest.raises(treadle.ModelError, match="for 1 layers, and this model takes them at 3"):
        treadle.load(model.gguf(), mmproj=other)


def test_early_mmproj_files_have_the_mlp_matrices_swapped(tiny, tmp_path):
    mmproj = mmproj_of(tiny("idefics3"))

    def swapped(name):
        return name.replace("_up", "_down") if "_up" in name else name.replace("_down", "_up")

    early = rewritten(mmproj, tmp_path / "early.gguf", {}, rename=swapped)
    actual, expected = (
        features(treadle.load_vision_encoder(p), IMAGES[0]) for p in (early, mmproj)
    )
    np.testing.assert_array_equal(actual, expected)


def test_qwen3_vl_experts_may_be_stored_either_way_round(tiny, tmp_path):
    model = tiny("qwen3_vl_moe")
    turned = shutil.copytree(model.folder, tmp_path / "turned")
    edit_tensors(
        turned,
        lambda all: {k: v.mT.contiguous() if ".experts." in k else v for k, v in all.items()},
    )
    np.testing.assert_array_equal(logits_of(turned, model), logits_of(model.folder, model))


@pytest.mark.parametrize(
    ("name", "file", "path", "value"),
    [
        ("idefics3", "config", "vision_config.hidden_act", "quick_gelu"),
        ("idefics3", "config", "text_config.model_type", "qwen2"),
        ("idefics3", "preprocessor_config", "resample", 3),
        ("idefics3", "preprocessor_config", "max_image_size.longest_edge", 52),
        ("qwen3_vl", "config", "vision_config.deepstack_visual_indexes", [2, 1]),
        ("gemma3", "config", "mm_tokens_per_image", 16),
        ("gemma3", "preprocessor_config", "do_pan_and_scan", True),
        ("gemma4", "config", "vision_config.num_key_value_heads", 1),
        ("gemma4", "config", "vision_config.rope_parameters.rope_theta", 50),
        ("mistral3", "config", "vision_feature_layer", -2),
        ("mistral3", "config", "text_config.model_type", "qwen3"),
    ],
)
def test_what_we_would_compute_wrongly_is_refused_by_name(tiny, tmp_path, name, file, path, value):
    folder = shutil.copytree(tiny(name).folder, tmp_path / "model")
    section = config = json.loads((folder / f"{file}.json").read_text())
    *outer, key = path.split(".")
    for each in outer:
        section = section[each]
    section[key] = value
    (folder / f"{file}.json").write_text(json.dumps(config))
    with pytest.raises(treadle.ModelError, match=key):
        logits_of(folder, tiny(name))


@pytest.mark.parametrize("medium", ["video", "audio"])
def test_audio_and_video_are_refused(tiny, medium):
    with treadle.load(tiny("gemma4").folder, threads=1) as model:
        with pytest.raises(
            treadle.InputError, match=f"{medium} token at index 1, .* not supported"
        ):
            model.generate(f"a<|{medium}|>")
        with pytest.raises(treadle.InputError, match=f"{medium}.* not supported"):
            model.chat([{"role": "user", "content": [{"type": medium}]}])
