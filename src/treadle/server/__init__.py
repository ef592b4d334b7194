"""The HTTP server. It reaches the engine through the public interface alone."""

from importlib import import_module
from typing import TYPE_CHECKING

from treadle.server.settings import ServerSettings

__all__ = ["ServerSettings", "create_app", "serve"]

if TYPE_CHECKING:
    from treadle.server.app import create_app
    from treadle.server.launcher import serve
else:
    # The command line reads the settings for its flags, and must not wait for FastAPI's import.
    _HOMES = {"create_app": "app", "serve": "launcher"}

    def __getattr__(name):
        if name not in _HOMES:
            raise AttributeError(f"module 'treadle.server' has no attribute {name!r}")
        return getattr(import_module(f"treadle.server.{_HOMES[name]}"), name)
