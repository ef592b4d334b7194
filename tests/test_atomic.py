"""tests/conversion has the writers that are killed, or that run out of room."""

import os
import stat

from treadle.system.atomic import atomic_file


def test_only_the_files_of_dead_writers_are_removed(tmp_path, monkeypatch):
    monkeypatch.delattr(os, "O_TMPFILE", raising=False)
    dead, just_made, old = (f".treadle-{digit * 16}.partial" for digit in "09f")
    with atomic_file(tmp_path / "slow", 1) as slow:
        slow.write(b"a")
        slow.flush()
        (tmp_path / dead).write_bytes(b"dead")
        (tmp_path / ".treadle-notes.partial").write_bytes(b"a user's")
        for name in (just_made, old, "other.partial"):
            (tmp_path / name).touch()
        os.utime(tmp_path / old, (0, 0))
        with atomic_file(tmp_path / "quick", 1) as quick:
            quick.write(b"b")
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {
        "slow": b"a",
        "quick": b"b",
        just_made: b"",
        ".treadle-notes.partial": b"a user's",
        "other.partial": b"",
    }


def test_the_bytes_reach_the_disk_before_the_name_and_then_the_name(tmp_path, monkeypatch):
    synced, path = [], tmp_path / "file"

    def fsync(descriptor):
        status = os.fstat(descriptor)
        synced.append(("folder" if stat.S_ISDIR(status.st_mode) else status.st_size, path.exists()))

    monkeypatch.setattr(os, "fsync", fsync)
    with atomic_file(path, 3) as file:
        file.write(b"abc")
    assert synced == [(3, False), ("folder", True)]
