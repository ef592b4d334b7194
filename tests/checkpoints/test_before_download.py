"""A model on the hub is refused or described from its config and headers alone."""

import json
import shutil
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
from huggingface_hub import constants, hf_hub_download, scan_cache_dir

import treadle
from tests.checkpoints.helpers import (
    GGUF_SIZES,
    edit_json,
    edit_weights,
    finish,
    gguf_tensors,
    write_gguf,
)
from tests.checkpoints.mock_hub import REPO, publish
from tests.support.awq import pack_awq
from tests.support.families import logits_of as family_logits
from tests.support.tiny import tiny_llama
from treadle.errors import InputError, ModelError

LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3 |= {"original_max_position_embeddings": 64, "rope_theta": 1e4}
NORM = "model.norm.weight"
logits_of = partial(family_logits, ids=[5, 80, 200, 13])


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """A folder whose weights are far larger than any header."""
    folder = tmp_path_factory.mktemp("large") / "m"
    return folder, tiny_llama(folder, intermediate_size=4096, rope_parameters=LLAMA3)


@pytest.fixture
def folder(large, tmp_path):
    return shutil.copytree(large[0], tmp_path / "m")


@pytest.fixture(autouse=True)
def nothing_is_left(tmp_path, monkeypatch):
    (temporary := tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))
    yield
    assert not list(temporary.glob("treadle-headers-*"))


def assert_only_headers_came(hub):
    assert sum(hub.sent.values()) < sum(map(len, hub.files.values())) / 4
    assert all(p.stat().st_size < 1 << 16 for p in Path(constants.HF_HUB_CACHE).rglob("*"))
    assert scan_cache_dir(constants.HF_HUB_CACHE).warnings == []


def as_shards(folder, model):
    (folder / "model.safetensors").unlink()
    model.save_pretrained(folder, max_shard_size="2MB")


def as_pytorch(folder, model, **options):
    (folder / "model.safetensors").unlink()
    torch.save(model.state_dict(), folder / "pytorch_model.bin", **options)


def as_awq(folder, model):
    pack_awq(shutil.copytree(folder, folder.with_name("float")), folder, 32)


def as_gguf(folder, model):
    """With a tensor of RoPE's divisors, whose values opening reads."""
    path = treadle.convert(folder, folder.with_name("m.gguf"), "f32")
    shutil.rmtree(folder)
    folder.mkdir()
    path.rename(folder / "m.gguf")


def as_split_gguf(folder, model):
    as_gguf(folder, model)
    reader = gguf.GGUFReader(folder / "m.gguf")
    writer = gguf.GGUFWriter(folder / "m.gguf", "llama", split_max_tensors=11)
    for key, field in reader.fields.items():
        if not key.startswith("GGUF.") and key != "general.architecture":
            writer.add_key_value(key, field.contents(), field.types[0], field.types[-1])
    for tensor in reversed(reader.tensors):  # the divisors end the last part
        writer.add_tensor(tensor.name, tensor.data)
    finish(writer)
    (folder / "m.gguf").unlink()


@pytest.mark.parametrize("form", [None, as_shards, as_pytorch, as_awq, as_gguf, as_split_gguf])
def test_describing_needs_no_weights_and_loading_then_gets_them(hub, folder, large, form):
    if form:
        form(folder, large[1])
    hub.files = {path.name: path.read_bytes() for path in folder.iterdir()}
    remote, local = treadle.describe(REPO), treadle.describe(folder)
    assert remote == replace(local, name=REPO, available_bytes=remote.available_bytes)
    assert_only_headers_came(hub)
    np.testing.assert_array_equal(logits_of(REPO), logits_of(folder))
    hub.requests = 0
    assert (treadle.describe(REPO).config, hub.requests) == (local.config, 0)


def test_describing_a_newer_commit_leaves_the_older_one_to_other_programs(hub, folder):
    publish(hub, folder)
    theirs = hf_hub_download(REPO, "model.safetensors")
    hub.commit = "f" * 40
    treadle.describe(REPO)
    assert hf_hub_download(REPO, "model.safetensors", local_files_only=True) == theirs


def test_pytorchs_oldest_format_has_no_header_and_is_downloaded(hub, folder, large):
    as_pytorch(folder, large[1], _use_new_zipfile_serialization=False)
    publish(hub, folder)
    assert treadle.describe(REPO).config == treadle.describe(folder).config


def setting(**changes):
    return lambda folder: edit_json(folder / "config.json", **changes)


def tensors(changes):
    return lambda folder: edit_weights(folder, changes)


def cut_off(folder):
    (path := folder / "model.safetensors").write_bytes(path.read_bytes()[:-1])


FAULTS = {
    "family": (setting(model_type="rwkv7"), "architecture 'rwkv7' is not supported"),
    "setting": (setting(hidden_act="gelu"), f"hidden_act = 'gelu' in {REPO}/config.json"),
    "quantisation": (setting(quantization_config={"quant_method": "hqq"}), "method 'hqq'"),
    "scaling": (setting(rope_scaling={"type": "dynamic", "factor": 2}), "'dynamic'"),
    "type": (tensors({NORM: torch.ones(64).to(torch.float8_e5m2)}), f"{REPO}/model.*F8_E5M2"),
    "shape": (tensors({NORM: torch.ones(32)}), r"norm.weight has shape \[32\]"),
    "unused tensor": (tensors({"model.odd": torch.ones(1)}), "does not use: model.odd"),
    "cut off": (cut_off, f"{REPO}/model.safetensors is cut off"),
    "no tokenizer": (lambda folder: (folder / "tokenizer.json").unlink(), "neither tokenizer.json"),
    "bad tokenizer": (
        lambda folder: (folder / "tokenizer.json").write_text(json.dumps({})),
        f"{REPO}/tokenizer.json is not a valid tokenizer",
    ),
}


@pytest.mark.parametrize(("spoil", "message"), FAULTS.values(), ids=FAULTS)
def test_a_folder_that_cannot_run_is_refused_before_its_weights(hub, folder, spoil, message):
    spoil(folder)
    hub.files = {path.name: path.read_bytes() for path in folder.iterdir()}
    with pytest.raises(ModelError, match=message):
        treadle.load(REPO)
    assert_only_headers_came(hub)


Q8_K = np.zeros((1, 292), np.uint8), gguf.GGMLQuantizationType.Q8_K
LONG = {"general.description": "x" * 400_000}  # more than the first range


@pytest.mark.parametrize(
    ("architecture", "keys", "more", "message"),
    [
        ("rwkv7", LONG, {"odd": Q8_K}, "architecture 'rwkv7' is not supported"),
        ("llama", {"llama.logit_scale": 2.0}, {}, f"logit_scale = 2.0 in {REPO}/m.gguf"),
        ("llama", {}, {"odd": Q8_K}, "has type Q8_K"),
        ("llama", {"tokenizer.ggml.model": "rwkv"}, {}, f"^{REPO}/m.gguf: "),
        ("llama", {"general.type": "adapter"}, {}, "general.type = 'adapter'"),
    ],
)
def test_a_gguf_that_cannot_run_is_refused_from_its_header(
    hub, tmp_path, large, architecture, keys, more, message
):
    keys = GGUF_SIZES | {"llama.feed_forward_length": 4096} | keys
    path = write_gguf(tmp_path / "m.gguf", keys, gguf_tensors(large[1]) | more, architecture)
    hub.files = {"m.gguf": path.read_bytes()}
    with pytest.raises(ModelError, match=message):
        treadle.load(REPO)
    assert_only_headers_came(hub)


@pytest.mark.parametrize(
    ("start", "message"),
    [
        (b"<html>", "is not a GGUF file"),
        (
            b"GGUF\3"
            + bytes(11)
            + b"\1"
            + bytes(7)
            + b"\1"
            + bytes(7)
            + b"k\x08\0\0\0"
            + b"\1" * 8,
            "runs to byte",
        ),
    ],
    ids=["another format", "an endless string"],
)
def test_a_corrupt_header_is_not_read_on(hub, start, message):
    hub.files = {"m.gguf": start + bytes(4 << 20)}
    with pytest.raises(ModelError, match=message):
        treadle.load(REPO)
    assert_only_headers_came(hub)


def test_options_that_do_not_suit_the_model_are_refused_first(hub, folder, large, tmp_path):
    as_awq(folder, large[1])
    publish(hub, folder)
    with pytest.raises(InputError, match="context=513 exceeds"):
        treadle.load(REPO, context=513)
    with pytest.raises(InputError, match="q9"):
        treadle.load(REPO, quantize="q9")
    with pytest.raises(ModelError, match="already quantised"):
        treadle.load(REPO, quantize="q8_0")
    with pytest.raises(ModelError, match="already quantised"):
        treadle.convert(REPO, tmp_path / "out.gguf", "q8_0")
    assert_only_headers_came(hub)


def test_a_draft_model_is_checked_too(hub, folder, large):
    setting(model_type="rwkv7")(folder)
    publish(hub, folder)
    with pytest.raises(ModelError, match="'rwkv7'"):
        treadle.load(large[0], speculate=REPO)
    assert_only_headers_came(hub)


def test_a_model_without_a_tokenizer_loads_with_the_callers(hub, folder, large):
    (folder / "tokenizer.json").unlink()
    hub.files = {path.name: path.read_bytes() for path in folder.iterdir()}
    np.testing.assert_array_equal(logits_of(REPO, tokenizer=large[0]), logits_of(large[0]))
