import pytest

from tests.support.tiny import tiny_llama


@pytest.fixture
def source(tmp_path):
    tiny_llama(tmp_path / "source")
    return tmp_path / "source"


@pytest.fixture
def output(tmp_path):
    """A path in an empty folder."""
    (tmp_path / "out").mkdir()
    return tmp_path / "out" / "model.gguf"
