"""The server's settings, and the limits that are fixed."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from treadle.errors import InputError
from treadle.options import Option, check_fields
from treadle.server.keep_alive import keep_alive_seconds

MIB = 2**20
MAX_JSON_DEPTH = 64
# In one body. They have room for a `logit_bias` of every token, and a prompt of a million ids.
MAX_JSON_CONTAINERS = 100_000  # objects and arrays
MAX_JSON_KEYS = 300_000
MAX_KEYS_IN_A_ROW = 50_000  # between two braces. In an inner object, those of numbers do not count
MAX_JSON_VALUES = 1_500_000
MAX_FIELDS = 1000  # of a body, a message or another object of a protocol's
MAX_SAMPLES = 128  # `n`
MAX_REPLIES = 1024  # of one request: its prompts times `n`
MAX_STOP_STRINGS = 64
MAX_STOP_LENGTH = 256  # characters
MAX_TOP_LOGPROBS = 20
MAX_IMAGES = 32
MAX_NAME_LENGTH = 512  # characters, of a model. Every line of Ollama's streams repeats it
MAX_TOKENIZED_BYTES = 2**22  # where the context does not bound a text. Each takes 120 to tokenise
MAX_DETOKENIZED_BYTES = 2**24
MAX_ECHOED = 2**21  # of one request: its prompts' tokens, times `n`, times one more than `logprobs`
MAX_CONVERSATION_BYTES = 2**30  # of all conversations together
MAX_BODIES = 32  # all that are in progress may add up to this many of the largest
MAX_CONNECTIONS = 8192
MAX_HEADER_BYTES = 2**16

# The options of `treadle.load` that suit one model, and would spoil another.
_PINNED_ONLY = (
    *("adapters", "architecture", "chat_template", "mmproj", "quantize", "rope_scaling"),
    "tokenizer",
)


def _duration(name: str, value: Any) -> Any:
    try:
        keep_alive_seconds(value)
    except ValueError as error:
        raise InputError(f"{name} is {value!r:.80}, but {error}") from None
    return value


_flag = partial(Option, section="Serving", env=True)
_count = partial(_flag, low=1)
_positive = partial(_flag, low=0, above=True)


@dataclass(frozen=True, kw_only=True)
class ServerSettings:
    """What an operator chooses. Each `Option` is also a flag of `treadle serve`."""

    sources: tuple[str, ...]  # it may be empty with `on_demand`
    names: Annotated[
        tuple[str, ...], _flag("What clients call each model.", flags=("--name",))
    ] = ()
    load_options: Mapping[str, Any] = field(default_factory=dict)  # for `treadle.load`
    host: Annotated[str, _flag("The address to listen on.")] = "127.0.0.1"
    port: Annotated[int, _flag("0 takes a free one, and logs it.", low=0, high=2**16 - 1)] = 8000
    api_key: Annotated[str | None, _flag("Guards all but /health and the page.")] = field(
        default=None, repr=False
    )
    allowed_origins: Annotated[
        tuple[str, ...], _flag("A web origin that may call, or *.", flags=("--allow-origin",))
    ] = ()
    allowed_hosts: Annotated[
        tuple[str, ...], _flag("A Host header to accept, or *.", flags=("--allow-host",))
    ] = ()
    watch: Annotated[bool, _flag("Swap in a model when its files change.")] = False
    on_demand: Annotated[bool, _flag("Load any local model that a request names.")] = False
    keep_alive: Annotated[
        str | float,
        _flag("How long such a model stays when idle. -1 is for ever.", read=_duration),
    ] = "5m"
    memory_budget_mib: Annotated[
        float | None,
        _positive("For all models, with --on-demand. By default, 90% of what is free.", high=2**40),
    ] = None
    adapter_dir: Annotated[
        str | None, _flag("Adapters that /admin/adapters/add may load.", metavar="FOLDER")
    ] = None
    max_queue_size: Annotated[int, _count("More that wait get a 429.")] = 1024
    max_body_mib: Annotated[float, _positive("The largest request.")] = 32
    max_conversations: Annotated[int, _count("How many are kept.")] = 1024
    conversation_seconds: Annotated[float, _positive("How long an idle conversation is kept.")] = (
        3600
    )
    stored_responses_mib: Annotated[
        float, _flag("The memory for stored responses. 0 stores none.", low=0)
    ] = 256
    client_seconds: Annotated[
        float, _positive("How long a request that is being sent may stall.")
    ] = 30
    keep_alive_seconds: Annotated[float, _positive("The longest silence in a stream.")] = 5
    drain_seconds: Annotated[float, _positive("How long requests may run on after SIGTERM.")] = 60

    def __post_init__(self) -> None:
        check_fields(self)
        if not (self.sources or self.on_demand):
            raise InputError("a server needs at least one model")
        if not self.on_demand and self.memory_budget_mib:
            raise InputError("--memory-budget-mib needs --on-demand")
        if not self.on_demand and self.keep_alive != ServerSettings.keep_alive:
            raise InputError("--keep-alive needs --on-demand")
        if not self.sources:
            given = {name for name, value in self.load_options.items() if value}
            given -= self.on_demand_options.keys()
            given |= {name for name in ("watch", "adapter_dir") if getattr(self, name)}
            if given:
                raise InputError(f"{min(given)} is only for a model given with -m")
        if self.names and len(self.names) != len(self.sources):
            raise InputError(f"there are {len(self.sources)} models, but {len(self.names)} names")
        if len(self.models) != len(self.sources):
            raise InputError("two models have the same name: give each its own with --name")
        if self.api_key is not None and not self.api_key.strip():
            raise InputError("the API key is empty")
        if self.adapter_dir is not None and not Path(self.adapter_dir).expanduser().is_dir():
            raise InputError(f"there is no folder {self.adapter_dir} for --adapter-dir")
        if shared := self.models.keys() & self.adapters:
            raise InputError(f"a model and an adapter are both named {min(shared)}")

    @property
    def max_body_bytes(self) -> int:
        return int(self.max_body_mib * 2**20)

    @property
    def default_keep_alive(self) -> float:
        """In seconds."""
        return keep_alive_seconds(self.keep_alive)

    @property
    def on_demand_options(self) -> dict[str, Any]:
        """The load options that suit any model."""
        options = {k: v for k, v in self.load_options.items() if k not in _PINNED_ONLY}
        if options.get("speculate") not in (None, "none", "auto", "ngram"):  # a draft model
            del options["speculate"]
        return options

    @property
    def adapters(self) -> dict[str, str]:
        """The sources of the adapters that the first model starts with, by their names."""
        return dict(self.load_options.get("adapters") or {})

    @property
    def models(self) -> dict[str, str]:
        """The sources, by the names that clients use."""
        return dict(zip(self.names or map(_name_of, self.sources), self.sources, strict=True))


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
    """A model's default name, which does not tell clients where its files are."""
    local = local_path(source)
    return local[0].name.removesuffix(".gguf") + local[1] if local else source
