"""The prefix cache's copy on disk, which outlasts the process.

A file holds one cache group's block of tokens, or a recurrent state with every group's tokens since
the last whole block. Its name is a hash of the numerics, the salt and every token up to its end, so
files never change: processes need no locks, and a file that is missing or damaged is only a miss.
"""

import hashlib
import os
import queue
import stat
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache, partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from treadle.backends import Footprint, Storage
from treadle.engine.kv_transfer import HostKV, Segment, window_starts
from treadle.engine.request import Request
from treadle.engine.saving.records import (
    PREDICTOR_BYTES,
    DamagedError,
    read_caches,
    read_header,
    write_record,
)
from treadle.errors import InputError
from treadle.options.loading import DISK_BLOCK as BLOCK
from treadle.scheduling import Limits, Row

_MAGIC = b"TRDLCACH"
_BACKLOG = 256  # files that may wait for the disk before the engine waits too
_PARTIAL_SECONDS = 60  # a file that has been half written for longer has lost its process
_Parts = list[NDArray[np.uint8]]


class DiskCache:
    """Only the engine's thread calls it. A thread of its own writes the files."""

    def __init__(
        self,
        parent: Path,
        max_bytes: int,
        numerics: str,
        footprint: Footprint,
        limits: Limits,
    ) -> None:
        self._folder = _private_folder(parent)
        self._max_bytes, self._limits, self._state_bytes = max_bytes, limits, footprint.per_state
        self._token_bytes = [footprint.token_bytes(limits, g) for g in range(len(limits.groups))]
        self._predictor_bytes = footprint.predictor_token_bytes
        self.numerics = numerics
        self._chains: dict[int, list[bytes]] = {}  # by request: the hash after each block so far
        self._reset_writer()
        self._written = max_bytes  # bytes since the last trim; so the first write trims
        self._sweep()

    def _reset_writer(self) -> None:
        self._unwritten: queue.Queue[tuple[str, _Parts]] = queue.Queue(_BACKLOG)
        self._lock, self._is_writing = threading.Lock(), False
        self._process = os.getpid()  # a forked child has the queue, but not its thread

    def restore(self, request: Request, have: int) -> HostKV | None:
        """As much more of a prompt as the disk has, for a request that has `have` tokens."""
        block = cache(partial(self._read_block, request))
        first = reach = have // BLOCK * BLOCK
        ends = self._state_ends(request, have) if self._state_bytes else [request.logits_from]
        while reach + BLOCK <= max(ends, default=0) and block(0, reach):
            reach += BLOCK
        if not self._state_bytes:
            ends = list(range(first + BLOCK, reach + 1, BLOCK))
        for end in sorted((end for end in ends if end < reach + BLOCK), reverse=True):
            stored = self._read_state(request, end) if self._state_bytes else HostKV(end, [])
            if stored and (blocks := self._blocks_before(end, first, block)) is not None:
                stored.segments[:0] = blocks
                return stored
        return None

    def save(
        self, storage: Storage, request: Request, row: Row, end: int, *, with_state: bool
    ) -> None:
        """Keeps the blocks that a step completed, up to `end`, and perhaps the state there."""
        tables = list(enumerate(row.block_tables))
        for start in range(row.start // BLOCK * BLOCK, end - BLOCK + 1, BLOCK):
            for group, table in tables:
                if not self._touch(name := self._name(request, start + BLOCK, f"kv{group}")):
                    self._queue(name, [storage.read_tokens(table, start, start + BLOCK, group)])
        if with_state and not self._touch(name := self._name(request, end, "state")):
            tails = [storage.read_tokens(table, end - end % BLOCK, end, g) for g, table in tables]
            state = storage.read_state(row.state_slot)
            self._queue(name, tails if state is None else [*tails, state])

    def forget(self, request: Request) -> None:
        """Drops the hashes of a request that has ended."""
        self._chains.pop(request.id, None)

    def rekey(self, numerics: str) -> None:
        """From now on, reads and writes the files of other weights."""
        self.numerics = numerics
        self._chains.clear()

    def flush(self) -> None:
        """Waits until all that was saved is on the disk."""
        if self._is_writing and self._process == os.getpid():
            self._unwritten.join()

    def _name(self, request: Request, end: int, kind: str) -> str:
        def link(earlier: bytes, value: object) -> bytes:
            return hashlib.sha256(earlier + ascii(value).encode()).digest()

        if request.id not in self._chains:
            self._chains[request.id] = [link(b"", (self.numerics, request.prompt.salt))]
        chain = self._chains[request.id]
        for start in range((len(chain) - 1) * BLOCK, end - BLOCK + 1, BLOCK):
            chain.append(link(chain[-1], request.keys(start, start + BLOCK)))
        return (
            f"{end}-{link(chain[end // BLOCK], request.keys(end - end % BLOCK, end)).hex()}.{kind}"
        )

    def _state_ends(self, request: Request, have: int) -> list[int]:
        """The lengths beyond `have` at which the disk has a state for this prompt."""
        names = {entry.name for entry in self._entries() if entry.name.endswith(".state")}
        ends = {int(end) for name in names if (end := name.partition("-")[0]).isdecimal()}
        wanted = (end for end in ends if have < end <= request.logits_from)
        return [end for end in wanted if self._name(request, end, "state") in names]

    def _blocks_before(
        self, end: int, first: int, block: Callable[[int, int], Segment | None]
    ) -> list[Segment] | None:
        """The whole blocks from `first` that each group needs at `end`. None if one is missing."""
        starts = [first, *(max(first, at) for at in window_starts(self._limits, end)[1:])]
        found = []
        for group in reversed(range(len(starts))):  # windows first, as they may be missing
            for index in range(starts[group] // BLOCK, end // BLOCK):
                if not (segment := block(group, index * BLOCK)):
                    return None
                found.append(segment)
        return found

    def _read_block(self, request: Request, group: int, start: int) -> Segment | None:
        name = self._name(request, start + BLOCK, f"kv{group}")
        parts = self._read(name, [BLOCK * self._token_bytes[group]], 0 if group else BLOCK)
        return Segment(start, start + BLOCK, parts[0], group) if parts else None

    def _read_state(self, request: Request, end: int) -> HostKV | None:
        """A state, with the tokens since the last whole block."""
        sizes = [end % BLOCK * size for size in self._token_bytes]
        name = self._name(request, end, "state")
        if not (parts := self._read(name, [*sizes, self._state_bytes], end % BLOCK)):
            return None
        tails = [Segment(end - end % BLOCK, end, data, g) for g, data in enumerate(parts[:-1])]
        return HostKV(end, tails, parts[-1])

    def _read(self, name: str, sizes: list[int], tokens: int) -> _Parts | None:
        """The parts of a file that holds so many `tokens` of the first cache group."""
        try:
            with (self._folder / name).open("rb") as file:
                header = read_header(file, _MAGIC, 1)
                if header.get("name") != name:
                    raise DamagedError("it belongs under another name")
                parts = read_caches(file, header, sizes, tokens, self._predictor_bytes)
        except DamagedError:
            self._remove(name)  # so that it is written again
            return None
        except OSError:
            return None
        self._touch(name)
        return parts

    def _touch(self, name: str) -> bool:
        """Marks a file as just used. False if there is none."""
        try:
            os.utime(self._folder / name)
        except OSError:
            return False
        return True

    def _remove(self, name: str) -> None:
        with suppress(OSError):
            (self._folder / name).unlink()

    def _entries(self) -> Iterator[os.DirEntry[str]]:
        with suppress(OSError), os.scandir(self._folder) as entries:
            yield from entries

    def _queue(self, name: str, parts: _Parts) -> None:
        if self._process != os.getpid():
            self._reset_writer()
        if self._unwritten.full():
            self.flush()
        with self._lock:
            if not self._is_writing:  # it starts first, so that nothing is queued if it cannot
                threading.Thread(target=self._write_all, name="treadle-cache", daemon=True).start()
                self._is_writing = True
            self._unwritten.put((name, parts))

    def _write_all(self) -> None:
        while True:
            with self._lock:
                if self._unwritten.empty():
                    self._is_writing = False
                    return
            try:
                with suppress(Exception):  # a full disk costs the cache, never a reply
                    self._write(*self._unwritten.get())
            finally:
                self._unwritten.task_done()

    def _write(self, name: str, parts: _Parts) -> None:
        descriptor, temporary = tempfile.mkstemp(".partial", dir=self._folder)  # owner only
        try:
            with os.fdopen(descriptor, "wb") as file:
                header = {"name": name, PREDICTOR_BYTES: self._predictor_bytes}
                write_record(file, _MAGIC, 1, header, parts)
                self._written += file.tell()
            Path(temporary).replace(self._folder / name)
        finally:
            Path(temporary).unlink(missing_ok=True)
        if self._written > self._max_bytes // 10:
            self._trim()

    def _sweep(self) -> None:
        """Removes what killed writers left. For one that is only slow, that costs a later hit."""
        for entry in self._entries():
            with suppress(OSError):
                is_partial = entry.name.endswith(".partial")
                if is_partial and abs(time.time() - entry.stat().st_mtime) > _PARTIAL_SECONDS:
                    self._remove(entry.name)

    def _trim(self) -> None:
        """Frees a tenth of the room. The stalest go first and, of one minute's, the deepest."""
        self._sweep()
        self._written, files = 0, []
        for entry in self._entries():
            with suppress(OSError):
                found, depth = entry.stat(), entry.name.partition("-")[0]
                files.append(
                    (
                        found.st_mtime // 60,
                        -int(depth) if depth.isdecimal() else 0,
                        found.st_size,
                        entry.name,
                    )
                )
        excess = sum(size for *_, size, _ in files) - self._max_bytes * 0.9
        for *_, size, name in sorted(files):
            if excess <= 0:
                break
            self._remove(name)
            excess -= size


def _private_folder(parent: Path) -> Path:
    """Our own folder inside the caller's, so that trimming never touches their files."""
    folder = parent.expanduser().absolute() / f"prefixes-{os.getuid()}"
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        found = folder.lstat()
        if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.getuid():
            raise InputError(f"cache_dir: {folder} is a link, or belongs to another user")
        folder.chmod(0o700)
    except OSError as cause:
        raise InputError(f"cache_dir: cannot use {folder}: {cause.strerror}") from cause
    return folder
