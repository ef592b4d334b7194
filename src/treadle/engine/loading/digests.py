"""The digests of models' files, remembered in the user's cache so that each is read only once."""

import os
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from treadle.checkpoints.held import HeldFile
from treadle.conversion.cache import cache_folder
from treadle.errors import TreadleError
from treadle.system.atomic import atomic_file

_SMALL = 2**24  # bytes, which are read in a moment
_CLOCK_TICK = 2 * 10**9  # ns. Within one, a file system may give two writes the same times


def hash_aside(work: Callable[[], None], size: int) -> None:
    """Runs what hashes `size` bytes, without holding up a load or a step."""

    def humbly() -> None:
        if sys.platform == "linux":  # where a thread has a priority of its own
            with suppress(OSError):
                os.setpriority(os.PRIO_PROCESS, threading.get_native_id(), 19)
        work()

    if size < _SMALL:
        work()
    else:
        threading.Thread(target=humbly, name="treadle-digest", daemon=True).start()


def digest_of(file: HeldFile, stop: Callable[[], bool] = lambda: False) -> str:
    stamp = file.stamp
    if file.known_digest or stamp.size < _SMALL:
        return file.digest(stop)
    entry = cache_folder() / "digests" / "{}-{}".format(*stamp.inode)
    key = f"{stamp.size} {stamp.modified} {stamp.changed} "
    with suppress(OSError, ValueError):
        text = entry.read_text()
        if text.startswith(key) and len(bytes.fromhex(text.removeprefix(key))) == 32:
            file.known_digest = text.removeprefix(key)
            return file.known_digest
    is_settled = time.time_ns() - stamp.changed > _CLOCK_TICK
    digest = file.digest(stop)
    if digest and is_settled:
        with suppress(OSError, TreadleError):  # it is only read again next time
            entry.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with atomic_file(entry, 0) as out:
                out.write(f"{key}{digest}".encode())
    return digest
