import shutil
import threading

import pytest
from huggingface_hub import constants

from tests.checkpoints.mock_hub import MockHub
from tests.support.tiny import tiny_llama


@pytest.fixture(scope="session")
def saved_llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    return folder, tiny_llama(folder)


@pytest.fixture
def model(saved_llama):
    """A tiny Transformers Llama."""
    return saved_llama[1]


@pytest.fixture
def folder(saved_llama, tmp_path):
    """A copy of `model`'s folder, to edit freely."""
    return shutil.copytree(saved_llama[0], tmp_path / "llama")


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with MockHub() as server:
        thread = threading.Thread(target=server.serve_forever, args=[0.01])
        thread.start()
        template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.chdir(tmp_path)
        yield server
        server.shutdown()
        thread.join()
