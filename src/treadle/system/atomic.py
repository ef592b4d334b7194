"""Writes a file that appears whole or not at all."""

import errno
import fcntl
import os
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from treadle.errors import InputError, ResourceError

Destination = Callable[[int], AbstractContextManager[BinaryIO]]  # opens a file for so many bytes

NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_DESCRIPTORS = Path("/proc/self/fd")
_PARTIAL = ".treadle-{}.partial"


@contextmanager
def atomic_file(path: Path, size: int) -> Iterator[BinaryIO]:
    """A file of about `size` bytes, which takes the place of `path` if the block ends well."""
    import shutil  # which imports the compressors, too slow for every start

    temporary = path.with_name(_PARTIAL.format(os.urandom(8).hex()))
    try:
        _remove_abandoned(path.parent)
        free = shutil.disk_usage(path.parent).free
        if free < size:
            raise ResourceError(f"{path} needs {size:,} bytes, but its disk has {free:,} free")
        unnamed = _open_unnamed(path.parent)
        with unnamed or temporary.open("xb") as file:
            with suppress(OSError):
                fcntl.flock(file, fcntl.LOCK_EX)  # shows that the writer is alive
            yield file
            file.flush()
            os.fsync(file.fileno())
            if unnamed:
                _give_name(unnamed, temporary)
            temporary.replace(path)
        _sync_folder(path.parent)
    except OSError as cause:
        raise write_error(path, cause) from cause
    finally:
        with suppress(OSError):
            temporary.unlink()


def write_error(path: Path, cause: OSError) -> InputError | ResourceError:
    """Our error for a failed write: a lack of room, or else a path that cannot be written."""
    kind = ResourceError if cause.errno in NO_ROOM else InputError
    return kind(f"cannot write {path}: {cause.strerror}")


def _remove_abandoned(folder: Path) -> None:
    """Removes the partial files of killed writers, on systems where those must have names."""
    for path in folder.glob(_PARTIAL.format("[0-9a-f]" * 16)):
        with suppress(OSError), path.open("r+b") as file:
            status = path.stat()
            # A new, empty file may be a live writer's that has yet to take its lock.
            if status.st_size or time.time() - status.st_mtime > 60:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                path.unlink()


def _open_unnamed(folder: Path) -> BinaryIO | None:
    """Most of Linux's file systems offer a file without a name, which not even SIGKILL leaves."""
    if hasattr(os, "O_TMPFILE") and _DESCRIPTORS.is_dir():
        with suppress(OSError):
            return os.fdopen(os.open(folder, os.O_TMPFILE | os.O_WRONLY, 0o666), "wb")
    return None


def _give_name(file: BinaryIO, path: Path) -> None:
    # Python asks the system to follow the descriptor's link only when it is given a folder.
    with _opened(_DESCRIPTORS) as folder:
        os.link(str(file.fileno()), path, src_dir_fd=folder, follow_symlinks=True)


def _sync_folder(folder: Path) -> None:
    """Makes the new name outlast a power cut, where the file system can."""
    with suppress(OSError), _opened(folder) as descriptor:
        os.fsync(descriptor)


@contextmanager
def _opened(folder: Path) -> Iterator[int]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
