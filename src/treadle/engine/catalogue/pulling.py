"""Brings a model from the hub into Hugging Face's cache, or up to date there."""

from treadle.architectures.loading import check_config, lacks_predictor
from treadle.checkpoints import ModelFiles, hub, hub_store, stores
from treadle.checkpoints.hub_client import UnknownRepoError, UnreachableError, reason_of
from treadle.checkpoints.hub_download import Download
from treadle.engine.catalogue.local_model import LocalModel, local_model
from treadle.engine.loading.placement import warn_unless_fitting
from treadle.engine.loading.traced import TracedModel
from treadle.errors import InputError
from treadle.options import checks
from treadle.options.loading import LoadOptions
from treadle.text import read_tokenizer
from treadle.weights import Progress


def pull(name: str, progress: Progress | None = None) -> LocalModel:
    """Downloads what the cache lacks of a model's newest version. The name is never a path.

    An exception from `progress` cancels it, and the next pull resumes. Until all of a new version
    is there, the old one loads.
    """
    if progress is not None:
        checks.function("progress", progress)
    address = _address(name)
    try:
        download = Download(hub.CachedModel(address, weights=True), progress, check_config)
    except UnknownRepoError as error:
        raise UnknownRepoError(f"{error}{stores.suggestion(name)}") from error.__cause__
    except UnreachableError as error:  # whose words assume that the cache lacks the model
        reason = reason_of(error.__cause__ or error)
        raise UnreachableError(
            f"cannot ask the hub for {address.repo} ({reason}): check the connection"
        ) from error.__cause__
    files = download.add_mtp(download.finish(_check), lacks_predictor)
    first = files.weight_paths()[0]
    for stored in hub_store.list_models([address.repo]):
        if first in stored.paths:
            return local_model(stored)
    return LocalModel.of(name)  # of a branch, which is not listed


def _address(name: str) -> hub.HubAddress:
    if not isinstance(name, str):
        raise checks.refuse("name", "text", name)
    text = name.removeprefix("huggingface://")
    address = hub.parse_url(text) or hub.parse_id(text)
    if address and ("/" in address.repo or not (address.tag or _is_others(name))):
        address = address._replace(tag=None) if address.tag == "latest" else address  # Ollama's
        # The hub ignores case, and would fill a second folder.
        return address._replace(repo=hub_store.repository(address.repo) or address.repo)
    raise InputError(
        f"{name!r:.200} is not a model on Hugging Face's hub, such as OWNER/REPO:Q4_K_M. "
        "Ollama and LM Studio download their own models, which then run here too"
    )


def _is_others(name: str) -> bool:
    stored = stores.look_up(name)
    return stored is not None and stored.store in stores.PROGRAMS


def _check(files: ModelFiles) -> None:
    """Refuses a model that cannot run. One that is too large may be meant for a GPU."""
    traced = TracedModel.open(files, LoadOptions.read({}))
    read_tokenizer(files)
    warn_unless_fitting(traced)
