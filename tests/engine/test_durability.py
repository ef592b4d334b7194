"""A kill or a full disk in mid-write loses nothing already written, and leaves no litter."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import treadle
from tests.support.commands import user
from tests.support.features import OPTIONS, cold, essence, ids

KEPT = Path(__file__).with_name("kept")
OLD, NEW = ids(100), ids(100, seed=1)
BRIEF = OPTIONS | {"max_new_tokens": 3}

# What befalls the child's writes. Python ignores SIGXFSZ, so the limit makes a write fail.
FULL = "resource.setrlimit(resource.RLIMIT_FSIZE, (3000, 3000))"
KILLED = """
def write_half(file, *record):
    whole = io.BytesIO()
    records.write_record(whole, *record)
    file.write(whole.getvalue()[: whole.tell() // 2])
    file.flush()
    os.kill(os.getpid(), signal.SIGKILL)
session_file.write_record = disk_cache.write_record = write_half
"""
AS_ON_MACOS = "vars(os).pop('O_TMPFILE', None)"  # where every file needs a name


def run_child(*lines):
    head = [
        "import io, os, resource, signal, treadle",
        "from treadle.engine.saving import disk_cache, records, session_file",
    ]
    line = [sys.executable, "-B", "-c", "\n".join([*head, *lines])]
    return subprocess.run(line, capture_output=True, text=True, timeout=300, check=False)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("mishap", "status"),
    [([FULL], 1), ([KILLED], -signal.SIGKILL), ([AS_ON_MACOS, KILLED], -signal.SIGKILL)],
    ids=["full", "killed", "killed-with-a-name"],
)
def test_a_save_that_fails_leaves_the_old_session(small, tmp_path, mishap, status):
    folder, path = small("llama"), tmp_path / "saved"
    session = treadle.load(folder, threads=1).session()
    session.feed(OLD)
    session.save(path)
    before = contents(tmp_path)
    child = run_child(
        f"session = treadle.load({str(folder)!r}, threads=1).session()",
        f"session.feed({NEW})",
        *mishap,
        f"session.save({str(path)!r})",
    )
    assert child.returncode == status, child.stderr
    assert (f"ResourceError: cannot write {path}" in child.stderr) == (FULL in mishap)
    assert path.read_bytes() == before[path]
    if AS_ON_MACOS in mishap:
        assert len(contents(tmp_path)) == 2
    session.save(path)  # which clears up after the dead
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    ("mishap", "status"), [(FULL, 0), (KILLED, -signal.SIGKILL)], ids=["full", "killed"]
)
def test_a_cache_write_that_fails_leaves_the_other_entries(small, tmp_path, mishap, status):
    folder = small("llama")
    with treadle.load(folder, threads=1, cache_dir=tmp_path) as model:
        model.generate(OLD, **BRIEF)
    before = contents(tmp_path)
    child = run_child(
        mishap,
        f"with treadle.load({str(folder)!r}, threads=1, cache_dir={str(tmp_path)!r}) as model:",
        f"    print(model.generate({NEW}, **{BRIEF}).token_ids)",
    )
    assert (child.returncode, child.stderr) == (status, "")
    wanted = cold(folder, threads=1).generate_batch([OLD, NEW], **BRIEF)
    if mishap == FULL:
        assert child.stdout == f"{wanted[1].token_ids}\n"
    litter = contents(tmp_path).keys() - before.keys()
    assert len(litter) == (mishap == KILLED)

    treadle.load(folder, threads=1, cache_dir=tmp_path).close()
    assert all(path.exists() for path in litter)  # its writer might be alive
    for path in litter:
        os.utime(path, (0, time.time() - 120))
    with treadle.load(folder, threads=1, cache_dir=tmp_path) as model:
        assert contents(tmp_path) == before
        outs = model.generate_batch([OLD, NEW], **BRIEF)
    assert [out.cached_tokens for out in outs] == [96, 0]
    assert list(map(essence, outs)) == list(map(essence, wanted))


def test_a_writer_that_fails_in_any_way_holds_nobody_up(small, tmp_path):
    child = run_child(
        "disk_cache.write_record = lambda *record: bytearray(2**62)",  # a MemoryError
        f"with treadle.load({str(small('llama'))!r}, cache_dir={str(tmp_path)!r}) as model:",
        f"    model.generate({OLD})",
    )
    assert (child.returncode, child.stderr, contents(tmp_path)) == (0, "", {})


def test_the_kept_session_of_version_1_opens():
    """Never make kept/ anew: it stands for users' files. A new format adds a file beside it."""
    model = treadle.load(KEPT / "model", threads=1)
    session = model.load_session(KEPT / "session_v1.bin")
    question = user([{"type": "image"}, {"type": "text", "text": "What is this?"}])
    assert session.messages == [question, {"role": "assistant", "content": "A loom."}]
    assert model.tokenizer.decode(session.token_ids) == (
        f"<|im_start|>user\n<|vision_start|>{'<|image_pad|>' * 4}<|vision_end|>What is this?"
        "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\nA loom.<|im_end|>"
    )
    wanted = cold(KEPT / "model", threads=1).chat(
        [*session.messages, user("And?")], images=[KEPT / "image.png"], **BRIEF
    )
    assert essence(session.chat("And?", **BRIEF)) == essence(wanted)
