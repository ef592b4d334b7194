"""Qwen3.5's files as others write them."""

import json
import shutil
from collections import Counter
from dataclasses import replace
from functools import partial

import gguf
import numpy as np
import pytest
import torch

import treadle
from tests.support.families import TEXT_IDS, check_refused, edit_config, edit_tensors, logits_of
from tests.support.qwen3_5 import TEXT_DEFAULTS, tiny_qwen3_5
from tests.support.references import reference_logits, relative_error
from treadle.architectures.loading import open_checkpoint
from treadle.checkpoints import locate, safetensors_file

ROPE = TEXT_DEFAULTS["rope_parameters"]
KINDS = {"dense": {}, "experts": {"moe": True}, "multimodal": {"vision": True}}


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    root = tmp_path_factory.mktemp("qwen3_5")
    for kind, settings in KINDS.items():
        tiny_qwen3_5(root / kind, **settings)
        treadle.convert(root / kind, root / f"{kind}.gguf", "f32")
    return root


@pytest.fixture
def copy(originals, tmp_path):
    return lambda kind: shutil.copytree(originals / kind, tmp_path / kind)


def config_of(source, **options):
    return open_checkpoint(locate(source), **options).config


def rewrite(source, path, keys=None, change=None):
    """Copies a GGUF file. `keys` follow the architecture's name, and None removes one."""
    reader = gguf.GGUFReader(source)
    architecture = reader.fields["general.architecture"].contents()
    keys = {f"{architecture}.{key}": value for key, value in (keys or {}).items()}
    writer = gguf.GGUFWriter(path, architecture)
    for key, field in reader.fields.items():
        if not key.startswith(("GGUF.", "treadle.", "general.architecture")) and key not in keys:
            writer.add_key_value(key, field.contents(), field.types[0], field.types[-1])
    for key, value in keys.items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    tensors = {tensor.name: tensor.data for tensor in reader.tensors}
    if change:
        change(tensors)
    for name, data in tensors.items():
        writer.add_tensor(name, data)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@pytest.mark.parametrize("sections", [[4, 3, 3], [7, 2, 1], [2, 4, 4], None])
def test_each_frequency_turns_with_the_axis_that_transformers_gives_it(tmp_path, sections):
    rope = {key: value for key, value in (ROPE | {"mrope_section": sections}).items() if value}
    rotary = tiny_qwen3_5(tmp_path / "model", rope_parameters=rope).model.rotary_emb
    _, sines = rotary(torch.zeros(1), torch.eye(3)[:, None])  # one position along each axis
    axes = tuple(sines[0, :, :10].argmax(0).tolist())
    yarn = {"rope_type": "yarn", "factor": 2.0}
    for source in (
        tmp_path / "model",
        treadle.convert(tmp_path / "model", tmp_path / "m.gguf", "f32"),
    ):
        assert config_of(source).rope.axes == config_of(source, rope_scaling=yarn).rope.axes == axes


def test_yarn_in_the_config_lengthens_the_context(copy):
    folder = copy("dense")
    length = config_of(folder).context
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": length}
    edit_config(folder, rope_parameters=ROPE | yarn)
    assert config_of(folder).context == 4 * length


def test_other_spellings_of_a_config(copy, originals):
    folder = copy("dense")
    published = {"attn_output_gate": True, "mlp_only_layers": [], "mtp_num_hidden_layers": 1}
    edit_config(folder, layer_types=..., full_attention_interval=2, **published)
    scaling = {"mrope_section": ROPE["mrope_section"], "type": "default"}
    edit_config(folder, rope_parameters=..., rope_theta=ROPE["rope_theta"], rope_scaling=scaling)
    assert config_of(folder) == config_of(originals / "dense")
    edit_config(folder, full_attention_interval=...)
    assert config_of(folder).hybrid.recurrent == (True, True, True, False)


@pytest.mark.parametrize("level", ["outer", "text"])
def test_either_level_of_the_config_ties_the_head(copy, level):
    folder = copy("multimodal")
    edit_tensors(folder, lambda found: {k: v for k, v in found.items() if k != "lm_head.weight"})
    text = json.loads((folder / "config.json").read_text())["text_config"]
    text["tie_word_embeddings"] = level == "text"
    edit_config(folder, text_config=text, tie_word_embeddings=level == "outer" or ...)
    assert config_of(folder).tied_head


def test_the_tower_is_only_hashed_and_the_predictor_never_read(copy, originals, monkeypatch):
    folder, read_tensors = copy("multimodal"), safetensors_file.read_tensors
    expected = logits_of(originals / "multimodal", TEXT_IDS)
    edit_tensors(folder, lambda found: found | {"mtp.fc.weight": torch.ones(96, 192)})
    text_bytes, tower_reads = 0, Counter()

    def read_tower(tensor):
        tower_reads[tensor.name] += 1
        return np.zeros(tensor.nbytes, np.uint8)

    def guarded(path):
        nonlocal text_bytes
        for tensor in read_tensors(path):
            if tensor.name.startswith("model.visual."):
                yield replace(tensor, read=partial(read_tower, tensor))
            elif tensor.name.startswith("mtp."):
                yield replace(tensor, read=lambda: pytest.fail("a tensor set aside was read"))
            else:
                text_bytes += tensor.nbytes
                yield tensor

    monkeypatch.setattr(safetensors_file, "read_tensors", guarded)
    assert config_of(folder).weight_types == {"F32": text_bytes}
    assert not tower_reads
    np.testing.assert_array_equal(logits_of(folder, TEXT_IDS), expected)
    assert tower_reads
    for name, count in tower_reads.items():  # a fused matrix gives a view to each of its parts
        assert count == (3 if ".qkv." in name else 1), name


@pytest.mark.parametrize("moe", [False, True])
def test_bfloat16_with_experts_stacked_as_published(tmp_path, moe):
    reference = tiny_qwen3_5(tmp_path / "model", vision=True, moe=moe)
    for parameter in reference.parameters():
        parameter.copy_(parameter.bfloat16())
    stored = {name: value.bfloat16() for name, value in reference.state_dict().items()}
    assert moe == any(name.endswith("experts.gate_up_proj") for name in stored)
    edit_tensors(tmp_path / "model", lambda _: stored)
    path = treadle.convert(tmp_path / "model", tmp_path / "model.gguf", "bf16")
    expected = reference_logits(reference, TEXT_IDS)
    for source in (tmp_path / "model", path):
        assert relative_error(logits_of(source, TEXT_IDS), expected) < 1e-4


@pytest.mark.parametrize(
    ("kind", "changes", "message"),
    [
        ("dense", {"layer_types": ["sliding_attention"] * 4}, "'sliding_attention' .* not supp"),
        ("dense", {"layer_types": ["full_attention"]}, "layer_types .* each of the 4 layers"),
        ("dense", {"layer_types": ["full_attention"] * 4}, r"no tensor for layers\.0\.query"),
        ("dense", {"layer_types": ["linear_attention"] * 4}, "all 4 layers .* recurrent"),
        ("dense", {"attn_output_gate": False}, "attn_output_gate = False"),
        ("dense", {"output_gate_type": "sigmoid"}, "output_gate_type = 'sigmoid'"),
        ("dense", {"hidden_act": "gelu"}, "hidden_act = 'gelu'"),
        ("dense", {"attention_bias": True}, r"no tensor model\.layers\.1\.self_attn\.q_proj\.bias"),
        ("dense", {"linear_num_key_heads": 4}, "6 DeltaNet value heads .* 4 key heads"),
        ("dense", {"linear_key_head_dim": 257}, "257; the limit is 256"),
        ("dense", {"linear_conv_kernel_dim": 3}, r"conv1d.* \[200, 1, 4\].* \[200, 1, 3\]"),
        ("dense", {"rope_parameters": ROPE | {"mrope_interleaved": False}}, "mrope_interleaved"),
        ("dense", {"rope_parameters": ROPE | {"mrope_section": [5, 5]}}, "three counts"),
        ("dense", {"num_experts": 5}, "num_experts = 5"),
        ("experts", {"norm_topk_prob": False}, "norm_topk_prob = False"),
        ("experts", {"mlp_only_layers": [1]}, "mlp_only_layers = 1"),
        ("multimodal", {"text_config": []}, "text_config .* an object"),
    ],
)
def test_a_config_that_we_cannot_run_is_refused(copy, kind, changes, message):
    check_refused(copy(kind), message, **changes)


def test_a_shared_expert_without_its_gate_is_refused(copy, originals, tmp_path):
    folder, name = copy("experts"), "model.layers.2.mlp.shared_expert_gate.weight"
    edit_tensors(folder, lambda found: {k: v for k, v in found.items() if k != name})
    check_refused(folder, "no tensor for layers.2.shared_gate")
    name = "blk.2.ffn_gate_inp_shexp.weight"
    path = rewrite(originals / "experts.gguf", tmp_path / "m.gguf", {}, lambda t: t.pop(name))
    with pytest.raises(treadle.ModelError, match=r"no tensor for layers\.2\.shared_gate"):
        treadle.load(path)


def join_pairs(tensors):
    pairs = {
        "attn_qkv_gate": ("attn_qkv", "attn_gate"),
        "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    }
    for block in ("blk.0", "blk.2"):
        for pair, parts in pairs.items():
            matrices = [tensors.pop(f"{block}.{part}.weight") for part in parts]
            tensors[f"{block}.{pair}.weight"] = np.vstack(matrices)


def add_block(tensors):
    tensors |= {k.replace("blk.3", "blk.4"): v for k, v in tensors.items() if "blk.3" in k}


def add_predictor(tensors):
    add_block(tensors)
    tensors["blk.4.nextn.eh_proj.weight"] = np.ones((96, 192), np.float32)


PREDICTOR = {"block_count": 5, "nextn_predict_layers": 1}


@pytest.mark.parametrize("kind", ["dense", "experts"])
@pytest.mark.parametrize(
    ("keys", "change"),
    [
        ({}, join_pairs),
        (PREDICTOR | {"attention.recurrent_layers": None}, add_predictor),
        (PREDICTOR | {"attention.recurrent_layers": [True, False] * 2 + [False]}, add_predictor),
    ],
)
def test_other_layouts_of_a_gguf_file(originals, tmp_path, kind, keys, change):
    source = originals / f"{kind}.gguf"
    path = rewrite(source, tmp_path / "model.gguf", keys, change)
    assert config_of(path) == config_of(source)
    for other in (path, treadle.convert(path, tmp_path / "again.gguf", "f32")):
        np.testing.assert_array_equal(logits_of(other), logits_of(source))


@pytest.mark.parametrize(
    ("keys", "change", "message"),
    [
        ({}, add_block, r"does not use: blk\.4"),
        ({"nextn_predict_layers": 4}, None, "nextn_predict_layers .* less than"),
        ({"ssm.inner_size": 121}, None, "121, but must be a multiple of the 6 value heads"),
        ({"ssm.group_count": None}, None, r"ssm\.group_count .* missing"),
        ({"attention.recurrent_layers": [True]}, None, "each of the 4 layers"),
        ({"rope.dimension_sections": [3, 3, 2, 2]}, None, "three counts"),
    ],
)
def test_a_gguf_file_that_we_cannot_run_is_refused(originals, tmp_path, keys, change, message):
    path = rewrite(originals / "dense.gguf", tmp_path / "model.gguf", keys, change)
    with pytest.raises(treadle.ModelError, match=message):
        treadle.load(path)
