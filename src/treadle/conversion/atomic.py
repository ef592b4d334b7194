"""Writes a file that appears whole or not at all."""

import errno
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from treadle.errors import InputError, ResourceError

_DESCRIPTORS = Path("/proc/self/fd")


@contextmanager
def atomic_file(path: Path, size: int) -> Iterator[BinaryIO]:
    """A file of about `size` bytes, which takes the place of `path` if the block ends well."""
    temporary = path.with_name(f".treadle-{os.urandom(8).hex()}.partial")
    try:
        free = shutil.disk_usage(path.parent).free
        if free < size:
            raise ResourceError(f"{path} needs {size:,} bytes, but its disk has {free:,} free")
        unnamed = _open_unnamed(path.parent)
        with unnamed or temporary.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
            if unnamed:
                _give_name(unnamed, temporary)
        temporary.replace(path)
    except OSError as cause:
        raise write_error(path, cause) from cause
    finally:
        with suppress(OSError):
            temporary.unlink()


def write_error(path: Path, cause: OSError) -> InputError | ResourceError:
    full = cause.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
    return (ResourceError if full else InputError)(f"cannot write {path}: {cause.strerror}")


def _open_unnamed(folder: Path) -> BinaryIO | None:
    """Most of Linux's file systems offer a file without a name, which not even SIGKILL leaves."""
    if hasattr(os, "O_TMPFILE") and _DESCRIPTORS.is_dir():
        with suppress(OSError):
            return os.fdopen(os.open(folder, os.O_TMPFILE | os.O_WRONLY, 0o666), "wb")
    return None


def _give_name(file: BinaryIO, path: Path) -> None:
    # Python asks the system to follow the descriptor's link only when it is given a folder.
    folder = os.open(_DESCRIPTORS, os.O_RDONLY)
    try:
        os.link(str(file.fileno()), path, src_dir_fd=folder, follow_symlinks=True)
    finally:
        os.close(folder)
