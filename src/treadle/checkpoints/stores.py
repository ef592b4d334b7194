"""Finds models by name in Hugging Face's cache, Ollama's store and LM Studio's folders.

Names are only ever compared with those that the stores list, so none is taken for a path.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from treadle.checkpoints import hub, hub_store, layout, lmstudio_store, ollama_store
from treadle.checkpoints.files import ModelFiles
from treadle.checkpoints.stored_model import StoredModel
from treadle.errors import ModelError

PROGRAMS = {"ollama": "Ollama", "lmstudio": "LM Studio"}
_PREFIXES = tuple(f"{store}://" for store in ("huggingface", *PROGRAMS))
_LIKENESS = 0.75  # the least, by difflib's measure, for a name to be suggested


def stored_models(near: str | None = None) -> list[StoredModel]:
    """Every model, in the stores' order. One whose name an earlier one has goes by its source.

    `near` is a name to be looked up, which spares reading most of Hugging Face's cache.
    """
    others = [*map(_from_ollama, ollama_store.models()), *lmstudio_store.list_models()]
    names = None if near is None else [near, *(model.name for model in others)]
    models: dict[str, StoredModel] = {}
    for model in (*hub_store.list_models(names), *others):
        name = model.source if model.name in models else model.name
        models[name] = replace(model, name=name, aliases=(model.name, *model.aliases))
    return list(models.values())


def names_a_store(name: str) -> bool:
    """Whether it is spelt as `ollama://NAME`."""
    return name.startswith(_PREFIXES)


def look_up(name: str, *, any_case: bool = True) -> StoredModel | None:
    """The model that is listed under this name, or else the first store's that answers to it."""
    store, _, name = name.partition("://") if names_a_store(name) else ("", "", name)
    models = [model for model in stored_models(name) if store in ("", model.store)]
    if listed := [model for model in models if name in (model.name, model.key)]:
        return listed[0]
    found = _answering(models, name, _untagged)
    if any_case and not found:
        return _answering(models, name, lambda spelling: _untagged(spelling.lower()))
    return found


def namesake(name: str) -> StoredModel | None:
    """Another program's model that answers to a plain `owner/repo`, and may have other weights.

    LM Studio's `microsoft/phi-4` is a quantised file from elsewhere, and Ollama's owners are not
    the hub's. LM Studio's copy of that very repository is no namesake.
    """
    if "/" not in name or hub.parse_id(name) != hub.HubAddress(name):
        return None
    model = look_up(name, any_case=False)
    if model is None or model.store not in PROGRAMS:
        return None
    # Unless it is named for GGUF, a repository may have float weights too, which come first.
    is_copy = model.key == name or (model.key.startswith(f"{name}/") and "gguf" in name.lower())
    return None if is_copy else model


def require(name: str) -> StoredModel:
    """The model of this name. If there is none, the error suggests the nearest."""
    if model := look_up(name):
        return model
    advice = suggestion(name) or ": `treadle list` shows those that it has"
    raise ModelError(f"this machine has no model named {name!r:.200}{advice}")


def suggestion(name: str) -> str:
    """The end of an error's message, which names the model that is spelt most like this, if any."""
    from difflib import get_close_matches

    names: dict[str, str] = {}
    for model in stored_models():
        whole = _untagged(model.name.lower())
        for part in (whole, whole.partition(":")[0], *model.aliases):
            for spelling in (part, part.rpartition("/")[2]):
                names.setdefault(spelling.lower(), model.name)
    wanted = _untagged(name[:200].rpartition("://")[2].lower())
    for spelling in (wanted, wanted.partition(":")[0]):
        for close in get_close_matches(spelling, names, 1, _LIKENESS):
            return "" if names[close] == name else f". Did you mean {names[close]}?"
    return ""


def other_versions(files: ModelFiles) -> dict[str, int]:
    """The sources and bytes of a GGUF model in other types, or of other tags in Ollama's store."""
    if files.manifest:
        tags = (m for m in ollama_store.models() if m.path.parent == files.manifest.path.parent)
        with suppress(ModelError):
            return {model.name: model.size for model in tags}
    if files.manifest or not files.gguf:
        return {}
    address = hub.parse_id(files.name)
    if address and (listed := hub.CachedModel(address, weights=True).listed_sizes()):
        where, sizes = address.repo, {name: size or 0 for name, size in listed.items()}
    else:
        where, names = str(files.folder), layout.list_folder(files.folder)
        sizes = {name: (files.folder / name).stat().st_size for name in names}
    versions = {
        f"{where}:{layout.tag_for(sizes, file)}": [sizes.get(p, 0) for p in layout.gguf_parts(file)]
        for file in layout.gguf_models(sizes)
        if layout.is_same_model(file, files.gguf[0].name)
    }
    return {source: sum(parts) for source, parts in versions.items() if all(parts)}


def _answering(
    models: list[StoredModel], name: str, plain: Callable[[str], str]
) -> StoredModel | None:
    """A model's own name outranks an alias. Of several types, the nearest to Q4_K_M is meant."""
    wanted = plain(name)
    found = [model for model in models if wanted in map(plain, (model.key, *model.aliases))]
    found = [model for model in found if plain(model.key) == wanted] or found
    first = (model for model in found if model.store == found[0].store)
    return min(first, key=lambda model: layout.distance_from_default(model.key), default=None)


def _from_ollama(model: ollama_store.OllamaModel) -> StoredModel:
    host, namespace, name, tag = model.path.parts[-4:]
    aliases = f"{host}/{namespace}/{name}:{tag}", f"library/{model.name}"
    return StoredModel("ollama", model.name, model.name, model.files, (model.path,), aliases)


def _untagged(name: str) -> str:
    """Ollama's clients add this tag to any name that has none."""
    return name.removesuffix(":latest")
