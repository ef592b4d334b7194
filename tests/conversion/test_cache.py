import hashlib
import os
import subprocess
import sys

import numpy as np
import pytest

import treadle
from tests.support.tiny import tiny_llama
from treadle._quantize import quantize
from treadle.checkpoints import locate, open_checkpoint
from treadle.conversion import cache, cached_conversion, convert
from treadle.errors import InputError

SCRIPT = """
import sys
from treadle.checkpoints import locate
from treadle.conversion import cached_conversion

def report(stage, done, total):
    if done == 0:
        print("converting", flush=True)
        sys.stdin.read()

print("starting", flush=True)
files = cached_conversion(locate(sys.argv[1]), "q8_0", progress=report)
print(files.gguf[0].name, sorted({"gguf", "torch", "treadle._quantize"} & set(sys.modules)))
"""


@pytest.fixture(autouse=True)
def cache_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TREADLE_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def fetch(source, recipe="q8_0"):
    """The cached file, and whether it had to be made."""
    calls = []
    files = cached_conversion(locate(source), recipe, progress=lambda *call: calls.append(call))
    return files.gguf[0], bool(calls)


def test_it_converts_once_for_each_recipe(source, output, cache_folder):
    path, made = fetch(source)
    assert made
    assert path.is_relative_to(cache_folder)
    assert path.parent.stat().st_mode & 0o077 == 0
    assert path.read_bytes() == convert(source, output, "q8_0").read_bytes()
    assert fetch(source, "q4_0")[1]
    (source / "notes.txt").write_text("no part of the model")
    assert fetch(source, "Q8_0") == (path, False)
    assert cached_conversion(locate(source), "q8_0").name == "source"


@pytest.mark.parametrize("name", ["model.safetensors", "config.json", "tokenizer_config.json"])
def test_a_rewritten_source_replaces_its_entry(name, source, cache_folder):
    fetch(source)
    before = (source / name).stat()
    (source / name).write_bytes((source / name).read_bytes())
    os.utime(source / name, ns=(before.st_atime_ns, before.st_mtime_ns))
    path, made = fetch(source)
    assert made
    assert list(cache_folder.rglob("*.gguf")) == [path]


def test_a_new_quantiser_converts_again(source, monkeypatch):
    fetch(source)
    monkeypatch.setattr(cache, "QUANTIZER_VERSION", cache.QUANTIZER_VERSION + 1)
    assert fetch(source)[1]


def test_the_version_changes_with_the_quantisers_bytes():
    """The digest is the same on every machine. When it changes, raise the version."""
    pairs = np.frombuffer(hashlib.shake_128().digest(1 << 16), np.int8).astype(np.float32)
    weights = (pairs[::2] * pairs[1::2] / 2**16).reshape(-1, 256)
    kinds = ("Q8_0", "Q5_1", "Q5_0", "Q4_0", "IQ4_NL", "Q6_K", "Q5_K", "Q4_K", "Q3_K", "Q2_K")
    digest = hashlib.sha256(b"".join(quantize(weights, kind).tobytes() for kind in kinds))
    assert (cache.QUANTIZER_VERSION, digest.hexdigest()[:16]) == (2, "df9021eaa2f00323")


def test_load_runs_the_file_that_convert_writes(source, output):
    with (
        treadle.load(source, quantize="q4_k_m") as cached,
        treadle.load(convert(source, output, "q4_k_m")) as converted,
    ):
        np.testing.assert_array_equal(cached.logits([5, 6, 7]), converted.logits([5, 6, 7]))
    assert not fetch(source, "q4_k_m")[1]


def test_models_of_one_name_keep_their_own_entries(source, tmp_path):
    twin = tmp_path / "elsewhere" / source.name
    tiny_llama(twin, seed=1)
    assert fetch(source)[0].read_bytes() != fetch(twin)[0].read_bytes()
    assert not fetch(source)[1]


def test_a_float_gguf_is_cached_too(source, output):
    convert(source, output, "f32")
    assert fetch(output)[0].read_bytes() == fetch(source)[0].read_bytes()
    assert not fetch(output)[1]


@pytest.mark.parametrize("kept", [0, 100, -100])
def test_a_cut_off_entry_is_made_again(kept, source):
    path, _ = fetch(source)
    whole = path.read_bytes()
    path.write_bytes(whole[:kept])
    assert fetch(source) == (path, True)
    assert path.read_bytes() == whole


def test_weights_are_cached_without_a_tokenizer(source):
    (source / "tokenizer.json").unlink()
    config = open_checkpoint(cached_conversion(locate(source), "q8_0")).config
    assert "Q8_0" in config.weight_types
    assert config.eos_token_ids == (2,)


def test_a_second_process_waits_for_the_first_and_imports_no_converter(source):
    def start(stdin):
        command = [sys.executable, "-c", SCRIPT, source]
        return subprocess.Popen(command, stdin=stdin, stdout=subprocess.PIPE, text=True)

    with start(subprocess.PIPE) as first:
        assert [first.stdout.readline() for _ in range(2)] == ["starting\n", "converting\n"]
        with start(subprocess.DEVNULL) as second:
            assert second.stdout.readline() == "starting\n"
            first.stdin.close()
            assert second.stdout.read() == f"{first.stdout.read().split()[0]} []\n"


def test_the_folder_follows_the_environment(tmp_path, monkeypatch):
    monkeypatch.delenv("TREADLE_CACHE")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    assert cache.cache_folder() == tmp_path / "xdg" / "treadle"
    monkeypatch.setenv("XDG_CACHE_HOME", "")
    assert cache.cache_folder() == tmp_path / ".cache" / "treadle"


def test_an_unusable_folder_points_to_the_variable(source, cache_folder):
    cache_folder.write_text("a file is in the way")
    with pytest.raises(InputError, match="TREADLE_CACHE"):
        fetch(source)
