"""What is asked of the hub, with failures that say what to do."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from huggingface_hub import (
    HfApi,
    HfFileMetadata,
    constants,
    errors,
    get_hf_file_metadata,
    hf_hub_url,
)
from huggingface_hub.utils import (  # type: ignore[attr-defined]
    build_hf_headers,
    hf_raise_for_status,
    http_stream_backoff,
    httpx,
)

from treadle.checkpoints.hub_address import MAIN
from treadle.errors import ModelError, ResourceError, TreadleError
from treadle.system.atomic import NO_ROOM

_CHUNK_BYTES = 1 << 15
_RANGE_BYTES = 8 << 30  # the hub sends no more than 50 GB in one response


class UnreachableError(ModelError):
    """The hub gave no answer."""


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


class RemoteFile:
    """One file of one commit. Any range of it can be read."""

    def __init__(self, repo: str, commit: str, name: str, listed_size: int | None) -> None:
        self.repo, self.commit, self.name = repo, commit, name
        self._listed_size = listed_size
        self._metadata: HfFileMetadata | None = None

    @property
    def size(self) -> int:
        size = self._listed_size or self._ask().size
        if size is None:
            raise ModelError(f"the hub gives no size for {self.name} of {self.repo}")
        return size

    @property
    def etag(self) -> str:
        """The name of its blob in the cache."""
        etag = self._ask().etag or ""
        if not re.fullmatch(r"\w[^/\0]*", etag):
            raise ModelError(f"the hub gives no valid ETag for {self.name} of {self.repo}")
        return etag

    def read(self, start: int, end: int) -> bytes:
        return b"".join(self.chunks(start, min(end, self.size)))

    def chunks(self, start: int, end: int) -> Iterator[bytes]:
        """A broken connection is made again, as long as each one brings something."""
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

    def _ask(self) -> HfFileMetadata:
        self._metadata = self._metadata or get_hf_file_metadata(self._url(), retry_on_errors=True)
        return self._metadata

    def _url(self) -> str:
        return hf_hub_url(self.repo, self.name, revision=self.commit)


@contextmanager
def explained(repo: str) -> Iterator[None]:
    """Turns the hub client's errors into ours."""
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


def _explain(repo: str, cause: Exception) -> TreadleError:
    log_in = "log in with `hf auth login` or set HF_TOKEN"
    reason = " ".join(str(cause).split())[:200] or type(cause).__name__
    status = cause.response.status_code if isinstance(cause, errors.HfHubHTTPError) else 0
    if isinstance(cause, errors.GatedRepoError):
        return ModelError(
            f"{repo} is gated: accept its terms at {constants.ENDPOINT}/{repo}, then {log_in}"
        )
    if isinstance(cause, errors.HFValidationError):
        return ModelError(f"{repo} is neither a file or folder nor a valid hub id")
    if status in (401, 403, 404):
        return ModelError(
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
        f"{repo} is not in the cache in full, and downloading it failed ({reason}): "
        "check the connection and try again"
    )
