"""Works out which files of Hugging Face's cache go with a model, and deletes them."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from treadle.checkpoints import layout
from treadle.checkpoints.hub import CachedModel, HubAddress, cache_root
from treadle.errors import InputError


@dataclass(frozen=True)
class Removal:
    """A repository's whole folder, or else some of its snapshots' files and their blobs."""

    what: str  # for people
    size: int  # bytes
    origins: list[Path]  # the snapshots and GGUF files, which a load may have converted
    repos: frozenset[Path] = frozenset()
    files: frozenset[Path] = frozenset()
    blobs: frozenset[Path] = frozenset()

    def execute(self) -> None:
        # The library also frees the blobs that repositories share, once none needs them.
        from huggingface_hub import DeleteCacheStrategy

        DeleteCacheStrategy(
            expected_freed_size=self.size,
            blobs=self.blobs,
            refs=frozenset(),
            repos=self.repos,
            snapshots=frozenset(),
            files=self.files,
            cache_dir=cache_root(),
        ).execute()
        if left := [p for p in self.repos | self.blobs if p.exists()]:  # it only logs a failure
            raise InputError(f"cannot delete {left[0]}: check its permissions")


def plan(repo: str, tag: str | None) -> Removal:
    """What goes with a repository, or with one GGUF model of it, at every commit."""
    model = CachedModel(HubAddress(repo, tag), weights=True)
    snapshots = sorted(model.cache.glob("snapshots/*"))
    for folder in (model.cache, model.cache / "blobs", model.cache / "snapshots", *snapshots):
        if folder.is_symlink():
            raise InputError(f"{folder} is a link, which is not followed: delete it yourself")
    names = {
        path: path.relative_to(snapshot).as_posix()
        for snapshot in snapshots
        for path in snapshot.rglob("*")
        if not path.is_dir()
    }
    models = layout.gguf_variants([*names.values()])
    ggufs = [path for path in names if path.suffix.lower() == ".gguf"]
    # Any other GGUF file, such as an mmproj, is then there for this model's sake.
    is_last = len(models) == 1 and not any(model.cache.glob("blobs/*.incomplete"))
    if tag and not (is_last and len(ggufs) == len(names)):
        parts = model.gguf({*model.files_here(), *model.listed_sizes()})
        files = frozenset(path for path in ggufs if is_last or names[path] in parts)
        kept = _blobs(names.keys() - files, model.cache)
        blobs = _blobs(files, model.cache) - kept
        size = _bytes([*blobs, *(path for path in files if not path.is_symlink())], cache_root())
        return Removal(model.name, size, sorted(files), files=files, blobs=blobs)
    count = len(models) + bool(layout.weight_entries([*names.values()]))
    what = f"all {count} models of {repo}" if count > 1 else model.name
    return Removal(what, folder_bytes(model.cache), snapshots + ggufs, frozenset([model.cache]))


def folder_bytes(folder: Path) -> int:
    """The bytes of the files in one of a cache's folders."""
    return _bytes(folder.rglob("*"), folder.parent)


def _bytes(paths: Iterable[Path], cache: Path) -> int:
    """Counts a file once however many links lead to it, and not at all outside the cache."""
    files = {path.resolve() for path in paths if path.is_file()}
    return sum(file.stat().st_size for file in files if file.is_relative_to(cache.resolve()))


def _blobs(files: Iterable[Path], cache: Path) -> frozenset[Path]:
    """The repository's own blobs that these link to. A link to anywhere else is only a link."""
    targets = (path.parent / path.readlink() for path in files if path.is_symlink())
    own = (cache / "blobs").resolve()
    return frozenset(
        cache / "blobs" / each.name for each in targets if each.parent.resolve() == own
    )
