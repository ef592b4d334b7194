"""The HTTP server. It reaches the engine through the public interface alone."""

from treadle.server.app import create_app
from treadle.server.running import serve
from treadle.server.settings import ServerSettings

__all__ = ["ServerSettings", "create_app", "serve"]
