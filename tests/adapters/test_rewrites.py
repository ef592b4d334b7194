"""An adapter follows whatever a conversion did to its base."""

import gguf
import numpy as np
import pytest
from safetensors.torch import load_file, save_file

import treadle
from tests.adapters.test_files import adapted_logits
from tests.architectures.test_deepseek import deepseek
from tests.architectures.test_mixtures_and_hybrids import build
from tests.support.adapters import as_gguf_adapter, write_adapter
from tests.support.families import IDS as ALL_IDS
from tests.support.families import logits_of, tiny_model
from tests.support.gemma import tiny_gemma2
from tests.support.references import reference_logits, relative_error

IDS = ALL_IDS[:20]
NOT_PLAIN = "lm_head", "kv_b_proj", ".mlp"


def convert(source, path, **options):
    return treadle.convert(source, path, "f32", allow_differences=True, **options)


def check_everywhere(model, adapter, expected, root):
    """On the folder, on its conversion, on a conversion of that, and merged into one."""
    once = convert(model.folder, root / "once.gguf")
    for base in (model.folder, once, convert(once, root / "twice.gguf")):
        assert relative_error(adapted_logits(base, adapter, IDS), expected) < 1e-4
    merged = convert(once, root / "merged.gguf", adapter=adapter)
    assert relative_error(logits_of(merged, IDS), expected) < 1e-4


@pytest.mark.parametrize("family", ["gpt2", "gemma2"])
def test_rescaled_queries(family, tmp_path):
    if family == "gpt2":
        unusual = {"scale_attn_by_inverse_layer_idx": True, "scale_attn_weights": False}
        model = tiny_model(tmp_path / "base", family, **unusual)
    else:
        model = tiny_gemma2(tmp_path / "base", query_pre_attn_scalar=90)
    expected = reference_logits(write_adapter(tmp_path / "a", model.reference), IDS)
    check_everywhere(model, tmp_path / "a", expected, tmp_path)
    found = adapted_logits(model.folder, tmp_path / "a", IDS, quantize="f32")
    assert relative_error(found, expected) < 1e-4


@pytest.mark.parametrize("interleave", [False, True])
def test_latent_attentions_pairs(interleave, tmp_path):
    model = deepseek(tmp_path, 3, {"rope_interleave": interleave})
    expected = reference_logits(write_adapter(tmp_path / "a", model.reference, skip=NOT_PLAIN), IDS)
    for adapter in (tmp_path / "a", as_gguf_adapter(tmp_path / "a", "deepseek2")):
        check_everywhere(model, adapter, expected, tmp_path)


@pytest.mark.parametrize("version", [2, 3])
def test_an_early_file_is_refused_only_if_its_order_is_in_doubt(version, tmp_path):
    model, adapter, early = deepseek(tmp_path, version), tmp_path / "a", tmp_path / "early.gguf"
    expected = reference_logits(write_adapter(adapter, model.reference, skip=NOT_PLAIN), IDS)
    early.write_bytes(model.gguf().read_bytes().replace(b"treadle.rewrites", b"treadle.whatever"))
    for base in (early, convert(early, tmp_path / "again.gguf")):
        if version == 2:  # which has one order only
            assert relative_error(adapted_logits(base, adapter, IDS), expected) < 1e-4
        else:
            with pytest.raises(treadle.ModelError, match="convert the model again"):
                adapted_logits(base, adapter, IDS)


@pytest.mark.parametrize("family", ["granitemoehybrid", "nemotron_h"])
def test_hybrids_without_rope_have_llama_cpps_order(family, tmp_path):
    model = build(tmp_path / "base", family)
    assert treadle.describe(model.folder).config.rope.dims == 0
    skip = "lm_head", "mamba", "in_proj", "out_proj", "router"
    expected = reference_logits(write_adapter(tmp_path / "a", model.reference, skip=skip), IDS)
    check_everywhere(model, tmp_path / "a", expected, tmp_path)
    # llama.cpp's converter interleaves the two halves of each head, as it does for Llama.
    stored = {t.name: t.data for t in gguf.GGUFReader(tmp_path / "once.gguf").tensors}
    for module, name in (("q_proj", "attn_q"), ("k_proj", "attn_k")):
        [(key, weight)] = [
            each for each in model.reference.named_parameters() if f"{module}.weight" in each[0]
        ]
        half = treadle.describe(model.folder).config.head_dim // 2
        paired = weight.detach().reshape(-1, 2, half, weight.shape[1]).swapaxes(1, 2)
        found = stored[f"blk.{key.split('.')[2]}.{name}.weight"]
        assert np.array_equal(found, paired.reshape(weight.shape))


def test_a_saved_embedding_is_the_head_too_where_convert_copied_it(tmp_path):
    model = tiny_model(tmp_path / "base", "olmo2", tie_word_embeddings=True)
    merged = write_adapter(tmp_path / "a", model.reference)
    table, path = merged.get_input_embeddings().weight, tmp_path / "a/adapter_model.safetensors"
    table.data = table.data.flip(0)
    saved = {"base_model.model.model.embed_tokens.weight": table.data}
    save_file({name: each.clone() for name, each in load_file(path).items()} | saved, path)
    check_everywhere(model, tmp_path / "a", reference_logits(merged, IDS), tmp_path)
