"""Deletes a model from Hugging Face's cache, with the copies that were converted from it."""

import shutil
from collections.abc import Callable

from treadle.checkpoints import hub_removal, hub_store, stores
from treadle.conversion.cache import conversions_of
from treadle.errors import InputError
from treadle.options import checks


def remove_model(name: str, confirm: Callable[[str, int], bool] | None = None) -> int | None:
    """Deletes `owner/repo` whole, or only the GGUF model of `owner/repo:TAG`.

    `confirm` is first given words for what would go, and its bytes. Returns those bytes, or None
    if it declined.
    """
    if not isinstance(name, str):
        raise checks.refuse("name", "text", name)
    removal = hub_removal.plan(*_repo_and_tag(name))
    copies = {folder for origin in removal.origins for folder in conversions_of(origin)}
    size = removal.size + sum(map(hub_removal.folder_bytes, copies))
    if confirm and not confirm(removal.what + " and its quantised copies" * bool(copies), size):
        return None
    for folder in copies:
        shutil.rmtree(folder)
    removal.execute()
    return size


def _repo_and_tag(name: str) -> tuple[str, str | None]:
    plain = name.removeprefix("huggingface://").removesuffix(":latest")
    whole, stored = hub_store.repository(plain), stores.look_up(name)
    is_others = stored is not None and stored.store in stores.PROGRAMS
    if not (whole or is_others) and (repos := hub_store.repositories([plain])):
        raise InputError(f"{name} could mean {' or '.join(repos)}: spell it as one of them")
    if whole and ":" not in plain and not is_others:  # it need not hold a whole model
        return whole, None
    stored = stored or stores.require(name)
    if stored.store == "ollama":
        raise InputError(
            f"{stored.key} is in Ollama's store, which Treadle only reads: "
            f"use `ollama rm {stored.key}`"
        )
    if stored.store == "lmstudio":
        raise InputError(
            f"{stored.name} is in LM Studio's folder, which Treadle only reads: "
            f"delete it in LM Studio, or remove {stored.paths[0]}"
        )
    repo, _, tag = stored.key.partition(":")
    if repo != whole:  # only a repository that is spelt in another case has this tag
        raise InputError(f"{whole} has no model {tag}. Did you mean {stored.name}?")
    return repo, tag or None
