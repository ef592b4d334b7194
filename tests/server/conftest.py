import pytest

import treadle
from tests.support.qwen3_5 import tiny_qwen3_5
from tests.support.server import Server
from tests.support.tiny import tiny_llama


@pytest.fixture(scope="session")
def thinker_folder(tmp_path_factory):
    """A model that thinks, calls tools and sees."""
    folder = tmp_path_factory.mktemp("served") / "thinker"
    tiny_qwen3_5(folder, vision=True)
    return folder


@pytest.fixture(scope="session")
def thinker(thinker_folder):
    """The same model in this process: the server must give what it gives."""
    with treadle.load(thinker_folder, threads=1, kv_cache_mib=32) as model:
        yield model


@pytest.fixture(scope="session")
def served(thinker_folder, private_cache):
    with Server("-m", thinker_folder, "--kv-cache-mib", 64, "--max-body-mib", 2) as server:
        yield server


@pytest.fixture(scope="session")
def guarded(tiny, thinker_folder, private_cache):
    """Two models, behind a key."""
    models = "-m", tiny.folder, "--name", "llama", "-m", thinker_folder, "--name", "team/thinker"
    flags = "--kv-type", "f32", "--kv-cache-mib", 32, "--allow-host", "models.test"
    flags += "--allow-origin", "https://friend.test"
    with Server(*models, *flags, key="sesame") as server:
        yield server


@pytest.fixture(scope="session")
def endless_folder(tmp_path_factory):
    """Its context is so long that no test sees it filled."""
    folder = tmp_path_factory.mktemp("endless")
    tiny_llama(folder, max_position_embeddings=400_000)
    return folder
