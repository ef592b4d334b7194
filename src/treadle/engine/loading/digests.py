"""Digests of a model: of its ops, and of its files, which the user's cache remembers."""

import hashlib
import io
import os
import pickle
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from types import MethodType

from treadle.checkpoints.held import HeldFile
from treadle.conversion.cache import cache_folder
from treadle.errors import TreadleError
from treadle.graph import Trace
from treadle.system.atomic import atomic_file
from treadle.weights import Tensor

SMALL_BYTES = 2**24  # so few are hashed in a moment, with neither a thread nor a cache entry
CLOCK_TICK_NS = 2 * 10**9  # within one, a file system may give two writes the same times


def trace_digest(trace: Trace, tensors: Mapping[str, Tensor]) -> str:
    """The SHA-256 of a trace's ops. The `tensors` count by name, and constants by value."""
    names = {tensor: name for name, tensor in tensors.items()}

    class Outline(pickle.Pickler):
        def persistent_id(self, item: object) -> str | None:
            if isinstance(item, Tensor):
                return names.get(item) or hashlib.sha256(item.read().data).hexdigest()
            return "" if isinstance(item, MethodType) else None  # a value's `record`

    outline = io.BytesIO()
    Outline(outline).dump(trace)
    return hashlib.sha256(outline.getvalue()).hexdigest()


def hash_aside(work: Callable[[], None], size: int) -> None:
    """Runs `work`, which hashes `size` bytes, on a thread that holds up no load or step."""

    def at_lowest_priority() -> None:
        if sys.platform == "linux":  # where a thread has a priority of its own
            with suppress(OSError):
                os.setpriority(os.PRIO_PROCESS, threading.get_native_id(), 19)
        work()

    if size < SMALL_BYTES:
        work()
    else:
        threading.Thread(target=at_lowest_priority, name="treadle-digest", daemon=True).start()


def digest_of(file: HeldFile, stop: Callable[[], bool] = lambda: False) -> str:
    """The SHA-256 of a file as it was opened, or "" if `stop` ends the reading."""
    if not file.known_digest:
        digest = remembered("", [file], file.stamp.size, lambda: file.digest(stop))
        file.known_digest = file.known_digest or digest or None
    return file.known_digest or ""


def remembered(kind: str, files: Sequence[HeldFile], size: int, compute: Callable[[], str]) -> str:
    """A SHA-256 of `size` bytes of these files, computed only if the cache has none for them."""
    if size < SMALL_BYTES:
        return compute()
    stamps = [file.stamp for file in files]
    entry = cache_folder() / "digests" / "{}{}-{}".format(kind, *stamps[0].inode)
    key = "".join(f"{stamp.size} {stamp.modified} {stamp.changed} " for stamp in stamps)
    with suppress(OSError, ValueError):
        text = entry.read_text()
        if text.startswith(key) and len(bytes.fromhex(text.removeprefix(key))) == 32:
            return text.removeprefix(key)
    is_settled = all(time.time_ns() - stamp.changed > CLOCK_TICK_NS for stamp in stamps)
    digest = compute()
    if digest and is_settled:
        with suppress(OSError, TreadleError):  # it is only read again next time
            entry.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with atomic_file(entry, 0) as out:
                out.write(f"{key}{digest}".encode())
    return digest
