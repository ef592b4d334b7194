"""A model's files, held open. Renaming or deleting one changes nothing, and a write is noticed."""

import ctypes
import errno
import hashlib
import mmap
import os
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from treadle._guard import Guard
from treadle.errors import ModelError
from treadle.system.atomic import atomic_file

_CHUNK = 2**19  # bytes
_MAP_FIXED = 0x10  # on Linux and macOS; the mmap module lacks it


class Stamp(NamedTuple):
    """What `stat` says of an open file."""

    inode: tuple[int, int]  # the device and the number
    size: int
    modified: int  # mtime in ns, which a writer can set back
    changed: int  # ctime in ns, which nobody can. It also moves when `entry` or `is_at_path` does
    entry: tuple[int, ...]  # links, mode and owners
    is_at_path: bool

    def shows_no_write_since(self, before: "Stamp") -> bool:
        has_moved = (self.entry, self.is_at_path) != (before.entry, before.is_at_path)
        return self[:3] == before[:3] and (has_moved or self.changed == before.changed)


class _Mapping(mmap.mmap):
    guard: Guard  # kept here, since it must go before the addresses are used again

    @property
    def address(self) -> int:
        return np.frombuffer(self, np.uint8).ctypes.data


def _map(descriptor: int, size: int) -> _Mapping:
    """Maps a file over an anonymous mapping: `mmap.mmap` would keep a second descriptor open."""
    data = _Mapping(-1, size, mmap.MAP_PRIVATE, mmap.PROT_READ)
    call = ctypes.CDLL(None, use_errno=True).mmap
    call.restype = ctypes.c_void_p
    call.argtypes = ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64
    flags = mmap.MAP_SHARED | _MAP_FIXED
    if call(data.address, size, mmap.PROT_READ, flags, descriptor, 0) != data.address:
        number = ctypes.get_errno()
        data.close()  # at once, as the failure may have freed its addresses
        raise OSError(number, os.strerror(number))
    return data


class HeldFile:
    """An open file that can tell whether it has been written to. Get one from `hold`.

    Any thread may use it.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor).atexit = False
        self.stamp = self._stamp()  # when it was opened
        self._intact = self.stamp  # the latest under which it was known to have its first bytes
        self.known_digest: str | None = None
        self.rewrites = 0  # times that it was touched, or written with the bytes that it had
        self._damaged: Stamp | None = None  # the latest under which its bytes differed
        self._has_failed = False  # whether the last check did: then only the digest can clear it
        self._mapping: _Mapping | None = None
        self._guards: list[weakref.ref[Guard]] = []
        self._finish_write()

    def mapping(self) -> mmap.mmap:
        """All of the file. What a truncation takes away reads as zeros, until `check` tells."""
        if self._mapping is None:
            if not self.stamp.size:
                raise ModelError(f"{self.path} is empty")
            try:
                data = _map(self._descriptor, self.stamp.size)
            except OSError as cause:
                raise _unreadable(self.path, cause) from cause
            data.guard = self.guard(data.address, len(data))
            self._mapping = data
        return self._mapping

    def guard(self, address: int, size: int) -> Guard:
        """Catches the bus errors of a mapping of this file, which a truncation causes.

        Keep the result as long as the mapping, and no longer.
        """
        guard = Guard(address, size)
        self._guards.append(weakref.ref(guard))
        return guard

    def check(self) -> None:
        """Raises unless the file has the bytes that it was opened with, and all reads got them."""
        try:
            is_same = self._is_same() or self._is_same()  # the first may fall amid a rename
        except OSError as cause:
            raise _unreadable(self.path, cause) from cause
        self._has_failed = not is_same
        if not is_same or self.has_faulted():
            raise ModelError(
                f"{self.path.name} has been written to, or could not be read, since the model was "
                "loaded from it: load the model again"
            )

    def has_faulted(self) -> bool:
        """Whether a read through a mapping has met a bus error, and so got zeros."""
        return any(guard.has_faulted() for ref in self._guards if (guard := ref()))

    def digest(self, stop: Callable[[], bool] = lambda: False) -> str:
        """The SHA-256 of the file as it was opened, or "" if `stop` ends the reading."""
        if self.known_digest is None:
            try:
                found = self._hash(stop)
            except OSError as cause:
                raise _unreadable(self.path, cause) from cause
            self.check()
            self.known_digest = self.known_digest or found or None
        return self.known_digest or ""

    def stands_for(self, now: Stamp) -> bool:
        """Whether, without reading it, this is as good as the file that is at the path now."""
        is_intact = not (self._has_failed or self.has_faulted())
        return is_intact and now[:3] == self.stamp[:3] and now.shows_no_write_since(self._intact)

    def _is_same(self) -> bool:
        now, intact = self._stamp(), self._intact
        if now.size != intact.size or now == self._damaged:
            return False
        is_suspect = self._has_failed or not now.shows_no_write_since(intact)
        may_hide_write = now.is_at_path and now.changed != intact.changed  # behind a chmod, say
        if self.known_digest is None:  # nothing tells a touch from a write
            if is_suspect:
                return False
        elif is_suspect or may_hide_write:
            self._finish_write()
            if self._hash() != self.known_digest or self._stamp() != now:
                self._damaged = now
                return False
            self.rewrites += is_suspect
        self._intact = now
        return True

    def _stamp(self) -> Stamp:
        is_at_path = False
        with suppress(OSError):
            is_at_path = os.path.samestat(self.path.stat(), os.fstat(self._descriptor))
        s = os.fstat(self._descriptor)
        entry = s.st_nlink, s.st_mode, s.st_uid, s.st_gid
        inode = s.st_dev, s.st_ino
        return Stamp(inode, s.st_size, s.st_mtime_ns, s.st_ctime_ns, entry, is_at_path)

    def _hash(self, stop: Callable[[], bool] = lambda: False) -> str:
        digest = hashlib.sha256()
        for start in range(0, self.stamp.size, _CHUNK):
            if stop():
                return ""
            digest.update(os.pread(self._descriptor, _CHUNK, start))
        return digest.hexdigest()

    def _finish_write(self) -> None:
        """Waits for a write under way, which sets the times before the bytes: a seek locks too."""
        with suppress(OSError):
            os.lseek(self._descriptor, 0, os.SEEK_DATA)


_held: weakref.WeakValueDictionary[Path, HeldFile] = weakref.WeakValueDictionary()


def hold(path: Path) -> HeldFile:
    """Opens a file. While it stays as it is, all callers share one object and learn of faults."""
    try:
        new = HeldFile(path)
    except OSError as cause:
        raise _unreadable(path, cause) from cause
    known = _held.get(path)
    if known is None or not known.stands_for(new.stamp):
        known = _held[path] = new
    return known


class Snapshot:
    """A model's files at one moment, which tells whether all reads by path were of that model.

    Take it before the first read, and `check` it after the last.
    """

    def __init__(self, name: str, list_paths: Callable[[], list[Path]]) -> None:
        self._name, self._list_paths = name, list_paths
        self.files = self._hold_all()

    def differs_from(self, other: "Snapshot") -> Path | None:
        """A file that is in only one of the two, or has other times in each."""
        ours, theirs = ({(p, file.stamp) for p, file in s.files.items()} for s in (self, other))
        return min((path for path, _ in ours ^ theirs), default=None)

    def check(self) -> None:
        """Raises if a file has come, gone or changed."""
        if path := self.differs_from(Snapshot(self._name, self._list_paths)):
            raise ModelError(
                f"{self._name} changed while it was being read ({path.name}): try again"
            )
        for file in self.files.values():
            file.check()

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Checks after the block, even if it fails: a change would explain the failure."""
        try:
            yield
        except Exception:
            self.check()
            raise
        self.check()

    @contextmanager
    def derived_file(self, path: Path, size: int) -> Iterator[BinaryIO]:
        """An atomic file for what is made from these files. It appears only if none has changed."""
        with atomic_file(path, size) as file, self.reading():
            yield file

    def _hold_all(self) -> dict[Path, HeldFile]:
        files = {}
        with _skipping_unreadable():
            for path in self._list_paths():
                with _skipping_unreadable():
                    files[path] = hold(path)
        return files


@contextmanager
def _skipping_unreadable() -> Iterator[None]:
    """Whoever needs a file that cannot be listed or read will say what is wrong with it."""
    try:
        yield
    except ModelError as error:
        cause = error.__cause__
        if isinstance(cause, OSError) and cause.errno in (errno.EMFILE, errno.ENFILE):
            raise  # too many open files is no fault of this one's, and would look like a change


def _unreadable(path: Path, cause: OSError) -> ModelError:
    return ModelError(f"cannot read {path}: {cause.strerror}")
