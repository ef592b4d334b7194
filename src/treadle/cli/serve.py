"""`treadle serve`: starts the HTTP server, here or on Ray."""

import os
from collections.abc import Iterable, Sequence
from typing import Annotated, Any

import treadle
from treadle import server
from treadle.cli.command import FlagGroup
from treadle.cli.flags import SOURCE_HELP, LoadFlags, model_flag
from treadle.cli.terminal import progress_bars
from treadle.options import Option, declared


class ServerFlags(dict[str, Any], FlagGroup):
    """The `ServerSettings` that the user gave."""

    @classmethod
    def declarations(cls) -> Iterable[Option]:
        return declared(server.ServerSettings).values()


def serve(
    serving: ServerFlags,
    loading: LoadFlags,
    sources: Annotated[Sequence[str], model_flag(f"{SOURCE_HELP} By default, TREADLE_MODEL.")] = (),
    ray: Annotated[
        str | None, Option("Run on the Ray cluster at this address.", section="Serving", env=True)
    ] = None,
    replicas: Annotated[
        int | None, Option("Copies of the server on Ray.", section="Serving", env=True)
    ] = None,
) -> None:
    """Serve models over HTTP, to OpenAI's and Anthropic's clients."""
    if replicas is not None and ray is None:
        raise treadle.InputError("--replicas needs --ray")
    # Click would split the variable at spaces, which a path may have.
    default = None if serving.get("on_demand") else treadle.DEFAULT_MODEL
    sources = sources or [*filter(None, [os.environ.get("TREADLE_MODEL") or default])]
    settings = server.ServerSettings(sources=tuple(sources), load_options=dict(loading), **serving)

    def make_app(settings: server.ServerSettings) -> Any:
        with progress_bars() as progress:
            app = server.create_app(settings, progress)
        loading.mention_gpu()
        return app

    if ray is None:
        server.serve(settings, make_app)
    else:
        from treadle import cluster

        cluster.serve(settings, ray, replicas)
