"""Downloads a model in order: the listing, the small files, the headers, and then the weights.

Between the last two, sparse files stand in for the weight files: they have the true headers and
sizes, and holes for the weights. A hole takes no room and reads as zeros, so the very code that
opens a model can refuse or describe one that has not been downloaded.
"""

import io
import logging
import tempfile
import zipfile
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import NamedTuple, TypeVar

from treadle.checkpoints import gguf_file, hub_client, layout, safetensors_file
from treadle.checkpoints.files import ModelFiles
from treadle.checkpoints.hub import CachedModel
from treadle.checkpoints.hub_client import RemoteFile, explained
from treadle.checkpoints.quantized.outline import shape_pieces
from treadle.errors import ModelError, ResourceError, TreadleError
from treadle.weights import Progress

_T = TypeVar("_T")
_REQUESTS_AT_ONCE = 8  # for headers, as a model may have hundreds of shards
_FIRST_BYTES = 1 << 18  # of a GGUF file. The range doubles until it holds the header
_ZIP_END_BYTES = 1 << 20  # holds the directory of some 10,000 tensors
_ZIP_HEADER_BYTES = 1 << 10  # at most, before a record's data


class _CallbackError(Exception):
    """Carries what a progress callback raised, which must not be taken for the network's fault."""


class Download:
    """Takes all of a model's files from one commit, so that they agree."""

    def __init__(
        self,
        model: CachedModel,
        progress: Progress | None,
        check_config: Callable[[Path, Collection[str]], object] | None,
    ) -> None:
        self._model, self._progress, self._check_config = model, progress, check_config
        self._done = self._total = 0
        with explained(model.repo):
            commit, sizes = hub_client.list_files(model.repo, model.revision)
            sizes = {name: size for name, size in sizes.items() if _is_safe(name)}
            self._commit, self._folder = commit, model.snapshot(commit)
            self._remote = {n: RemoteFile(model.repo, commit, n, size) for n, size in sizes.items()}
            self._parts, missing = model.gguf(sizes), self._missing()
            if absent := [name for name in missing if name not in sizes]:
                raise ModelError(f"{model.repo} lacks {absent[0]}, which is a part of the model")
            model.announce_choice(sizes)
            hub_client.remove_abandoned(model.cache)
            model.save_listing(commit, sizes)
            # An index comes first and uncounted, since the total depends on what it lists.
            for name in missing:
                if name.endswith(layout.INDEX_SUFFIX):
                    hub_client.download(self._remote[name], model.cache, lambda _: None)
        self._small = [name for name in model.small_files(sizes) if name in missing]

    def finish(self, check: Callable[[ModelFiles], object] | None) -> ModelFiles:
        """Downloads what the cache lacks, unless `check` refuses the stand-ins."""
        model, missing = self._model, self._missing()
        if missing and self._parts and not model.weights:
            with explained(model.repo):
                data, parsed = _read_gguf_header(self._remote[self._parts[0]])
                header = data[: parsed.size]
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
                hub_client.check_room([self._remote[name] for name in weights], model.cache)
            self._get(weights)
        if whole := model.files_at(self._commit, self._remote):
            model.save_revision(self._commit)
            return whole
        raise ModelError(f"files of {model.repo} are missing from {model.cache}: try again")

    def add_mtp(self, files: ModelFiles, is_wanted: Callable[[ModelFiles], bool]) -> ModelFiles:
        """Downloads the prediction layer beside a GGUF model. A failure only leaves it out."""
        first = layout.choose_mtp(self._remote, self._parts[0]) if self._parts else None
        if first is None or files.mtp or not is_wanted(files):
            return files
        names = [name for name in layout.gguf_parts(first) if name in self._remote]
        try:
            self._expect(names)
            with explained(self._model.repo):
                hub_client.check_room([self._remote[name] for name in names], self._model.cache)
            self._get(names)
        except TreadleError as error:
            logging.getLogger("treadle").warning("going on without %s: %s", first, error)
            return files
        return replace(files, mtp=self._folder / first)

    def examine(self, look: Callable[[ModelFiles], _T]) -> _T:
        """What `look` makes of the stand-ins, or of the true files if there can be none."""
        self._expect(self._small)
        self._get(self._small)
        with self._stand_ins() as files:
            if files:
                return look(files)
        self._small = []
        return look(self.finish(None))

    @contextmanager
    def _stand_ins(self) -> Iterator[ModelFiles | None]:
        """The model with sparse weight files. None if those have no header to go by."""
        model = self._model
        if self._check_config and not self._parts:  # the config alone refuses most models
            with _errors_naming(self._folder, model.repo):
                self._check_config(self._folder, self._remote)
        names = self._parts or model.needed(self._commit, self._remote)
        cached = [name for name in names if (self._folder / name).is_file()]
        absent = [self._remote[name] for name in names if name not in cached]
        outlines = self._for_each(_fetch_outline, absent)
        if None in outlines:
            yield None
            return
        with _sparse_folder(filter(None, outlines), self._folder, cached) as folder:
            parts = tuple(folder / part for part in self._parts)
            with _errors_naming(folder, model.repo):
                yield ModelFiles(model.name, folder, parts)

    def _missing(self) -> list[str]:
        return self._model.missing(self._commit, self._remote)

    def _expect(self, names: Iterable[str]) -> None:
        sizes = self._for_each(lambda file: file.size, [self._remote[name] for name in names])
        self._done, self._total = 0, sum(sizes)

    def _get(self, names: Iterable[str]) -> None:
        def report(received: int) -> None:
            try:
                self._report(received)
            except Exception as error:
                raise _CallbackError(error) from None

        try:
            with explained(self._model.repo):
                for file in (self._remote[name] for name in names):
                    hub_client.download(file, self._model.cache, report)
                    self._done += file.size
                    report(0)
        except _CallbackError as stopped:
            raise stopped.args[0] from None

    def _report(self, received: int) -> None:
        if self._progress:
            self._progress("download", self._done + received, self._total)

    def _for_each(self, ask: Callable[[RemoteFile], _T], files: list[RemoteFile]) -> list[_T]:
        with explained(self._model.repo), ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
            return list(pool.map(ask, files))


def _is_safe(name: str) -> bool:
    """Whether a file of this name stays inside its snapshot, and can be named on a terminal."""
    path = PurePosixPath(name)
    is_inside = not path.is_absolute() and not any(part.startswith(".") for part in path.parts)
    return is_inside and name.isprintable()


class _Outline(NamedTuple):
    """The parts of a weight file that opening it reads."""

    name: str
    size: int
    pieces: dict[int, bytes]  # by offset


def _fetch_outline(file: RemoteFile) -> _Outline | None:
    """None for PyTorch's format from before version 1.6."""
    if file.name.lower().endswith(".gguf"):
        pieces = _gguf_pieces(file)
    elif file.name.endswith(".safetensors"):
        size = int.from_bytes(file.read(0, 8), "little")
        # A header past the limit is refused unread, and a Git LFS pointer is known by its start.
        pieces = {0: file.read(0, 8 + size if size <= safetensors_file.MAX_HEADER_BYTES else 64)}
        pieces |= shape_pieces(pieces[0], file.read)
    else:
        pieces = _torch_pieces(file)
    return _Outline(file.name, file.size, pieces) if pieces else None


@contextmanager
def _sparse_folder(
    outlines: Iterable[_Outline], source: Path, linked: Iterable[str]
) -> Iterator[Path]:
    """A temporary folder with the stand-ins, and with links to the `linked` files of `source`."""
    with tempfile.TemporaryDirectory(prefix="treadle-headers-") as temporary:
        folder = Path(temporary)
        try:
            for name in linked:
                _with_parents(folder / name).symlink_to(source / name)
            for name, size, pieces in outlines:
                with _with_parents(folder / name).open("wb") as file:
                    file.truncate(size)
                    for offset, data in pieces.items():
                        file.seek(offset)
                        file.write(data)
        except OSError as cause:
            raise ResourceError(
                f"cannot write a model's headers in {folder.parent} ({cause.strerror}): set TMPDIR"
            ) from cause
        yield folder


@contextmanager
def _errors_naming(folder: Path, repo: str) -> Iterator[None]:
    """Makes errors name the repository, and not a folder that the user never chose."""
    try:
        yield
    except ModelError as error:
        raise ModelError(str(error).replace(str(folder), repo)) from error


def _with_parents(path: Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def _read_gguf_header(file: RemoteFile) -> tuple[bytes, gguf_file.GgufHeader]:
    data = b""
    while True:
        data += file.read(len(data), max(2 * len(data), _FIRST_BYTES))
        try:
            return data, gguf_file.read_header(Path(file.repo, file.name), data)
        except gguf_file.CutOffError as error:
            if error.needed > min(file.size, gguf_file.MAX_HEADER_BYTES):
                raise ModelError(
                    f"{file.repo}/{file.name} is cut off or corrupt: its header runs to byte "
                    f"{error.needed:,}, but the file has {file.size:,} and the limit is "
                    f"{gguf_file.MAX_HEADER_BYTES:,}"
                ) from error


def _gguf_pieces(file: RemoteFile) -> dict[int, bytes]:
    data, header = _read_gguf_header(file)
    pieces = {0: data}
    vectors = [each for each in header.descriptors if each.name in gguf_file.ROPE_TENSORS]
    for place in gguf_file.tensor_infos(replace(header, descriptors=vectors)):
        if place.end <= min(file.size, place.start + _FIRST_BYTES):  # any other is refused unread
            pieces[place.start] = file.read(place.start, place.end)
    return pieces


def _torch_pieces(file: RemoteFile) -> dict[int, bytes]:
    """PyTorch's file is a zip: this reads its directory, and every record outside `data/`."""
    start = max(file.size - _ZIP_END_BYTES, 0)
    pieces = {start: file.read(start, file.size)}
    try:
        records = zipfile.ZipFile(io.BytesIO(pieces[start])).infolist()
    except zipfile.BadZipFile:
        return {}
    for record in records:
        if record.header_offset < 0 and "/data/" not in record.filename:
            at = max(start + record.header_offset, 0)  # offsets count from the piece's start
            pieces[at] = file.read(at, at + _ZIP_HEADER_BYTES + record.compress_size)
    return pieces
