"""Everything that talks to the hub. It prints nothing, and its failures say what to do."""

import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi, constants, errors, get_session, hf_hub_download, hf_hub_url
from huggingface_hub.utils import (  # type: ignore[attr-defined]
    WeakFileLock,
    build_hf_headers,
    hf_raise_for_status,
)
from huggingface_hub.utils.tqdm import tqdm

from treadle.atomic import NO_ROOM
from treadle.checkpoints import gguf_file
from treadle.errors import ModelError, ResourceError, TreadleError
from treadle.weights import Progress


class UnreachableError(ModelError):
    """The hub gave no answer."""


def list_files(repo: str) -> tuple[str, dict[str, int | None]]:
    """The newest commit and its files, with their sizes where the hub or its mirror gives them."""
    info = HfApi().model_info(repo, files_metadata=True, timeout=constants.HF_HUB_ETAG_TIMEOUT)
    if not re.fullmatch(r"[0-9a-f]{40}", info.sha or ""):
        raise ModelError(f"the hub names no valid commit for {repo}")
    return str(info.sha), {file.rfilename: file.size for file in info.siblings or ()}


def download(
    repo: str, commit: str, files: Mapping[str, int | None], progress: Progress | None
) -> None:
    """Puts files in the cache, where each appears only once it is whole."""
    sizes = {name: size or _ask_size(repo, commit, name) for name, size in files.items()}
    done, total = 0, sum(sizes.values())

    def report(size: int = 0, received: int = 0) -> None:
        if progress:
            progress("download", done + min(received, size), total)

    for name, size in sizes.items():
        report()
        hf_hub_download(repo, name, revision=commit, tqdm_class=_silent_bar(partial(report, size)))
        done += size
    if sizes:
        report()


def download_gguf_header(repo: str, commit: str, name: str, progress: Progress | None) -> bytes:
    """Just enough of a GGUF file to hold its metadata."""
    request = get_session().stream(
        "GET",
        hf_hub_url(repo, name, revision=commit),
        headers=build_hf_headers(),
        follow_redirects=True,
        timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT,
    )
    path, data = Path(repo, name), b""
    with request as response:
        hf_raise_for_status(response)
        for chunk in response.iter_bytes(4 << 20):
            data += chunk
            with suppress(ModelError):  # cut off, so far
                gguf_file.read_header(path, data)
                break
            if len(data) > gguf_file.MAX_HEADER_BYTES:
                break
    size = gguf_file.read_header(path, data).size
    if progress:
        progress("download", size, size)
    return data[:size]


def remove_abandoned(cache: Path) -> None:
    """Removes a repository's killed downloads, which the client neither resumes nor removes."""
    for path in cache.glob("blobs/*.????????.incomplete"):
        lock = cache.parent / ".locks" / cache.name / f"{path.name.partition('.')[0]}.lock"
        with suppress(OSError), WeakFileLock(lock, timeout=0.1):  # a live download holds it
            path.unlink()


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
    if any(os.strerror(code) in str(cause) for code in NO_ROOM):  # Xet's errors have no number
        return ResourceError(
            f"there is no room for {repo} in {constants.HF_HUB_CACHE}: free some, or set HF_HOME"
        )
    if isinstance(cause, OSError) and cause.filename:
        return ModelError(f"cannot write {cause.filename} ({cause.strerror}): set HF_HOME")
    return UnreachableError(
        f"{repo} is not in the cache in full, and downloading it failed ({reason}): "
        "check the connection and try again"
    )


def _ask_size(repo: str, commit: str, name: str) -> int:
    return hf_hub_download(repo, name, revision=commit, dry_run=True).file_size or 0


def _silent_bar(report: Callable[[int], None]) -> Any:
    """A class for the client to use as a progress bar. `report` gets the bytes so far."""

    class Bar(tqdm):
        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **options | {"disable": True})  # type: ignore[no-untyped-call]
            self.received = options.get("initial", 0)

        def update(self, n: float | None = 1) -> None:
            self.received += int(n or 0)
            report(self.received)

        def update_transfer(self, n: float) -> None:
            """With this method, Xet downloads use one bar and not two."""

        def set_transfer_postfix_str(self, *args: Any, **options: Any) -> None:
            pass

    return Bar
