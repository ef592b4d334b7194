import numpy as np
import pytest
import torch

import treadle
from tests.support import families, qwen3_5
from tests.support.awq import pack_awq
from tests.support.families import IDS, TEXT_IDS, TinyModel, logits_of
from tests.support.peer import mean_kl, peer_logits, peer_quantize
from tests.support.qwen3_5 import tiny_qwen3_5
from tests.support.references import (
    random_ids,
    reference_greedy,
    reference_logits,
    relative_error,
)
from treadle.architectures.loading import open_checkpoint
from treadle.checkpoints import locate

ROPE = qwen3_5.TEXT_DEFAULTS["rope_parameters"]
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024}
RECURRENT, FULL = "linear_attention", "full_attention"
ANY_TOKENIZER = {"allow_differences": True}  # llama.cpp gets ids here, so NFC plays no part
VARIANTS = {
    "dense": {},
    "multimodal, tied": {"vision": True, "tie_word_embeddings": True},
    "experts": {"moe": True},
    "multimodal experts": {"vision": True, "moe": True},
    "irregular layers": {"layer_types": [FULL, RECURRENT, FULL, RECURRENT]},
    "YaRN": {"rope_parameters": ROPE | YARN},
    "real heads": {
        "head_dim": 256,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_num_value_heads": 2,
        "full_attention_interval": 4,
        "rope_parameters": ROPE | {"mrope_section": [11, 11, 10], "rope_theta": 1e7},
    },
}
BEYOND_LLAMA_CPP = {
    "keys and values of two sizes": {"linear_value_head_dim": 13, "linear_conv_kernel_dim": 3},
    "biases": {"attention_bias": True},
}
QUANTIZABLE = {"hidden_size": 256, "head_dim": 64, "num_hidden_layers": 2}
QUANTIZABLE |= {"linear_key_head_dim": 64, "linear_value_head_dim": 64, "linear_num_value_heads": 4}
QUANTIZABLE |= {"rope_parameters": ROPE | {"mrope_section": [3, 3, 2]}}
# Every expert is chosen, since rounding would otherwise change some of the choices.
ALL_EXPERTS = {"moe": True, "num_experts": 2, "moe_intermediate_size": 64}
QUANTIZABLE_MLPS = {
    "dense": {"intermediate_size": 256},
    "experts": ALL_EXPERTS | {"shared_expert_intermediate_size": 128},
}


def build(folder, **settings):
    ids = TEXT_IDS if settings.get("vision") else IDS
    return TinyModel(folder, tiny_qwen3_5(folder, **settings), ids)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    class Built(dict):
        def __missing__(self, variant):
            folder = tmp_path_factory.mktemp("qwen3_5") / "model"
            return self.setdefault(variant, build(folder, **(VARIANTS | BEYOND_LLAMA_CPP)[variant]))

    return Built()


@pytest.mark.parametrize("variant", VARIANTS | BEYOND_LLAMA_CPP)
def test_logits_match_transformers_from_either_format(models, variant):
    model = models[variant]
    families.check_logits(model.folder, model.logits, model.ids)
    families.check_conversion(model)


@pytest.mark.parametrize("variant", VARIANTS)
def test_llama_cpp_runs_our_conversion(llama_cpp, models, variant):
    families.check_peer(models[variant], **ANY_TOKENIZER)


def test_the_state_remembers_across_hundreds_of_tokens(tmp_path):
    model, ids = build(tmp_path, full_attention_interval=4), random_ids(300)
    model.reference.model.layers[3].self_attn.o_proj.weight.zero_()  # no other way to remember
    model.reference.save_pretrained(tmp_path)
    expected = reference_logits(model.reference, ids)[-20:]
    assert relative_error(logits_of(model.folder, ids, max_batch_tokens=37)[-20:], expected) < 1e-4
    assert relative_error(logits_of(model.folder, ids[100:])[-20:], expected) > 0.01


@pytest.mark.parametrize("variant", ["dense", "multimodal experts"])
def test_replies_match_transformers(models, variant):
    model, prompts = models[variant], [IDS[10:12], IDS[30:]]
    prompts = [[token + 7 for token in prompt] for prompt in prompts]  # without image tokens
    with treadle.load(model.folder, kv_type="f32", threads=1) as loaded:
        outs = loaded.generate_batch(prompts, max_new_tokens=10, temperature=0, ignore_eos=True)
    expected = [reference_greedy(model.reference, prompt, 10) for prompt in prompts]
    assert [out.token_ids for out in outs] == expected


@pytest.mark.parametrize("variant", ["dense", "experts"])
def test_results_are_exact(models, variant):
    families.check_exactness(models[variant].folder)


def test_a_reply_ends_with_the_text_or_with_the_turn(models):
    model = models["dense"]
    for source in (model.folder, model.gguf()):
        with treadle.load(source, threads=1) as loaded:
            for end in (qwen3_5.TEXT_END, qwen3_5.TURN_END):
                out = loaded.generate(IDS[:3], max_new_tokens=4, logit_bias={end: 100})
                assert out.finish_reason == "stop"


@pytest.mark.parametrize("mlp", QUANTIZABLE_MLPS)
def test_quantised_files_run_in_both_engines(llama_cpp, tmp_path, mlp):
    model = build(tmp_path / "model", **QUANTIZABLE | QUANTIZABLE_MLPS[mlp])
    families.check_quantized(model, **ANY_TOKENIZER)
    theirs = peer_quantize(model.gguf(**ANY_TOKENIZER), tmp_path / "theirs.gguf", "q4_k_m")
    to_match = mean_kl(model.logits, peer_logits(theirs, IDS))
    for path in (model.gguf("q4_k_m", **ANY_TOKENIZER), theirs):
        for run in (logits_of, peer_logits):
            assert mean_kl(model.logits, run(path, IDS)) < 1.15 * to_match
    families.check_exactness(model.gguf("q4_k_m", **ANY_TOKENIZER))


@pytest.mark.parametrize("mlp", QUANTIZABLE_MLPS)
def test_awq_beside_a_float_tower(tmp_path, mlp):
    reference = tiny_qwen3_5(tmp_path / "float", vision=True, **QUANTIZABLE | QUANTIZABLE_MLPS[mlp])
    also = ("in_proj_qkv", "in_proj_z")
    weights = pack_awq(tmp_path / "float", tmp_path / "awq", 64, skip=("visual",), also=also)
    families.edit_tensors(tmp_path / "float", lambda _: weights)
    rounded = type(reference).from_pretrained(tmp_path / "float", dtype=torch.float32)
    expected, logits = reference_logits(rounded, TEXT_IDS), logits_of(tmp_path / "awq", TEXT_IDS)
    assert np.linalg.norm(logits - expected) / np.linalg.norm(expected) < 0.05  # int8 activations
    np.testing.assert_array_equal(logits_of(tmp_path / "awq", TEXT_IDS, mmap=True), logits)
    tensors = open_checkpoint(locate(tmp_path / "awq")).tensors
    types = {tensors[f"layers.0.delta.{name}"].type.name for name in ("qkv", "gate", "output")}
    assert types == {"AWQ64"}
