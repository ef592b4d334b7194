"""A conversion takes little memory, and whatever stops it, no file is harmed or left behind."""

import os
import shutil
import signal
import subprocess
import sys
import threading
from types import SimpleNamespace

import pytest

from tests.support.limits import file_size_limit
from treadle.conversion import convert
from treadle.errors import InputError, ModelError, ResourceError

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")


@pytest.fixture(params=["unnamed", "named"])
def old_output(request, output, monkeypatch):
    """An existing output, on systems with and without files that have no name."""
    if request.param == "named":
        monkeypatch.delattr(os, "O_TMPFILE", raising=False)
    output.write_bytes(b"old")
    return output


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_a_source_that_changes_meanwhile_gives_no_file(source, output):
    def truncate(*_):
        os.truncate(source / "model.safetensors", 100)

    with pytest.raises(ModelError, match="changed while it was being read"):
        convert(source, output, "q8_0", progress=truncate)
    assert contents(output.parent) == {}


def test_success_replaces_the_output(source, old_output):
    mode = old_output.stat().st_mode
    assert convert(source, str(old_output), "q8_0") == old_output
    assert [data[:4] for data in contents(old_output.parent).values()] == [b"GGUF"]
    assert old_output.stat().st_mode == mode


def test_ctrl_c_leaves_the_old_file_and_no_thread(source, old_output):
    def interrupt(stage, done, total):
        if done > total / 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        convert(source, old_output, "q8_0", progress=interrupt)
    assert contents(old_output.parent) == {"model.gguf": b"old"}
    assert not [thread for thread in threading.enumerate() if "quantize" in thread.name]


def test_running_out_of_room_leaves_the_old_file(source, old_output):
    with file_size_limit(50_000), pytest.raises(ResourceError, match=r"cannot write .*model\.gguf"):
        convert(source, old_output, "f16")
    assert contents(old_output.parent) == {"model.gguf": b"old"}


def test_a_disk_that_is_too_small_is_refused_at_once(source, output, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    with pytest.raises(ResourceError, match=r"needs [\d,]+ bytes, but its disk has 1,000 free"):
        convert(source, output, "f16")


@linux_only
def test_a_killed_process_leaves_only_the_old_file(source, output):
    try:
        os.close(os.open(output.parent, os.O_TMPFILE | os.O_WRONLY))
    except OSError:
        pytest.skip("this file system has no unnamed files")
    output.write_bytes(b"old")
    script = """if True:
        import signal, sys
        from treadle.conversion import convert
        def die(stage, done, total):
            if done > total / 2:
                signal.raise_signal(signal.SIGKILL)
        convert(*sys.argv[1:], "q8_0", progress=die)
    """
    assert subprocess.run([sys.executable, "-c", script, source, output]).returncode == (
        -signal.SIGKILL
    )
    assert contents(output.parent) == {"model.gguf": b"old"}


@pytest.mark.parametrize("name", ["model.safetensors", "config.json", "tokenizer.json"])
def test_the_sources_own_files_are_refused_as_output(name, source):
    before = contents(source)
    with pytest.raises(InputError, match="a file of the model being converted"):
        convert(source, source / name, "f16")
    assert contents(source) == before


def test_a_gguf_is_refused_as_its_own_output_under_any_name(source, output):
    link = source / "link.gguf"
    link.symlink_to(convert(source, output, "f16"))
    for first, second in ((output, output), (link, output), (output, link)):
        with pytest.raises(InputError, match="a file of the model being converted"):
            convert(first, second, "q8_0")


def test_bad_outputs_are_refused(source, output):
    os.mkfifo(output)
    for path, reason in (
        (output, "regular file"),
        (output.parent, "regular file"),
        (f"{output.parent}/new/", "regular file"),
        (output.parent / "absent" / "model.gguf", "there is no folder"),
        (output.with_name("x" * 300), "too long"),
        ("", "a file's path"),
        (None, "a file's path"),
    ):
        with pytest.raises(InputError, match=reason):
            convert(source, path, "f16")


@linux_only
def test_the_whole_process_stays_smaller_than_the_model(smol, output):
    script = """if True:
        import sys
        from treadle.conversion import convert
        convert(*sys.argv[1:], "q8_0", threads=2)
        print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
    """
    peak = 1024 * int(subprocess.check_output([sys.executable, "-c", script, smol, output]))
    output.unlink()
    assert peak < (smol / "model.safetensors").stat().st_size
