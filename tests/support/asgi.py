"""Calls the server's app in this process, with no socket."""

import asyncio
import json

import httpx
from starlette.testclient import TestClient

from treadle.server import ServerSettings, create_app


def serving(source, load_options=(), **settings):
    """`with serving(folder) as http:` gives a client, and saves starting a process."""
    options = {"threads": 1, "kv_cache_mib": 8, **dict(load_options)}
    app = create_app(ServerSettings(sources=(str(source),), load_options=options, **settings))
    return TestClient(app, base_url="http://localhost")


def client_of(app):
    return httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://localhost")


def loaded_model(app):
    """The current version of the app's first model."""
    return app.state.models.find(None).current


def begin(app, path, body, send=None):
    """Starts a POST. Gives a function that makes the client leave, and waits for the app."""
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    received = asyncio.Queue()
    received.put_nowait({"type": "http.request", "body": data})
    scope = {"type": "http", "method": "POST", "path": path, "query_string": b""}
    scope["headers"] = [(b"host", b"localhost")]
    answering = asyncio.create_task(app(scope, received.get, send or asyncio.Queue().put))

    async def leave():
        received.put_nowait({"type": "http.disconnect"})
        await answering

    return leave


async def background_tasks():
    """Waits for all the other tasks of the loop."""
    await asyncio.gather(*asyncio.all_tasks() - {asyncio.current_task()})
