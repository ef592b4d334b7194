"""Models on the Hugging Face hub. A cached one is not checked for newer versions."""

from collections.abc import Callable
from typing import TypeVar

from treadle.checkpoints.files import ModelFiles
from treadle.checkpoints.hub_address import MAIN
from treadle.checkpoints.hub_cache import CachedModel
from treadle.weights import Progress

_T = TypeVar("_T")


def fetch(
    repo: str,
    tag: str | None,
    *,
    revision: str = MAIN,
    weights: bool,
    progress: Progress | None,
    check: Callable[[ModelFiles], object] | None = None,
) -> ModelFiles:
    """Downloads what the cache lacks, unless `check` refuses stand-ins for it."""
    model = CachedModel(repo, tag, revision, weights)
    if files := model.find():
        return files

    from treadle.checkpoints.hub_client import UnreachableError
    from treadle.checkpoints.hub_download import Download

    try:
        return Download(model, progress).finish(check)
    except UnreachableError:
        if files := model.find_offline():
            return files
        raise


def examine(
    repo: str,
    tag: str | None,
    *,
    revision: str,
    look: Callable[[ModelFiles], _T],
    progress: Progress | None,
) -> _T:
    """What `look` makes of the cached model, or else of stand-ins for it."""
    model = CachedModel(repo, tag, revision, weights=True)
    if files := model.find():
        return look(files)

    from treadle.checkpoints.hub_client import UnreachableError
    from treadle.checkpoints.hub_download import Download

    try:
        return Download(model, progress).examine(look)
    except UnreachableError:
        if files := model.find_offline():
            return look(files)
        raise
