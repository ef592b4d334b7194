"""A model's identity by content."""

import hashlib
import os
import shutil

import numpy as np
import pytest

import treadle
from tests.support.qwen3_5 import tiny_qwen3_5
from treadle.checkpoints.held import HeldFile, hold
from treadle.engine.loading import digests

pytestmark = pytest.mark.filterwarnings("ignore:llama.cpp ignores")
WEIGHTS = "model.safetensors"


def digest(source, **options):
    with treadle.load(source, threads=1, **options) as model:
        return model.digest()


def test_a_copy_or_a_touch_keeps_the_digest(small, tmp_path):
    copy = shutil.copytree(small("llama"), tmp_path / "copy")
    (copy / WEIGHTS).touch()
    (copy / "results.json").write_text("[]")
    assert digest(copy) == digest(small("llama"))
    assert digest(copy, quantize="q8_0") == digest(small("llama"), quantize="q8_0") != digest(copy)
    gguf = treadle.convert(copy, tmp_path / "a.gguf", "f16")
    assert digest(shutil.copy(gguf, tmp_path / "b.gguf")) == digest(gguf)


def test_whatever_changes_replies_changes_the_digest(small, tmp_path):
    folder = shutil.copytree(small("llama"), tmp_path / "model")
    seen = [digest(folder), digest(folder, kv_type="f32")]
    other = shutil.copytree(folder, tmp_path / "other") / "tokenizer.json"
    other.write_text(other.read_text().replace("<filler280>", "<another>"))
    seen += [digest(folder, tokenizer=other), digest(folder, tokenizer=folder / other.name)]
    with (folder / WEIGHTS).open("r+b") as file:
        file.seek(-1000, os.SEEK_END)
        file.write(b"1234")
    seen.append(digest(folder))
    (folder / "generation_config.json").write_text('{"temperature": 0.1}')
    with treadle.load(folder) as model:
        seen.append(model.digest())
        model.update_weights({"model.norm.weight": np.ones(64, np.float32)})
        seen.append(model.digest())
    assert len(set(seen)) == len(seen)


def test_the_vision_tower_counts(tmp_path):
    for seed in (0, 1):
        tiny_qwen3_5(tmp_path / str(seed), vision=True, seed=seed)
        treadle.convert(tmp_path / str(seed), tmp_path / f"m{seed}.gguf", "f16")
    own, other = (digest(tmp_path / "m0.gguf", mmproj=tmp_path / f"mmproj-m{n}.gguf") for n in "01")
    assert digest(tmp_path / "m0.gguf") == own != other


def test_the_digest_is_of_the_weights_that_were_loaded(small, tmp_path):
    first, second = (shutil.copytree(small("llama"), tmp_path / name) for name in "ab")
    renamed, overwritten = treadle.load(first), treadle.load(second)
    os.replace(shutil.copy(small("llama", 1) / WEIGHTS, tmp_path), first / WEIGHTS)  # noqa: PTH105
    shutil.copy(small("llama", 1) / WEIGHTS, second)
    assert renamed.digest() == digest(small("llama"))
    with pytest.raises(treadle.ModelError, match=r"model\.safetensors has been written to"):
        overwritten.digest()


def test_a_file_is_read_once_for_its_digest_and_never_by_a_plain_load(small, tmp_path, monkeypatch):
    reads, read = [], HeldFile.digest
    monkeypatch.setattr(HeldFile, "digest", lambda *args: reads.append(1) or read(*args))
    monkeypatch.setattr(digests, "CLOCK_TICK_NS", -1)
    treadle.load(small("llama")).generate([5], max_new_tokens=1)
    for count, data in enumerate([bytes(2**24), b"1" * 2**24], start=1):
        (path := tmp_path / "large").write_bytes(data)
        for _ in range(2):
            assert digests.digest_of(hold(path)) == hashlib.sha256(data).hexdigest()
        assert len(reads) == count
