"""Spellings in Ollama's published files that its converter does not write.

The files are ours, respelled here as Ollama's source describes them.
"""

import gguf
import numpy as np
import pytest

import treadle
from tests.support import encoders, gemma, towers
from tests.support.families import logits_of, tiny_model
from tests.support.pictures import noise
from tests.support.references import relative_error
from treadle.checkpoints import locate
from treadle.checkpoints.contents import FAMILY_KEY, read_contents
from treadle.checkpoints.gguf_file import read_header, read_tensors
from treadle.text.tokenizer.ollama_vocabulary import usual_vocabulary

_THETAS = {gemma.FULL: 5000.0, gemma.SLIDING: 300.0}
_UNNAMED = ("GGUF.", "treadle.", "general.architecture", "general.name")


def respelled(source, architecture, keys=None, change=lambda tensors: tensors, drop=()):
    """A copy under another architecture, less the keys that are None or have a part in `drop`."""
    reader, path = gguf.GGUFReader(source), source.with_name("respelled.gguf")
    old, writer = (
        reader.fields["general.architecture"].contents(),
        gguf.GGUFWriter(path, architecture),
    )
    keys = {k if k.startswith("tok") else f"{architecture}.{k}": v for k, v in (keys or {}).items()}
    for key, field in reader.fields.items():
        key = key.replace(f"{old}.", f"{architecture}.")
        if not (
            key.startswith(_UNNAMED) or key in keys or any(d in key for d in (".treadle.", *drop))
        ):
            writer.add_key_value(key, field.contents(), field.types[0], field.types[-1])
    for key, value in keys.items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, data in change({tensor.name: tensor.data for tensor in reader.tensors}).items():
        writer.add_tensor(name, np.ascontiguousarray(data))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def renaming(names):
    def change(tensors):
        for ours, theirs in names.items():
            assert any(ours in name for name in tensors), ours
            tensors = {name.replace(ours, theirs): data for name, data in tensors.items()}
        return tensors

    return change


def test_gpt_oss_with_fused_matrices(tmp_path):
    sizes = {"head_dim": 24, "sliding_window": 19, "num_key_value_heads": 2}
    experts = {"num_local_experts": 3, "num_experts_per_tok": 2}
    model = tiny_model(tmp_path / "m", "gpt_oss", **sizes, **experts, max_position_embeddings=2**17)
    names = {"attn_output": "attn_out", "sinks.weight": "sinks", "post_attention_norm": "ffn_norm"}

    def fused(tensors):
        for block, end in [(f"blk.{n}.", end) for n in (0, 1) for end in (".weight", ".bias")]:
            qkv = [tensors.pop(f"{block}attn_{part}{end}") for part in "qkv"]
            gate, up = (tensors.pop(f"{block}ffn_{part}_exps{end}") for part in ("gate", "up"))
            both = np.stack([gate, up], 2).reshape(3, -1, *gate.shape[2:])
            tensors[f"{block}attn_qkv{end}"] = np.concatenate(qkv)
            tensors[f"{block}ffn_gate_up_exps{end}"] = both
        return renaming(names)(tensors)

    unsaid = ("scaling.type", "yarn_", "expert_feed_forward", "window_pattern")
    path = respelled(model.gguf(), "gptoss", change=fused, drop=unsaid)
    assert relative_error(logits_of(path), model.logits) < 1e-4


def test_type_4_is_mxfp4_with_its_nibbles_in_order(tmp_path):
    blocks = np.random.default_rng(0).integers(0, 256, (3, 2, 17), np.uint8)
    blocks[..., 0] = 125 + blocks[..., 0] % 4
    levels = np.outer([1, -1], [0, 0.5, 1, 1.5, 2, 3, 4, 6]).ravel()
    nibbles = np.stack([blocks[..., 1:] & 15, blocks[..., 1:] >> 4], -1).reshape(3, 2, 32)
    expected = levels[nibbles] * 2.0 ** (blocks[..., :1].astype(int) - 127)
    writer = gguf.GGUFWriter(path := tmp_path / "m.gguf", "gptoss")
    writer.add_tensor("w", blocks.reshape(3, 34), raw_dtype=gguf.GGMLQuantizationType.MXFP4)
    writer.tensors[0]["w"].dtype = 4
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    [tensor] = read_tensors([path], read_header(path)).values()
    decoded = gguf.dequantize(tensor.read(), gguf.GGMLQuantizationType(tensor.type.gguf_id))
    np.testing.assert_array_equal(decoded.ravel(), expected.ravel())


def test_gemma_3_1b_has_no_soft_cap_whatever_its_file_says(tmp_path):
    settings = gemma.GEMMA3 | {"num_hidden_layers": 26, "layer_types": None, "hidden_size": 24}
    ropes = {kind: {"rope_type": "default", "rope_theta": theta} for kind, theta in _THETAS.items()}
    settings |= {"query_pre_attn_scalar": 24, "rope_parameters": ropes, "num_attention_heads": 2}
    model = tiny_model(tmp_path / "m", "gemma3_text", **settings)
    keys = {"rope.global.freq_base": 5000.0, "rope.local.freq_base": 300.0}
    keys |= {"final_logit_softcapping": 30.0}
    path = respelled(model.gguf(), "gemma3", keys, drop=("rope.freq_base", "epsilon", "pattern"))
    assert relative_error(logits_of(path), model.logits) < 1e-4


@pytest.mark.parametrize(
    ("model_type", "settings", "architecture", "keys", "names"),
    [
        (
            "lfm2",
            {"layer_types": ["conv", gemma.FULL], "block_multiple_of": 7},
            "lfm2",
            {"feed_forward_length": 77},
            {"token_embd_norm": "output_norm"},
        ),
        (
            "nemotron_h",
            {"num_hidden_layers": ..., "hybrid_override_pattern": "*EM", "moe_latent_size": 20}
            | {"mamba_num_heads": 16, "mamba_head_dim": 12, "n_groups": 2, "ssm_state_size": 14}
            | {"n_routed_experts": 4, "moe_intermediate_size": 19, "head_dim": 22}
            | {"moe_shared_expert_intermediate_size": 23, "chunk_size": 16},
            "nemotron_h_moe",
            {"moe_latent_size": None},
            {"latent_down": "latent_in", "latent_up": "latent_out"},
        ),
    ],
)
def test_other_names(tmp_path, model_type, settings, architecture, keys, names):
    model = tiny_model(tmp_path / "m", model_type, num_key_value_heads=2, **settings)
    path = respelled(model.gguf(), architecture, keys, renaming(names))
    assert relative_error(logits_of(path), model.logits) < 1e-4


def check_embeds(path, model):
    with treadle.load(path, threads=1) as loaded:
        vectors = np.asarray(loaded.embed(encoders.TEXTS[:6]))
    assert encoders.cosines(vectors, model.embed(encoders.TEXTS[:6])).min() > 1 - 1e-5


@pytest.mark.filterwarnings("ignore:llama.cpp ignores")
def test_embeddinggemma_is_filed_as_gemma_3(tmp_path):
    dense = [(96, "Identity"), (64, "Identity")]
    model = encoders.tiny_encoder(tmp_path / "m", "gemma3_embedding", dense=dense)
    source = treadle.convert(model.folder, tmp_path / "m.gguf", "f32", threads=1)
    names = {"dense_2": "dense.0", "dense_3": "dense.1", "output_norm": "norm"}
    unsaid = ("dense_", "causal", "rope.freq_base")
    check_embeds(respelled(source, "gemma3", None, renaming(names), unsaid), model)


def test_a_character_map_in_base64():
    keys = {"tokenizer.ggml.tokens": ["a"], "tokenizer.ggml.precompiled_charsmap": list("AAH/")}
    assert usual_vocabulary(keys)["tokenizer.ggml.precompiled_charsmap"].tolist() == [0, 1, 255]


def test_a_gemma_3_that_pools_its_last_token_stays_causal(tmp_path):
    settings = gemma.GEMMA3 | {"query_pre_attn_scalar": 24}
    model = tiny_model(tmp_path / "m", "gemma3_text", **settings)
    path = respelled(model.gguf(), "gemma3", {"pooling_type": 3})
    assert relative_error(logits_of(path), model.logits) < 1e-4


def test_gemma_3s_vocabulary_may_outnumber_its_embedding(tmp_path):
    model, images = towers.gemma3(tmp_path / "m"), [noise(45, 70)]
    source = model.gguf()
    tokens = read_header(source).metadata["tokenizer.ggml.tokens"]
    keys = {"tokenizer.ggml.tokens": [*tokens, "<image_soft_token>"], "vocab_size": None}
    keys["tokenizer.ggml.tokens"][tokens.index("<image_soft_token>")] = "<spare>"
    types = read_header(source).metadata["tokenizer.ggml.token_type"].tolist()
    path = respelled(source, "gemma3", keys | {"tokenizer.ggml.token_type": [*types, 4]})
    _, expected = model.expected("See @", images)
    mmproj = source.with_name(f"mmproj-{source.name}")
    with treadle.load(path, threads=1, kv_type="f32", mmproj=mmproj) as loaded:
        assert loaded.tokenizer.vocab_size == loaded.config.vocab_size + 1
        ids = loaded._inputs.token_ids("text", f"See {model.mark}", add_special=False)
        assert relative_error(loaded.logits(ids, images=images), expected) < 1e-4
        answer = {"type": "json_schema", "json_schema": {"schema": {"type": "boolean"}}}
        assert loaded.generate("Is it?", response_format=answer).text in ("true", "false")
        with pytest.raises(treadle.InputError, match=str(len(tokens))):
            loaded.generate("<image_soft_token>")


def test_ministral_3_has_yarn_even_if_its_file_omits_it(tmp_path):
    rope = {"rope_type": "yarn", "factor": 16.0, "original_max_position_embeddings": 32}
    rope |= {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.4, "rope_theta": 5e3}
    sizes = {"head_dim": 22, "num_key_value_heads": 2, "max_position_embeddings": 512}
    model = tiny_model(tmp_path / "m", "ministral3", rope_parameters=rope, **sizes)
    keys = {"rope.scaling.original_context_length": 32, "rope.scaling_beta": 0.4}

    def without_divisors(tensors):
        return {name: data for name, data in tensors.items() if not name.startswith("rope_")}

    unsaid = ("rope.scaling", "temperature_scale")
    path = respelled(model.gguf(), "mistral3", keys, without_divisors, unsaid)
    assert relative_error(logits_of(path), model.logits) < 1e-4


@pytest.mark.parametrize(("end_of_text", "rule"), [(151_643, "qwen2"), (248_044, "qwen35")])
def test_qwen3_next_does_not_split_as_qwen_3_5_does(end_of_text, rule):
    keys = {"model": "gpt2", "pre": "qwen35", "tokens": ["a"] * end_of_text + ["<|endoftext|>"]}
    keys = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    keys["general.quantization_version"] = 2
    assert usual_vocabulary(keys)["tokenizer.ggml.pre"] == rule
    assert usual_vocabulary(keys | {"general.name": "m"})["tokenizer.ggml.pre"] == "qwen35"


def test_our_own_files_keep_tensors_that_are_named_like_a_towers(tmp_path):
    writer = gguf.GGUFWriter(path := tmp_path / "m.gguf", "llama")
    writer.add_string(FAMILY_KEY, "registered")
    writer.add_tensor("a.weight", np.ones(4, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    assert list(read_contents(locate(path)).tensors()) == ["a.weight"]
