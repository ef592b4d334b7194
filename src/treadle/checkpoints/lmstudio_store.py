"""LM Studio's models, which lie in PUBLISHER/REPOSITORY folders as they do on the hub.

It calls a model by its repository in lower case, less any `-gguf`, and adds `@q4_k_m` to choose a
file. A model from its own catalogue has a name such as `qwen/qwen3-8b` too.
"""

import os
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from treadle.checkpoints import layout
from treadle.checkpoints.files import ModelFiles
from treadle.checkpoints.local_paths import locate_file, locate_folder
from treadle.checkpoints.stored_model import StoredModel
from treadle.errors import ModelError
from treadle.system.textfiles import read_json, read_text


def list_models() -> list[StoredModel]:
    """Every model, under the first of its names that means neither another nor the hub's."""
    homes = _homes()
    catalogue = _catalogue_names(homes)
    found: dict[str, StoredModel] = {}
    for root in (root for home in homes for root in _model_folders(home)):
        for folder in (each for publisher in _folders(root) for each in _folders(publisher)):
            with suppress(ModelError):
                for model in _models_in(folder, catalogue):
                    found.setdefault(model.key, model)
    uses = Counter(alias for model in found.values() for alias in {*map(str.lower, model.aliases)})

    def is_clear(alias: str) -> bool:
        return uses[alias.lower()] == 1 and ("/" not in alias or "@" in alias)

    return [
        replace(model, name=next(filter(is_clear, model.aliases), model.key))
        for model in found.values()
    ]


def _homes() -> list[Path]:
    """The folder that LM Studio says that it uses, and those that its versions default to."""
    user = Path(os.path.expanduser("~"))  # noqa: PTH111 (Path's raises for a user without one)
    homes = [user / ".lmstudio", user / ".cache" / "lm-studio"]
    with suppress(ModelError):
        homes.insert(0, Path(read_text(user / ".lmstudio-home-pointer", error=ModelError).strip()))
    return [home for home in dict.fromkeys(homes) if home.is_absolute()]


def _model_folders(home: Path) -> Iterator[Path]:
    with suppress(ModelError):
        chosen = read_json(home / "settings.json", error=ModelError).get("downloadsFolder")
        if isinstance(chosen, str) and Path(chosen).is_absolute():
            yield Path(chosen)
    yield home / "models"


def _folders(parent: Path) -> list[Path]:
    with suppress(OSError, ValueError):
        return sorted(path for path in parent.iterdir() if path.name[0] != ".")
    return []


def _catalogue_names(homes: list[Path]) -> dict[str, list[str]]:
    """The names in LM Studio's catalogue that each repository has, by its id in lower case."""
    names = defaultdict(list)
    for owner in (owner for home in homes for owner in _folders(home / "hub" / "models")):
        for folder in _folders(owner):
            with suppress(ModelError, KeyError, TypeError):
                for base in read_json(folder / "manifest.json", error=ModelError)["dependencies"]:
                    for source in base["sources"] if base["purpose"] == "baseModel" else ():
                        repo = f"{source['user']}/{source['repo']}".lower()
                        names[repo].append(f"{owner.name}/{folder.name}")
    return names


def _models_in(folder: Path, catalogue: dict[str, list[str]]) -> Iterator[StoredModel]:
    repo, files = f"{folder.parent.name}/{folder.name}", layout.list_folder(folder)
    short = folder.name.lower().removesuffix("-gguf")
    names = [*catalogue.get(repo.lower(), ()), short, f"{folder.parent.name.lower()}/{short}"]
    # Its API puts this before the names of embedding models.
    others = repo, f"text-embedding-{short}"

    def model(key: str, path: Path, aliases: list[str]) -> StoredModel:
        open_files = partial(_open, key, path, is_folder=path == folder)
        return StoredModel("lmstudio", key, key, open_files, (path,), (*aliases, *others))

    if layout.weight_entries(files):
        yield model(repo, folder, names)
    for file in layout.gguf_variants(files):
        kind = layout.type_in_name(file)
        typed = [spelling for name in names for spelling in (name, f"{name}@{kind.lower()}")]
        yield model(f"{repo}/{file}", folder / file, [*typed, f"{repo}:{kind}"] if kind else names)


def _open(key: str, path: Path, *, is_folder: bool) -> ModelFiles:
    files = locate_folder(path, None, True) if is_folder else locate_file(path, True)
    return replace(files, name=key)
