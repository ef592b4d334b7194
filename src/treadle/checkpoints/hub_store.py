"""The models in Hugging Face's cache, whichever program downloaded them."""

from collections.abc import Collection, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

from treadle.checkpoints import hub, layout
from treadle.checkpoints.files import ModelFiles
from treadle.checkpoints.hub import CachedModel, HubAddress
from treadle.checkpoints.stored_model import StoredModel
from treadle.errors import ModelError


def list_models(names: Collection[str] | None = None) -> list[StoredModel]:
    """Every model, or only those of the repositories that these names might mean."""
    models: list[StoredModel] = []
    for repo in repositories(names):
        with suppress(OSError):  # it is unreadable, or is being removed
            models += _models_of(repo)
    return models


def repositories(names: Collection[str] | None = None) -> list[str]:
    """The ids of the cached repositories: all, or those that these names might mean."""
    folders = sorted(path.name for path in hub.cache_root().glob("models--*"))
    repos = [name.removeprefix("models--").replace("--", "/") for name in folders]
    if names is None:
        return repos
    wanted = {name.lower().removeprefix("hf.co/").partition(":")[0] for name in names}
    return [repo for repo in repos if repo.lower() in wanted]


def repository(name: str) -> str | None:
    """The cached repository that a name means. Case matters only if two differ in nothing else."""
    repos = repositories([name])
    exact = [repo for repo in repos if repo == name.removeprefix("hf.co/").partition(":")[0]]
    return (exact or repos)[0] if exact or len(repos) == 1 else None


def _models_of(repo: str) -> Iterator[StoredModel]:
    cached = CachedModel(HubAddress(repo), weights=True)
    here = cached.files_here()
    known = {*here, *cached.listed_sizes()}
    # An index alone is no sign of a download: looking at a model fetches that too.
    has_folder = bool(layout.weight_entries([n for n in here if layout.INDEX_SUFFIX not in n]))
    ggufs = layout.gguf_variants(here)
    if has_folder:
        yield _model(HubAddress(repo), list(here.values()))
    for file in ggufs:
        parts = [here[part] for part in layout.gguf_parts(file) if part in here]
        yield _model(HubAddress(repo, layout.tag_for(known, file)), parts)
    partial_files = list(cached.cache.glob("blobs/*.incomplete"))
    if partial_files and not (has_folder or ggufs):
        yield _model(HubAddress(repo), partial_files)


def _model(address: HubAddress, paths: list[Path]) -> StoredModel:
    name = f"{address.repo}:{address.tag}" if address.tag else address.repo
    aliases = address.repo, f"hf.co/{address.repo}", f"hf.co/{name}"
    return StoredModel("huggingface", name, name, partial(_open, address), tuple(paths), aliases)


def _open(address: HubAddress) -> ModelFiles:
    model = CachedModel(address, weights=True)
    if files := model.find() or model.find_offline():
        return files
    raise ModelError(f"{model.name} is not downloaded in full: `treadle pull` resumes it")
