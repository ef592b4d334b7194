"""Each family that embeds or reranks, against Transformers, in each format and back end."""

import json
import shutil
from functools import cache

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import treadle
from tests.support.encoders import (
    FAMILIES,
    SENTENCE,
    TEXTS,
    amend_json,
    cosines,
    tiny_encoder,
    write_json,
)
from tests.support.peer_converter import peer_convert
from tests.support.tiny import tiny_llama

EXACT = {"threads": 1, "kv_type": "f32"}
RERANKERS = ["bert", "xlm-roberta", "modernbert"]
QUERY = "Where is the weft?"
NOMIC_CONFIG = {  # in the words of the published one
    "architectures": ["NomicBertModel"],
    "model_type": "nomic_bert",
    "activation_function": "swiglu",
    "layer_norm_epsilon": 1e-12,
    "n_embd": 64,
    "n_head": 4,
    "n_inner": 96,
    "n_layer": 3,
    "n_positions": 8192,
    "rotary_emb_base": 1000,
    "rotary_emb_fraction": 1.0,
    "rotary_emb_scale_base": None,
    **dict.fromkeys(("causal", "prenorm", "rotary_emb_interleaved", "qkv_proj_bias"), False),
    "mlp_fc1_bias": False,
    "mlp_fc2_bias": False,
    "type_vocab_size": 2,
    "vocab_size": 288,
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @cache
    def save(family, labels=0, **settings):
        dense = [(96, "Identity"), (64, "Identity")] if family == "gemma3_embedding" else []
        folder = tmp_path_factory.mktemp(family)
        model = tiny_encoder(folder, family, labels=labels, dense=dense, **settings)
        model.expected = model.rerank(QUERY, TEXTS) if labels else model.embed(TEXTS)
        return model

    return save


def results(source, **options):
    with treadle.load(source, **EXACT | options) as model:
        return model.rerank(QUERY, TEXTS) if "rerank" in model.tasks else model.embed(TEXTS)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_embeds_as_transformers_does(family, saved, tmp_path):
    model = saved(family)
    vectors = results(model.folder, architecture=family)
    np.testing.assert_allclose(vectors, model.expected, atol=2e-5)
    np.testing.assert_allclose(results(model.folder, backend="torch"), model.expected, atol=2e-5)
    converted = treadle.convert(model.folder, tmp_path / "m.gguf", "f32")
    np.testing.assert_array_equal(results(converted), vectors)
    assert cosines(results(model.folder, quantize="q8_0"), model.expected).min() > 0.99


@pytest.mark.parametrize("family", FAMILIES)
def test_a_vector_has_the_same_bits_in_any_batch(family, saved):
    model = saved(family)
    together = results(model.folder, kv_type="f16")  # the default, which computes in int16
    assert cosines(together, model.expected).min() > 0.9999
    with treadle.load(model.folder, threads=2, max_batch_tokens=24, mmap=True) as other:
        np.testing.assert_array_equal(
            other.embed(TEXTS[::-1] * 2)[: -len(TEXTS) - 1 : -1], together
        )
        for text, vector in zip(TEXTS, together, strict=True):
            np.testing.assert_array_equal(other.embed([text])[0], vector)


@pytest.mark.parametrize("family", RERANKERS)
def test_a_cross_encoder_scores_as_transformers_does(family, saved, tmp_path):
    model = saved(family, 1)
    scores = results(model.folder)
    np.testing.assert_allclose(scores, model.expected, atol=1e-4)
    np.testing.assert_allclose(results(model.folder, backend="torch"), model.expected, atol=1e-4)
    converted = treadle.convert(model.folder, tmp_path / "m.gguf", "f32", allow_differences=True)
    np.testing.assert_array_equal(results(converted), scores)


@pytest.mark.parametrize("family", ["mpnet", "modernbert"])
def test_q8_0_adds_no_error_beyond_that_of_its_weights(family, saved, tmp_path):
    path = treadle.convert(saved(family).folder, tmp_path / "m.gguf", "q8_0")
    vectors = results(path, kv_type="f16")
    assert cosines(vectors, results(path, backend="torch")).min() > 0.999998
    np.testing.assert_array_equal(results(path, kv_type="f16", mmap=True, threads=2), vectors)


def test_a_reranker_may_be_split_between_devices(saved):
    model = saved("bert", 1)
    scores = results(model.folder, backend="torch", gpu_layers=1)
    np.testing.assert_allclose(scores, model.expected, atol=1e-4)


def qwen3_reranker(folder):
    """Gives the scores that the published recipe does: the logit of "yes" less that of "no"."""
    from transformers import AutoTokenizer, Qwen3Config, Qwen3ForCausalLM

    from tests.support import tiny
    from tests.support.encoders import SIZES

    sizes = SIZES | {"num_key_value_heads": 2, "head_dim": 32, "max_position_embeddings": 1024}
    model = Qwen3ForCausalLM(Qwen3Config(**sizes, tie_word_embeddings=True)).requires_grad_(False)
    tiny.randomise(model, 0)
    model.save_pretrained(folder)
    tiny.save_tokenizer(folder, 288)
    text = (path := folder / "tokenizer.json").read_text()
    path.write_text(text.replace("<filler286>", "yes").replace("<filler287>", "no"))
    tokenizer = AutoTokenizer.from_pretrained(folder)
    prompt = (
        "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query "
        'and the Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
        "<|im_start|>user\n<Instruct>: Given a web search query, retrieve relevant passages that "
        "answer the query\n<Query>: {}\n<Document>: {}<|im_end|>\n"
        "<|im_start|>assistant\n<think>\n\n</think>\n\n"
    )
    prompts = [tokenizer.encode(prompt.format(QUERY, t), add_special_tokens=False) for t in TEXTS]
    logits = np.stack([model(torch.tensor([ids])).logits[0, -1] for ids in prompts])
    return logits[:, 286] - logits[:, 287]


def test_qwen3s_reranker_scores_by_its_answer_and_still_generates(tmp_path):
    expected = qwen3_reranker(folder := tmp_path / "Qwen3-Reranker-tiny")
    converted = treadle.convert(folder, tmp_path / "m.gguf", "f32")
    for source, options in [(folder, {}), (folder, {"backend": "torch"}), (converted, {})]:
        np.testing.assert_allclose(results(source, **options), expected, atol=1e-4)
    with treadle.load(folder, architecture="qwen3", **EXACT) as model:
        assert model.tasks == ("generate", "rerank")
        assert len(model.generate("a", max_new_tokens=2, ignore_eos=True).token_ids) == 2
        usual = model.rerank(QUERY, TEXTS[:1])
        assert model.rerank(QUERY, TEXTS[:1], instruction="Find looms") != usual
        assert model.stats().cached_tokens > 0
        assert model.rerank(QUERY, ["a", SENTENCE * 40], truncate=True).truncated == [1]
    with treadle.load(folder.rename(tmp_path / "chat"), **EXACT) as model:
        assert model.tasks == ("generate",)


@pytest.mark.parametrize("family", ["bert", "qwen3_embedding"])
def test_the_files_of_sentence_transformers_are_obeyed_and_survive_conversion(family, tmp_path):
    folder, dense = tmp_path / "m", [(40, "Tanh"), (24, "Identity")]
    reference = tiny_encoder(folder, family, pooling="max_tokens", dense=dense)
    amend_json(folder / "1_Pooling/config.json", include_prompt=False)
    amend_json(folder / "sentence_bert_config.json", max_seq_length=80, do_lower_case=True)
    prompts = {"prompts": {"query": "ask:", "document": "t:"}, "default_prompt_name": "document"}
    amend_json(folder / "config_sentence_transformers.json", **prompts)
    with pytest.warns(UserWarning, match="max pooling and dense layers"):
        converted = treadle.convert(folder, tmp_path / "m.gguf", "f32")
    for source, backend in [(folder, "native"), (folder, "torch"), (converted, "native")]:
        with treadle.load(source, backend=backend, max_batch_tokens=16, **EXACT) as model:
            assert model.config.context == 80
            for name, lead in [(None, "t:"), ("query", "ask:")]:
                skip = len(reference.tokenizer.encode(lead)) - 1
                expected = reference.embed([lead + SENTENCE.lower()], skip)
                vectors = model.embed([SENTENCE], prompt_name=name)
                np.testing.assert_allclose(vectors, expected, atol=2e-5)
    with treadle.load(folder, context=200, **EXACT) as model:
        assert model.embed([SENTENCE * 3]).shape == (1, 24)


def test_what_llama_cpp_would_run_differently_is_marked_for_treadle(saved, tmp_path):
    narrowed = tiny_encoder(tmp_path / "gemma", "gemma3_embedding", dense=[(32, "Identity")]).folder
    unmapped = shutil.copytree(saved("xlm-roberta").folder, tmp_path / "roberta")
    amend_json(unmapped / "tokenizer.json", normalizer=None)
    for folder, cause in [(narrowed, "dense layers"), (unmapped, "tabs and line breaks")]:
        with pytest.warns(UserWarning, match=cause):
            converted = treadle.convert(folder, folder.with_suffix(".gguf"), "f32")
        np.testing.assert_array_equal(results(converted), results(folder))


def test_older_spellings_of_configs_and_norms_give_the_same_vectors(saved, tmp_path):
    for family in ("nomic_bert", "bert", "modernbert"):
        folder = shutil.copytree(saved(family).folder, tmp_path / family)
        if family == "nomic_bert":
            write_json(folder / "config.json", NOMIC_CONFIG)
        elif family == "modernbert":
            older = {"global_rope_theta": 160000.0, "global_attn_every_n_layers": 3}
            amend_json(folder / "config.json", rope_parameters=None, layer_types=None, **older)
        else:
            tensors = {
                f"bert.{name}".replace("Norm.weight", "Norm.gamma").replace("m.bias", "m.beta"): t
                for name, t in load_file(saved(family).folder / "model.safetensors").items()
            }
            save_file(tensors, folder / "model.safetensors")
        np.testing.assert_array_equal(results(folder), results(saved(family).folder))


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("1_Pooling/config.json", {"pooling_mode": "weightedmean"}, "'weightedmean' in .*1_Pool"),
        ("1_Pooling/config.json", {"pooling_mode_mean_tokens": True}, "must be one mode"),
        ("config.json", {"position_embedding_type": "relative_key"}, "relative_key"),
        ("config.json", {"is_decoder": True}, "is_decoder"),
        ("sentence_bert_config.json", {"max_seq_length": "long"}, "max_seq_length"),
        ("modules.json", [{"type": "custom.Router"}], "module 'Router'"),
        ("modules.json", [{"type": "Pooling", "path": "../x"}], "names the folder"),
        ("modules.json", {}, "list of modules"),
    ],
)
def test_what_cannot_be_run_is_refused_by_name(name, change, cause, saved, tmp_path):
    folder = shutil.copytree(saved("bert").folder, tmp_path / "m")
    if name == "modules.json":
        write_json(folder / name, change)
    else:
        amend_json(folder / name, **change)
    with pytest.raises(treadle.ModelError, match=cause):
        treadle.load(folder)


def test_a_classifier_is_no_reranker(saved):
    with pytest.raises(treadle.ModelError, match="classifier with 3 labels"):
        treadle.load(saved("bert", 3).folder)


def test_a_generator_does_not_depend_on_its_modules(tmp_path):
    tiny_llama(tmp_path)
    write_json(tmp_path / "modules.json", [{"type": "custom.Router"}])
    assert treadle.describe(tmp_path).config.architecture == "llama"


@pytest.mark.extended
def test_files_from_llama_cpps_converter(saved, tmp_path):
    # The converter keeps only the published pattern of Gemma's windows.
    gemma = saved("gemma3_embedding", num_hidden_layers=6, sliding_window_pattern=6)
    models = [*map(saved, ["bert", "modernbert", "nomic_bert"]), gemma, saved("qwen3_embedding")]
    models += [saved("modernbert", 1), saved("bert", 1)]
    folders = [shutil.copytree(m.folder, tmp_path / str(i)) for i, m in enumerate(models)]
    write_json(folders[2] / "config.json", NOMIC_CONFIG)
    for folder in folders[1], folders[5]:
        amend_json(folder / "config.json", global_attn_every_n_layers=3, layer_norm_eps=1e-5)
    assert json.loads((folders[3] / "config.json").read_text())["sliding_window"] == 12
    scores = qwen3_reranker(reranker := tmp_path / "Qwen3-Reranker-tiny")
    *files, without_pooler, qwen = peer_convert([*folders, reranker])
    for path, model in zip(files, models, strict=False):
        np.testing.assert_allclose(results(path), model.expected, atol=1e-4, err_msg=path.name)
    np.testing.assert_allclose(results(qwen), scores, atol=1e-4)
    with pytest.raises(treadle.ModelError, match="no pooler"):
        treadle.load(without_pooler)


@pytest.mark.extended
@pytest.mark.parametrize("family", [name for name in FAMILIES if name != "mpnet"])
def test_llama_cpp_runs_our_files(family, saved, llama_cpp, tmp_path):
    model = saved(family)
    path = treadle.convert(model.folder, tmp_path / "m.gguf", "f32")
    peer = llama_cpp.Llama(str(path), embedding=True, n_threads=1, n_threads_batch=1, verbose=False)
    vectors = np.array([peer.embed(text) for text in TEXTS[2:6]])
    peer.close()
    assert cosines(vectors, model.expected[2:6]).min() > 0.9999
