import json
import subprocess
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from tests.checkpoints.helpers import assert_same_weights, edit_json, edit_weights, open_model
from tests.support.tiny import tiny_llama
from treadle.config import ModelConfig, Rope
from treadle.errors import ModelError


def test_real_model(smol):
    checkpoint = open_model(smol, architecture="llama")
    config = ModelConfig(
        architecture="llama",
        vocab_size=49152,
        hidden_size=576,
        intermediate_size=1536,
        num_layers=30,
        num_heads=9,
        num_kv_heads=3,
        head_dim=64,
        norm_eps=1e-5,
        rope=Rope(100_000, 64),
        tied_head=True,
        trained_context=8192,
        context=8192,
        eos_token_ids=(2,),
        weight_types={"BF16": 2 * 134_515_008},
    )
    assert {name: vars(checkpoint.config)[name] for name in vars(config)} == vars(config)
    expected = load_file(smol / "model.safetensors")["model.layers.29.mlp.down_proj.weight"]
    np.testing.assert_array_equal(checkpoint.tensors["layers.29.down"].floats(), expected.float())


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("max_shard_size", [None, "60KB"])
def test_weights_equal_transformers(tmp_path, dtype, max_shard_size):
    options = {"attention_bias": True, "mlp_bias": True, "head_dim": 24}
    model = tiny_llama(tmp_path, dtype=dtype, max_shard_size=max_shard_size, **options)
    checkpoint = open_model(tmp_path)
    assert_same_weights(checkpoint.tensors, model.state_dict())
    assert (len(list(tmp_path.glob("*.safetensors"))) > 1) == bool(max_shard_size)
    assert (checkpoint.config.head_dim, checkpoint.config.tied_head) == (24, False)


def test_opening_imports_nothing_heavy(folder):
    code = (
        "import sys; from treadle.checkpoints import locate;"
        "from treadle.architectures.loading import open_checkpoint;"
        "open_checkpoint(locate(sys.argv[1]));"
        "print({'torch', 'gguf', 'safetensors', 'huggingface_hub'} & sys.modules.keys())"
    )
    assert subprocess.check_output([sys.executable, "-c", code, folder], text=True) == "set()\n"


@pytest.mark.parametrize(
    ("weight_map", "message"),
    [
        ({"a": "absent.safetensors"}, "lists the shard 'absent.safetensors'"),
        ({"a": "../llama/a.safetensors"}, "not in its folder"),
        ({"a": "a.safetensors", "b": "b.safetensors"}, "stored twice"),
        (["a.safetensors"], "needs a weight_map"),
    ],
)
def test_bad_index(folder, weight_map, message):
    shard = (folder / "model.safetensors").rename(folder / "a.safetensors")
    (folder / "b.safetensors").write_bytes(shard.read_bytes())
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    with pytest.raises(ModelError, match=message):
        open_model(folder)


def test_tied_head(folder, model):
    embedding = model.model.embed_tokens.weight
    edit_json(folder / "config.json", tie_word_embeddings=True)
    for changes in (
        {"lm_head.weight": embedding},
        {"lm_head.weight": None},
        {"lm_head.weight": embedding, "model.embed_tokens.weight": None},
    ):
        edit_weights(folder, changes)
        checkpoint = open_model(folder)
        assert checkpoint.config.tied_head
        assert "head" not in checkpoint.tensors
        np.testing.assert_array_equal(checkpoint.tensors["embedding"].floats(), embedding)


def test_a_head_that_differs_is_kept_as_in_transformers(folder, model):
    edit_json(folder / "config.json", tie_word_embeddings=True)
    checkpoint = open_model(folder)
    assert not checkpoint.config.tied_head
    assert_same_weights(checkpoint.tensors, type(model).from_pretrained(folder).state_dict())


def test_buffers_are_dropped_and_unknown_tensors_kept(folder):
    before = open_model(folder).tensors.keys()
    extra = ["model.layers.0.self_attn.rotary_emb.inv_freq", "model.layers.0.q_norm.weight"]
    edit_weights(folder, dict.fromkeys(extra, torch.ones(8)))
    assert open_model(folder).tensors.keys() - before == {extra[1]}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"lm_head.weight": None}, "no tensor lm_head.weight"),
        ({"model.embed_tokens.weight": None}, "no tensor model.embed_tokens.weight"),
        ({"model.norm.weight": torch.ones(64, dtype=torch.int32)}, "has type I32"),
        ({"model.layers.1.mlp.up_proj.bias": torch.ones(96)}, "mlp_bias is false"),
        ({"final_norm": torch.ones(64)}, "both hold final_norm"),
    ],
)
def test_bad_tensors(folder, changes, message):
    edit_weights(folder, changes)
    with pytest.raises(ModelError, match=message):
        open_model(folder)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "mamba"}, r"'mamba' is not supported \(supported: .*llama"),
        ({"model_type": None}, "model_type in .* is missing"),
        ({"hidden_act": "gelu"}, "hidden_act = 'gelu' in .* is not supported"),
        ({"sliding_window": 511}, "sliding_window = 511"),
        ({"layer_types": ["full_attention", "sliding_attention"]}, "'sliding_attention'"),
        ({"num_local_experts": 8}, "num_local_experts = 8"),
        ({"rope_interleaved": True}, "rope_interleaved = True"),
        ({"attention_bias": True}, r"no tensor model\.layers\.0\.self_attn\.q_proj\.bias"),
        ({"num_hidden_layers": 10**9}, "is 1000000000, but must be the number of layers stored, 2"),
        ({"num_key_value_heads": 3}, "is 3, but must be a divisor of the 4 heads"),
        ({"num_attention_heads": 6, "head_dim": None}, "a divisor of the width, 64"),
        ({"head_dim": 15}, "rotates 15 features"),
        ({"head_dim": 2**30}, "the limit is 4,096"),
        ({"partial_rotary_factor": 2}, "rotates 32 features"),
        ({"vocab_size": 300}, r"shape \[288, 64\], but the model's config calls for \[300, 64\]"),
        ({"rms_norm_eps": float("nan")}, "is nan, but must be a positive number"),
        ({"eos_token_id": "</s>"}, "must be a token id"),
        ({"rope_scaling": "linear"}, "must be an object"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "type = 'dynamic'"),
    ],
)
def test_bad_config(folder, changes, message):
    edit_json(folder / "config.json", **changes)
    with pytest.raises(ModelError, match=message):
        open_model(folder)


@pytest.mark.parametrize("value", [0, -1, 1.5, True, "2", [2], {}, 10**400])
def test_sizes_must_be_positive_whole_numbers(folder, value):
    path = folder / "config.json"
    config = json.loads(path.read_text())
    sizes = [key for key in config if key.endswith(("_size", "_heads", "_layers", "_dim"))]
    for key in [*sizes, "max_position_embeddings"]:
        path.write_text(json.dumps(config | {key: value}))
        with pytest.raises(ModelError, match=f"{key} in .* must be a whole number"):
            open_model(folder)


@pytest.mark.parametrize(
    "changes", [{"sliding_window": 512}, {"sliding_window": 8, "use_sliding_window": False}]
)
def test_a_window_that_changes_nothing_is_accepted(folder, changes):
    before = open_model(folder).config
    edit_json(folder / "config.json", **changes)
    assert open_model(folder).config == before


def test_absent_settings_default_as_in_transformers(folder, model):
    sizes = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    text = json.dumps(sizes | {"model_type": "llama"}, indent=1).replace("\n", "\r\n")
    (folder / "config.json").write_bytes(text.encode("utf-16"))
    ours, theirs = open_model(folder).config, type(model.config)(**sizes)
    assert (ours.num_kv_heads, ours.head_dim) == (theirs.num_key_value_heads, theirs.head_dim)
    assert (ours.norm_eps, ours.context) == (theirs.rms_norm_eps, theirs.max_position_embeddings)
    assert ours.rope.theta == theirs.rope_parameters["rope_theta"]


def test_another_architecture_was_expected(folder):
    with pytest.raises(ModelError, match="is 'llama', but 'qwen2' was expected"):
        open_model(folder, architecture="qwen2")


def test_end_ids_come_from_both_configs(folder):
    edit_json(folder / "config.json", eos_token_id=7)
    edit_json(folder / "generation_config.json", eos_token_id=[2, 7, 288])
    with pytest.warns(UserWarning, match="end token 288 is outside"):
        assert open_model(folder).config.eos_token_ids == (7, 2)


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({"top_k": None, "max_length": 20}, {}),
        ({"do_sample": True, "temperature": 0.6, "top_k": -1}, {"temperature": 0.6, "top_k": 0}),
        ({"top_p": 0.9, "min_p": 0.05, "top_k": 20}, {"top_p": 0.9, "min_p": 0.05, "top_k": 20}),
        (
            {"do_sample": False, "temperature": 0.6, "repetition_penalty": 1.1},
            {"temperature": 0, "repetition_penalty": 1.1},
        ),
    ],
)
def test_generation_holds_only_what_the_model_sets(folder, given, expected):
    edit_json(folder / "generation_config.json", **given)
    assert open_model(folder).generation == expected


def test_bad_generation_config(folder):
    edit_json(folder / "generation_config.json", top_p=90)
    with pytest.raises(ModelError, match=r"top_p in .*generation_config\.json is 90"):
        open_model(folder)
