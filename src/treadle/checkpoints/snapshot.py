"""A model's files as they were at one moment, which tells whether all reads were of that model."""

import errno
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from treadle.checkpoints.held import HeldFile, hold
from treadle.errors import ModelError


class Snapshot:
    """Take it before the first read by path, and `check` it after the last."""

    def __init__(self, name: str, list_paths: Callable[[], list[Path]]) -> None:
        self._name, self._list_paths = name, list_paths
        self.files = self._hold_all()

    def differs_from(self, other: "Snapshot") -> Path | None:
        """A file that is in only one of the two, or has other times in each."""
        ours, theirs = ({(p, file.stamp) for p, file in s.files.items()} for s in (self, other))
        return min((path for path, _ in ours ^ theirs), default=None)

    def check(self) -> None:
        if path := self.differs_from(Snapshot(self._name, self._list_paths)):
            raise ModelError(
                f"{self._name} changed while it was being read ({path.name}): try again"
            )
        for file in self.files.values():
            file.check()

    @contextmanager
    def reading(self) -> Iterator[None]:
        """A change also explains whatever else went wrong in the block."""
        try:
            yield
        except Exception:
            self.check()
            raise
        self.check()

    def _hold_all(self) -> dict[Path, HeldFile]:
        files = {}
        with _leaving_out():
            for path in self._list_paths():
                with _leaving_out():
                    files[path] = hold(path)
        return files


@contextmanager
def _leaving_out() -> Iterator[None]:
    """Whoever needs a file that cannot be listed or read will say what is wrong with it."""
    try:
        yield
    except ModelError as error:
        if getattr(error.__cause__, "errno", None) in (errno.EMFILE, errno.ENFILE):
            raise  # it is no fault of that file's, and would look like a change
