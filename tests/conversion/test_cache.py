import hashlib
import os
import signal
import subprocess
import sys
import tempfile

import numpy as np
import pytest

import treadle
from tests.support.families import logits_of, tiny_model
from tests.support.limits import file_size_limit
from tests.support.tiny import tiny_llama
from treadle._quantize import quantize
from treadle.architectures.loading import open_checkpoint
from treadle.checkpoints import locate
from treadle.conversion import cache, cached_conversion, convert
from treadle.errors import ResourceError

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


@pytest.mark.parametrize("has_temporary_folder", [True, False])
def test_a_model_loads_without_a_cache(has_temporary_folder, source, cache_folder, monkeypatch):
    if not has_temporary_folder and not hasattr(os, "memfd_create"):
        pytest.skip("needs Linux")
    path = convert(source, source.with_name("model.gguf"), "q8_0")
    cache_folder.write_text("a file is in the way")
    temporary = source.with_name("temporary")
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))
    if has_temporary_folder:
        temporary.mkdir()
    with pytest.warns(UserWarning, match="every load converts.*TREADLE_CACHE"):
        model = treadle.load(source, quantize="q8_0", threads=1, mmap=True)
    with model, treadle.load(path, threads=1) as converted:
        np.testing.assert_array_equal(model.logits([5, 6, 7]), converted.logits([5, 6, 7]))
    assert list(temporary.glob("*")) == []


def test_rearranged_weights_are_mapped_without_a_cache(tmp_path, cache_folder):
    folder = tiny_model(tmp_path / "gpt2", "gpt2").folder  # stores its matrices transposed
    cache_folder.write_text("a file is in the way")
    with pytest.warns(UserWarning, match="TREADLE_CACHE"):
        mapped = logits_of(folder, mmap=True)
    np.testing.assert_array_equal(mapped, logits_of(folder))


def test_rearranged_weights_are_not_read_at_another_sets_offsets(tmp_path):
    files = locate(tiny_model(tmp_path / "gpt2", "gpt2").folder)
    tensors = dict(open_checkpoint(files).tensors)
    cache.cached_rearrangement(files, tensors)
    del tensors["layers.0.down"]  # as after an upgrade that changes what a family rearranges
    mapped, _ = cache.cached_rearrangement(files, tensors)
    for name, tensor in tensors.items():
        np.testing.assert_array_equal(mapped[name].floats(), tensor.floats())


def test_a_full_disk_keeps_the_other_entries(source, cache_folder):
    path, _ = fetch(source)
    with file_size_limit(20_000), pytest.raises(ResourceError, match="TREADLE_CACHE"):
        fetch(source, "f16")
    assert [file for file in path.parent.iterdir() if file.suffix != ".lock"] == [path]
    assert fetch(source) == (path, False)


def test_a_killed_writer_leaves_no_lock_and_in_the_end_no_litter(source):
    kept, _ = fetch(source, "q4_0")
    script = "import os; vars(os).pop('O_TMPFILE', None)" + SCRIPT.replace("done == 0", "done")
    command = [sys.executable, "-c", script, source]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as writer:
        assert [writer.stdout.readline() for _ in range(2)] == [b"starting\n", b"converting\n"]
        writer.send_signal(signal.SIGKILL)
    assert len(list(kept.parent.glob(".*.partial"))) == 1
    path, made = fetch(source)
    assert made
    assert {file for file in path.parent.iterdir() if file.suffix != ".lock"} == {kept, path}
    assert fetch(source, "q4_0") == (kept, False)
