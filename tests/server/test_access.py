"""What a server without a key allows beyond loopback, and what its errors give away."""

import asyncio
import shutil

import httpx
import pytest
from starlette.responses import Response

import treadle
from tests.support.asgi import loaded_model
from tests.support.engines import backend_of
from tests.support.exchanges import refusal
from treadle.server import ServerSettings, create_app
from treadle.server.api_error import without_paths
from treadle.server.middleware import AccessControlMiddleware

EVERYWHERE = {"host": "0.0.0.0"}


def send(app, method, url, peer="127.0.0.1", **options):
    """Nothing here opens a socket."""

    async def main():
        async with httpx.AsyncClient(transport=httpx.ASGITransport(app, client=(peer, 1))) as http:
            return await http.request(method, url, **options)

    return asyncio.run(main())


def status(settings, host, path="/v1/models", peer="127.0.0.1"):
    guards = AccessControlMiddleware(Response(), ServerSettings(sources=("a",), **settings))
    return send(guards, "GET", f"http://{host}{path}", peer, headers={"X-Api-Key": "k"}).status_code


@pytest.mark.parametrize(
    ("settings", "host", "expected"),
    [
        (EVERYWHERE, "rebound.test:8000", 403),
        (EVERYWHERE, "192.0.2.1.rebound.test", 403),
        ({"host": "::"}, "rebound.test", 403),
        ({"host": "192.0.2.1"}, "rebound.test", 403),
        (EVERYWHERE, "localhost:8000", 200),
        (EVERYWHERE, "192.0.2.1:8000", 200),
        (EVERYWHERE, "[2001:db8::1]:8000", 200),
        (EVERYWHERE, "host.docker.internal:8000", 200),
        ({"host": "models.test"}, "models.test:8000", 200),
        (EVERYWHERE | {"allowed_hosts": ("llm",)}, "llm:8000", 200),
        (EVERYWHERE | {"allowed_hosts": ("llm",)}, "192.0.2.1", 200),
        (EVERYWHERE | {"allowed_hosts": ("*",)}, "rebound.test", 200),
        (EVERYWHERE | {"api_key": "k"}, "models.test", 200),
    ],
)
def test_a_name_that_a_web_page_could_own_is_refused(settings, host, expected):
    assert status(settings, host) == expected


@pytest.mark.parametrize(
    "path", ["/admin/reload", "/admin/adapters/add", "/engine/view", "/mounted/engine/view%0A"]
)
def test_operating_needs_loopback_or_a_key(path):
    assert status({}, "localhost", path) == 200
    assert status(EVERYWHERE | {"api_key": "k"}, "192.0.2.1", path, peer="192.0.2.2") == 200
    assert status(EVERYWHERE, "192.0.2.1", path, peer="192.0.2.2") == 403
    assert status(EVERYWHERE, "localhost", path) == 403  # a container's port
    assert status({"allowed_hosts": ("models.test",)}, "models.test", path) == 403  # a proxy
    assert status({}, "localhost", path, peer="192.0.2.2") == 403  # another program's server


@pytest.mark.parametrize(
    ("message", "shown"),
    [
        ("cannot copy /srv/a/m.gguf to /tmp/b/m.gguf: full", "cannot copy m.gguf to m.gguf: full"),
        ("No such file: '/home/Ada Byron/m/config.json'", "No such file: 'config.json'"),
        ("~/models/m and ../private/m differ", "m and m differ"),
        ("team/model needs 3 / 4 of https://hub.test/a", None),
    ],
)
def test_only_the_last_name_of_a_path_is_shown(message, shown):
    assert without_paths(message) == (shown or message)


@pytest.mark.parametrize("is_relative", [False, True])
def test_no_error_says_where_a_model_lies(tiny, tmp_path, monkeypatch, caplog, is_relative):
    folder = shutil.copytree(tiny.folder, tmp_path / "secret place" / "model")
    monkeypatch.chdir(tmp_path)
    source = str(folder.relative_to(tmp_path) if is_relative else folder)
    options = {"threads": 1, "kv_cache_mib": 8}
    app = create_app(ServerSettings(sources=(source,), load_options=options))

    def fail(*arguments):
        raise treadle.ResourceError(f"cannot write {folder}/cache")

    with loaded_model(app).model as model:
        (folder / "config.json").write_text("{")
        errors = [refusal(send(app, "POST", "http://localhost/admin/reload"), 409)]
        assert "config.json" in errors[0]
        shutil.rmtree(folder)
        errors.append(refusal(send(app, "POST", "http://localhost/admin/reload"), 409))
        monkeypatch.setattr(type(backend_of(model)), "forward", fail)
        errors.append(send(app, "POST", "http://localhost/generate", json={"prompt": "a"}).text)
        errors.append(send(app, "GET", "http://localhost/health?deep=true").text)
    assert all("cannot write cache" in error for error in errors[2:])
    assert not any(word in "".join(errors) for word in ("secret", "place", tmp_path.name))
    assert str(folder) in caplog.text
