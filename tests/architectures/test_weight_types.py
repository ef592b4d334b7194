"""Whole models in each GGUF type, as llama.cpp quantises them, against what llama.cpp computes."""

import copy

import gguf
import numpy as np
import pytest

import treadle
from tests.support.peer import (
    mean_kl,
    peer_logits,
    peer_quantize,
    peer_quantize_matrix,
    peer_retype,
    rewrite_tensors,
)
from tests.support.references import random_ids, reference_logits, restore_weights
from tests.support.tiny import tiny_llama
from treadle.weights import WEIGHT_TYPES

IDS = random_ids(512)
# llama.cpp takes seconds to prepare each of these quantisers.
SLOW = "IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS"
NOT_IN_THE_PACKAGE = "Q1_0", "Q2_0"  # the gguf package cannot decode them
TYPES = [
    pytest.param(name, marks=[pytest.mark.large_download] * (name in SLOW))
    for name, kind in WEIGHT_TYPES.items()
    if kind.gguf_id is not None and name not in (*NOT_IN_THE_PACKAGE, "IQ3_S")
]


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """A Transformers model, and its F32 GGUF."""
    folder = tmp_path_factory.mktemp("original")
    reference = tiny_llama(folder / "model", hidden_size=256, intermediate_size=512)
    return reference, treadle.convert(folder / "model", folder / "exact.gguf", "f32")


def check_accuracy(reference, path):
    """Both engines round the activations, so each is compared with the same weights in float32."""
    expected = reference_logits(restore_weights(copy.deepcopy(reference), path), IDS)
    with treadle.load(path, threads=1) as model:
        logits, types = model.logits(IDS), model.config.weight_types
    assert mean_kl(expected, logits) <= 1.15 * mean_kl(expected, peer_logits(path, IDS))
    return types


def check_near_peer(path):
    with treadle.load(path, threads=1) as model, treadle.load(path, threads=1, mmap=True) as mapped:
        logits = model.logits(IDS[:40])
        np.testing.assert_array_equal(mapped.logits(IDS[:40]), logits)
    theirs = peer_logits(path, IDS[:40])
    assert np.linalg.norm(logits - theirs) < 0.05 * np.linalg.norm(theirs)  # int8 activations


@pytest.mark.parametrize("name", TYPES)
def test_every_types_arithmetic_is_as_accurate_as_llama_cpps(llama_cpp, original, tmp_path, name):
    reference, exact = original
    assert name in check_accuracy(reference, peer_retype(exact, tmp_path / "model.gguf", name))


@pytest.mark.parametrize("name", NOT_IN_THE_PACKAGE)
def test_the_newest_types_give_llama_cpps_logits(llama_cpp, original, tmp_path, name):
    check_near_peer(peer_retype(original[1], tmp_path / "model.gguf", name))


@pytest.mark.parametrize(
    ("recipe", "forced"),
    [
        ("q4_k_m", {"attn_k": "IQ3_S", "attn_q": "IQ4_XS", "ffn_up": "TQ1_0"}),
        pytest.param(
            "iq2_m",
            {"attn_k": "IQ1_S", "attn_q": "IQ1_M", "ffn_up": "IQ2_XXS", "token_embd": "IQ3_XXS"},
            marks=pytest.mark.large_download,
        ),
    ],
)
def test_a_mixed_file_from_llama_cpps_quantiser(llama_cpp, original, tmp_path, recipe, forced):
    reference, exact = original
    importance = {
        tensor.name: np.ones(tensor.data.shape[-1], np.float32)
        for tensor in gguf.GGUFReader(exact).tensors
    }
    path = peer_quantize(exact, tmp_path / "model.gguf", recipe, importance, 1, **forced)
    assert check_accuracy(reference, path).keys() > set(forced.values())
    check_near_peer(path)


@pytest.mark.parametrize(("name", "type_id"), [("NVFP4", 40), ("F8_E4M3", 43)])
def test_a_matrixs_own_scale_is_applied_as_llama_cpp_does(
    llama_cpp, original, tmp_path, name, type_id
):
    import torch

    def scaled(key, data):
        if not key.startswith("blk.") or data.ndim == 1:
            return {key: data}
        scale, stem = np.abs(data).max(keepdims=True)[0] / 400, key.removesuffix(".weight")
        if name == "NVFP4":
            stored = peer_quantize_matrix(data / scale, name)
        else:
            stored = torch.tensor(data / scale).to(torch.float8_e4m3fn).view(torch.uint8).numpy()
        return {
            key: (stored, data.shape, type_id),
            f"{stem}.scale": scale,
            f"{stem}.input_scale": np.ones(1, np.float32),
        }

    check_near_peer(rewrite_tensors(original[1], tmp_path / "model.gguf", scaled))
