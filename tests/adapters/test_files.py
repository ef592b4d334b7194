"""Adapters of every layout give their reference's logits, and bad ones are refused."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import treadle
from tests.adapters.make_fixtures import CASES, CONVERTED, FIXTURES, IDS, base_model, trained
from tests.checkpoints.quantized.test_models import GPTQ, SIZES, gptq, pack
from tests.checkpoints.test_published_settings import with_activation_scales
from tests.support.adapters import as_gguf_adapter, write_adapter
from tests.support.families import QUANTIZABLE, TEXT_IDS, logits_of, tiny_model
from tests.support.qwen3_5 import tiny_qwen3_5
from tests.support.references import reference_logits, relative_error
from tests.support.tiny import tiny_llama

SMALL = {"threads": 1, "kv_cache_mib": 4}
TORCH = {"backend": "torch", "dtype": "f32"}


def adapted_logits(base, adapter, ids=IDS, **options):
    with treadle.load(base, adapters={"a": adapter}, **SMALL | {"kv_type": "f32"} | options) as m:
        return m.logits(ids, adapter="a")


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    """The fixtures' base as a folder and as GGUF, by whether its head is tied."""
    found = {}
    for is_tied in (False, True):
        base_model(folder := tmp_path_factory.mktemp("base"), is_tied)
        found[is_tied] = folder, treadle.convert(folder, folder.with_suffix(".gguf"), "f32")
    return found


@pytest.mark.parametrize("name", [*CASES, *(f"{name}.gguf" for name in CONVERTED)])
def test_adapters_that_peft_and_llama_cpp_wrote(bases, name, tmp_path):
    case, adapter = name.removesuffix(".gguf"), FIXTURES / name
    with np.load(FIXTURES / "logits.npz") as saved:
        expected = saved[case]
    for base in bases[CASES[case][0]]:
        assert relative_error(logits_of(base, IDS)[-1], expected) > 0.01
        for options in ({}, {"mmap": True}, TORCH, TORCH | {"gpu_layers": 1}):
            assert relative_error(adapted_logits(base, adapter, **options)[-1], expected) < 1e-4
        assert relative_error(adapted_logits(base, adapter, kv_type="f16")[-1], expected) < 5e-3
        merged = treadle.convert(base, tmp_path / "merged.gguf", "f32", adapter=adapter)
        assert relative_error(logits_of(merged, IDS)[-1], expected) < 1e-4


@pytest.mark.parametrize("family", ["phi3", "gpt2", "gpt_neox", "qwen2", "qwen3_5"])
def test_fused_transposed_and_reordered_projections(family, tmp_path):
    folder, adapter, ids = tmp_path / "base", tmp_path / "adapter", TEXT_IDS[:20]
    if family == "qwen3_5":
        reference = tiny_qwen3_5(folder)
    else:
        grouped = {"num_key_value_heads": 2} if family in ("phi3", "qwen2") else {}
        reference = tiny_model(folder, family, hidden_size=96, **grouped).reference
    expected = reference_logits(write_adapter(adapter, reference), ids)
    converted = treadle.convert(folder, tmp_path / "base.gguf", "f32", allow_differences=True)
    for base, options in ((folder, {}), (converted, {}), (folder, TORCH)):
        assert relative_error(adapted_logits(base, adapter, ids, **options), expected) < 1e-4


def test_a_base_whose_columns_are_in_activation_order(tmp_path):
    twin = tiny_model(tmp_path / "model", "llama", **SIZES, vocab_size=320)
    folder = pack(twin.folder, gptq, GPTQ)
    reference = type(twin.reference).from_pretrained(twin.folder, dtype=torch.float32)
    expected = reference_logits(write_adapter(tmp_path / "a", reference.requires_grad_(False)), IDS)
    assert relative_error(adapted_logits(folder, tmp_path / "a", **TORCH), expected) < 1e-3
    assert relative_error(adapted_logits(folder, tmp_path / "a"), expected) < 0.1  # int8 inputs
    with (
        treadle.load(folder, adapters={"a": tmp_path / "a"}, **SMALL) as model,
        pytest.raises(treadle.InputError, match="do not fit the adapter a"),
    ):
        model.update_weights(reference.state_dict())  # whose columns are in their usual order


def test_a_float_matrix_with_awqs_activation_scales_takes_no_adapter(tmp_path):
    model = with_activation_scales(tmp_path / "base", "gpt_neox", 0.7)
    write_adapter(tmp_path / "a", model.reference)
    with pytest.raises(treadle.ModelError, match=r"dense_4h_to_h.*activation scales"):
        adapted_logits(model.folder, tmp_path / "a")


def test_a_pickled_adapter(bases, tmp_path):
    shutil.copy(FIXTURES / "plain/adapter_config.json", tmp_path)
    tensors = load_file(FIXTURES / "plain/adapter_model.safetensors")
    torch.save(tensors, tmp_path / "adapter_model.bin")
    found, expected = (adapted_logits(bases[False][0], a) for a in (tmp_path, FIXTURES / "plain"))
    assert np.array_equal(found, expected)


def test_an_adapter_in_q8_0(tmp_path):
    model = tiny_model(tmp_path / "base", "qwen2", num_key_value_heads=2, **QUANTIZABLE)
    expected = reference_logits(write_adapter(tmp_path / "a", model.reference, rank=32), IDS)
    adapter = as_gguf_adapter(tmp_path / "a", "qwen2", "Q8_0")
    assert relative_error(adapted_logits(model.folder, adapter), expected) < 0.05
    assert relative_error(reference_logits(model.reference, IDS), expected) > 0.3


def test_a_quantised_base_and_smoothed_keys(tmp_path):
    reference = tiny_llama(tmp_path / "base", attention_bias=True)
    expected = reference_logits(write_adapter(tmp_path / "a", reference), IDS)
    found = adapted_logits(tmp_path / "base", tmp_path / "a", quantize="q8_0", kv_type="q8_0")
    assert relative_error(found, expected) < 0.06
    assert relative_error(reference_logits(reference, IDS), expected) > 0.3


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"use_dora": True}, "DoRA"),
        ({"peft_type": "IA3"}, "method IA3"),
        ({"alora_invocation_tokens": [1]}, "activated LoRA"),
        ({"bias": "all"}, "trained biases"),
        ({"init_lora_weights": "pissa"}, "pissa"),
        ({"from_the_future": 1}, r"unknown setting \(from_the_future\)"),
        ({"r": 5}, "has rank 2, but adapter_config.json says 5"),
        ({"rank_pattern": {"(": 2}}, "regular expressions"),
    ],
)
def test_other_methods_are_refused_by_name(bases, settings, message, tmp_path):
    config = shutil.copytree(FIXTURES / "plain", tmp_path / "a") / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | settings))
    with pytest.raises(treadle.ModelError, match=message):
        adapted_logits(bases[False][0], config.parent)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("layers.0.mlp.up_proj.lora_B.weight", None, "not the other of its pair"),
        ("layers.0.mlp.up_proj.lora_B.weight", torch.full((24, 2), torch.nan), "NaN"),
        ("layers.0.mlp.up_proj.lora_magnitude_vector", torch.ones(24), "no part of plain LoRA"),
        ("norm.weight", torch.ones(16), "only the embedding and the head"),
        (
            "embed_tokens.weight",
            torch.ones(290, 16),
            r"\[290, 16\], but the model's is \[288, 16\]",
        ),
    ],
)
def test_bad_tensors_are_refused(bases, name, value, message, tmp_path):
    path = shutil.copytree(FIXTURES / "plain", tmp_path / "a") / "adapter_model.safetensors"
    tensors = load_file(FIXTURES / "plain" / path.name) | {f"base_model.model.model.{name}": value}
    save_file({key: each for key, each in tensors.items() if each is not None}, path)
    with pytest.raises(treadle.ModelError, match=message):
        adapted_logits(bases[False][0], path.parent)


def test_a_wrong_base_is_refused(tiny, bases, tmp_path):
    sizes = {"hidden_size": 16, "intermediate_size": 24, "head_dim": 8}
    tiny_llama(tmp_path / "fewer", num_hidden_layers=1, **sizes)
    tiny_llama(tmp_path / "more", num_hidden_layers=3, **sizes)
    tiny_model(tmp_path / "other", "qwen2", num_key_value_heads=2)
    for base, adapter, reason in [
        (tiny.folder, "plain", "but the model's is"),
        (tiny.folder, "plain.gguf", "(but the model's is|does not fit)"),
        (tmp_path / "fewer", "plain", r"no tensor model\.layers\.1"),
        (tmp_path / "more", "plain", r"nothing for model\.layers\.2"),
        (tmp_path / "other", "plain.gguf", "it is for llama, not qwen2"),
    ]:
        with pytest.raises(treadle.ModelError, match=f"not made for this model: .*{reason}"):
            adapted_logits(base, FIXTURES / adapter)
    for source, message in [
        (tiny.folder, "has no adapter_config.json"),
        (bases[False][1], "is not an adapter"),
        (tmp_path / "absent", "no file or folder"),
    ]:
        with pytest.raises(treadle.ModelError, match=message):
            adapted_logits(tiny.folder, source)


@pytest.mark.large_download
def test_smollm2_against_peft(smol, smol_gguf, tmp_path):
    pytest.importorskip("peft")
    from transformers import AutoModelForCausalLM

    base, ids = AutoModelForCausalLM.from_pretrained(smol, dtype=torch.float32), [*range(500, 548)]
    unadapted = reference_logits(base.requires_grad_(False), ids)
    model = trained(base, r=16, lora_alpha=32, target_modules="all-linear")
    model.save_pretrained(tmp_path)
    expected = reference_logits(model, ids)
    assert relative_error(unadapted, expected) > 0.01
    for source in (smol, smol_gguf):
        found = adapted_logits(source, tmp_path, ids, kv_cache_mib=64)
        assert relative_error(found, expected) < 1e-4
