"""The order of a download: the listing, the small files, the headers, and only then the weights."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import PurePosixPath
from typing import TypeVar

from treadle.checkpoints import hub_blobs, hub_client, layout, stand_ins
from treadle.checkpoints.files import ModelFiles
from treadle.checkpoints.from_folder import read_settings
from treadle.checkpoints.hub_cache import CachedModel
from treadle.checkpoints.hub_client import RemoteFile, explained
from treadle.errors import ModelError
from treadle.weights import Progress

_T = TypeVar("_T")
_REQUESTS_AT_ONCE = 8  # for headers, as a model may have hundreds of shards


class Download:
    """Of one commit, so that the files agree."""

    def __init__(self, model: CachedModel, progress: Progress | None) -> None:
        self._model, self._progress = model, progress
        self._done = self._total = 0
        with explained(model.repo):
            commit, sizes = hub_client.list_files(model.repo, model.revision)
            sizes = {name: size for name, size in sizes.items() if _stays_inside(name)}
            self._commit, self._folder = commit, model.snapshot(commit)
            self._remote = {n: RemoteFile(model.repo, commit, n, size) for n, size in sizes.items()}
            self._parts, missing = model.gguf(sizes), self._missing()
            if absent := [name for name in missing if name not in sizes]:
                raise ModelError(f"{model.repo} lacks {absent[0]}, which is a part of the model")
            hub_blobs.remove_abandoned(model.cache)
            model.save_listing(commit, sizes)
            # An index comes first and uncounted, since the total depends on what it lists.
            for name in missing:
                if name.endswith(layout.INDEX_SUFFIX):
                    hub_blobs.download(self._remote[name], model.cache, lambda _: None)
        self._small = [name for name in model.small_files(sizes) if name in missing]

    def finish(self, check: Callable[[ModelFiles], object] | None) -> ModelFiles:
        model, missing = self._model, self._missing()
        if missing and self._parts and not model.weights:
            with explained(model.repo):
                header = stand_ins.gguf_header(self._remote[self._parts[0]])
                model.save_header(self._commit, self._parts[0], header)
            self._done = self._total = len(header)
            self._report(0)
        else:
            self._expect(missing)
            self._get(self._small)
            weights = [name for name in missing if name not in self._small]
            if check and weights:
                with self._stand_ins() as files:
                    if files:
                        check(files)
            with explained(model.repo):
                hub_blobs.check_room([self._remote[name] for name in weights], model.cache)
            self._get(weights)
        if whole := model.files_at(self._commit, self._remote):
            model.save_revision(self._commit)
            return whole
        raise ModelError(f"files of {model.repo} are missing from {model.cache}: try again")

    def examine(self, look: Callable[[ModelFiles], _T]) -> _T:
        self._expect(self._small)
        self._get(self._small)
        with self._stand_ins() as files:
            if files:
                return look(files)
        self._small = []
        return look(self.finish(None))

    @contextmanager
    def _stand_ins(self) -> Iterator[ModelFiles | None]:
        """None for weights that have no header to go by."""
        model = self._model
        if not self._parts:  # the config alone refuses most models
            with stand_ins.renamed(self._folder, model.repo):
                read_settings(self._folder, self._remote)
        names = self._parts or model.needed(self._commit, self._remote)
        cached = [name for name in names if (self._folder / name).is_file()]
        absent = [self._remote[name] for name in names if name not in cached]
        outlines = self._for_each(stand_ins.outline, absent)
        if None in outlines:
            yield None
            return
        with stand_ins.folder_of(filter(None, outlines), self._folder, cached) as folder:
            parts = tuple(folder / part for part in self._parts)
            with stand_ins.renamed(folder, model.repo):
                yield ModelFiles(model.name, folder, parts)

    def _missing(self) -> list[str]:
        return self._model.missing(self._commit, self._remote)

    def _expect(self, names: Iterable[str]) -> None:
        sizes = self._for_each(lambda file: file.size, [self._remote[name] for name in names])
        self._done, self._total = 0, sum(sizes)

    def _get(self, names: Iterable[str]) -> None:
        with explained(self._model.repo):
            for file in (self._remote[name] for name in names):
                hub_blobs.download(file, self._model.cache, self._report)
                self._done += file.size
                self._report(0)

    def _report(self, received: int) -> None:
        if self._progress:
            self._progress("download", self._done + received, self._total)

    def _for_each(self, ask: Callable[[RemoteFile], _T], files: list[RemoteFile]) -> list[_T]:
        with explained(self._model.repo), ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
            return list(pool.map(ask, files))


def _stays_inside(name: str) -> bool:
    path = PurePosixPath(name)
    return not path.is_absolute() and not any(part.startswith(".") for part in path.parts)
