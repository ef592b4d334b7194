import pytest

import treadle
from tests.support.stores import Home


@pytest.fixture
def home(tmp_path, monkeypatch):
    """A home whose `.ollama` is the only store."""
    home = Home(tmp_path / "home")
    monkeypatch.setenv("OLLAMA_MODELS", str(home.ollama))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    return home


@pytest.fixture(scope="session")
def tiny_gguf(tiny, tmp_path_factory):
    return treadle.convert(
        tiny.folder, tmp_path_factory.mktemp("gguf") / "m.gguf", "f32", threads=1
    )
