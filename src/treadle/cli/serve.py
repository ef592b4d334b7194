"""`treadle serve`."""

import os
from dataclasses import asdict, dataclass
from typing import Annotated, Any

import treadle
from treadle.cli.command import FlagGroup
from treadle.cli.flags import SOURCE_HELP, LoadFlags, model_flag
from treadle.cli.terminal import progress_bars
from treadle.errors import InputError
from treadle.options import Option


def _flag(name: str, help: str) -> Option:
    return Option(help, flags=(f"--{name}",), section="Serving", env=True)


@dataclass(frozen=True)
class ServerFlags(FlagGroup):
    host: Annotated[str, _flag("host", "The address to listen on.")] = "127.0.0.1"
    port: Annotated[int, _flag("port", "0 takes a free one, and logs it.")] = 8000
    names: Annotated[tuple[str, ...] | None, _flag("name", "What clients call each model.")] = None
    api_key: Annotated[str | None, _flag("api-key", "Guards all but /health and the page.")] = None
    allowed_origins: Annotated[
        tuple[str, ...] | None, _flag("allow-origin", "A web origin that may call, or *.")
    ] = None
    allowed_hosts: Annotated[
        tuple[str, ...] | None, _flag("allow-host", "A Host header to accept, or *.")
    ] = None
    watch: Annotated[bool, _flag("watch", "Swap in a model when its files change.")] = False
    max_queue_size: Annotated[int, _flag("max-queue-size", "More that wait get a 429.")] = 1024
    max_body_mib: Annotated[float, _flag("max-body-mib", "The largest request.")] = 32
    max_conversations: Annotated[int, _flag("max-conversations", "How many are kept.")] = 1024
    conversation_seconds: Annotated[
        float, _flag("conversation-seconds", "How long an idle conversation is kept.")
    ] = 3600
    stored_responses_mib: Annotated[
        float, _flag("stored-responses-mib", "The memory for stored responses. 0 stores none.")
    ] = 256
    client_seconds: Annotated[
        float, _flag("client-seconds", "How long a request that is being sent may stall.")
    ] = 30
    keep_alive_seconds: Annotated[
        float, _flag("keep-alive-seconds", "The longest silence in a stream.")
    ] = 5
    drain_seconds: Annotated[
        float, _flag("drain-seconds", "How long requests may run on after SIGTERM.")
    ] = 60

    def settings(self) -> dict[str, Any]:
        given = {name: value for name, value in asdict(self).items() if value is not None}
        return {name: tuple(v) if isinstance(v, list) else v for name, v in given.items()}


def serve(
    server: ServerFlags,
    loading: LoadFlags,
    sources: Annotated[
        tuple[str, ...] | None,
        model_flag(f"{SOURCE_HELP} By default, TREADLE_MODEL."),
    ] = None,
    ray: Annotated[str | None, _flag("ray", "Run on the Ray cluster at this address.")] = None,
    replicas: Annotated[int | None, _flag("replicas", "Copies of the server on Ray.")] = None,
) -> None:
    """Serve models over HTTP, to OpenAI's and Anthropic's clients."""
    if replicas is not None and ray is None:
        raise InputError("--replicas needs --ray")
    from treadle import server as http  # slow to import

    # Click would split the variable at spaces, which a path may have.
    sources = sources or [os.environ.get("TREADLE_MODEL") or treadle.DEFAULT_MODEL]
    settings = http.ServerSettings(
        sources=tuple(sources), load_options=dict(loading), **server.settings()
    )

    def make_app(settings: http.ServerSettings) -> Any:
        with progress_bars() as progress:
            app = http.create_app(settings, progress)
        loading.mention_gpu()
        return app

    if ray is None:
        http.serve(settings, make_app)
    else:
        from treadle import cluster

        cluster.serve(settings, ray, replicas)
