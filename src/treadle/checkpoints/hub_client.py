"""Requests to the hub: a repository's listing, a range of a file, and a whole file into the cache.

`huggingface_hub` starts every download anew and checks no hash. So a file's blob is written here,
under that library's name and lock, and the library then links it into the snapshot.
"""

import hashlib
import os
import re
import shutil
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from huggingface_hub import (
    HfApi,
    HfFileMetadata,
    constants,
    errors,
    get_hf_file_metadata,
    hf_hub_download,
    hf_hub_url,
)
from huggingface_hub.utils import (  # type: ignore[attr-defined]
    WeakFileLock,
    build_hf_headers,
    hf_raise_for_status,
    http_stream_backoff,
    httpx,
)

from treadle.checkpoints.hub import MAIN
from treadle.errors import ModelError, ResourceError, TreadleError
from treadle.system.atomic import NO_ROOM

_CHUNK_BYTES = 1 << 15
_RANGE_BYTES = 8 << 30  # the hub sends no more than 50 GB in one response


class UnreachableError(ModelError):
    """The hub gave no answer."""


class UnknownRepoError(ModelError):
    """The hub has no such repository, or does not admit to it."""


def list_files(repo: str, revision: str) -> tuple[str, dict[str, int | None]]:
    """A revision's commit and files, with their sizes where the hub or its mirror gives them."""
    try:
        info = HfApi().model_info(
            repo,
            revision=None if revision == MAIN else revision,
            files_metadata=True,
            timeout=constants.HF_HUB_ETAG_TIMEOUT,
        )
    except errors.RevisionNotFoundError as cause:
        raise ModelError(f"{repo} has no branch, tag or commit {revision}") from cause
    if not re.fullmatch(r"[0-9a-f]{40}", info.sha or ""):
        raise ModelError(f"the hub names no valid commit for {repo}")
    return str(info.sha), {file.rfilename: file.size for file in info.siblings or ()}


def has_repo(repo: str) -> bool:
    """Whether the hub answers that it has a model of this id, in this very case."""
    with suppress(TreadleError), explained(repo):
        return HfApi().model_info(repo, timeout=constants.HF_HUB_ETAG_TIMEOUT).id == repo
    return False


class RemoteFile:
    """One file of one commit. Any range of it can be read."""

    def __init__(self, repo: str, commit: str, name: str, listed_size: int | None) -> None:
        self.repo, self.commit, self.name = repo, commit, name
        self._listed_size = listed_size
        self._metadata: HfFileMetadata | None = None

    @property
    def size(self) -> int:
        size = self._listed_size or self._head().size
        if size is None:
            raise ModelError(f"the hub gives no size for {self.name} of {self.repo}")
        return size

    @property
    def etag(self) -> str:
        """The name of its blob in the cache."""
        etag = self._head().etag or ""
        if not re.fullmatch(r"\w[^/\0]*", etag):
            raise ModelError(f"the hub gives no valid ETag for {self.name} of {self.repo}")
        return etag

    def read(self, start: int, end: int) -> bytes:
        return b"".join(self.chunks(start, min(end, self.size)))

    def chunks(self, start: int, end: int) -> Iterator[bytes]:
        """The bytes [start, end). A broken connection is made again if it brought anything."""
        while start < end:
            before = start
            try:
                for chunk in self._response(start, min(end, start + _RANGE_BYTES)):
                    start += len(chunk)
                    yield chunk
            except httpx.TransportError:
                if start == before:
                    raise
            if start == before:
                raise ConnectionError(f"{self.name} ends at byte {start:,} of {self.size:,}")

    def _response(self, start: int, end: int) -> Iterator[bytes]:
        wanted = {"Range": f"bytes={start}-{end - 1}", "Accept-Encoding": "identity"}
        with http_stream_backoff(
            "GET",
            self._url(),
            headers=build_hf_headers() | wanted,
            follow_redirects=True,
            timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT,
        ) as response:
            hf_raise_for_status(response)
            at = start if response.status_code == 206 else 0  # a mirror may ignore ranges
            for chunk in response.iter_bytes(_CHUNK_BYTES):
                if part := chunk[max(start - at, 0) : max(end - at, 0)]:
                    yield part
                at += len(chunk)
                if at > end:
                    return

    def _head(self) -> HfFileMetadata:
        self._metadata = self._metadata or get_hf_file_metadata(self._url(), retry_on_errors=True)
        return self._metadata

    def _url(self) -> str:
        return hf_hub_url(self.repo, self.name, revision=self.commit)


def download(file: RemoteFile, cache: Path, report: Callable[[int], None]) -> None:
    """Brings a file into the cache, from wherever an earlier attempt stopped.

    It appears only once it is whole and checked. `report` gets the number of its bytes so far.
    """
    blob, lock = cache / "blobs" / file.etag, _lock(cache, file.etag)
    for folder in (blob.parent, lock.parent):
        folder.mkdir(parents=True, exist_ok=True)
    with WeakFileLock(lock):
        # Where there are no links, the library moves the blob into the snapshot.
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
    """Removes the library's own killed downloads, which nothing can resume."""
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
    """Whether the ETag is a hash of the contents. A mirror may have tags of its own."""
    return bool(re.fullmatch(r"[0-9a-f]{40}|[0-9a-f]{64}", file.etag))


def _partial(blob: Path) -> Path:
    return blob.with_name(f"{blob.name}.incomplete")


def _lock(cache: Path, etag: str) -> Path:
    return cache.parent / ".locks" / cache.name / f"{etag}.lock"


@contextmanager
def explained(repo: str) -> Iterator[None]:
    """Turns the library's errors into ours, which say what to do."""
    try:
        yield
    except TreadleError:
        raise
    except Exception as cause:
        # Any other error is the progress callback's, or a bug.
        origin = type(cause).__module__
        if isinstance(cause, OSError | RuntimeError) or origin.startswith(("http", "huggingface")):
            raise _explain(repo, cause) from cause
        raise


def reason_of(cause: BaseException) -> str:
    """The library's own words for a failure, on one short line."""
    return " ".join(str(cause).split())[:200] or type(cause).__name__


def _explain(repo: str, cause: Exception) -> TreadleError:
    log_in = "log in with `hf auth login` or set HF_TOKEN"
    status = cause.response.status_code if isinstance(cause, errors.HfHubHTTPError) else 0
    if isinstance(cause, errors.GatedRepoError):
        return ModelError(
            f"{repo} is gated: accept its terms at {constants.ENDPOINT}/{repo}, then {log_in}"
        )
    if isinstance(cause, errors.HFValidationError):
        return ModelError(f"{repo} is neither a file or folder nor a valid hub id")
    if status in (401, 403, 404):
        return UnknownRepoError(
            f"{repo} is neither a file or folder nor a model that the hub gives out "
            f"(HTTP {status}): check the spelling, and if it is private, {log_in}"
        )
    if isinstance(cause, OSError) and cause.errno in NO_ROOM:
        return ResourceError(
            f"there is no room for {repo} in {constants.HF_HUB_CACHE}: free some, or set HF_HOME"
        )
    if isinstance(cause, OSError) and cause.filename:
        return ModelError(f"cannot write {cause.filename} ({cause.strerror}): set HF_HOME")
    return UnreachableError(
        f"{repo} is not in the cache in full, and downloading it failed ({reason_of(cause)}): "
        "check the connection and try again"
    )
