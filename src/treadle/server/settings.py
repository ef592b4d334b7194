"""What an operator chooses, and the limits that are fixed."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from treadle import InputError
from treadle.text.limits import MOST_MESSAGES, MOST_TOOLS

MAX_JSON_DEPTH = 64
# In one body. They have room for a `logit_bias` of every token, and a prompt of a million ids.
MAX_JSON_CONTAINERS = 100_000  # objects and arrays
MAX_JSON_KEYS = 300_000
MAX_KEYS_IN_A_ROW = 50_000  # between two braces. In an inner object, those of numbers do not count
MAX_JSON_VALUES = 1_500_000
MAX_FIELDS = 1000  # of a body, a message or another object of a protocol's
MAX_ITEMS = MOST_MESSAGES  # of a list: messages, input items, the parts of a message
MAX_TOOLS = MOST_TOOLS
MAX_SAMPLES = 128  # `n`
MAX_REPLIES = 1024  # of one request: its prompts times `n`
MAX_STOP_STRINGS = 64
MAX_STOP_LENGTH = 256  # characters
MAX_TOP_LOGPROBS = 20
MAX_IMAGES = 32
MAX_TOKENIZED_BYTES = 2**22  # where the context does not bound a text. Each takes 120 to tokenise
MAX_DETOKENIZED_BYTES = 2**24
MAX_ECHOED = 2**21  # of one request: its prompts' tokens, times `n`, times one more than `logprobs`
MAX_CONVERSATION_BYTES = 2**30  # of all conversations together
MAX_BODIES = 32  # all that are in progress may add up to this many of the largest
MAX_CONNECTIONS = 8192
MAX_HEADER_BYTES = 2**16


@dataclass(frozen=True, kw_only=True)
class ServerSettings:
    """Each is a flag of `treadle serve`. docs/server.md describes them."""

    sources: tuple[str, ...]
    names: tuple[str, ...] = ()  # one for each source, if any
    load_options: Mapping[str, Any] = field(default_factory=dict)  # for `treadle.load`
    host: str = "127.0.0.1"
    port: int = 8000
    api_key: str | None = field(default=None, repr=False)
    allowed_origins: tuple[str, ...] = ()
    allowed_hosts: tuple[str, ...] = ()
    watch: bool = False
    max_queue_size: int = 1024
    max_body_mib: float = 32
    max_conversations: int = 1024
    conversation_seconds: float = 3600
    stored_responses_mib: float = 256
    client_seconds: float = 30
    keep_alive_seconds: float = 5
    drain_seconds: float = 60

    def __post_init__(self) -> None:
        if not self.sources:
            raise InputError("a server needs at least one model")
        if self.names and len(self.names) != len(self.sources):
            raise InputError(f"there are {len(self.sources)} models, but {len(self.names)} names")
        if len(self.models) != len(self.sources):
            raise InputError("two models have the same name: give each its own with --name")
        if not 0 <= self.port < 2**16:
            raise InputError(f"port must be from 0 to 65535, not {self.port}")
        if self.api_key is not None and not self.api_key.strip():
            raise InputError("the API key is empty")
        if not 0 <= (stored := self.stored_responses_mib) < math.inf:
            raise InputError(f"stored_responses_mib must be at least 0, not {stored}")
        for name in _POSITIVE:
            if not 0 < getattr(self, name) < math.inf:
                raise InputError(f"{name} must be more than 0, not {getattr(self, name)}")

    @property
    def max_body_bytes(self) -> int:
        return int(self.max_body_mib * 2**20)

    @property
    def models(self) -> dict[str, str]:
        """The sources, by the names that clients use."""
        return dict(zip(self.names or map(_name_of, self.sources), self.sources, strict=True))


_POSITIVE = (
    "max_queue_size",
    "max_body_mib",
    "max_conversations",
    "conversation_seconds",
    "client_seconds",
    "keep_alive_seconds",
    "drain_seconds",
)


def local_path(source: str) -> tuple[Path, str] | None:
    """A source's file or folder, and any `:Q4_K_M` after it. None for a hub id."""
    base, colon, tag = source.partition(":")
    for text, suffix in ((source, ""), (base, colon + tag)):
        try:
            path = Path(text).expanduser().absolute()
            if text and path.exists():
                return path, suffix
        except (OSError, RuntimeError, ValueError):
            continue  # `treadle.load` says what is wrong with it
    return None


def _name_of(source: str) -> str:
    """Clients are not told where a model lies."""
    local = local_path(source)
    return local[0].name.removesuffix(".gguf") + local[1] if local else source
