"""Whole models in these formats, through every feature that handles weights.

`test_values` pins the layouts to the libraries', so the packers here may be our own.
"""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import treadle
from tests.architectures.test_deepseek import deepseek
from tests.checkpoints.mock_hub import REPO, publish
from tests.graph import test_sharding as sharding
from tests.support.experts import typical_error
from tests.support.families import IDS, TEXT_IDS, edit_config, edit_tensors, logits_of, tiny_model
from tests.support.qwen3_5 import tiny_qwen3_5
from tests.support.references import reference_logits, relative_error
from tests.support.tiny import tiny_llama
from treadle.architectures.loading import open_checkpoint
from treadle.checkpoints import locate
from treadle.checkpoints.contents import read_contents

SIZES = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4}
SIZES |= {"num_key_value_heads": 2}
PATCHES = "model.visual.patch_embed.proj.weight"
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32, "desc_act": True}


def words(codes):
    """Eight rows of nibbles to a row of words."""
    return (codes.int().unflatten(0, (-1, 8)) << 4 * torch.arange(8)[:, None]).sum(1).int()


def gptq(name, weight):
    """Each expert, and each kind of input, has an order of its own."""
    (outputs, inputs), scope = weight.shape, name.rpartition(".")[0]
    generator = torch.Generator().manual_seed(sum(scope.encode()) + inputs)
    g_idx = (torch.randperm(inputs, generator=generator) // 32).int()
    scales = weight.abs().max() / 6 * (1 + torch.rand(inputs // 32, outputs, generator=generator))
    scales, zeros = scales.half(), torch.randint(7, 10, scales.shape, generator=generator)
    zeros[0, 0] = 0  # which wraps round
    codes = (weight.T / scales[g_idx] + zeros[g_idx]).round().clamp(0, 15)
    stored = {"qweight": words(codes), "qzeros": words(zeros.T - 1 & 15).T, "scales": scales}
    stored |= {"g_idx": g_idx, "bias": torch.zeros(outputs)}  # as AutoGPTQ wrote for every linear
    return stored, ((codes - zeros[g_idx]) * scales[g_idx]).T


def int4(name, weight):
    scale = (weight.abs().amax(1, keepdim=True) / 7).half()
    codes = (weight / scale).round()
    stored = {"weight_packed": words(codes.T + 8).T, "weight_scale": scale}
    return stored | {"weight_shape": torch.tensor(weight.shape)}, codes * scale


def nf4(name, weight):
    state = {"shape": weight.shape, "blocksize": 64, "nested_blocksize": 256}
    text = json.dumps(state | {"nested_offset": 10.0 ** -(len(name) % 3)}).encode()
    stored = {
        "weight": torch.zeros(weight.numel() // 2, 1, dtype=torch.uint8),
        "weight.absmax": torch.zeros(weight.numel() // 64, dtype=torch.uint8),
        "weight.nested_absmax": torch.zeros(-(-weight.numel() // 64 // 256)),
        "weight.quant_map": torch.zeros(16),
        "weight.nested_quant_map": torch.zeros(256),
        "weight.quant_state.bitsandbytes__nf4": torch.tensor(list(text), dtype=torch.uint8),
    }
    return stored, weight


def pack(source, packer, config):
    """The packed copy of a folder. The folder itself gets the values that the copy stands for."""
    folder = shutil.copytree(source, source.with_name("packed"))
    floats = load_file(source / "model.safetensors")
    tensors = dict(floats)
    for name in floats:
        module = name.removesuffix(".weight")
        if module.endswith(("_proj", "w1", "w2", "w3", "lm_head")) and not any(
            side % 32 for side in floats[name].shape
        ):
            stored, floats[name] = packer(module, tensors.pop(name))
            tensors = {f"{module}.{part}": value for part, value in stored.items()} | tensors
    for each, where in ((tensors, folder), (floats, source)):
        save_file({n: t.contiguous().clone() for n, t in each.items()}, where / "model.safetensors")
    edit_config(folder, quantization_config=config)
    return folder


@pytest.fixture(scope="module", params=["qwen2", "mixtral", "deepseek"])
def ordered(request, tmp_path_factory):
    """A model in activation order, its float twin, and Transformers' logits for that."""
    root = tmp_path_factory.mktemp("gptq")
    if request.param == "deepseek":
        sizes = {"kv_lora_rank": 64, "moe_intermediate_size": 64, "v_head_dim": 16}
        sizes |= {"qk_nope_head_dim": 16, "qk_rope_head_dim": 8}
        model = deepseek(root, 2, SIZES | sizes | {"num_key_value_heads": 4, "vocab_size": 320})
    else:
        model = tiny_model(root / "model", request.param, **SIZES, vocab_size=320)
    folder = pack(model.folder, gptq, GPTQ)
    reference = type(model.reference).from_pretrained(model.folder, dtype=torch.float32)
    return folder, model.folder, reference_logits(reference, IDS)


def test_activation_order_on_the_cpu_mapped_and_in_any_batch(ordered):
    folder, _, expected = ordered
    logits = logits_of(folder)
    assert typical_error(logits, expected) < 0.05  # int8 activations
    np.testing.assert_array_equal(logits_of(folder, mmap=True), logits)
    np.testing.assert_array_equal(logits_of(folder, max_batch_tokens=1), logits)
    assert typical_error(logits_of(folder, kv_type="q8_0"), expected) < 0.06  # smooths its keys


def test_activation_order_on_torch_whole_and_divided(ordered):
    folder, _, expected = ordered
    # What is left is the rounding of DeepSeek's transposed keys to F16.
    assert typical_error(logits_of(folder, backend="torch"), expected) < 1e-3
    stepped = logits_of(folder, IDS[:4], backend="torch", max_batch_tokens=1)
    assert typical_error(stepped, expected[:4]) < 1e-3
    whole, shards = sharding.shards_of(folder, 2)
    assert typical_error(sharding.logits_of(shards), expected) < 1e-3
    assert sharding.weight_bytes(shards[0]) < 0.8 * sharding.weight_bytes(whole)


def test_floats_can_replace_some_matrices_in_activation_order(ordered):
    folder, twin, expected = ordered
    floats = load_file(twin / "model.safetensors")
    changed = ("q_proj.weight", "down_proj.weight", "w2.weight")
    with treadle.load(folder, threads=1) as model:
        model.update_weights({name: w for name, w in floats.items() if name.endswith(changed)})
        assert typical_error(model.logits(IDS), expected) < 0.05


def test_the_type_is_named_as_it_is_published_and_is_not_converted(ordered, tmp_path):
    assert "GPTQ-4bit" in treadle.describe(ordered[0]).config.weight_types
    with pytest.raises(treadle.ModelError, match=r"already quantised .* is GPTQ-4bit"):
        treadle.convert(ordered[0], tmp_path / "m.gguf", "q8_0")


def test_a_bias_that_the_config_lacks_is_dropped_only_if_it_is_zeros(tmp_path):
    tiny_llama(tmp_path / "model", **SIZES)
    folder, name = pack(tmp_path / "model", gptq, GPTQ), "model.layers.0.self_attn.q_proj.bias"
    assert "layers.0.query.bias" not in open_checkpoint(locate(folder)).tensors
    edit_tensors(folder, lambda tensors: tensors | {name: tensors[name] + 1})
    with pytest.raises(treadle.ModelError, match=f"has the tensor {name}"):
        open_checkpoint(locate(folder))


CHANNELS = {"config_groups": {"all": {"weights": {"num_bits": 4, "strategy": "channel"}}}}


@pytest.mark.parametrize(
    ("packer", "config"),
    [
        (gptq, None),
        (int4, {"quant_method": "compressed-tensors", **CHANNELS}),
        (nf4, {"quant_method": "bitsandbytes", "bnb_4bit_quant_type": "nf4"}),
    ],
)
def test_a_model_on_the_hub_is_described_without_its_weights(hub, tmp_path, packer, config):
    tiny_llama(tmp_path / "model", **SIZES | {"intermediate_size": 4096})
    folder = pack(tmp_path / "model", packer, config)
    if config is None:
        (folder / "quantize_config.json").write_text(json.dumps({"bits": 4, "group_size": 32}))
    publish(hub, folder)
    assert treadle.describe(REPO).config == treadle.describe(folder).config
    assert sum(hub.sent.values()) < sum(map(len, hub.files.values())) / 4


def test_modelopt_is_refused_before_the_download(hub, folder):
    (folder / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "NVFP4"}}')
    publish(hub, folder)
    with pytest.raises(treadle.ModelError, match="method 'modelopt' is not supported"):
        treadle.load(REPO)
    assert not hub.sent["model.safetensors"]


@pytest.mark.parametrize("is_stated", [False, True])
def test_what_mlx_moves_is_put_back(tmp_path, is_stated):
    """`test_libraries` has MLX's own converter do this, for many families."""
    tiny_qwen3_5(tmp_path, vision=True, moe=True)
    expected, before = logits_of(tmp_path, TEXT_IDS), read_contents(locate(tmp_path)).tensors()
    patches = before[PATCHES].floats()
    stored, tensors = load_file(tmp_path / "model.safetensors"), {}
    for name, weight in stored.items():
        if name.endswith("conv1d.weight") or name == PATCHES:
            weight = weight.movedim(1, -1)
        elif name.endswith(("layernorm.weight", "_norm.weight", "model.norm.weight")):
            weight = weight + 1
        parts = {name: weight}
        if ".experts.0." in name:
            own = [w for n, w in sorted(stored.items()) if is_sibling(n, name)]
            parts = {name.replace("experts.0", "switch_mlp"): torch.stack(own)}
        elif ".experts." in name:
            continue
        for key, value in parts.items():
            key = key.replace("model.language_model", "language_model.model")
            key = key.replace("model.visual", "vision_tower")
            tensors[key.replace("lm_head", "language_model.lm_head")] = value.contiguous().clone()
    (tmp_path / "model.safetensors").unlink()
    save_file(tensors, tmp_path / "model.safetensors", None if is_stated else {"format": "mlx"})
    edit_config(tmp_path, quantization={"bits": 4, "group_size": 64} if is_stated else ...)
    assert any("switch_mlp" in name for name in tensors)
    assert relative_error(logits_of(tmp_path, TEXT_IDS), expected) < 1e-4
    np.testing.assert_array_equal(
        read_contents(locate(tmp_path)).tensors()[PATCHES].floats(), patches
    )


def is_sibling(name, first):
    scope, _, role = first.partition(".experts.0.")
    return name.startswith(f"{scope}.experts.") and name.endswith(role)
