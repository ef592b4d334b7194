"""SmolLM2's real weights, against Transformers and llama.cpp."""

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import treadle
from tests.support.awq import pack_awq
from tests.support.peer import mean_kl, peer_logits, peer_quantize
from tests.support.references import prose, reference_greedy, reference_logits, restore_weights

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


@pytest.fixture
def reference(smol):
    return AutoModelForCausalLM.from_pretrained(smol, dtype=torch.float32)


@pytest.mark.parametrize("kv_type", ["f16", "f32"])
def test_logits_match_transformers(smol, reference, kv_type):
    model = treadle.load(smol, kv_type=kv_type)
    [ids] = prose(model.tokenizer)
    divergence = mean_kl(reference_logits(reference, ids), model.logits(ids))
    print(f"KL {divergence:.2g}")
    assert divergence < 1e-5


def test_64_greedy_tokens_match_transformers_from_either_format(smol, smol_gguf, reference):
    messages = [{"role": "user", "content": "Explain how a loom works, step by step."}]
    tokenizer = AutoTokenizer.from_pretrained(smol)
    ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    expected = reference_greedy(reference, ids, 64)
    for source in (smol, smol_gguf):
        out = treadle.load(source).chat(messages, temperature=0, max_new_tokens=64)
        assert (out.token_ids, out.prompt_tokens) == (expected, len(ids))
        assert out.text == tokenizer.decode(expected)


def test_a_chat_ends_by_itself(smol):
    out = treadle.load(smol).chat(QUESTION, temperature=0)
    assert out.text == "The capital of France is Paris."
    assert (out.finish_reason, out.stopped_on_eos, out.token_ids[-1]) == ("stop", True, 2)


@pytest.mark.extended
@pytest.mark.thorough
@pytest.mark.parametrize("recipe", ["q8_0", "q4_k_m"])
def test_quantised_arithmetic_is_as_accurate_as_llama_cpps(
    llama_cpp, smol_gguf, reference, tmp_path, recipe
):
    path = peer_quantize(smol_gguf, tmp_path / "model.gguf", recipe)
    model, ours, theirs = treadle.load(path), [], []
    restore_weights(reference, path)
    for ids in prose(model.tokenizer, chapters=4):
        expected = reference_logits(reference, ids)
        ours.append(mean_kl(expected, model.logits(ids)))
        theirs.append(mean_kl(expected, peer_logits(path, ids)))
    print(f"KL {np.mean(ours):.5f}, llama.cpp {np.mean(theirs):.5f}")
    assert np.mean(ours) <= 1.15 * np.mean(theirs)


def test_awq_arithmetic_is_as_accurate_as_that_of_other_4_bit_types(smol, reference, tmp_path):
    reference.load_state_dict(pack_awq(smol, tmp_path / "awq", 64), strict=False)
    model = treadle.load(tmp_path / "awq")
    [ids] = prose(model.tokenizer)
    divergence = mean_kl(reference_logits(reference, ids), model.logits(ids))
    print(f"KL {divergence:.5f}")
    assert divergence < 0.003  # about llama.cpp's on Q4_0, which rounds activations the same way
    assert "AWQ64" in model.config.weight_types


def test_real_quantised_logits_are_the_same_under_any_load(smol):
    lone = treadle.load(smol, "q4_k_m", threads=1)
    [ids] = prose(lone.tokenizer, tokens=140)
    busy = treadle.load(smol, "q4_k_m", threads=3, max_batch_tokens=19, page_size=7, mmap=True)
    mates = busy.stream(QUESTION, n=3, ignore_eos=True)
    next(mates)
    np.testing.assert_array_equal(busy.logits(ids), lone.logits(ids))
    mates.close()
    assert busy.stats().peak_active == 4
