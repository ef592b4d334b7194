"""The ways to name a model on the hub: an id, Ollama's `hf.co/` form, or a browser's address."""

import re
from typing import NamedTuple
from urllib.parse import unquote

from treadle.errors import ModelError

MAIN = "main"

_HOST = re.compile(r"(https?://)?(www\.)?(hf|huggingface)\.co/", re.IGNORECASE)
_REPO = r"(?P<repo>(\w[\w.-]*/)?\w[\w.-]*)"
_ID = re.compile(rf"{_REPO}(:(?P<tag>\w.*))?", re.ASCII)
_PAGE = re.compile(
    rf"{_REPO}/(?P<view>tree|blob|resolve|raw|commit)/(?P<revision>(refs/\w+/)?[^/]+)/?(?P<path>.*)",
    re.ASCII,
)
_REVISION = re.compile(r"\w[\w.+-]*(/\w[\w.+-]*)*")  # it becomes a path in the cache
_NOT_MODELS = ("datasets/", "spaces/", "collections/", "papers/")


class HubAddress(NamedTuple):
    repo: str
    tag: str | None = None  # chooses a GGUF model: by type, file or folder
    revision: str = MAIN


def read_id(text: str) -> HubAddress | None:
    """`owner/repo` or `owner/repo:Q4_K_M`."""
    found = _ID.fullmatch(text)
    return found and HubAddress(found["repo"], found["tag"])


def read_url(text: str) -> HubAddress | None:
    """None if the text does not start with the hub's host."""
    if not (host := _HOST.match(text)):
        return None
    rest = re.split(r"[?#]", text[host.end() :])[0].rstrip("/")
    if not rest.startswith(_NOT_MODELS):
        if address := read_id(rest):
            return address._replace(tag=None) if address.tag == "latest" else address  # Ollama's
        page = _PAGE.fullmatch(rest)
        if page and _REVISION.fullmatch(revision := unquote(page["revision"])):
            path = unquote(page["path"])
            if page["view"] != "tree" and not path.lower().endswith(".gguf"):
                path = path.rpartition("/")[0]  # any other file stands for its folder
            return HubAddress(page["repo"], path or None, revision)
    raise ModelError(f"{text} is not the address of a model, such as hf.co/OWNER/REPO")
