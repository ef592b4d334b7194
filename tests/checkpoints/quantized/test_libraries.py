"""Models that each format's own library packs, against Transformers on that library's values.

packers.py says how to install the libraries.
"""

import json
import shutil
from functools import partial

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import treadle
from tests.checkpoints.quantized import packers as p
from tests.support.experts import typical_error
from tests.support.families import IDS, edit_config, logits_of, tiny_model
from tests.support.peer import mean_kl
from tests.support.qwen3_5 import tiny_qwen3_5
from tests.support.references import prose, reference_logits, relative_error

pytestmark = pytest.mark.large_download


def compressed(*groups, **options):
    return lambda matrices: p.compressed(matrices, *groups, **options)


OVERRIDES = {r"-:.*\.k_proj": {}, r"+:.*\.down_proj": {"bits": 8, "group_size": 128}}
PACKERS = {
    "gptq-4": partial(p.gptq, bits=4, group_size=64, sym=False, desc_act=True, dynamic=OVERRIDES),
    "gptq-8": partial(p.gptq, bits=8, group_size=64, desc_act=False, format="gptq_v2"),
    "int4-and-int8": compressed(
        (["Linear"], "W4A16_ASYM", {"group_size": 64}),
        (["re:.*down_proj"], "W8A16", {}),
        ignore=["re:.*k_proj"],
    ),
    "fp8": compressed((["Linear"], "FP8_DYNAMIC", {})),
    "fp8-block": partial(p.fine_grained_fp8, block=(64, 64)),
    "nvfp4": compressed((["Linear"], "NVFP4", {})),
    "mxfp4": compressed((["Linear"], "MXFP4A16", {})),
    "nf4": partial(p.nf4, nested=True),
}


def check_smol(smol, folder, values):
    reference = AutoModelForCausalLM.from_pretrained(smol, dtype=torch.float32)
    for name, weight in values.items():
        reference.get_submodule(name).weight.data.copy_(weight)
    ids = np.ravel(prose(AutoTokenizer.from_pretrained(smol), tokens=48))[:48].tolist()
    expected, file_bytes = reference_logits(reference, ids), stored_bytes(folder)
    errors = mean_kl(expected, logits_of(folder, ids))
    exact = relative_error(logits_of(folder, ids, backend="torch"), expected)
    growth = treadle.describe(folder).weight_bytes / file_bytes
    print(f"KL {errors:.4f} on the CPU, error {exact:.0e} on torch, {growth:.3f} times the file")
    assert errors < 0.01  # int8 activations
    assert exact < 1e-4
    assert growth < 1.15


def stored_bytes(folder):
    return sum(path.stat().st_size for path in folder.glob("*.safetensors"))


@pytest.mark.parametrize("name", PACKERS)
def test_smollm2(smol, tmp_path, name):
    folder, tensors = tmp_path / "model", load_file(smol / "model.safetensors")
    shutil.copytree(smol, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    matrices = {n.removesuffix(".weight"): w for n, w in tensors.items() if "_proj" in n}
    stored, config, values = PACKERS[name](matrices)
    kept = {n: w for n, w in tensors.items() if n.removesuffix(".weight") not in values}
    save_file({n: t.contiguous() for n, t in (kept | stored).items()}, folder / "model.safetensors")
    edit_config(folder, **config)
    check_smol(smol, folder, values)


def mlx_values(folder):
    """The float32 model that MLX reads a folder as."""
    import mlx.core as mx
    from mlx_lm.utils import dequantize_model, load_model

    model, _ = load_model(folder)
    model.set_dtype(mx.float32)
    return dequantize_model(model)


@pytest.mark.parametrize("recipe", [None, "mixed_3_6"])
def test_smollm2_from_mlx(smol, tmp_path, recipe):
    from mlx.utils import tree_flatten
    from mlx_lm import convert

    convert(str(smol), folder := tmp_path / "mlx", quantize=True, quant_predicate=recipe)
    weights = tree_flatten(mlx_values(folder).parameters())
    check_smol(smol, folder, {n.removesuffix(".weight"): p.from_mlx(w) for n, w in weights})


SIZES = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "head_dim": 32}
SIZES |= {"num_key_value_heads": 2}
MOE = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
LATENT = {"kv_lora_rank": 64, "q_lora_rank": 64, "qk_nope_head_dim": 32, "qk_rope_head_dim": 32}
LATENT |= {"v_head_dim": 32, "num_key_value_heads": 4, "n_routed_experts": 4, "n_group": 1}
LATENT |= {"topk_group": 1, "first_k_dense_replace": 1, "num_experts": ...}
DELTA = {"linear_key_head_dim": 32, "linear_value_head_dim": 32, "linear_num_key_heads": 2}
DELTA |= {"linear_num_value_heads": 4, "shared_expert_intermediate_size": 64}
FAMILIES = {
    "mixtral": {"head_dim": 16},
    "qwen3_moe": MOE,
    "qwen3_next": MOE | DELTA | {"num_hidden_layers": 4},
    "qwen3_5_moe": MOE | DELTA,
    "deepseek_v3": MOE | LATENT,
    "gemma3_text": {"num_hidden_layers": 6},
    "granitemoe": {"head_dim": ...},
    "lfm2": {"head_dim": ..., "layer_types": ["conv", "full_attention"]},
}


@pytest.mark.parametrize("family", FAMILIES)
def test_mlxs_own_layout_of_a_family(tmp_path, family):
    """MLX's own logits are the reference, since it quantises some matrices transposed."""
    import mlx.core as mx
    from mlx_lm import convert

    source, settings = tmp_path / "model", SIZES | FAMILIES[family]
    if family == "qwen3_5_moe":
        reference = tiny_qwen3_5(source, vision=True, moe=True, **settings)
        reference.save_pretrained(source, save_original_format=False)  # with stacked experts
    else:
        tiny_model(source, family, **settings)
    config = json.loads((source / "config.json").read_text())
    edit_config(source, **as_published(family, config))
    convert(
        str(source), folder := tmp_path / "mlx", quantize=True, q_group_size=32, dtype="float16"
    )
    model = mlx_values(folder)
    expected = np.array(model(mx.array([IDS]))[0])
    assert typical_error(logits_of(folder, backend="torch"), expected) < 1e-3
    assert typical_error(logits_of(folder), expected) < 0.1  # int8 activations, of only 64


def as_published(family, config):
    """The older keys that MLX reads, and that Transformers no longer writes."""
    keys = {
        k: v
        for k, v in config.get("rope_parameters", {}).items()
        if k.endswith(("_theta", "_factor"))
    }
    if family == "qwen3_moe":
        keys["num_experts"] = 4
    if family == "qwen3_5_moe":
        keys["text_config"] = config["text_config"] | {"full_attention_interval": 2}
    if family == "lfm2":
        keys |= {"block_dim": 64, "block_ff_dim": 128}
    return keys
