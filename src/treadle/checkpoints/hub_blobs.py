"""Downloads one file into the hub's cache, from wherever an earlier attempt stopped.

The hub's client starts every file anew and checks no hash. So the blob is written here, under the
client's name and lock, and the client then links it into the snapshot.
"""

import hashlib
import os
import re
import shutil
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path

from huggingface_hub import hf_hub_download
from huggingface_hub.utils import WeakFileLock  # type: ignore[attr-defined]

from treadle.checkpoints.hub_client import RemoteFile
from treadle.errors import ModelError, ResourceError
from treadle.system.atomic import NO_ROOM


def download(file: RemoteFile, cache: Path, report: Callable[[int], None]) -> None:
    """The file appears only once it is whole and checked. `report` gets its bytes so far."""
    blob, lock = cache / "blobs" / file.etag, _lock(cache, file.etag)
    for folder in (blob.parent, lock.parent):
        folder.mkdir(parents=True, exist_ok=True)
    with WeakFileLock(lock):
        # Where there are no links, the client moves the blob into the snapshot.
        if not (blob.exists() or (cache / "snapshots" / file.commit / file.name).exists()):
            _write_blob(file, blob, report)
    hf_hub_download(file.repo, file.name, revision=file.commit)


def check_room(files: Collection[RemoteFile], cache: Path) -> None:
    """Refuses now what would fill the disk an hour later."""
    if not files or not cache.is_dir():
        return
    free, needed = shutil.disk_usage(cache).free, sum(file.size for file in files)
    if needed > free:
        blobs = [cache / "blobs" / file.etag for file in files]
        needed -= sum(p.stat().st_size for b in blobs for p in (b, _partial(b)) if p.exists())
    if needed > free:
        raise ResourceError(
            f"there is no room in {cache} for {needed:,} more bytes, as its disk has {free:,} "
            "free: free some, or set HF_HOME"
        )


def remove_abandoned(cache: Path) -> None:
    """Removes the client's own killed downloads, which nothing can resume."""
    for path in cache.glob("blobs/*.????????.incomplete"):
        lock = _lock(cache, path.name.partition(".")[0])
        with suppress(OSError), WeakFileLock(lock, timeout=0.1):  # a live download holds it
            path.unlink()


def _write_blob(file: RemoteFile, blob: Path, report: Callable[[int], None]) -> None:
    partial = _partial(blob)
    try:
        # What an earlier attempt left may be damaged, as after a power cut.
        is_right = partial.exists() and _is_hashed(file) and _complete(file, partial, report)
        if not is_right:
            partial.unlink(missing_ok=True)
            is_right = _complete(file, partial, report)
    except OSError as cause:
        if cause.errno in NO_ROOM:  # a full disk would stop other programs too
            partial.unlink(missing_ok=True)
        raise
    if not is_right:
        partial.unlink()
        raise ModelError(
            f"{file.name} of {file.repo} arrived damaged, as its hash is not the hub's: try again"
        )
    partial.replace(blob)


def _complete(file: RemoteFile, partial: Path, report: Callable[[int], None]) -> bool:
    """Adds the rest of the file, and says whether the whole has the right hash."""
    # The hub names a large file by its SHA-256, and a small one as Git does.
    digest = hashlib.sha256() if len(file.etag) == 64 else hashlib.sha1(b"blob %d\0" % file.size)
    partial.touch()
    # Not appended to: where locks do not work, two writers then put the same bytes in one place.
    with partial.open("r+b") as stored:
        hashlib.file_digest(stored, lambda: digest)
        report(min(stored.tell(), file.size))
        for chunk in file.chunks(stored.tell(), file.size):
            stored.write(chunk)
            digest.update(chunk)
            report(stored.tell())
        stored.flush()
        os.fsync(stored.fileno())
    return digest.hexdigest() == file.etag or not _is_hashed(file)


def _is_hashed(file: RemoteFile) -> bool:
    """A mirror may have tags of its own."""
    return bool(re.fullmatch(r"[0-9a-f]{40}|[0-9a-f]{64}", file.etag))


def _partial(blob: Path) -> Path:
    return blob.with_name(f"{blob.name}.incomplete")


def _lock(cache: Path, etag: str) -> Path:
    return cache.parent / ".locks" / cache.name / f"{etag}.lock"
